from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from circle_schema.v0_10 import circle

import calispan
from tests.helpers import random_samples, refused
from tests.model_builder import ModelBuilder

GAMMA, BETA = np.array([1, -2, 3], "f4"), np.array([0.5, 0, -1], "f4")


def run(name, shape, parameters, path, **settings):
    options = getattr(getattr(circle, f"{name}Options"), f"{name}OptionsT")()
    vars(options).update(epsilon=0.01, **settings)
    model = ModelBuilder()
    inputs = [model.input(shape), *map(model.constant, parameters)]
    y = model.op({"InstanceNorm": -2, "RmsNorm": -6}[name], inputs, options=options)
    model.save(path / "m.circle", [model.op("NEG", [y])])
    samples = random_samples(1, shape)
    runs = calispan.record(samples, "m.circle")
    assert [str(tensor.key) for tensor in runs.tensors] == ["input_0", "op_0", "op_1"]
    result = calispan.dump(samples, "m.circle")[1][1]
    assert runs.maxima[0, 1] == pytest.approx(result.max())
    return samples[0], result


@pytest.mark.parametrize(("shape", "axes"), [((2, 4, 5, 3), (1, 2)), ((2, 3, 7), (2,))])
def test_instance_norm(shape, axes, tmp_path):
    x, found = run("InstanceNorm", shape, [GAMMA, BETA], tmp_path, fusedActivationFunction=1)
    gamma, beta = (GAMMA, BETA) if len(shape) == 4 else (GAMMA[:, None], BETA[:, None])
    normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01)
    np.testing.assert_allclose(found, np.maximum(normal * gamma + beta, 0), atol=1e-5)


def test_rms_norm(tmp_path):
    x, found = run("RmsNorm", (2, 5, 3), [GAMMA], tmp_path)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01) * GAMMA
    np.testing.assert_allclose(found, expected, atol=1e-5)


def result_of(code, x, constants, shape, options=None, suffix="circle"):
    """None among the constants is an input that is left out."""
    model = ModelBuilder()
    given = [-1 if each is None else model.constant(each, each.dtype) for each in constants]
    y = model.op(code, [model.input(x.shape), *given], shape, options)
    return calispan.dump(x[None], model.save(Path(f"m.{suffix}"), [y]))[-1][1]


def rotated(x, sines, cosines):
    first, second = np.split(x, 2, axis=-1)
    return x * cosines + np.concatenate([-second, first], axis=-1) * sines


def test_rope():
    x, (sines, cosines) = random_samples(1, (2, 1, 6)), random_samples(2, (1, 1, 1, 6), seed=1)
    found = result_of(-7, x, [sines, cosines], x.shape, circle.RoPEOptions.RoPEOptionsT())
    np.testing.assert_allclose(found, rotated(x, sines, cosines), atol=1e-6)


@pytest.mark.parametrize("width", [2, 3])
def test_gru(width):
    x, state = random_samples(4, (1, width)), random_samples(1, (2,), seed=1)
    on_x, on_state = random_samples(6, (width,), seed=2), random_samples(6, (2,), seed=3)
    first, second = random_samples(2, (6,), seed=4)
    constants = [on_x, first, on_state, second, state]
    found = result_of(-5, x, constants, (1, 1, 2), circle.GRUOptions.GRUOptionsT())
    for step in x[:, 0]:
        given, own = (
            (on_x @ step + first).reshape(3, 2),
            (on_state @ state.ravel() + second).reshape(3, 2),
        )
        update, reset = 1 / (1 + np.exp(-given[:2] - own[:2]))
        state = update * state + (1 - update) * np.tanh(given[2] + reset * own[2])
    np.testing.assert_allclose(found[0], state, atol=1e-5)


def test_one_step_of_attention():
    x, weights = random_samples(1, (1, 8)), random_samples(4, (8, 8), seed=1) / 3
    (cosines, sines), caches = random_samples(2, (1, 1, 4)), random_samples(2, (1, 3, 2, 4), seed=2)
    mask = np.array([[[0, 0, -1e4]]], "f4")
    constants = [*weights, cosines, sines, mask, *caches, np.array([1], "i8")]
    found = result_of(-9, x, constants, x.shape)
    query, key, value = (weights[:3] @ x[0, 0]).reshape(3, 2, 4)
    caches[:, 0, 1] = rotated(key, sines[0], cosines[0]), value
    scores = np.exp(
        np.einsum("hw,lhw->hl", rotated(query, sines[0], cosines[0]), caches[0, 0]) / 2 + mask[0]
    )
    mixed = np.einsum("hl,lhw->hw", scores / scores.sum(axis=1, keepdims=True), caches[1, 0])
    np.testing.assert_allclose(found[0, 0], weights[3] @ mixed.ravel(), atol=1e-5)


def test_a_convolution_with_no_bias_and_a_fused_tanh():
    x, weights = random_samples(1, (2, 2, 3)), random_samples(4, (1, 1, 3))
    options = schema.Conv2DOptionsT(0, 1, 1, schema.ActivationFunctionType.TANH)
    found = result_of("CONV_2D", x, [weights, None], (1, 2, 2, 4), options)
    np.testing.assert_allclose(found, np.tanh(x @ weights[:, 0, 0].T), atol=1e-5)
    with refused("a fused TANH, which LiteRT drops from CONV_2D"):
        result_of("CONV_2D", x, [weights, None], (1, 2, 2, 4), options, "tflite")


def test_broadcast_to_has_another_version_in_circle():
    x = random_samples(1, (3,))
    assert (result_of("BROADCAST_TO", x, [np.array([2, 3], "i4")], (2, 3)) == x).all()


@pytest.mark.parametrize(("code", "name"), [(-3, "BCQ_FULLY_CONNECTED"), (-8, "RUN_MODEL")])
def test_an_operator_with_no_float_meaning_is_refused_by_name(code, name):
    with refused(name):
        result_of(code, random_samples(1, (3,)), [], (1, 3))
