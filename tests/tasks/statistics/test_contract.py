"""What every statistic must do."""

import json
import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import calispan
from calispan.pipeline.execution import graph
from calispan.tasks.statistics import ALWAYS, OPTIONAL, flag_for
from tests import models
from tests.helpers import FLT_MAX, refused, snapshot, warned, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
COUNT = 20


@pytest.fixture(params=[*ALWAYS, *OPTIONAL])
def name(request):
    return request.param


@pytest.fixture(params=["m.tflite", "m.onnx", None])
def record(request, name):
    """Records samples whose lengths vary, whose scales lie far apart and which hold odd values."""
    random = np.random.default_rng(0)
    samples = [
        (random.normal(size=(1, 2 + i % 3, 4)) * 10.0 ** random.integers(-9, 9)).astype("f4")
        for i in range(COUNT)
    ]
    samples[3][0, 0, :3] = np.nan, np.inf, -FLT_MAX
    data, path = write_dataset("x.h5", samples), request.param
    model = path and models.chain(Path(path), ["NEG", "ABS"], (1, None, 4))

    def run(rows=range(COUNT), outputs=(), **options):
        dataset = calispan.open_dataset(data, model, exclude=set(range(COUNT)) - set(rows))
        options = {"scheduler": "sync", **({name: True} if name in OPTIONAL else {}), **options}
        return calispan.record(dataset, model, outputs, **options)

    return run


def as_bytes(runs, name):
    variables = runs.statistics[name].variables(runs.tensors)
    assert any(variable.values.size for variable in variables.values())
    return {
        key: (values.shape, values.tolist() if values.dtype == object else values.tobytes())
        for key, (_, values, _) in variables.items()
    }


@pytest.mark.thorough(but="None")
def test_merging_in_any_grouping_gives_the_same_bytes(name, record):
    expected, singles = as_bytes(record(), name), [record([row]) for row in range(COUNT)]

    @settings(max_examples=15)
    @given(st.data())
    def check(data):
        parts = singles
        while len(parts) > 1:
            start = data.draw(st.integers(0, len(parts) - 2))
            stop = data.draw(st.integers(start + 2, len(parts)))
            parts = [*parts[:start], calispan.merge(parts[start:stop]), *parts[stop:]]
        assert as_bytes(parts[0], name) == expected

    check()


@pytest.mark.thorough(but="tflite")
def test_the_store_is_the_same_on_any_schedule(record, request):
    record(outputs="whole.zarr", chunk_size=COUNT)
    record(outputs="threads.zarr", chunk_size=1, scheduler="threads", workers=3)
    # Processes are slow to start, and what they send back does not depend on the model.
    other = "processes" if "onnx" in request.node.name else "sync"
    record(outputs="processes.zarr", chunk_size=3, scheduler=other, workers=2)
    calispan.merge(record(chunk_size=1), "memory.zarr")
    for other in ("threads", "processes", "memory"):
        assert snapshot(f"{other}.zarr") == snapshot("whole.zarr")


@pytest.mark.thorough(but="onnx")
def test_it_is_stored_whole_and_xarray_opens_it(name, record):
    runs = record(outputs="runs.zarr")
    stored = calispan.read_runs("runs.zarr")
    assert as_bytes(pickle.loads(pickle.dumps(stored)), name) == as_bytes(runs, name)
    assert stored.to_xarray().compute().equals(runs.to_xarray())
    opened = xarray.open_zarr("runs.zarr", consolidated=False)
    for key, (dimensions, values, _) in runs.statistics[name].variables(runs.tensors).items():
        assert opened[key].dims == dimensions
        np.testing.assert_array_equal(opened[key], values)


@pytest.mark.thorough(but="None")
def test_appending_gives_the_store_of_one_job(record):
    record(outputs="whole.zarr")
    for rows in pairwise([0, 1, 7, COUNT]):
        record(range(*rows), "grown.zarr", append=True)
    stores = [snapshot(name) for name in ("grown.zarr", "whole.zarr")]
    roots = [json.loads(files.pop("zarr.json"))["attributes"] for files in stores]
    assert [len(root.pop("recordings")) for root in roots] == [3, 1]
    assert (stores[0], roots[0]) == (stores[1], roots[1])


@pytest.mark.thorough(but="tflite")
def test_an_interrupted_job_resumes_to_the_same_store(record, monkeypatch):
    record(outputs="whole.zarr")
    calls, original = [], graph._work

    def work(*arguments):
        calls.append(len(arguments[-1]))
        if len(calls) == 19:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(graph, "_work", work)
    with pytest.raises(KeyboardInterrupt):
        record(outputs="resumed.zarr", chunk_size=1)
    record(outputs="resumed.zarr", chunk_size=7)
    assert sum(calls[19:]) == 2
    assert snapshot("resumed.zarr") == snapshot("whole.zarr")


def test_choosing_tensors_and_merging_commute(name, record):
    halves, last = [record(range(7)), record(range(7, COUNT))], record().tensors[-1].label
    chosen = calispan.merge([half.select(last) for half in halves])
    assert as_bytes(chosen, name) == as_bytes(calispan.merge(halves).select(last), name)


@pytest.mark.parametrize("optional", OPTIONAL)
def test_an_optional_one_covers_all_runs_or_none(optional, calib, cli):
    flag = flag_for(optional)
    cli("record", calib, flag, "-o", "with.zarr")
    cli("record", calib, "-o", "without.zarr")
    assert [calispan.inspect(f"{x}.zarr")[optional] for x in ("with", "without")] == [True, False]
    assert "Add -o" in cli("record", calib, flag, "-o", "x.bin", status=2).err
    with refused(f"Record with {optional}=True"):
        calispan.record(calib, None, "with.zarr", append=True)
    with refused(f"Record without {optional}=True"):
        calispan.record(calib, None, "without.zarr", append=True, **{optional: True})
    with warned("without.zarr had none"):
        assert optional not in calispan.merge(["with.zarr", "without.zarr"]).statistics
    assert optional not in calispan.read_runs("with.zarr").select(runs=[3]).statistics
