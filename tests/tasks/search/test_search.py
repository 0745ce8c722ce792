"""The searches, on an evaluator whose noise is a plain sum, and that counts its builds."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import PartScore, Scores
from calispan.tasks.graph import Graph, Kind, Operator, Scope
from calispan.tasks.graph.costs import Costs
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.search import tuning
from calispan.tasks.search.acceptance import NoWorkingModelError
from calispan.tasks.search.evaluator import Trial, score_one
from calispan.tasks.search.repair import Trying, confirmed, unruined
from calispan.tasks.steps.protocol import Evidence
from calispan.tasks.targets import TARGETS
from calispan.tasks.targets.recipe import Decision, Recipe

PROCESSOR = replace(TARGETS[0], scheme=TARGETS[0].schemes[0])


@dataclass
class Fake:
    """A chain of layers. Each adds its noise in int8, a hundredth of that in int16."""

    noises: list
    gain_db: object = lambda steps: 0
    builds_quickly: bool = True
    samples: int = 50
    broken_by: str = ""
    built: set = field(default_factory=set)

    def __post_init__(self):
        self.names = names = [f"l{i}" for i in range(len(self.noises))]
        pairs = zip(["x", *names], names, strict=False)
        operators = tuple(Operator("Gemm", Kind.PRODUCT, (x,), (y,)) for x, y in pairs)
        self.graph = Graph({0: Scope(("x",), (names[-1],), True)}, operators, {}, {}, {})
        self.costs = Costs(dict.fromkeys(names, 1), {})
        self.recipe = Recipe(
            "minmax", PROCESSOR, {}, dict.fromkeys(names, Decision(PROCESSOR.scheme))
        )

    def on_fewer(self, count):
        return self

    def progress(self, activity, total):
        return nullcontext(lambda count: None)

    def keeps_function(self, recipe):
        return self.broken_by not in recipe.steps

    def score(self, *recipes):
        self.built.update(recipe.key for recipe in recipes)
        return list(map(self._trial, recipes))

    def _trial(self, recipe):
        types = [recipe.scheme(name).name for name in self.names]
        noise = 1e-12 + np.dot(self.noises, [{"int8": 1, "int16": 0.01}.get(x, 0) for x in types])
        part = PartScore("y", "whole", noise / 10 ** (self.gain_db(set(recipe.steps)) / 10))
        scores = Scores(part.sqnr_db, 1, 1, ({"output": "y", "sqnr_db": part.sqnr_db},), (part,))
        return Trial(
            recipe, Outcome({x: recipe.scheme(x).name for x in recipe.integer}, {}), scores
        )


def meeting(fake, recipe=None, **goal):
    return confirmed(Trying(Goal(**goal), fake, fake), recipe or fake.recipe)


def raised(trial):
    return {
        x: y.scheme.name for x, y in trial.recipe.operators.items() if y.scheme != PROCESSOR.scheme
    }


def test_a_model_that_meets_the_goal_takes_one_build():
    fake = Fake([1e-4] * 9)
    assert raised(meeting(fake, min_sqnr=25)) == {} and len(fake.built) == 1


@pytest.mark.parametrize("depth", [5, 100, 1000])
@pytest.mark.parametrize("quick", [True, False])
def test_only_the_culprits_are_raised(depth, quick):
    noises = np.full(depth, 1e-3 / depth)
    noises[[1, depth - 2]] = 0.01
    fake = Fake(list(noises), builds_quickly=quick)
    found = meeting(fake, min_sqnr=25)
    assert found.scores.sqnr_db >= 25 and {"l1", f"l{depth - 2}"} <= raised(found).keys()
    assert len(raised(found)) <= (2 if quick else 2 + depth // 10)


@pytest.mark.parametrize("depth", [100, 1000])
@pytest.mark.parametrize(("quick", "most"), [(True, 90), (False, 40)])
def test_the_builds_do_not_grow_with_the_depth(depth, quick, most):
    fake = Fake(
        list(np.random.default_rng(0).uniform(0, 0.02 / depth, depth)), builds_quickly=quick
    )
    found = meeting(fake, min_sqnr=23)
    assert found.scores.sqnr_db >= 23 and len(raised(found)) < 0.55 * depth
    assert len(fake.built) <= most


def test_a_ruined_model_has_its_one_fault_raised():
    fake = Fake([1e-4] * 20 + [3] + [1e-4] * 20)
    found = unruined(Trying(Goal(), fake, fake), score_one(fake, fake.recipe))
    assert raised(found) == {"l20": FLOAT.name}
    assert "when it alone is quantized" in found.recipe.operators["l20"].why


def test_a_floor_that_would_leave_only_floats_is_met_in_int16():
    assert set(raised(meeting(Fake([0.01] * 2), min_sqnr=30)).values()) == {"int16"}
    with pytest.raises(NoWorkingModelError, match=r"no layer is left.*Ask for less"):
        meeting(Fake([0.01] * 2), min_sqnr=50)


def test_integer_hardware_gets_int16_and_never_floats():
    fake = Fake([1e-5, 0.01, 1e-5])
    recipe = replace(fake.recipe, target=replace(PROCESSOR, integer_only=True))
    assert raised(meeting(fake, recipe, min_sqnr=30)) == {"l1": "int16"}


def tuned(fake, monkeypatch):
    """With two steps that change the float model, and one that does not."""

    def step(name, keeps):
        return SimpleNamespace(
            NAME=name, KEEPS_FUNCTION=keeps, propose=lambda _, x: x.with_steps(name)
        )

    monkeypatch.setattr(tuning, "with_ranges", lambda recipe, *_: recipe)
    steps = [step("smoothing", True), step("rotation", True), step("rounding", False)]
    ranges = [SimpleNamespace(method="minmax")]
    search = tuning.Tuning(fake, Evidence(fake.graph, PROCESSOR), Goal(), ranges, steps)
    return tuning.tune(search, fake.recipe.with_steps("selection"), fake.recipe).recipe.steps


def test_each_step_costs_one_build_and_is_kept_if_it_gains(monkeypatch):
    gains = {"selection": 2, "smoothing": 3, "rotation": -1, "rounding": 1}
    fake = Fake([0.01], lambda steps: sum(map(gains.get, steps)), builds_quickly=False)
    assert tuned(fake, monkeypatch) == {"selection": 2, "smoothing": 3, "rounding": 1}
    assert len(fake.built) == 5


def test_a_step_is_judged_again_once_a_later_one_is_kept(monkeypatch):
    def gain_db(steps):
        return len(steps) - 1.2 * ("rotation" in steps and "rounding" not in steps)

    assert "rotation" in tuned(Fake([0.01], gain_db, builds_quickly=False), monkeypatch)


def test_a_step_that_changes_the_function_is_left_out_alone(monkeypatch):
    found = tuned(Fake([0.01], len, broken_by="smoothing"), monkeypatch)
    assert list(found) == ["selection", "rotation", "rounding"]


def test_the_plain_model_wins_if_nothing_beats_it(monkeypatch):
    assert tuned(Fake([0.01], lambda steps: -len(steps)), monkeypatch) == {}
