"""Check and write result files, and merge them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from calispan.pipeline.publishing.outputs import Output, PathArg
from calispan.pipeline.publishing.publish import publish
from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.runs import Runs
from calispan.tasks.formats.matching import check_same_model, merge_runs, name_tensors
from calispan.tasks.formats.results import format_of, read_runs

Paths = PathArg | Iterable[PathArg]
RunsLike = Runs | PathArg


def merge(
    runs: RunsLike | Iterable[RunsLike],
    outputs: Paths = (),
    *,
    append: bool = False,
    overwrite: bool = False,
    recover: bool = False,
) -> Runs:
    """Join runs of one model in the order given, and write them to each output.

    With `recover`, a cut-off OMMD file gives its whole runs.
    """
    sources = [runs] if isinstance(runs, Runs | str | PathLike) else list(runs)
    if not sources:
        raise CalispanError("There is nothing to merge. Give at least one result.")
    targets = result_outputs(outputs, append, overwrite)
    for output in targets:
        output.check()
    parts = [
        source if isinstance(source, Runs) else read_runs(source, recover=recover)
        for source in sources
    ]
    labels = [
        f"result {position}" if isinstance(source, Runs) else str(source)
        for position, source in enumerate(sources)
    ]
    merged = merge_runs(parts, labels)
    merged = replace(merged, arrays=dict(merged.arrays))  # Loaded, as its store may be replaced.
    publish(targets, partial(write_result, merged))
    return merged


def load_runs(runs: RunsLike, model: ModelLike | None) -> Runs:
    """Runs to analyse: at least one, named by the model if there is one."""
    if not isinstance(runs, Runs):
        loaded = read_runs(runs, model)
    else:
        loaded = runs if model is None else name_tensors(runs, "these runs", load_model(model))
    if not len(loaded) or not loaded.tensors:
        raise CalispanError(f"{runs}: holds no observed tensor. Record some samples first.")
    return loaded


def result_outputs(paths: Paths, append: bool, overwrite: bool) -> list[Output]:
    if append and overwrite:
        raise CalispanError("--append and --overwrite contradict each other. Give one.")
    outputs: dict[Path, Output] = {}
    for path in [paths] if isinstance(paths, str | PathLike) else paths:
        output = Output(Path(path), overwrite, append, appendable=True)
        format_of(output.path)
        if outputs.setdefault(output.target, output) is not output:
            raise CalispanError(f"{path}: is given as an output twice. Give it once.")
    return list(outputs.values())


def check_appendable(outputs: Sequence[Output], first_run: Callable[[], Runs]) -> None:
    """Find out before the work whether its runs can join those that the outputs hold."""
    for output in outputs:
        if output.append and output.occupied:
            _check_joinable(output, first_run())


def write_result(runs: Runs, output: Output, path: Path) -> None:
    result_format = format_of(output.path)
    if output.append and output.occupied:
        _check_joinable(output, runs)
        result_format.append(runs, output.target, path)
    else:
        result_format.write(runs, path)


def _check_joinable(output: Output, runs: Runs) -> None:
    earlier = format_of(output.path).read(output.path)
    dict(earlier.arrays)  # Loads a store's tables, to find any damage now.
    check_same_model(earlier, str(output.path), runs, "this job")
    if output.is_store and bool(earlier.histograms) != bool(runs.histograms):
        has, remedy = ("", "with") if earlier.histograms else ("no ", "without")
        raise CalispanError(
            f"{output.path}: has {has}histograms, and they must cover all of its runs or none. "
            f"Record {remedy} --histograms, or use another store."
        )
