"""Skipped reductions and guards change no result, wherever a special value arises."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import calispan
from tests.helpers import FLT_MAX
from tests.model_builder import ModelBuilder

pytestmark = pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
WIDTH = 40
SPECIAL = [np.nan, np.inf, -np.inf, -FLT_MAX, 3e38, -3e38, 1e20, 0]
OPERATORS = {
    "Add": ("ADD", np.add),
    "Sub": ("SUB", np.subtract),
    "Mul": ("MUL", np.multiply),
    "Div": ("DIV", np.divide),
}


def random_chain(random):
    """Each step is an operator, and its other input: an earlier tensor's number, or a constant."""
    for made in range(1, 9):
        weights = random.normal(size=(1, WIDTH)).astype(np.float32)
        weights[0, random.integers(WIDTH)] = random.choice([1, 1, 1, *SPECIAL])
        number = np.float32(random.choice([-2, 0.5, 4, 0, 2.0**35]))
        yield (
            random.choice(list(OPERATORS)),
            [int(random.integers(made)), weights, number][random.integers(3)],
        )


def save(path, chain):
    if path.suffix == ".tflite":
        model = ModelBuilder()
        made = [model.input((1, WIDTH))]
        for op, other in chain:
            given = made[other] if isinstance(other, int) else model.constant(other)
            made.append(model.op(OPERATORS[op][0], [made[-1], given]))
        return model.save(path, made[-1:])
    nodes, constants = [], []
    for n, (op, other) in enumerate(chain):
        if not isinstance(other, int):
            constants.append(numpy_helper.from_array(np.asarray(other), f"c{n}"))
        nodes.append(
            helper.make_node(
                op, [f"t{n}", f"t{other}" if isinstance(other, int) else f"c{n}"], [f"t{n + 1}"]
            )
        )
    ends = (
        [helper.make_tensor_value_info(f"t{n}", TensorProto.FLOAT, (1, WIDTH))]
        for n in (0, len(chain))
    )
    graph = helper.make_graph(nodes, "chain", *ends, constants)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


@pytest.mark.parametrize("seed", range(20))
def test_onnx_agrees_with_numpy(seed):
    chain, samples = case(seed)
    runs = calispan.record(samples, save(Path("m.onnx"), chain), histograms=True)
    values = [samples[:, 0]]
    with np.errstate(all="ignore"):
        for op, other in chain:
            values.append(
                OPERATORS[op][1](values[-1], values[other] if isinstance(other, int) else other)
            )
    values = np.stack(values, axis=1)
    counted = np.where(values == -FLT_MAX, np.nan, values)
    for found in (runs, calispan.record(samples, "m.onnx")):
        np.testing.assert_array_equal(found.minima, np.fmin.reduce(counted, axis=2))
        np.testing.assert_array_equal(found.maxima, np.fmax.reduce(counted, axis=2))
        np.testing.assert_array_equal(found.nonfinite, (~np.isfinite(values)).sum(axis=2))
    totals = runs.to_xarray()["histogram"].sum("bin")
    np.testing.assert_array_equal(totals, np.isfinite(counted).sum(axis=(0, 2)))


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("seed", range(10))
def test_a_sample_gives_the_same_bits_alone_as_after_others(seed, suffix):
    chain, samples = case(seed)
    model = save(Path(f"m{suffix}"), chain)
    together = calispan.record(samples, model, chunk_size=len(samples), scheduler="sync")
    for row in range(len(samples)):
        alone = calispan.record(samples[row : row + 1], model, scheduler="sync")
        for name in ("min", "max", "nonfinite", "masked"):
            np.testing.assert_array_equal(alone.arrays[name][0], together.arrays[name][row])


def case(seed):
    random = np.random.default_rng(seed)
    samples = random.normal(size=(8, 1, WIDTH)).astype(np.float32)
    for row in range(1, 8, 2):
        samples[row, 0, random.integers(WIDTH)] = random.choice(SPECIAL)
    return list(random_chain(random)), samples


def test_weights_that_are_read_once_still_count_for_every_sample():
    model, weights = ModelBuilder(), np.linspace(-1, 2, WIDTH).astype(np.float16)
    unpacked = model.op("DEQUANTIZE", [model.constant(weights[None], "float16")])
    model.save(Path("m.tflite"), [model.op("ADD", [model.input((1, WIDTH)), unpacked])])
    samples = np.ones((7, 1, WIDTH), np.float32)
    table = calispan.record(
        samples, "m.tflite", histograms=True, per_channel=True, chunk_size=3
    ).to_xarray()
    assert table["histogram"].sum("bin").values.tolist() == [7 * WIDTH] * 3
    assert set(table["channel_count"].values) == {7}
    np.testing.assert_array_equal(table["channel_mean"][WIDTH : 2 * WIDTH], weights)
