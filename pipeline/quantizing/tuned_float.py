"""The float model after the passes that keep its function, with ranges, for another toolchain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.measuring.plan import plan
from calispan.pipeline.quantizing.builder import Builder
from calispan.pipeline.quantizing.feeds import Feed
from calispan.tasks.backends import FORMATS, exported, writer_for
from calispan.tasks.core.runs import concatenate
from calispan.tasks.formats import ranges_json
from calispan.tasks.graph.edits import EQUALISED
from calispan.tasks.methods import MinMax
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.models.files import Pieces
from calispan.tasks.models.model import Model
from calispan.tasks.targets.recipe import Recipe


def tuned_float_paths(model: Model, path: Path) -> list[Path]:
    """Where a format cannot hold ranges, they go beside the model."""
    return [] if "model" in FORMATS[model.format] else [path.with_suffix(".ranges.json")]


def tuned_float_files(
    builder: Builder, recipe: Recipe, calibration: Sequence[Feed], original: Model, path: Path
) -> dict[Path, Pieces]:
    """It is recorded afresh, since the steps add tensors for which the recipe needs no range."""
    tuned, where = builder.tuned_float(recipe), builder.where
    plans = (plan(x.dataset, x.into(tuned).model, workers=where.workers) for x in calibration)
    runs = [execute(replace(x.job, models=[tuned]), where, builder.progress) for x in plans]
    ranges = estimate(concatenate(runs), MinMax())
    minima, maxima = ranges.minima.copy(), ranges.maxima.copy()
    for column, tensor in enumerate(ranges.tensors):
        if ends := recipe.ranges.get(tensor.name.removesuffix(EQUALISED)):
            minima[column], maxima[column] = ends
    ranges = replace(ranges, minima=minima, maxima=maxima, method=recipe.label)
    if beside := tuned_float_paths(original, path):
        return {**exported(tuned, original, path), beside[0]: [ranges_json.encode(ranges)]}
    return {path: [writer_for(original.format).export_ranges(ranges, tuned, "model", False)]}
