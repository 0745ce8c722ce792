"""Join results, or convert one."""

from collections.abc import Iterable
from functools import partial
from os import PathLike

from calispan.pipeline.publishing.publish import publish
from calispan.pipeline.publishing.results import Paths, RunsLike, result_outputs, write_result
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.runs import Runs, in_memory
from calispan.tasks.formats.matching import merge_runs
from calispan.tasks.formats.results import read_runs


def merge(
    runs: RunsLike | Iterable[RunsLike],
    outputs: Paths = (),
    *,
    append: bool = False,
    overwrite: bool = False,
    recover: bool = False,
) -> Runs:
    """Join runs of one model, in the order given.

    Args:
        runs: One or more recordings, or their files in any format.
        outputs: Files to write the result to. Each one's suffix picks its format.
        append: Add the runs to existing outputs.
        overwrite: Replace existing outputs.
        recover: Take the whole runs of a cut-off OMMD file, instead of refusing it.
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
    merged = in_memory(merge_runs(parts, labels))
    publish(targets, partial(write_result, merged))
    return merged
