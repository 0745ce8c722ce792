"""Measure a quantized model against its float model."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import entry_fingerprint, token_of
from calispan.pipeline.execution.kept import open_kept
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.jobs.raised_layers import exception_rows, float_layer_rows
from calispan.pipeline.jobs.scoring import judge_for, ranking_job, scoring_job
from calispan.pipeline.jobs.screening import without_bad_samples
from calispan.pipeline.jobs.timing import measure_speed
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs
from calispan.pipeline.publishing.publish import publish_bytes
from calispan.pipeline.report.account import Account, activations, target_flags
from calispan.pipeline.report.model_charts import ModelPlots
from calispan.pipeline.report.model_page import model_page
from calispan.pipeline.report.page import check_page_name
from calispan.tasks.backends import (
    ModelLike,
    backend_for,
    load_model,
    prepare,
    read_graph,
    stored_size,
    with_content,
)
from calispan.tasks.chunk.score import Metric
from calispan.tasks.core.errors import CalispanError, log, plural
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.model import Model
from calispan.tasks.core.parts import output_parts
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.scores import Scores, rank_tensors
from calispan.tasks.core.text_table import Row
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset, unchanged
from calispan.tasks.formats import recipe_json
from calispan.tasks.formats.labels import Accuracy, LabelsLike
from calispan.tasks.storage.paths import as_path


@dataclass(frozen=True, repr=False)
class Comparison(ModelPlots):
    """A quantized model's scores, and its tensors by how much noise each adds."""

    samples: int
    scores: Scores
    tensors: list[Row]
    size: int
    """The quantized file's, in bytes."""
    shortfalls: list[str]
    """How it misses `min_sqnr` or `max_drop`, in words."""
    _account: Account = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, as `compare --json` prints it."""
        figures = {"size": self.size, "shortfalls": self.shortfalls, "tensors": self.tensors}
        return {"samples": self.samples, **self.scores.to_dict(), **figures}

    def __repr__(self) -> str:
        return f"<Comparison on {plural(self.samples, 'sample')}: {self.scores}>"


def compare(
    data: DataLike,
    model: ModelLike,
    quantized: ModelLike,
    *,
    signature: str | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    labels: LabelsLike | None = None,
    metric: Metric | None = None,
    recipe: PathArg | None = None,
    report: PathArg | None = None,
    overwrite: bool = False,
    runs: PathArg | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> Comparison:
    """Score a quantized model against its float model. Tensors are matched by name.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: The float model.
        quantized: The model to score.
        signature: The entry point that the data feeds, if not the model's first subgraph.
        min_sqnr: Decibels that every output should reach. A miss is listed in `shortfalls`.
        max_drop: How far the accuracy or `metric` may fall, likewise.
        labels: Each sample's class, by its original index: a .npy file, a text file with one on
            each line, or an array. Both models' top-1 accuracy on the first output is reported.
        metric: Instead, a function of a sample's original index and its list of outputs, where
            higher is better. Its mean is reported for both models.
        recipe: The file from `save_recipe`, which tells the report the steps and the reasons.
        report: An .html file that explains the result, with plots.
        overwrite: Replace an existing report.
        runs: A .zarr store of this comparison's own, from which an interrupted job resumes.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
    """
    model = load_model(model, signature=signature)
    quantized = load_model(quantized, signature=model.signature)
    if quantized.digest == model.digest:
        log.info(f"{quantized.label} is the float model itself, so its scores mean nothing.")
    dataset = open_dataset(data, model)
    goal, graph = Goal(min_sqnr=min_sqnr, max_drop=max_drop), read_graph(with_content(model))
    judge = judge_for(dataset, labels, metric, goal)._replace(
        parts=output_parts(graph, model.entry)
    )
    followed = None if recipe is None else recipe_json.read_for(as_path(recipe), model)
    target = None
    if report is not None:
        check_page_name(report)
        target = checked_output(report, overwrite, [*job_inputs(dataset, model), quantized.path])
    with ExitStack() as stack:
        where, kept = stack.enter_context(open_scheduler(scheduler, workers)), None
        dataset = without_bad_samples(dataset, where, progress)
        if runs is not None:
            digests = {
                "model": model.digest,
                "quantized model": quantized.digest,
                **entry_fingerprint(model),
            }
            inputs = job_inputs(dataset, model)
            kept = stack.enter_context(
                open_kept(runs, "compare", dataset.fingerprint() | digests, inputs)
            )
        stack.enter_context(unchanged(dataset))
        job = scoring_job(dataset, model, [quantized], judge, where)
        classes = judge.metric.classes.tolist() if isinstance(judge.metric, Accuracy) else ()
        # Nothing tells whether a function is the same as last time, so its values are not kept.
        saved = kept.parts(f"outputs-{token_of(*classes)}") if kept and not metric else None
        (scores,) = execute(job, where, progress, saved)
        if isinstance(scores, CalispanError):
            raise scores
        # A second pass, since exposing tensors stops the runtime from fusing integer operators.
        ranking = ranking_job(dataset, model, quantized, where)
        errors = execute(ranking, where, progress, kept.parts("tensors") if kept else None)
        if kept:
            kept.finish()
    tensors = rank_tensors(errors["errors"], model, graph)
    account = Account(
        model,
        quantized.path.name,
        dataset,
        "sample",
        dataset.samples,
        scores,
        stored_size(quantized),
        stored_size(model),
        measure_speed=partial(_speed, model, quantized, dataset),
        measure_tensors=partial(list, activations(tensors, graph)),
        steps=[{"step": x, "gain_db": y, "kept": True} for x, y in followed.steps.items()]
        if followed
        else None,
        exceptions=_raised(model, quantized, followed) if target else (),
        shortfalls=goal.shortfalls(scores),
        target_flags=target_flags(followed) if followed else (),
    )
    if target:
        publish_bytes({target: model_page(account)})
    return Comparison(len(dataset), scores, tensors, account.size, goal.shortfalls(scores), account)


def _speed(model: Model, quantized: Model, dataset: Dataset) -> float:
    return measure_speed(with_content(model), with_content(quantized), dataset)


def _raised(model: Model, quantized: Model, recipe: Recipe | None) -> list[Row]:
    if not recipe:
        return float_layer_rows(*(read_graph(with_content(each)) for each in (model, quantized)))
    graph = read_graph(prepare(model, recipe.dtype))
    known = {name: x for name, x in recipe.operators.items() if name in graph.makers}
    passed_over = backend_for(model.format).WHY_PASSED_OVER
    return exception_rows(graph, replace(recipe, operators=known), passed_over)
