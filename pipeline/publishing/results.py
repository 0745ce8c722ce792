"""Check, read and write result files."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path

from calispan.pipeline.publishing.outputs import Output, PathArg
from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.runs import Runs, in_memory
from calispan.tasks.formats.matching import check_same_model, name_tensors
from calispan.tasks.formats.results import format_of, read_runs
from calispan.tasks.statistics import OPTIONAL, flag_for

Paths = PathArg | Iterable[PathArg]
RunsLike = Runs | PathArg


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
    earlier = in_memory(format_of(output.path).read(output.path))
    check_same_model(earlier, str(output.path), runs, "this job")
    for name, option in OPTIONAL.items():
        if output.is_store and (name in earlier.statistics) != (name in runs.statistics):
            has, remedy = ("", "with") if name in earlier.statistics else ("no ", "without")
            raise CalispanError(
                f"{output.path}: has {has}{option.noun}, and they must cover all of its runs or "
                f"none. Record {remedy} {flag_for(name)}, or use another store."
            )
