"""Check the data before the model: find the samples that spoil the others."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.quantizing.calibrating import some_to_score
from calispan.pipeline.quantizing.evaluator import RuntimeEvaluator
from calispan.pipeline.quantizing.feeds import Feed
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.runs import Runs, concatenate, take_rows
from calispan.tasks.core.scores import POOR_OUTPUT_DB
from calispan.tasks.diagnostics.commands import excluding
from calispan.tasks.diagnostics.sample_names import origin, sample_name
from calispan.tasks.diagnostics.suspects import Suspects
from calispan.tasks.search.evaluator import Trial, score_one
from calispan.tasks.support.errors import CheckFailedError, listing, plural
from calispan.tasks.targets.recipe import Recipe

_SAMPLES_TO_SCORE = 64
_HARM_DB = 6
"""Less than one bit is no real cost."""
_GROSS_DB, _GROSS_BITS, _GOOD_DB = 18, 3, 20
"""A cost of three bits stops the job at once, unless the model is good even so."""

Drafter = Callable[[Runs], Recipe]
"""Gives the untuned recipe with the full ranges of these runs."""


@dataclass
class DataCheck:
    evaluator: RuntimeEvaluator
    feeds: Sequence[Feed]
    """With all of their samples."""
    draft: Drafter
    _doubts: list[tuple[RuntimeEvaluator, CheckFailedError]] = field(default_factory=list)

    def before_tuning(self, suspects: Sequence[Suspects]) -> None:
        for place, (feed, own) in enumerate(zip(self.feeds, suspects, strict=True)):
            if len(own.nonfinite):
                raise _refusal(feed, own, own.nonfinite, "hold NaN or infinity")
            others = [each.runs for each in suspects if each is not own]
            samples = own.runs.samples
            if len(own.wide):
                evaluator, spoilt, clean = self._measured(
                    place, own, np.setdiff1d(samples, own.wide), others
                )
                cost = f"the others get {spoilt:.1f} dB with them, and {clean:.1f} dB without"
                refusal = _refusal(
                    feed, own, own.wide, f"stretch the ranges: before tuning, {cost}"
                )
                if spoilt < _GOOD_DB and (
                    clean - spoilt >= _GROSS_DB or own.input_bits >= _GROSS_BITS
                ):
                    raise refusal
                if clean - spoilt >= _HARM_DB:
                    self._doubts.append((evaluator, refusal))
            if len(own.faint):
                _, spoilt, clean = self._measured(place, own, own.faint, others)
                if spoilt < POOR_OUTPUT_DB and clean - spoilt >= _HARM_DB:
                    rest = shlex.join(excluding(np.setdiff1d(samples, own.faint)))
                    raise _refusal(
                        feed,
                        own,
                        own.faint,
                        f"are far narrower than the rest, whose ranges leave them {spoilt:.1f} dB",
                        f" If it is the rest that is wrong, add {rest} instead.",
                    )

    def after_tuning(self, best: Trial) -> None:
        """Milder outliers are at fault only if tuning did not make up for them."""
        for evaluator, refusal in self._doubts:
            scores = score_one(evaluator, best.recipe).scores
            if scores and Goal().shortfalls(scores):
                raise refusal

    def _measured(
        self, place: int, own: Suspects, victims: NDArray[np.int64], others: Sequence[Runs]
    ) -> tuple[RuntimeEvaluator, float, float]:
        """The victims' worst output, with the ranges of all samples and with their own."""
        feed = some_to_score(self.feeds[place].only(victims.tolist()), _SAMPLES_TO_SCORE)
        evaluator = self.evaluator.on([feed]).without_metric()
        alone = take_rows(own.runs, np.isin(own.runs.samples, victims))
        recipes = [self.draft(concatenate([runs, *others])) for runs in (own.runs, alone)]
        spoilt, clean = map(_worst_output, evaluator.score(*recipes))
        return evaluator, spoilt, clean


def _worst_output(trial: Trial) -> float:
    parts = trial.scores.parts if trial.scores else ()
    worst = min((part.sqnr_db for part in parts if part.part == "whole"), default=0)
    return float(np.clip(worst, -99, 99))


def _refusal(
    feed: Feed, own: Suspects, samples: NDArray[np.int64], fault: str, more: str = ""
) -> CheckFailedError:
    places = np.flatnonzero(np.isin(own.runs.samples, samples))
    names = listing((sample_name(origin(own.runs, place), False) for place in places), 10)
    return CheckFailedError(
        f"{feed.dataset.source.label}: nothing was written, since {len(samples):,} of "
        f"{plural(len(own.runs), 'sample')} {fault}. Check the scaling of {names}. To leave them "
        f"out, run this again with {shlex.join(excluding(samples))} added.{more} If they are real, "
        "add --keep-outliers."
    )
