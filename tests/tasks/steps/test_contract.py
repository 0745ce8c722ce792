"""What every step must do."""

from dataclasses import replace

import numpy as np
import pytest

from calispan.tasks.core.runs import Runs
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.statistics import ALWAYS, statistic_named
from calispan.tasks.steps import STEPS, changes_for
from calispan.tasks.steps.protocol import Evidence
from calispan.tasks.targets.recipe import Decision
from tests.deployed import sqnr
from tests.helpers import random_samples
from tests.networks import ConvNet, Net
from tests.stepping import Steps

UNEVEN = [1, 0.3, 0.03, 0.01]


def transformer(suffix):
    net, random = Net(suffix, 32), np.random.default_rng(0)
    net.dense(net.op("Add", ["x", np.eye(32)[0] * 50], "far"), "y", 800)
    spikes = np.eye(32)[random.integers(32, size=(48, 1))] * 30
    samples = random_samples(48, (1, 32)) + spikes.astype("f4")
    return Steps(net.save("y", net.attention("x", "score")), samples, io="float32")


def convolutions(suffix):
    net = ConvNet(suffix)
    net.conv(
        net.op("Relu", [net.conv("x", "a", gain=UNEVEN)], "relu"),
        "y",
        input_gain=np.reciprocal(UNEVEN),
    )
    return Steps(net.save("y"), net.laid_out(random_samples(48, (1, 6, 6, 4))))


@pytest.fixture(params=STEPS[1:], ids=lambda step: step.NAME)
def step(request):
    return request.param


@pytest.fixture
def case(step, net):
    """A model that the step has something to do in."""
    cases = (build(net.suffix) for build in (convolutions, transformer))
    return next(each for each in cases if each.stepped(step.NAME))


def test_names_differ_and_statistics_exist():
    assert len({step.NAME for step in STEPS}) == len(STEPS)
    assert all(statistic_named(name) for step in STEPS for name in step.NEEDS)


def test_a_step_changes_the_model_and_keeps_it_working(step, case):
    before, proposed = case.recipe.key, case.stepped(step.NAME)
    assert step.NAME in proposed.steps and proposed.key != before == replace(case.recipe).key
    assert not np.array_equal(case.outputs(step.NAME), case.outputs())
    assert case.sqnr(step.NAME) > case.sqnr() - 3
    assert bool(case.float_edits(step.NAME).layers) == step.KEEPS_FUNCTION
    assert sqnr(case.wanted, case.float_outputs(step.NAME)) > 90


def test_a_step_needs_only_what_it_names(step, case):
    runs: Runs = case.evidence.runs
    named = {name: runs.statistics[name] for name in (*ALWAYS, *step.NEEDS)}
    evidence = Evidence(case.evidence.graph, case.evidence.target, replace(runs, statistics=named))
    proposed = step.propose(evidence, case.recipe)
    assert proposed.ranges == case.stepped(step.NAME).ranges
    assert not any(changes_for(proposed, evidence).weights) or "gram" in step.NEEDS


def test_no_layer_that_stays_in_float_gets_integers(step, case):
    recipe = case.stepped(step.NAME).deciding(Decision(FLOAT), ["y"])
    edit = case.builder.edits(recipe).layers.get("y")
    assert not edit or edit.quantized is None
