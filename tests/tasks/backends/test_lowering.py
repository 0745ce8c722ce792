import numpy as np
import pytest
from circle_schema.v0_10 import circle

import calispan
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder

GAMMA, BETA = np.array([1, -2, 3], "f4"), np.array([0.5, 0, -1], "f4")


def run(name, shape, parameters, path, **settings):
    options = getattr(getattr(circle, f"{name}Options"), f"{name}OptionsT")()
    vars(options).update(epsilon=0.01, **settings)
    model = ModelBuilder()
    inputs = [model.input(shape), *map(model.constant, parameters)]
    y = model.op({"InstanceNorm": -2, "RmsNorm": -6}[name], inputs, options=options)
    tag = getattr(circle.BuiltinOptions.BuiltinOptions, f"{name}Options")
    model.graph.operators[0].builtinOptionsType = tag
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
