"""The float model after the passes that keep its function, with ranges, for another toolchain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.jobs.plan import plan
from calispan.pipeline.jobs.quantize.feeds import Feed
from calispan.pipeline.jobs.quantize.trials import Trials
from calispan.tasks.backends import FORMATS, backend_for, derived
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.runs import concatenate
from calispan.tasks.formats import ranges_json
from calispan.tasks.graph.edits import EQUALISED
from calispan.tasks.methods import MinMax
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.models.model import Model


def tuned_float_paths(model: Model, path: Path) -> list[Path]:
    """Where a format cannot hold ranges, they go beside the model."""
    return [path] if "model" in FORMATS[model.format] else [path, path.with_suffix(".ranges.json")]


def tuned_float_files(
    trials: Trials, recipe: Recipe, calibration: Sequence[Feed], progress: bool
) -> list[bytes]:
    """It is recorded afresh, since the passes add tensors for which the recipe needs no range."""
    tuned = trials.tuned_float(recipe)
    backend = backend_for(tuned.model.format)
    # An edited ONNX model is in pieces, which other toolchains may not join.
    tuned = derived(tuned.model, backend.prepare(tuned, recipe.dtype))
    plans = (
        plan(x.dataset, x.into(tuned).model, workers=trials.where.workers) for x in calibration
    )
    runs = [execute(replace(x.job, models=[tuned]), trials.where, progress) for x in plans]
    ranges = estimate(concatenate(runs), MinMax())
    minima, maxima = ranges.minima.copy(), ranges.maxima.copy()
    for column, tensor in enumerate(ranges.tensors):
        if ends := recipe.ranges.get(tensor.name.removesuffix(EQUALISED)):
            minima[column], maxima[column] = ends
    ranges = replace(ranges, minima=minima, maxima=maxima, method=recipe.label)
    if "model" not in FORMATS[tuned.model.format]:
        return [backend.with_defaults(tuned.content, trials.original), ranges_json.encode(ranges)]
    return [backend.export_ranges(ranges, tuned, "model", False)]
