"""TrialLog: the score of every model that was tried. In a kept store, it outlives the job."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from calispan.pipeline.execution.job import token_of
from calispan.pipeline.execution.work_store import WorkStore
from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.core.divergence import LanguageScores
from calispan.tasks.core.scores import Measure, PartScore, Scores
from calispan.tasks.formats.labels import Accuracy
from calispan.tasks.models.model import Model
from calispan.tasks.schemes.format import Grid
from calispan.tasks.search.evaluator import Trial
from calispan.tasks.storage.durable import write_whole
from calispan.tasks.storage.paths import make_folder, read_optional
from calispan.tasks.support.errors import file_errors
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.work.score import Criteria


@dataclass
class TrialLog:
    folder: Path | None = None
    """Its name stands for everything else that decides a score."""
    _trials: dict[str, Trial] = field(default_factory=dict)

    def get(self, key: str, recipe: Recipe) -> Trial | None:
        if key not in self._trials and self.folder:
            with suppress(ValueError, TypeError):  # What is absent or damaged is scored again.
                self._trials[key] = _decode(
                    recipe, read_optional(self.folder / f"{key}.json") or b""
                )
        return self._trials[key]._replace(recipe=recipe) if key in self._trials else None

    def add(self, key: str, trial: Trial) -> None:
        self._trials[key] = trial
        if self.folder and (x := trial.scores):
            scores = x.sqnr_db, x.cosine, x.top1, x.outputs, x.parts, x.metric, x.language
            with file_errors(self.folder, "write"):
                make_folder(self.folder)
                write_whole(
                    self.folder / f"{key}.json", json.dumps([trial.outcome, scores]).encode()
                )


def trial_log(kept: WorkStore | None, model: Model, criteria: Criteria, held_out: bool) -> TrialLog:
    """Nothing tells whether a function is the same as last time, so its values are not kept."""
    metric = criteria.metric
    if not kept or not (metric is None or isinstance(metric, Accuracy)):
        return TrialLog()
    runtime = "onnxruntime" if model.format == "onnx" else "ai-edge-litert"
    known = version("calispan"), version(runtime), held_out, metric and metric.classes.tolist()
    return TrialLog(kept.place(f"trials-{token_of(*known)}"))


def _decode(recipe: Recipe, content: bytes) -> Trial:
    (integer, grids, *listed), (*figures, outputs, parts, metric, language) = json.loads(content)
    sqnr, cosine, top1 = figures
    outcome = Outcome(integer, {name: Grid(*grid) for name, grid in grids.items()}, *listed)
    parts = tuple(PartScore(*part) for part in parts)
    more = metric and Measure(*metric), language and LanguageScores(*language)
    return Trial(recipe, outcome, Scores(sqnr, cosine, top1, tuple(outputs), parts, *more))
