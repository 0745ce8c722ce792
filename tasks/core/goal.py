"""Goal: what a quantized model's scores must reach."""

import math
from dataclasses import dataclass, replace

from calispan.tasks.core.scores import (
    DIVERGENCE,
    POOR_KL,
    POOR_OUTPUT_DB,
    POOR_PART_DB,
    RUINED_DB,
    Measure,
    PartScore,
    Scores,
)
from calispan.tasks.support.errors import CalispanError

_ROUNDING = 1e-9  # So that 1 sample in 100 is a drop of 0.01.


@dataclass(frozen=True)
class Goal:
    sound: bool = True
    """Whether it must not be poor. A bar of the user's own can lower what that takes."""
    min_sqnr: float | None = None
    max_drop: float | None = None
    errors: float = 0.0
    """By how many of its own standard errors each score must clear its bar."""
    extra_db: float = 0.0
    ruin_only: bool = False
    """Whether the only bar is that of ruin."""
    min_metric: float | None = None
    """The worst that the metric may be, which for an error rate is its highest."""
    max_kl: float | None = None

    def __post_init__(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise CalispanError(f"max_kl must be above 0, such as 0.1, not {self.max_kl}.")
        if self.min_sqnr is not None and not abs(self.min_sqnr) <= 300:
            raise CalispanError(f"min_sqnr must be decibels, such as 20, not {self.min_sqnr}.")
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise CalispanError(f"max_drop must be 0 or more, such as 0.01, not {self.max_drop}.")
        if self.min_metric is not None and not math.isfinite(self.min_metric):
            raise CalispanError(f"min_metric must be a number, such as 0.9, not {self.min_metric}.")

    @property
    def metric_flag(self) -> str:
        """That of a bar for the metric, or "" if there is none."""
        if self.max_drop is not None:
            return "--max-drop"
        return "" if self.min_metric is None else "--min-metric"

    def without_metric(self) -> "Goal":
        return replace(self, max_drop=None, min_metric=None)

    def allowed_drop(self, metric: Measure) -> float:
        floor = (
            math.inf
            if self.min_metric is None
            else metric.lead(metric.float_model, self.min_metric)
        )
        return floor if self.max_drop is None else min(self.max_drop, floor)

    @property
    def asks_more(self) -> bool:
        """Whether the user set a bar of their own."""
        return self.min_sqnr is not None or bool(self.metric_flag or self.max_kl)

    def bar(self, part: PartScore) -> float:
        """In decibels, without any margin."""
        is_output = part.part == "whole" and part.agreement is None
        if self.min_sqnr is not None and is_output:
            return self.min_sqnr
        if part.part == DIVERGENCE and (self.sound or self.max_kl):
            return -10 * math.log10(self.max_kl or POOR_KL)
        if not self.sound or (part.advisory and not part.fault):
            return -math.inf
        if part.selected:
            return RUINED_DB if self.min_sqnr is None else min(RUINED_DB, self.min_sqnr)
        if self.min_sqnr is not None:
            lowest = min(RUINED_DB, self.min_sqnr)
            return min(POOR_PART_DB, max(self.min_sqnr - (POOR_OUTPUT_DB - POOR_PART_DB), lowest))
        if self.ruin_only or self.metric_flag:
            return RUINED_DB
        return POOR_OUTPUT_DB if is_output else POOR_PART_DB

    def slack(self, part: PartScore) -> float:
        """The decibels that it has to spare."""
        if (bar := self.bar(part)) == -math.inf:
            return math.inf
        is_lost = part.fault and part.agreement is None
        return -math.inf if is_lost else part.sqnr_db - bar - self._margin(part)

    def allowed_noise(self, part: PartScore) -> float:
        return float(10 ** (-(self.bar(part) + self._margin(part)) / 10))

    def shortfalls(self, scores: Scores) -> list[str]:
        """In words, worst first. Empty if the goal is met."""
        low = sorted((part for part in scores.parts if self.slack(part) < 0), key=self.slack)
        found = list(map(self._in_words, low))
        metric = scores.metric
        if metric and self.metric_flag:
            margin = metric.error * self.errors / 2
            doubt = f" give or take {metric.error:.2g}" if margin else ""
            if self.max_drop is not None and not metric.drop + margin <= self.max_drop + _ROUNDING:
                found.append(
                    f"{metric.name} drops by {metric.drop:.4g}{doubt}, "
                    f"not at most {self.max_drop:g}"
                )
            bar, side = self.min_metric, "most" if metric.lower_is_better else "least"
            if bar is not None and not metric.lead(metric.quantized, bar) >= margin - _ROUNDING:
                found.append(
                    f"{metric.name} is {metric.quantized:.4g}{doubt}, not at {side} {bar:g}"
                )
        return found

    def blind_spots(self, scores: Scores) -> list[str]:
        """Why meeting it would prove nothing, in words."""
        found = []
        if not any(
            part.signal or part.fault or part.agreement is not None for part in scores.parts
        ):
            found.append("the float model gives only zeros or NaN on this data")
        elif self.min_sqnr is not None and all(x.agreement is not None for x in scores.parts):
            found.append("--min-sqnr measures nothing, since every output holds whole numbers")
        if self.metric_flag and scores.metric and scores.metric.flaw:
            found.append(f"{self.metric_flag} measures nothing, since {scores.metric.flaw}")
        return found

    def _margin(self, part: PartScore) -> float:
        return self.errors * part.error_db + self.extra_db

    def _in_words(self, part: PartScore) -> str:
        if part.fault or part.agreement is not None:
            return str(part)
        if part.part == DIVERGENCE:
            error = part.noise * (10 ** (part.error_db / 10) - 1)
            doubt = f" give or take {error:.2g}" if part.sqnr_db >= self.bar(part) else ""
            return f"{part}{doubt}, not at most {self.max_kl or POOR_KL:g}"
        doubt = f" give or take {part.error_db:.1f}" if part.sqnr_db >= self.bar(part) else ""
        return f"{part}{doubt}, not {self.bar(part):g}"
