"""Where no sample can be held out, each is scored with the ranges of the others."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calispan.pipeline.quantizing.data_check import Drafter
from calispan.pipeline.quantizing.evaluator import RuntimeEvaluator
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.core.scores import POOR_OUTPUT_DB
from calispan.tasks.core.scoring import pooled
from calispan.tasks.search.draft import widened
from calispan.tasks.search.evaluator import Trial, score_one
from calispan.tasks.support.errors import CheckFailedError, listing, plural, warn
from calispan.tasks.targets.recipe import Recipe

_MOST_FOLDS, _FEWEST_TO_WIDEN, _WIDENINGS, _MARGIN_DB = 8, 8, (1.5, 2), 3
_REMEDY = "Give more samples, or add --no-repair to write the model without that check."


def cross_validated(evaluator: RuntimeEvaluator, best: Trial, runs: Runs, draft: Drafter) -> Trial:
    """The model itself; or the same with wider ranges, if only those hold for other samples."""
    dataset = min((feed.dataset for feed in evaluator.feeds), key=len)
    label, count = dataset.source.label, plural(len(dataset), "distinct sample")
    if len(dataset) < 2:
        raise CheckFailedError(f"{label}: one sample cannot show that a model works. {_REMEDY}")
    folds = _folds(evaluator.without_metric(), best.recipe, runs, draft)
    if not (problems := _shortfalls(folds, POOR_OUTPUT_DB)):
        return best
    pinned = evaluator.builder.evidence.pinned
    for factor in _WIDENINGS if len(dataset) >= _FEWEST_TO_WIDEN else ():
        wider = [(own, _widened(recipe, factor, pinned)) for own, recipe in folds]
        found = score_one(evaluator, _widened(best.recipe, factor, pinned))
        if found.meets(Goal()) and not _shortfalls(wider, POOR_OUTPUT_DB + _MARGIN_DB):
            warn(f"{count} give too narrow ranges, so the model's are {factor:g} times as wide.")
            return found
    raise CheckFailedError(
        f"{label}: {count} are too few. On samples that took no part in the ranges, "
        f"{listing(problems, 3)}. {_REMEDY}"
    )


def _folds(
    evaluator: RuntimeEvaluator, recipe: Recipe, runs: Runs, draft: Drafter
) -> list[tuple[RuntimeEvaluator, Recipe]]:
    """A few samples at a time, each with the recipe that has only the other samples' ranges."""
    found = []
    for feed in evaluator.feeds:
        samples = np.array(feed.dataset.samples)
        own = np.array(runs.origins["dataset"]) == feed.dataset.source.label
        for fold in range(min(_MOST_FOLDS, len(samples))):
            left_out = samples[fold::_MOST_FOLDS]
            known = ~own | np.isin(runs.samples, np.setdiff1d(samples, left_out))
            ranges, narrow = dict(recipe.ranges), draft(take_rows(runs, known)).ranges
            for name in ranges.keys() & narrow.keys():
                low, high = np.clip(narrow[name], *ranges[name]).tolist()
                ranges[name] = low, high
            found.append(
                (evaluator.on([feed.only(left_out.tolist())]), replace(recipe, ranges=ranges))
            )
    return found


def _shortfalls(folds: list[tuple[RuntimeEvaluator, Recipe]], least_db: float) -> list[str]:
    """So few samples say little about a single channel, so only its ruin counts."""
    found = [scores for fold in folds if (scores := score_one(*fold).scores)]
    if len(found) <= len(folds) / 2:
        return ["the ranges are mostly too narrow even to build a model with"]
    scores, outputs = pooled(found), Goal(sound=False, min_sqnr=least_db)
    return outputs.shortfalls(scores) or list(map(str, scores.ruined))


def _widened(recipe: Recipe, factor: float, pinned: Collection[str]) -> Recipe:
    return replace(recipe, ranges=widened(recipe.ranges, factor, pinned))
