"""Goal: what a quantized model's scores must reach."""

import math
from dataclasses import dataclass

from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.scores import RUINED_DB, PartScore, Scores

_ROUNDING = 1e-9  # So that 1 sample in 100 is a drop of 0.01.


@dataclass(frozen=True)
class Goal:
    unruined: bool = False
    min_sqnr: float | None = None
    max_drop: float | None = None
    ruined_db: float = RUINED_DB
    """Below this, a part counts as ruined."""

    def __post_init__(self) -> None:
        if self.min_sqnr is not None and not abs(self.min_sqnr) <= 300:
            raise CalispanError(f"min_sqnr must be decibels, such as 20, not {self.min_sqnr}.")
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise CalispanError(f"max_drop must be 0 or more, such as 0.01, not {self.max_drop}.")

    @property
    def asks_more(self) -> bool:
        """Whether the user set a bar of their own."""
        return self.min_sqnr is not None or self.max_drop is not None

    def allowed_noise(self, part: PartScore) -> float:
        bars = [self.ruined_db] if self.unruined else []
        asked = [self.min_sqnr] if self.min_sqnr is not None and part.part == "whole" else []
        return float(10 ** (-max([*bars, *asked], default=-math.inf) / 10))

    def shortfalls(self, scores: Scores) -> list[str]:
        """In words, worst first. Empty if the goal is met."""
        low = (part for part in scores.parts if part.fault or part.sqnr_db < self.ruined_db)
        ruined = sorted(low, key=lambda part: -part.noise) if self.unruined else []
        found = list(map(str, ruined))
        if self.min_sqnr is not None:
            floats = {row["output"] for row in scores.outputs if row["sqnr_db"] is not None}
            wholes = (p for p in scores.parts if p.part == "whole" and p not in ruined)
            found += [
                f"{part}, not {self.min_sqnr:g}" if not part.fault else str(part)
                for part in sorted(wholes, key=lambda part: part.sqnr_db)
                if part.fault or (part.output in floats and part.sqnr_db < self.min_sqnr)
            ]
        metric = scores.metric
        if metric and self.max_drop is not None and not metric.drop <= self.max_drop + _ROUNDING:
            found.append(f"{metric.name} drops by {metric.drop:.4g}, not at most {self.max_drop:g}")
        return found
