"""What every result format must do."""

from pathlib import Path

import pytest
from hypothesis import given, settings

import calispan
from tests.helpers import any_runs, entries, make_runs, refused, snapshot
from tests.references import parse_minmax_hdf5, parse_ommd, parse_store

PARSERS = {
    "runs.bin": lambda path: parse_ommd(Path(path).read_bytes()),
    "runs.h5": parse_minmax_hdf5,
    "runs.zarr": parse_store,
}
pytestmark = pytest.mark.parametrize("name", PARSERS)


@settings(max_examples=20)
@given(runs=any_runs())
@pytest.mark.thorough(but="h5|bin")
def test_round_trip(name, runs):
    calispan.merge(runs, name, overwrite=True)
    assert PARSERS[name](name) == entries(runs)
    assert entries(calispan.read_runs(name)) == entries(runs)


def test_append_and_overwrite(name, tmp_path):
    first, second = make_runs([[1, 2]] * 11, [[3, 4]] * 11), make_runs([[5, 6]], [[7, 8]])
    calispan.merge(first, name, append=True)
    before = snapshot(tmp_path)
    with refused("exists. Use append=True"):
        calispan.merge(second, name)
    with refused("not of the same model"):
        calispan.merge(make_runs([[1, 2, 3]], [[1, 2, 3]]), name, append=True)
    assert snapshot(tmp_path) == before
    calispan.merge(second, name, append=True)
    assert PARSERS[name](name) == entries(first) + entries(second)
    calispan.merge(second, name, overwrite=True)
    assert PARSERS[name](name) == entries(second)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("other", PARSERS)
def test_any_format_converts_to_any_other(name, other, cnn, calib):
    runs = calispan.record(calib, cnn, name)
    calispan.merge([name, name], f"twice_{other}")
    assert PARSERS[other](f"twice_{other}") == entries(runs) * 2
    assert calispan.inspect(f"twice_{other}")["runs"] == 74


def test_equal_runs_give_equal_bytes(name, cnn, calib):
    for folder in map(Path, "ab"):
        folder.mkdir()
        calispan.record(calib, cnn, folder / name)
    assert snapshot("a") == snapshot("b")


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_truncated_result_is_refused_and_left_alone(name, kept, cnn, calib, tmp_path):
    calispan.record(calib, cnn, name)
    victim = Path(name, "min/c/0/0") if Path(name).is_dir() else Path(name)
    victim.write_bytes(victim.read_bytes()[: int(victim.stat().st_size * kept)])
    before = snapshot(tmp_path)
    with refused(name):
        calispan.read_runs(name).minima.sum()
    with refused(name):
        calispan.record(calib, cnn, name, append=True)
    assert snapshot(tmp_path) == before
