"""What every Runtime must do."""

from pathlib import Path

import numpy as np
import pytest

import calispan
from calispan.tasks.backends import (
    open_session,
    read_graph,
    with_content,
)
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.inference import probe
from tests import models
from tests.helpers import FLT_MAX, entries, f32, random_samples, warned, write_dataset
from tests.references import one_minmax, parse_ommd


def test_intermediate_tensors_hold_their_own_data(chain):
    samples = random_samples(3, (1, 500))
    runs = calispan.record(
        write_dataset("x.h5", samples), chain(["NEG", "EXP", "SQRT", "NEG"], (1, 500))
    )
    assert [str(t.key) for t in runs.tensors] == ["input_0", "op_0", "op_1", "op_2", "op_3"]
    root = np.sqrt(np.exp(-samples))
    expected = np.stack([samples, -samples, np.exp(-samples), root, -root], axis=1)
    np.testing.assert_allclose(runs.minima, expected.min(axis=(2, 3)), rtol=1e-5)
    np.testing.assert_allclose(runs.maxima, expected.max(axis=(2, 3)), rtol=1e-5)


def test_each_sample_runs_at_its_own_shape(chain):
    samples = f32([range(4)], [range(7)], [range(2)], [range(2)])
    runs = calispan.record(write_dataset("x.h5", samples), chain(shape=(1, None)), chunk_size=4)
    assert runs.minima[:, 1].tolist() == [-3, -6, -1, -1]


@pytest.mark.parametrize("first", [[1, 2], []])
def test_an_empty_activation_is_unobserved(chain, first):
    path = write_dataset("x.h5", f32(first, [], first))
    with warned("No values in input_0.*unobserved"):
        runs = calispan.record(path, chain(shape=(None,)), "runs.bin", chunk_size=3)
    assert runs.observed.tolist() == [[bool(first)] * 2, [False] * 2, [bool(first)] * 2]
    assert parse_ommd(Path("runs.bin").read_bytes())[1] == {}


def test_one_nan_warns_once_with_tensor_and_sample(chain):
    samples = f32(*[[[1, 1, 1]]] * 3, *[[[-1, 0, 1]]] * 2)
    with warned(r"NaN or infinity in op_0 \(t1\), first at sample 3") as caught:
        runs = calispan.record(write_dataset("x.h5", samples), chain(["LOG"], (1, 3)), chunk_size=1)
    assert len(caught) == 1
    assert entries(runs)[3]["op_0"] == (-np.inf, 0)
    assert runs.nonfinite[:, 1].tolist() == [0, 0, 0, 2, 2]


@pytest.mark.parametrize("odd", [np.nan, -FLT_MAX, np.inf])
def test_an_odd_value_at_any_position_gives_the_exact_range(chain, odd):
    samples = random_samples(260, (1, 130))
    samples[range(0, 260, 2), 0, range(130)] = odd
    with warned("first at sample 0"):
        runs = calispan.record(write_dataset("x.h5", samples), chain(shape=(1, 130)))
    assert entries(runs) == [{"input_0": one_minmax(x), "op_0": one_minmax(-x)} for x in samples]


def test_a_sum_that_overflows_changes_nothing(chain):
    runs = calispan.record(write_dataset("x.h5", f32([[2.0**127] * 4])), chain())
    assert entries(runs)[0]["op_0"] == (-(2.0**127), -(2.0**127))


def test_sessions_are_built_once_per_worker(chain, monkeypatch):
    built = []
    real = probe.open_session
    monkeypatch.setattr(probe, "open_session", lambda *a: built.append(a) or real(*a))
    model = chain()
    calispan.record(write_dataset("x.h5", f32([[1, 2, 3, 4]]) * 20), model, workers=1, chunk_size=2)
    assert len(built) == 1
    with warned("-FLT_MAX"):
        masked = write_dataset("x.h5", f32([[-FLT_MAX, 2, 3, 4]]) * 20)
        calispan.record(masked, model, workers=1, chunk_size=2)
    assert len(built) == 3


def test_a_mask_is_ignored_and_other_huge_values_are_flagged(chain):
    model = chain(["ABS"])
    with warned("-FLT_MAX"):
        runs = calispan.record(np.array([[0, -FLT_MAX, 1, 2]], "f4"), model)
    assert calispan.estimate_ranges(runs)["t0"] == (0, 2)
    runs = calispan.record(np.array([[0, -1e9, 1, 2]], "f4"), model)
    assert calispan.estimate_ranges(runs).flags[0] == "absurdly wide"


def test_any_scheduler_gives_the_same_bytes(chain):
    samples, model = random_samples(37, (1, 4)), chain(["EXP", "SQRT"])
    calispan.record(samples, model, "a.bin", scheduler="sync", chunk_size=37)
    calispan.record(samples, model, "b.bin", scheduler="processes", chunk_size=5, workers=2)
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes()


@pytest.mark.parametrize("reduce", [False, True])
def test_exposed_tensors_have_their_own_shapes(network, reduce):
    graph, tensors = read_graph(network), network.model.tensors
    session = open_session(network, Probes(frozenset(range(len(tensors))), reduce))
    session.run(random_samples(1, network.model.inputs[0].shape))
    shapes = [session.tensor(column).shape for column in range(len(tensors))]
    assert shapes == [graph.type_of(tensor.name).shape for tensor in tensors]


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize(("size", "stride"), [(99_999, 1), (250_000, 13)])
def test_a_thin_probe_gives_evenly_spread_values(opset, size, stride):
    path = models.onnx_model(
        Path("m.onnx"), [("Neg", ["x"], "y")], {"x": (1, None)}, {}, opset=opset
    )
    session = open_session(
        with_content(calispan.load_model(path)), Probes(frozenset({0, 1}), thin=True)
    )
    session.run([values := np.arange(size, dtype="f4")[None]])
    np.testing.assert_array_equal(session.tensor(0), values[0, ::stride])
    np.testing.assert_array_equal(session.tensor(1), -values[0, ::stride])
    np.testing.assert_array_equal(session.outputs()[0], -values)
