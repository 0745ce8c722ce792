"""Join results, or convert one."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from calispan.pipeline.execution.job import token_of
from calispan.pipeline.publishing.outputs import Output
from calispan.pipeline.publishing.publication import open_publication
from calispan.pipeline.publishing.results import (
    Paths,
    RunsLike,
    check_new,
    check_room,
    listed,
    result_outputs,
    summary,
    write_result,
)
from calispan.tasks.core.recordings import Recording, other_preparation
from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.core.stream import Stream, stream_of
from calispan.tasks.formats.matching import merge_streams
from calispan.tasks.formats.results import read_head, read_stream
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.statistics import OPTIONAL
from calispan.tasks.storage.paths import as_path, real, stamp
from calispan.tasks.support.errors import CalispanError, file_errors, listing, warn
from calispan.tasks.support.python_terms import public
from calispan.tasks.support.threads import in_threads


@public
def merge(
    runs: RunsLike | Iterable[RunsLike],
    outputs: Paths = (),
    *,
    append: bool = False,
    force: bool = False,
    overwrite: bool = False,
    recover: bool = False,
) -> Runs:
    """Join runs of one model, in the order given.

    Args:
        runs: One or more recordings, or their files in any format.
        outputs: Files to write the result to. Each one's suffix picks its format.
        append: Add the runs to existing outputs.
        force: Append even samples that an output has, or that were prepared in another way.
        overwrite: Replace existing outputs.
        recover: Take the whole runs of a cut-off OMMD file, instead of refusing it.
    """
    targets = result_outputs(outputs, append, overwrite, force)
    return _merge(targets, listed(runs), recover, keep=True).head


@public
def merge_to(
    outputs: Paths, runs: RunsLike | Iterable[RunsLike], **options: bool
) -> dict[str, Any]:
    """`merge`, in memory that does not grow with the runs. Gives what `merge --json` prints.

    Args:
        outputs: Files to write the result to.
        runs: One or more recordings, or their files in any format.
        options: Those of `merge`.
    """
    recover, targets = options.pop("recover", False), result_outputs(outputs, **options)
    merged = _merge(targets, listed(runs), recover, keep=False)
    return {**summary(targets, merged.head, merged.count), "recordings": merged.head.recordings}


def _merge(
    outputs: Sequence[Output], sources: Sequence[RunsLike], recover: bool, keep: bool
) -> Stream:
    """With `keep`, the result's head has all of its runs, in memory."""
    if not sources:
        raise CalispanError("There is nothing to merge. Give at least one result.")
    for output in outputs:
        output.check_place(())
    if not outputs:
        return _merged(sources, (), recover, keep)
    with open_publication(outputs, _token(sources, outputs)) as publication:
        pending = publication.unpublished()
        for output in pending:
            output.check_finished()
            output.check_replaceable()
        merged = _merged(sources, pending, recover, keep)
        publication.publish(pending, partial(write_result, merged, in_threads))
    return merged


def _merged(
    sources: Sequence[RunsLike], outputs: Sequence[Output], recover: bool, keep: bool
) -> Stream:
    parts = [
        stream_of(x) if isinstance(x, Runs) else read_stream(as_path(x), recover) for x in sources
    ]
    labels = [f"result {i}" if isinstance(x, Runs) else str(x) for i, x in enumerate(sources)]
    merged, earlier = merge_streams(parts, labels), list[Recording]()
    for part, label in zip(parts, labels, strict=True):
        if problem := other_preparation(earlier, part.head.recordings):
            if any(output.append and not output.force for output in outputs):
                raise CalispanError(
                    f"{label}: nothing is appended, since {problem}. If that is meant, add --force."
                )
            warn(f"{label}: {problem}.")
        earlier += part.head.recordings
    check_room(outputs, merged.count, merged.head.tensors)
    for output in outputs:
        for source, part in zip(sources, parts, strict=True):
            _check_nothing_lost(output, source, part, merged)
            if parts[1:] and output.append and output.occupied:
                check_new(output, read_head(output.path), part)
    return stream_of(take_rows(merged.whole(), slice(None))) if keep else merged


def _check_nothing_lost(output: Output, source: RunsLike, part: Stream, merged: Stream) -> None:
    lost = [OPTIONAL[name].noun for name in OPTIONAL if name in {*part.totals} - {*merged.totals}]
    if lost and not isinstance(source, Runs) and real(as_path(source)) == output.target:
        raise CalispanError(
            f"{output.path}: would lose its {listing(lost)}, since the other runs have none. "
            "Merge into a new store."
        )


def _token(sources: Sequence[RunsLike], outputs: Sequence[Output]) -> str:
    """What tells this job from another. An input that is also an output changes as it runs."""

    def identity(source: RunsLike) -> object:
        if isinstance(source, Runs):
            tables = [np.ascontiguousarray(x).data for x in (source.minima, source.maxima)]
            return [each.digest() for each in in_threads(hashlib.sha256, tables)]
        path = real(as_path(source))
        with file_errors(source):
            changing = any(str(path) == str(output.target) for output in outputs)
            return str(path), changing or stamp(path / "zarr.json" if is_store_name(path) else path)

    return token_of(*map(identity, sources))
