"""Each step by itself, in both formats, judged by the runtimes and NumPy."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.steps import STEPS
from calispan.tasks.targets.recipe import Decision
from tests.deployed import infer, sqnr
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder
from tests.networks import ConvNet, Net, with_outliers
from tests.stepping import Steps
from tests.tasks.steps import clipping

UNEVEN = [1, 0.3, 0.03, 0.01]


@pytest.fixture
def convnet(net):
    return ConvNet(net.suffix)


@pytest.fixture
def images(convnet):
    return convnet.laid_out(random_samples(64, (1, 6, 6, 4)))


def test_selection_takes_only_the_layers_of_a_transformer(net, samples):
    net.op("Softmax", [net.op("Add", [net.dense("x", "a"), "x"], "sum")], "soft")
    model = net.save(net.dense("soft", "y"), net.attention("a", "score"))
    assert Steps(model, samples).recipe.integer == {"a", "y"}


def test_selection_keeps_integers_from_one_convolution_to_the_next(convnet, images):
    convnet.op("Relu", [convnet.conv("x", "a")], "relu")
    convnet.op("Add", [convnet.conv("relu", "b"), "relu"], "sum")
    steps = Steps(convnet.save(convnet.conv("sum", "y")), images)
    assert steps.recipe.integer == {"a", "relu", "b", "sum", "y"}
    assert steps.recipe.ranges["a"] == steps.recipe.ranges["relu"]
    assert steps.sqnr() > 25


def test_a_range_is_not_cut_at_zero_if_more_than_a_relu_reads_it(convnet, images):
    convnet.op("Add", [convnet.op("Relu", [convnet.conv("x", "a")], "relu"), "a"], "sum")
    assert Steps(convnet.save(convnet.conv("sum", "y")), images).recipe.ranges["a"][0] < -1


def test_smoothing_keeps_the_function_and_evens_the_channels_out(net, samples):
    steps = Steps(with_outliers(net), samples)
    assert sqnr(steps.wanted, steps.float_outputs("smoothing")) > 90
    edit = steps.float_edits("smoothing").inputs["far"]
    far = samples * (np.eye(16)[1] * 20 + 1) + np.eye(16)[0] * 50
    reach = abs(far * edit.scale + edit.offset).max(axis=(0, 1))
    assert reach.max() < 3 * np.median(reach)
    assert steps.sqnr("smoothing") > steps.sqnr("bias correction") + 6


def test_smoothing_leaves_even_channels_and_a_range_that_the_user_set(net, samples):
    assert Steps(with_outliers(net), samples, pinned=["far"]).stepped("smoothing") is None
    even = np.random.default_rng(0).uniform(-1, 1, samples.shape).astype("f4")
    model = net.save(net.dense("x", "z"), "score")
    assert "x/smoothed" not in Steps(model, even).stepped("smoothing").ranges


@pytest.mark.parametrize("seed", range(3))
def test_a_shift_leaves_a_channel_with_rare_spikes_on_the_grid(net, samples, seed):
    """At rest it is zero. Half a step off, it would add the same error to every output."""
    samples[:, 0, 3] = 0
    samples[:, 0, 4] += 300
    samples[1::100, 0, 3] = 50 + 7 * seed
    net.dense(net.op("Mul", ["x", np.ones(16)], "given"), "y", input_gain=np.eye(16)[3] * 5 + 1)
    steps = Steps(net.save("y", net.attention("x", "score")), samples)
    recipe = steps.stepped("smoothing")
    edit, (low, high) = (
        steps.builder.float_edits(recipe).inputs["given"],
        recipe.ranges["given/smoothed"],
    )
    mean = steps.evidence.channels("given", -1).means[3]
    place = (mean * edit.scale[3] + edit.offset[3]) / ((high - low) / 255)
    assert abs(place) > 10 and place == pytest.approx(round(place), abs=0.01)


@pytest.mark.parametrize("size", [16, 8])
def test_a_pool_over_the_whole_image_gets_a_scale_of_its_own(size):
    """Its averages are a sixteenth as wide as its input, whose scale LiteRT's pool would keep."""
    builder, samples = ModelBuilder(), random_samples(64, (1, 16, 16, 4))
    options = schema.Pool2DOptionsT(schema.Padding.VALID, size, size, size, size)
    shape = (1, 16 // size, 16 // size, 4)
    pooled = builder.op("AVERAGE_POOL_2D", [builder.input((1, 16, 16, 4))], shape, options)
    made = builder.conv(pooled, np.eye(4).reshape(4, 1, 1, 4), np.zeros(4))
    steps = Steps(builder.save(Path("m.tflite"), [made]), samples)
    gain = steps.sqnr()
    steps.recipe = steps.plain
    assert gain > steps.sqnr() + 10 if size == 16 else gain == steps.sqnr()


def test_a_quiet_channel_keeps_room_to_wake(net, samples):
    steps = Steps(with_outliers(net), samples * np.float32(1 - 0.99 * np.eye(16)[5]))
    steps.samples, steps.wanted = samples, infer(steps.model, samples)
    assert steps.sqnr("smoothing") > 25


@pytest.mark.parametrize("depthwise", [False, True])
def test_equalising_keeps_the_function_through_a_relu_and_a_sum(convnet, images, depthwise):
    convnet.op("Relu", [convnet.conv("x", "a", gain=UNEVEN)], "relu")
    convnet.op("Add", [convnet.conv("x", "b", gain=UNEVEN), "relu"], "sum")
    gain = np.reciprocal(UNEVEN) if depthwise else 1
    steps = Steps(convnet.save(convnet.conv("sum", "y", gain=gain, depthwise=depthwise)), images)
    assert steps.float_edits("equalising").rescaled == {
        "a",
        "relu",
        "b",
        "sum",
    }
    assert sqnr(steps.wanted, steps.float_outputs("equalising")) > 90
    assert steps.sqnr("equalising") > steps.sqnr() + (10 if depthwise else -1)


@pytest.mark.parametrize("between", ["Relu6", "Sigmoid", "output"])
def test_equalising_does_not_cross_what_a_factor_would_change(convnet, images, between):
    convnet.conv("x", "a", gain=np.multiply(UNEVEN, 5))
    convnet.conv(convnet.op("Relu" if between == "output" else between, ["a"], "b"), "y")
    steps = Steps(convnet.save("y", *(["b"] if between == "output" else [])), images)
    assert steps.stepped("equalising") is None


def test_equalising_does_not_widen_what_barely_rises_above_a_relu(net, samples):
    net.dense("x", "a", 4, gain=[1, 1, 0.02, 1], bias=[0, 0, 0.02, -2])
    model = net.save(net.dense(net.op("Relu", ["a"], "relu"), "y", input_gain=[1, 1, 50, 1]))
    steps = Steps(model, samples, integer_only=True)
    factors = steps.float_edits("equalising").layers["a"].weights.outputs
    assert factors[2] > 2 and factors[3] == 1


def test_bias_correction_takes_out_the_mean_error(net, samples):
    """The layer's large inputs cancel, but for the error of its rounded weights."""
    gain = np.tile([1, -1], 8)
    net.dense(
        "x",
        "y",
        8,
        weights=np.repeat(net.random.normal(size=(8, 8)), 2, axis=1) * gain
        + net.random.normal(0, 0.01, (8, 16)),
    )
    steps = Steps(net.save("y"), samples + np.float32(30))
    before, after = (
        abs((steps.outputs(*x) - steps.wanted).mean(axis=0)).mean()
        for x in ((), ["bias correction"])
    )
    assert after < before / 4


def test_rounding_gains_where_inputs_are_correlated(net):
    """Each row has one large weight, on an idle input, so the others get few steps."""
    random = np.random.default_rng(0)
    samples = (random.normal(size=(200, 1, 2)) @ random.normal(size=(2, 16))).astype("f4")
    samples[..., 0] = 0
    weights = random.normal(size=(8, 16)) + np.eye(16)[0] * 60
    steps = Steps(net.save(net.dense("x", "y", 8, weights=weights)), samples)
    assert steps.sqnr("rounding") > steps.sqnr("bias correction") + 5


def test_rounding_a_convolution_gains_on_smooth_images(convnet):
    """One large weight on an idle channel leaves the others few steps."""
    images = random_samples(64, (1, 1, 1, 4)) * np.float32([0, 1, 1, 1]) + np.zeros(
        (1, 6, 6, 1), "f4"
    )
    model = convnet.save(convnet.conv("x", "y", input_gain=[40, 1, 1, 1]))
    steps = Steps(model, convnet.laid_out(images))
    assert steps.sqnr("rounding") > steps.sqnr("bias correction") + 1.5


def test_a_layer_that_is_kept_in_float_keeps_its_weights(net, samples):
    steps = Steps(net.save(net.dense(net.dense("x", "a"), "y")), samples)
    kept = steps.stepped("rounding").deciding(Decision(FLOAT), ["a"])
    assert list(steps.builder.edits(kept).layers) == ["y"]


def test_a_new_step_is_one_module_and_one_line(net, samples, monkeypatch):
    samples[..., 0] *= 1e-3
    weights = net.random.normal(size=(8, 16)) + np.eye(16)[0] * 60
    model = net.save(net.dense("x", "y", 8, weights=weights))
    calispan.quantize(samples, model, before := f"before{net.suffix}")

    for module in ("tasks.steps", "pipeline.quantizing.given_recipe", "pipeline.quantizing.flow"):
        monkeypatch.setattr(f"calispan.{module}.STEPS", (*STEPS[:-1], clipping, STEPS[-1]))
    found = calispan.quantize(samples, model, after := f"after{net.suffix}", save_recipe="r.json")
    calispan.quantize(samples, model, again := f"again{net.suffix}", recipe="r.json")
    wanted = infer(model, samples)
    assert (
        "weight clipping" in found.method and Path(again).read_bytes() == Path(after).read_bytes()
    )
    assert sqnr(wanted, infer(after, samples)) > sqnr(wanted, infer(before, samples)) + 1.5


def test_smoothing_for_int16_spends_its_gain_on_the_weights(samples):
    """Its activations are all but exact, so the input with the large weights is scaled up."""
    net = Net(".onnx")
    weights = net.random.normal(size=(8, 16)) * (1 + 50 * np.eye(16)[0])
    model = net.save(net.dense("x", "y", 8, weights=weights))
    samples[..., 0] /= 50
    samples[..., 1] *= 50
    narrow, wide = (Steps(model, samples, dtype=x) for x in ("int8", "int16"))
    assert wide.sqnr("smoothing") > wide.sqnr("bias correction") + 10
    assert wide.sqnr("smoothing") > narrow.sqnr("smoothing") + 6
