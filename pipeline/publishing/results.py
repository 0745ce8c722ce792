"""Check, read and write result files."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from calispan.pipeline.publishing.outputs import Output, PathArg
from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.recordings import warn_if_unlike
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import Stream, stream_of
from calispan.tasks.formats.matching import check_same_model, name_stream, name_tensors
from calispan.tasks.formats.results import format_of, read_head, read_runs, read_stream
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.formats.zarr_writing import Spread
from calispan.tasks.statistics import OPTIONAL, flag_for
from calispan.tasks.storage.paths import as_path, is_path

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


def result_outputs(paths: Paths, append: bool, overwrite: bool) -> list[Output]:
    if append and overwrite:
        raise CalispanError("--append and --overwrite contradict each other. Give one.")
    outputs: dict[Path, Output] = {}
    for path in listed(paths):
        output = Output(as_path(path), overwrite, append, appendable=True)
        format_of(output.path)
        if outputs.setdefault(output.target, output) is not output:
            raise CalispanError(f"{path}: is given as an output twice. Give it once.")
    return list(outputs.values())


def check_appendable(outputs: Sequence[Output], first_run: Callable[[], Runs]) -> None:
    """Find out before the work whether its runs can join those that the outputs hold."""
    for output in outputs:
        if output.append and output.occupied:
            _check_joinable(output, first_run())


def write_result(runs: Stream, spread: Spread, output: Output, path: Path) -> None:
    result_format: Any = format_of(output.path)
    options = {"spread": spread} if output.is_store else {}
    if output.append and output.occupied:
        earlier = _check_joinable(output, runs.head)
        warn_if_unlike(earlier.recordings, runs.head.recordings, str(output.path))
        result_format.append(runs, output.target, path, **options)
    else:
        result_format.write(runs, path, **options)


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
