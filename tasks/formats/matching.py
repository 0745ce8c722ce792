"""Decide whether two sets of runs are of one model, and line up their columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from calispan.tasks.core.runs import Runs, take_columns
from calispan.tasks.core.stream import Stream, chained
from calispan.tasks.graph.tensors import Tensor, TensorKey
from calispan.tasks.models.model import Model
from calispan.tasks.statistics import OPTIONAL
from calispan.tasks.statistics.extremes import blank_runs
from calispan.tasks.support.errors import CalispanError, listing, warn

_SKIPPED_BY_ONERT = ("IF", "WHILE", "SPLIT", "SPLIT_V", "TOPK_V2", "UNPACK")


def merge_streams(parts: Sequence[Stream], labels: Sequence[str]) -> Stream:
    """Join runs of one model, in order. `labels` name the parts in errors."""
    heads = align([part.head for part in parts], labels)
    for name, option in OPTIONAL.items():
        lacking = [x for x, head in zip(labels, heads, strict=True) if name not in head.statistics]
        if 0 < len(lacking) < len(parts):
            warn(f"The merged runs have no {option.noun}, since {listing(lacking)} had none.")
    widened = partial(with_tensors, tensors=heads[0].tensors)
    return chained([part.changed(head, widened) for part, head in zip(parts, heads, strict=True)])


def name_stream(runs: Stream, label: str, model: Model) -> Stream:
    head = name_tensors(runs.head, label, model)
    return runs.changed(head, partial(with_tensors, tensors=head.tensors))


def align(parts: Sequence[Runs], labels: Sequence[str]) -> list[Runs]:
    """Check that the parts are of one model, and give them all the same tensors."""
    # Each part is checked against the one that knows most about the model.
    best = max(
        range(len(parts)),
        key=lambda i: (parts[i].named, bool(parts[i].model_digest), len(parts[i].tensors)),
    )
    digests = [i for i, part in enumerate(parts) if part.model_digest]
    for i, part in enumerate(parts):
        other = digests[0] if i in digests[1:] else best
        if i != other:
            check_same_model(part, labels[i], parts[other], labels[other])
    peers = [part for part in parts if part.named == parts[best].named]
    tensors = sorted({t.key: t for part in reversed(peers) for t in part.tensors}.values())
    return [with_tensors(part, tensors) for part in parts]


def name_tensors(runs: Runs, label: str, model: Model) -> Runs:
    """The same runs under the model's own list of tensors, if they are that model's."""
    if not runs.named:
        # onert adds a copying operator, and a record of it, for each output that needs one.
        copies = range(model.operators, model.operators + model.copied_outputs)
        added = {TensorKey(0, 0, "op", position) for position in copies}
        own = [tensor for tensor in runs.tensors if tensor.key not in added]
        runs = with_tensors(runs, own)
    reference = blank_runs(model.tensors, [0], model_digest=model.digest)
    reference.minima[0] = [np.nan if t.op_type in _SKIPPED_BY_ONERT else 0 for t in model.tensors]
    problem = _difference(runs, label, reference, model.label)
    if problem:
        raise CalispanError(
            f"{label}: not recorded from {model.label}: {problem}. "
            "Give the very model file that was recorded."
        )
    return with_tensors(runs, model.tensors)


def check_same_model(first: Runs, first_label: str, second: Runs, second_label: str) -> None:
    problem = _difference(first, first_label, second, second_label)
    if problem:
        raise CalispanError(
            f"{first_label} and {second_label} are not of the same model: {problem}. "
            "Keep each model's runs in a file of their own."
        )


def _difference(first: Runs, first_label: str, second: Runs, second_label: str) -> str:
    if first.model_digest and second.model_digest:
        if first.model_digest == second.model_digest:
            return ""
        return f"the digests are {first.model_digest[:12]} and {second.model_digest[:12]}"
    if first.named and second.named:
        ours, theirs = ({tensor.key for tensor in side.tensors} for side in (first, second))
        odd = _where_both_went(ours ^ theirs, ours, theirs)
        return f"only one has {listing(sorted(odd))}" if odd else ""
    for label, extra in (
        (first_label, _unexplained(first, second)),
        (second_label, _unexplained(second, first)),
    ):
        if extra:
            return f"only {label} has {listing(extra)}"
    return ""


def _unexplained(runs: Runs, other: Runs) -> list[TensorKey]:
    """The entries of `runs` that `other` lacks, unless they may just have gone unobserved."""
    ours, theirs = ({tensor.key.entry for tensor in side.tensors} for side in (runs, other))
    extra = ours - theirs
    if not extra or not theirs:
        return []
    if other.named:
        return sorted(extra)
    extra = _where_both_went(extra, ours, theirs)
    unobserved = np.asarray(np.isnan(runs.minima).any(axis=0))
    extra -= {t.key.entry for t, gap in zip(runs.tensors, unobserved, strict=True) if gap}
    if not _where_both_went(theirs - ours, ours, theirs):
        # A hole among the keys is an unobserved tensor; a shorter list is a smaller model.
        last = {key[:2]: key for key in sorted(theirs)}
        extra = {key for key in extra if key > last.get(key[:2], min(theirs))}
    return sorted(extra)


def _where_both_went(
    keys: set[TensorKey], ours: set[TensorKey], theirs: set[TensorKey]
) -> set[TensorKey]:
    """A whole subgraph may be missing from runs that never entered it."""
    shared = {key.subgraph for key in ours} & {key.subgraph for key in theirs}
    return {key for key in keys if key.model or key.subgraph in shared}


def with_tensors(runs: Runs, tensors: Sequence[Tensor]) -> Runs:
    """The same runs under a fuller list of tensors. An envelope stands for each output."""
    if [t.key for t in runs.tensors] == [t.key for t in tensors]:
        return replace(runs, tensors=tuple(tensors))
    columns = {tensor.key: column for column, tensor in enumerate(runs.tensors)}
    wanted = [columns.get(t.key if runs.named else t.key.entry, -1) for t in tensors]
    return take_columns(runs, wanted, tensors)
