"""Measure a quantized model against its float model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import entry_fingerprint, token_of
from calispan.pipeline.execution.kept import finish_kept, open_kept
from calispan.pipeline.execution.schedulers import Scheduler, open_scheduler
from calispan.pipeline.execution.work_store import WorkStore
from calispan.pipeline.measuring.checking import checked
from calispan.pipeline.measuring.criteria import MetricLike, criteria_for
from calispan.pipeline.measuring.inputs import as_file, open_inputs
from calispan.pipeline.measuring.language import try_cache
from calispan.pipeline.measuring.raised_layers import exception_rows, float_layer_rows
from calispan.pipeline.measuring.scoring import ranking_job, scoring_job
from calispan.pipeline.measuring.screening import without_bad_samples
from calispan.pipeline.measuring.timing import measure_speed, slowest_operators
from calispan.pipeline.publishing.outputs import PathArg, job_inputs
from calispan.pipeline.publishing.publication import open_files
from calispan.pipeline.report.account import Account, activations, check_row
from calispan.pipeline.report.model_charts import ModelPlots
from calispan.pipeline.report.model_page import model_page
from calispan.pipeline.report.page import check_page_name
from calispan.tasks.backends import overriding, prepare, read_graph, stored_size, with_content
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.tensor_ranking import rank_tensors
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import Dataset, unchanged
from calispan.tasks.datasets.variety import distinct_samples
from calispan.tasks.formats import recipe_json
from calispan.tasks.formats.labels import Accuracy, LabelsLike
from calispan.tasks.frontends import ModelLike, format_for, load_model
from calispan.tasks.graph import Graph
from calispan.tasks.graph.lineage import Lineage
from calispan.tasks.graph.parts import output_parts
from calispan.tasks.graph.selections import selected_outputs
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import CalispanError, plural
from calispan.tasks.support.python_terms import public
from calispan.tasks.support.text_table import Row
from calispan.tasks.targets import choose_target
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.targets.target import Target
from calispan.tasks.work.score import Criteria


@dataclass(frozen=True, repr=False)
class Comparison(ModelPlots):
    """A quantized model's scores, and its tensors by how much noise each adds."""

    samples: int
    scores: Scores
    tensors: list[Row]
    size: int
    """The quantized file's, in bytes."""
    shortfalls: list[str]
    """Why it fails the check, in words. Empty if it passes."""
    check: Row | None
    """With a target: `how` the model was checked and `by` what, and a `summary` of that."""
    _account: Account = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, as `compare --json` prints it."""
        figures: Row = {"size": self.size, "shortfalls": self.shortfalls, "check": self.check}
        figures["tensors"] = self.tensors
        return {"samples": self.samples, **self.scores.to_dict(), **figures}

    def __repr__(self) -> str:
        return f"<Comparison on {plural(self.samples, 'sample')}: {self.scores}>"


@public
def compare(
    data: DataLike,
    model: ModelLike,
    quantized: ModelLike,
    *,
    signature: str | None = None,
    state: str | None = None,
    feed_back: Mapping[str, str] | None = None,
    target: str | None = None,
    min_sqnr: float | None = None,
    max_kl: float | None = None,
    max_drop: float | None = None,
    min_metric: float | None = None,
    labels: LabelsLike | None = None,
    metric: MetricLike | None = None,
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
        state: For a model that keeps state between calls: "stream" or "reset".
        feed_back: By an output's name, the input that gets it with the next sample.
        target: Also check the model for this hardware or runtime, as `quantize` does. What it
            rejects is listed in `shortfalls`.
        min_sqnr: Decibels that every output should reach. A miss is listed in `shortfalls`.
            Without a bar, so is whatever makes the model poor.
        max_kl: The most KL divergence that a language model may have, likewise. By default, 0.5.
        max_drop: How far the accuracy or `metric` may fall, likewise.
        min_metric: The worst that it may be, likewise. For an error rate, that is its highest.
        labels: Each sample's class, by its original index: a .npy file, a text file with one on
            each line, or an array; or the name or place of the class in each item of the data.
            Both models' top-1 accuracy on the first output is reported.
        metric: Another measure than accuracy: a name, such as "f1", "ndcg" or "wer"; a SetMetric;
            or a function of a sample's original index and its list of outputs, whose mean counts.
        recipe: The file from `save_recipe`, which tells the report the steps and the reasons.
        report: An .html file that explains the result, with plots.
        overwrite: Replace an existing report.
        runs: A .zarr store of this comparison's own, from which an interrupted job resumes.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
    """
    quantized = load_model(quantized)
    data, model = as_file(data, model, format_for(quantized))
    dataset, model = open_inputs(data, model, signature, state, feed_back)
    quantized = replace(quantized.entered_by(model.signature), state=model.state)
    quantized = overriding(quantized, model.overridden)
    if quantized.digest == model.digest:
        raise CalispanError(
            f"{quantized.label}: is the float model itself, so no check could fail. Give the "
            "quantized model as --quantized."
        )
    goal, graph = (
        Goal(True, min_sqnr, max_drop, min_metric=min_metric, max_kl=max_kl),
        read_graph(with_content(model)),
    )
    followed = None if recipe is None else recipe_json.read_for(as_path(recipe), model)
    table = choose_target(model, name=target) if target else None
    if table and quantized.format != table.format:
        raise CalispanError(f"{quantized.label}: --target {target} needs a .{table.format} model.")
    plain_kernels = any(x and x.plain_kernels for x in (table, followed and followed.target))
    if report is not None:
        check_page_name(report)
    digests = {
        "model": model.digest,
        "quantized model": quantized.digest,
        **entry_fingerprint(model),
        **({"kernels": "plain"} if plain_kernels else {}),
    }
    inputs, paths = [*job_inputs(dataset, model), quantized.path], [report] if report else []
    settings = dataset.fingerprint(), digests, goal, str(labels), metric, followed
    with ExitStack() as stack:
        publish = stack.enter_context(open_files(paths, overwrite, inputs, token_of(*settings)))
        where, kept = stack.enter_context(open_scheduler(scheduler, workers)), None
        dataset = without_bad_samples(dataset, where, progress)
        criteria = criteria_for(dataset, model, labels, metric, goal)
        criteria = criteria._replace(
            parts=output_parts(graph, model.entry, _shared(model, quantized, graph)),
            plain_kernels=plain_kernels,
        )
        with unchanged(dataset):
            distinct_samples(dataset, 2)
            if runs is not None:
                fingerprint = dataset.fingerprint(lasting=True) | digests
                kept = stack.enter_context(open_kept(runs, "compare", fingerprint, inputs))
            scores, errors = _measured(dataset, model, quantized, criteria, where, kept, progress)
        tensors = rank_tensors(errors, model, graph)
        shortfalls = [*goal.blind_spots(scores), *goal.shortfalls(scores)]
        check, rejected = _checked(table, model, quantized, dataset, criteria)
        speed = None
        if scores.language:
            speed, fault = try_cache(
                with_content(model), with_content(quantized), dataset, scores.language.kl
            )
            rejected += [fault] * bool(fault)
        steps = None
        if followed:
            steps = [{"step": x, "gain_db": y, "kept": True} for x, y in followed.steps.items()]
        account = Account(
            model,
            quantized.path.name,
            dataset,
            "sample",
            dataset.samples,
            scores,
            stored_size(quantized),
            stored_size(model),
            measure_speed=partial(float, speed)
            if speed
            else partial(_speed, model, quantized, dataset),
            measure_tensors=partial(list, activations(tensors, graph)),
            steps=steps,
            exceptions=_raised(model, quantized, followed) if report else (),
            shortfalls=[*(shortfalls if goal.asks_more else goal.blind_spots(scores)), *rejected],
            target=followed.target if followed else table,
            check=check["summary"] if check else "",
            times=slowest_operators(with_content(quantized), dataset) if report else (),
        )
        publish({x: [model_page(account, x.absolute().parent)] for x in map(as_path, paths)})
    return Comparison(
        len(dataset), scores, tensors, account.size, shortfalls + rejected, check, account
    )


def _checked(
    target: Target | None, model: Model, quantized: Model, dataset: Dataset, criteria: Criteria
) -> tuple[Row | None, list[str]]:
    if not target:
        return None, []
    verdict = checked(target, with_content(model), with_content(quantized), dataset, criteria.parts)
    found = [f"{verdict.by or target.name} rejects {fault}" for fault in verdict.faults]
    for ours, theirs in (
        zip(quantized.inputs, model.inputs, strict=True) if target.name == "cpu" else ()
    ):
        if ours.dtype != theirs.dtype:
            found.append(f"its input {ours.name} is {ours.dtype}, but cpu keeps {theirs.dtype}")
    return check_row(target, verdict), found


def _shared(model: Model, quantized: Model, graph: Graph) -> set[str] | None:
    """The tensors that both have. Only a selection needs them."""
    if not selected_outputs(graph, model.entry):
        return None
    return {tensor.name for tensor in model.tensors} & read_graph(
        with_content(quantized)
    ).makers.keys()


def _measured(
    dataset: Dataset,
    model: Model,
    quantized: Model,
    criteria: Criteria,
    where: Scheduler,
    kept: WorkStore | None,
    progress: bool,
) -> tuple[Scores, NDArray[np.float64]]:
    """The outputs' scores, and the errors of the tensors."""
    saved = None
    # Nothing tells whether a function is the same as last time, so its values are not kept.
    if kept and (criteria.metric is None or isinstance(criteria.metric, Accuracy)):
        classes = criteria.metric.classes.tolist() if criteria.metric else ()
        saved = kept.parts(f"scores-{token_of(*classes, *criteria.language or ())}")
    (scores,) = execute(
        scoring_job(dataset, model, [quantized], criteria, where), where, progress, saved
    )
    if isinstance(scores, CalispanError):
        raise scores
    # A second pass, since exposing tensors stops the runtime from fusing integer operators.
    ranking = ranking_job(dataset, model, quantized, where)
    errors = execute(ranking, where, progress, kept.parts("tensors") if kept else None)
    if kept:
        finish_kept(kept)
    return scores, errors["errors"]


def _speed(model: Model, quantized: Model, dataset: Dataset) -> float:
    return measure_speed(with_content(model), with_content(quantized), dataset)


def _raised(model: Model, quantized: Model, recipe: Recipe | None) -> list[Row]:
    if not recipe:
        return float_layer_rows(*(read_graph(with_content(each)) for each in (model, quantized)))
    graph = read_graph(prepare(with_content(model), recipe.target.scheme))
    known = {name: x for name, x in recipe.operators.items() if name in graph.makers}
    return exception_rows(Lineage(graph, graph), replace(recipe, operators=known), {})
