"""What every target's table must allow, through the writer of each format that it names."""

import numpy as np
import pytest

from calispan.tasks.schemes.scheme import (
    FLOAT,
    INT8,
    INT16,
    ONES_UINT8,
    UINT8,
    WEIGHTS_7,
    WEIGHTS_8,
)
from calispan.tasks.targets import TARGETS
from calispan.tasks.targets.recipe import Decision
from tests.deployed import constants
from tests.helpers import random_samples
from tests.networks import ConvNet, Net
from tests.stepping import Steps

ROWS = [
    pytest.param(
        x, x.format, scheme, id=f"{x.name}-{x.format}-w{scheme.weights.bits}-{scheme.name}"
    )
    for x in TARGETS
    for scheme in x.schemes
    if not x.lacks("FULLY_CONNECTED", scheme)
]


class Built(Steps):
    """Without a run of the model, since tests.deployed cannot open a .circle."""

    def __init__(self, target, suffix, scheme, monkeypatch, **overrides):
        monkeypatch.setattr("tests.stepping.infer", lambda *_: None)
        net = Net(f".{suffix}")
        net.dense(net.op("Relu", [net.dense("x", "a")], "r"), "y", 8)
        choice = {"name": target.name, "dtype": scheme.dtype, "weight_bits": scheme.weights.bits}
        super().__init__(net.save("y"), random_samples(8, (1, 16)), **choice, **overrides)


@pytest.mark.parametrize(("target", "suffix", "scheme"), ROWS)
def test_each_scheme_is_written_with_the_integers_that_a_step_gave(
    target, suffix, scheme, monkeypatch
):
    case = Built(target, suffix, scheme, monkeypatch)
    recipe = case.stepped("rounding")
    (built,) = case.builder.build([recipe])
    assert recipe.target.scheme == scheme
    assert {built.outcome.integer[name] for name in "ay"} == {scheme.name}
    case.model.write_bytes(built.files.content)
    given = case.builder.edits(recipe).layers["y"].quantized.integers
    assert any(
        np.array_equal(given, x) for stored in constants(case.model) for x in (stored, stored.T)
    )
    assert scheme.weights.limits[0] <= given.min() < given.max() <= scheme.weights.limits[1]


@pytest.mark.parametrize(("target", "suffix", "scheme"), ROWS)
def test_each_fallback_can_be_written(target, suffix, scheme, monkeypatch):
    case = Built(target, suffix, scheme, monkeypatch)
    for to in case.recipe.target.fallbacks:
        (built,) = case.builder.build([case.recipe.deciding(Decision(to), ["y"])])
        assert built.outcome.integer.get("y", FLOAT.name) == to.name


@pytest.mark.parametrize("integer_only", [False, True])
@pytest.mark.parametrize("attention", [False, True])
def test_the_target_knows_which_results_the_writer_rounds(net, attention, integer_only):
    if attention:
        model = net.save(
            net.dense(net.op("Tanh", [net.dense("x", "a")], "r"), "y"), net.attention("a", "s")
        )
        samples = random_samples(8, (1, 16))
    else:
        net = ConvNet(net.suffix)
        model = net.save(net.conv(net.op("Add", [net.conv("x", "a"), "a"], "r"), "y"))
        samples = net.laid_out(random_samples(8, (1, 6, 6, 4)))
    case = Steps(model, samples, integer_only=integer_only)
    (built,) = case.builder.build([case.recipe])
    assert ("a" in built.outcome.grids) == ("a" in case.evidence.rounded)


@pytest.mark.parametrize("own", [INT8, UINT8, INT16, WEIGHTS_7, WEIGHTS_8, ONES_UINT8], ids=repr)
def test_a_formats_noise_is_what_its_rounding_adds(own):
    values = np.random.default_rng(0).uniform(-1, 3, 100_000)
    _, scale, zero = own.grid(-1, 3)
    error = (own.quantize(values, scale, zero).astype(float) - zero) * scale - values
    assert np.mean(error**2) == pytest.approx(own.noise(-1, 3), rel=0.03)
    assert own.quantize(np.array([-1e9, 1e9]), scale, zero).tolist() == list(own.limits)
