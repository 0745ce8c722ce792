"""Check, read and write result files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from calispan.pipeline.publishing.outputs import Output, PathArg
from calispan.pipeline.publishing.publish import Companion
from calispan.tasks.core.recordings import other_preparation, preparations, share_samples
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import Stream, stream_of
from calispan.tasks.formats import ommd
from calispan.tasks.formats.matching import check_same_model, name_stream, name_tensors
from calispan.tasks.formats.ommd_note import encode_note, note_path
from calispan.tasks.formats.repeats import holds_already, telltales
from calispan.tasks.formats.results import (
    format_of,
    read_head,
    read_published,
    read_runs,
    read_stream,
)
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.formats.zarr_writing import Spread
from calispan.tasks.frontends import ModelLike, load_model
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.statistics import OPTIONAL, flag_for
from calispan.tasks.storage.paths import as_path, is_path
from calispan.tasks.support.errors import CalispanError, file_errors

Paths = PathArg | Iterable[PathArg]
RunsLike = Runs | PathArg


def load_runs(runs: RunsLike, model: ModelLike | None) -> Runs:
    """Runs to analyse: at least one, named by the model if there is one."""
    if not isinstance(runs, Runs):
        loaded = read_runs(runs, model)
    else:
        loaded = runs if model is None else name_tensors(runs, "these runs", load_model(model))
    _check_not_empty(loaded, runs)
    return loaded


def _check_not_empty(runs: Runs, label: object) -> None:
    if not len(runs) or not runs.tensors:
        raise CalispanError(f"{label}: holds no observed tensor. Record some samples first.")


def load_stream(runs: RunsLike, model: ModelLike | None) -> Stream:
    """The same, without loading a run store."""
    if isinstance(runs, Runs) or not is_store_name(as_path(runs)):
        return stream_of(load_runs(runs, model))
    found = read_stream(as_path(runs))
    found = found if model is None else name_stream(found, str(runs), load_model(model))
    _check_not_empty(found.head, runs)
    return found


def listed(given: Any) -> list[Any]:
    """One path or Runs, or several."""
    return [given] if is_path(given) or isinstance(given, Runs) else list(given)


def result_outputs(
    paths: Paths, append: bool = False, overwrite: bool = False, force: bool = False
) -> list[Output]:
    if append and overwrite:
        raise CalispanError("--append and --overwrite contradict each other. Give one.")
    if force and not append:
        raise CalispanError("--force only lets --append go on. Give both, or neither.")
    outputs: dict[Path, Output] = {}
    for path in listed(paths):
        output = Output(as_path(path), overwrite, append, appendable=True, force=force)
        format_of(output.path)
        if outputs.setdefault(output.target, output) is not output:
            raise CalispanError(f"{path}: is given as an output twice. Give it once.")
    return list(outputs.values())


def summary(outputs: Sequence[Output], head: Runs, count: int) -> dict[str, Any]:
    sizes = {"runs": count, "tensors": len(head.tensors), "model_digest": head.model_digest or None}
    return {"outputs": [str(output.path) for output in outputs], **sizes}


def check_room(outputs: Sequence[Output], count: int, tensors: Sequence[Tensor]) -> None:
    for output in outputs:
        if format_of(output.path) is ommd:
            with file_errors(output.path):
                stored = output.path.stat().st_size if output.append and output.occupied else 0
            ommd.check_size(output.path, stored, count, tensors)


def check_appendable(output: Output, runs: Stream) -> Runs:
    """Gives some of the output's own runs, if these can join them."""
    earlier = _check_joinable(output, runs.head)
    check_new(output, earlier, runs)
    return earlier


def check_new(output: Output, earlier: Runs, runs: Stream) -> None:
    """Runs that were appended by mistake can never be taken out of a histogram."""
    if output.force:
        return
    problem = other_preparation(earlier.recordings, runs.head.recordings)
    if not problem and (
        share_samples(earlier.recordings, runs.head.recordings)
        or holds_already(read_published(output.path), telltales(runs))
    ):
        problem = "it already holds the same samples, which would count twice"
    if problem:
        raise CalispanError(
            f"{output.path}: nothing is appended, since {problem}. If that is meant, add --force."
        )


def write_result(runs: Stream, spread: Spread, output: Output, path: Path) -> Companion | None:
    result_format: Any = format_of(output.path)
    options, heads = {"spread": spread} if output.is_store else {}, [runs.head]
    check_room([output], runs.count, runs.head.tensors)
    if output.append and output.occupied:
        heads.insert(0, check_appendable(output, runs))
        result_format.append(runs, output.target, path, **options)
    else:
        result_format.write(runs, path, **options)
    if result_format is not ommd:
        return None
    digest = max(head.model_digest for head in heads)
    noted = preparations([each for head in heads for each in head.recordings])
    return note_path(output.path), encode_note(path, digest, noted) if digest or noted else None


def _check_joinable(output: Output, runs: Runs) -> Runs:
    earlier = read_head(output.path)
    check_same_model(earlier, str(output.path), runs, "this job")
    for name, option in OPTIONAL.items():
        if output.is_store and (name in earlier.statistics) != (name in runs.statistics):
            has, remedy = ("", "with") if name in earlier.statistics else ("no ", "without")
            raise CalispanError(
                f"{output.path}: has {has}{option.noun}, and they must cover all of its runs or "
                f"none. Record {remedy} {flag_for(name)}, or use another store."
            )
    return earlier
