"""What is worked out from other tensors is what reading the tensor itself would give."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.tasks.backends import open_session, with_content
from calispan.tasks.backends.protocol import Probes
from tests.helpers import FLT_MAX, random_samples
from tests.model_builder import ModelBuilder
from tests.models import onnx_cnn, onnx_model
from tests.networks import Net

pytestmark = pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")


def random_network(suffix, random):
    """Also gives a function from the input to every tensor."""
    net, steps = Net(suffix, width=300), {}
    for name in "abcdefghi":
        kind = random.choice(["Relu", "Relu", "Mul", "Concat"])
        x, y = map(str, random.choice(list(net.widths), 2))
        if kind == "Concat":
            net.concat([x, y], name)
            steps[name] = lambda found, x=x, y=y: np.hstack([found[x], found[y]])
        elif kind == "Mul":
            net.op(kind, [x, -0.5], name)
            steps[name] = lambda found, x=x: found[x] * np.float32(-0.5)
        else:
            net.op(kind, [x], name)
            steps[name] = lambda found, x=x: np.maximum(found[x], 0)

    def tensors(x):
        found = {"x": x}
        for name, step in steps.items():
            found[name] = step(found)
        return found

    return net.save(*steps), tensors


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("seed", range(8))
def test_relus_and_joins_agree_with_numpy_before_at_and_after_a_wild_sample(seed, suffix):
    random = np.random.default_rng(seed)
    model, tensors = random_network(suffix, random)
    samples = random.normal(size=(24, 300)).astype(np.float32)
    samples[3, 7] = (-FLT_MAX, -1e20, 1e20, 3)[seed % 4]
    options = {"histograms": True, "per_channel": seed > 5, "chunk_size": 24}
    runs, wanted = calispan.record(samples[:, None], model, **options), tensors(samples)
    for column, tensor in enumerate(runs.tensors):
        values = np.ma.masked_equal(wanted[tensor.name], -FLT_MAX)
        np.testing.assert_array_equal(runs.minima[:, column], values.min(axis=1))
        np.testing.assert_array_equal(runs.maxima[:, column], values.max(axis=1))
        bins = np.unique((values.compressed() + np.float32(0)).view("u4") >> 16, return_counts=True)
        np.testing.assert_array_equal(runs.histograms.of(column), bins)


def test_a_relu_is_not_read_at_all():
    nodes = [("Sin", ["x"], "a"), ("Relu", ["a"], "b"), ("Neg", ["b"], "y")]
    loaded = with_content(calispan.load_model(onnx_model(Path("m.onnx"), nodes, {"x": (1, 4)}, {})))
    assert open_session(loaded, Probes(reduce=True)).repeats.rectified == {2: 1}


@pytest.mark.parametrize("amount", [0, 1])
def test_a_pad_adds_zero_to_the_range_and_changes_no_bit_after_it(amount):
    model, random = ModelBuilder(), np.random.default_rng(0)
    amounts = model.constant([[0, 0], [0, amount], [amount, 0], [0, 0]], "int32")
    padded = model.op("PAD", [model.input((1, 8, 8, 5)), amounts], (1, 8 + amount, 8 + amount, 5))
    options = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideW=1, strideH=1)
    weights = map(model.constant, (random.normal(size=(4, 3, 3, 5)), np.zeros(4)))
    y = model.op("CONV_2D", [padded, *weights], (1, 6 + amount, 6 + amount, 4), options)
    samples = random.uniform(1, 2, (6, 1, 8, 8, 5)).astype(np.float32)
    samples[1::2] *= -1
    runs = calispan.record(samples, model.save(Path("m.tflite"), [y]))
    flat = np.pad(samples.reshape(6, -1), [(0, 0), (0, amount)])
    np.testing.assert_array_equal(
        [runs.minima[:, 1], runs.maxima[:, 1]], [flat.min(1), flat.max(1)]
    )
    shown = calispan.record(samples, "m.tflite", per_channel=True)
    np.testing.assert_array_equal([runs.minima, runs.maxima], [shown.minima, shown.maxima])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_histograms_change_no_bit_of_the_extremes(dtype):
    model, samples = onnx_cnn(Path("m.onnx"), dtype), random_samples(8, (1, 3, 8, 8)).astype(dtype)
    plain, counted = (calispan.record(samples, model, histograms=x) for x in (False, True))
    np.testing.assert_array_equal([plain.minima, plain.maxima], [counted.minima, counted.maxima])


def test_a_session_with_suspects_gives_a_clean_sample_the_same_bits():
    """ONNX Runtime fuses the transpose into the product, unless it is an output."""
    nodes = [("Sin", ["x"], "a"), ("Transpose", ["a"], "b"), ("MatMul", ["b", "w"], "y")]
    weights = {"w": random_samples(700, (40,))}
    model = calispan.load_model(onnx_model(Path("m.onnx"), nodes, {"x": (700, 3)}, weights))
    every = frozenset(range(len(model.tensors)))
    fast = Probes(every, reduce=True, derived=False)
    sessions = [open_session(with_content(model), x) for x in (fast, fast._replace(suspects=every))]
    for session in sessions:
        session.run(random_samples(1, (700, 3)))
    np.testing.assert_array_equal(*(session.tensor(3) for session in sessions))
    assert "b" not in sessions[1]._copy.outputs
