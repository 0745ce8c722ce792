"""What was found about the samples: outliers, whether there are enough, and drift."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.commands import Commands
from calispan.tasks.diagnostics.convergence import ENOUGH_RUNS, MARGIN, Convergence
from calispan.tasks.diagnostics.drift import FEWEST_TO_TEST, SAME_FACTOR, times_as_wide
from calispan.tasks.diagnostics.findings import Finding, Level, finding, tensor_name
from calispan.tasks.diagnostics.groups import Group
from calispan.tasks.diagnostics.minority import FEWEST_RUNS
from calispan.tasks.diagnostics.outliers import FAINT, Outliers
from calispan.tasks.diagnostics.sample_names import datasets_of, sample_name, what_tells_apart
from calispan.tasks.support.errors import listing, plural
from calispan.tasks.support.text_table import Row

# Fewer faint samples than this share do no harm. From the next, a group is a part of the data.
_HARMLESS_SHARE, _LARGE_SHARE, _FEWEST_IN_A_LARGE_GROUP = 0.02, 0.05, 5


def group_row(group: Group, runs: Runs) -> Row:
    return {
        "samples": len(group.places),
        "kind": group.kind,
        "where": what_tells_apart(runs, group.places),
        **runs.tensors[group.column].row(),
        "factor": group.factor,
        "offset": group.offset,
        **dict(zip(("min", "max"), group.ends, strict=True)),
        **dict(zip(("usual_min", "usual_max"), group.usual_ends, strict=True)),
    }


def about_outliers(
    outliers: Outliers, groups: Sequence[Row], runs: Runs, commands: Commands
) -> Finding:
    if len(runs) < FEWEST_RUNS:
        detail = f"That takes at least {FEWEST_RUNS} runs."
        return finding("note", "outliers", "Too few runs to find outliers.", detail)
    rows = outliers.rows
    if not rows:
        detail = "No sample stands well apart from the others."
        return finding("fine", "outliers", "No outlier samples.", detail)
    several, them = bool(datasets_of(runs)[1:]), "them" if rows[1:] else "it"
    named = listing(sample_name(row, several) for row in rows)
    parts = [_group_in_words(group) for group in groups[:3]]
    samples = f"sample{'s' * bool(rows[1:])} {named}"
    if outliers.natural:
        parts.append(f"The model reacts strongly to {samples}, though the input is of usual size.")
    else:
        parts.append(f"Check the scaling and preprocessing of {samples}.")
    if infinite := sum(row["times_wider"] == np.inf for row in rows):
        parts.append(f"A range is made infinite by {plural(infinite, 'sample')}.")
    only_faint = all(row["problem"] == FAINT for row in rows)
    if outliers.gains.max() >= 0.05:
        best = runs.tensors[int(outliers.gains.argmax())]
        parts.append(
            f"Leaving {them} out wins back {rows[-1]['bits_gained']:.1f} bits on average, and "
            f"{outliers.gains.max():.1f} in {tensor_name(best.row())}."
        )
    elif only_faint:
        parts.append("A faint sample widens no range, but it adds nothing either.")
    headline = f"{plural(len(rows), 'outlier sample')}."
    least = max(_FEWEST_IN_A_LARGE_GROUP, _LARGE_SHARE * len(runs))
    if large := sum(group["samples"] >= least for group in groups):
        count = "two" if large == 1 else large + 1
        headline = f"The data falls into {count} groups, with {headline}"
        parts.append("The largest group is taken as the right one. Check that it is.")
    harmless = only_faint and len(rows) < _HARMLESS_SHARE * len(runs)
    level: Level = "note" if harmless or outliers.natural else "problem"
    parts.append(f"This leaves {them} out:")
    return finding(level, "outliers", headline, *parts, command=commands.without(outliers.places))


def _group_in_words(group: Row) -> str:
    change = {
        "too large": f"{group['factor']:.3g} times as wide",
        "too small": f"{1 / max(group['factor'], 1e-38):.3g} times narrower",
        "offset": f"offset by {group['offset']:+.3g}",
    }[group["kind"]]
    where = f" ({group['where']})" if group["where"] else ""
    words = f"In {plural(group['samples'], 'sample')}{where}, {tensor_name(group)} is"
    if group["min"] == group["max"]:  # Its figures would be a sample's own value.
        return f"{words} {group['kind']}."
    return (
        f"{words} {change}: typically {group['min']:.3g} to {group['max']:.3g}, "
        f"against {group['usual_min']:.3g} to {group['usual_max']:.3g} in the others."
    )


def about_sameness(runs: Runs, commands: Commands) -> Iterator[Finding]:
    """The extremes of data alone can well be the same, so this needs a model's tensors."""
    inner = [column for column, tensor in enumerate(runs.tensors) if tensor.key.kind != "input"]
    if inner and len(runs) >= FEWEST_RUNS:
        tables = runs.minima, runs.maxima
        if not any((np.fmax.reduce(table) > np.fmin.reduce(table)).any() for table in tables):
            yield finding(
                "problem",
                "outliers",
                "All samples seem to be the same.",
                "Every run has the very same extremes, so the ranges will not suit real data.",
                "This shows what one sample gives:",
                command=commands.dump(0),
            )


def about_convergence(found: Convergence, outliers: int) -> Finding:
    parts = []
    if found.growth is not None:
        parts.append(
            f"The last doubling of the data widened 9 in 10 ranges by at most {found.growth:.0%}. "
            f"Of held-out runs, {found.clipped:.1%} would clip in some tensor, and "
            f"{found.clipped_badly:.1%} by more than {MARGIN:.0%} of its range."
        )
    if found.verdict == "enough":
        headline = f"There is enough data{', even without the outliers' * bool(outliers)}."
        return finding("fine", "convergence", headline, *parts)
    if found.runs < ENOUGH_RUNS:
        parts.append(f"Rare extremes take at least {ENOUGH_RUNS} runs to show, not {found.runs}.")
    else:
        parts.append("If twice the data does not settle them, clip: the tails are heavy.")
    aside = "The outliers are set aside here." if outliers else ""
    return finding("note", "convergence", "More data would help.", aside, *parts)


def about_drift(
    rows: Sequence[Row], names: Sequence[str], fewest_runs: int, commands: Commands
) -> Finding:
    ours, theirs = names
    drifted = [row for row in rows if row["drifted"]]
    if not drifted and fewest_runs < FEWEST_TO_TEST:
        detail = f"That takes {FEWEST_TO_TEST} in each of {ours} and {theirs}, not {fewest_runs}."
        return finding("note", "drift", "Too few runs to rule out drift.", detail)
    if not drifted:
        detail = f"No tensor differs between {ours} and {theirs} by enough to matter."
        return finding("fine", "drift", "No drift.", detail)
    (usual, count), *_ = Counter(map(_direction, drifted)).most_common()
    factor = np.median(
        [row["factor"] for row in drifted if _direction(row) == usual and row["factor"]] or 1
    )
    worst = listing((f"{tensor_name(row)} ({_change(row)})" for row in drifted), 3)
    summary = _change({"factor": factor}) if usual in ("wider", "narrower") else usual
    clipped = max(row["clipped"] for row in drifted)
    effect = f"The runs of {theirs} fit within the ranges of {ours}, but fill them differently."
    if clipped >= 0.005:
        effect = f"Up to {clipped:.0%} of its runs would clip badly under the ranges of {ours}."
    return finding(
        "problem",
        "drift",
        f"Drift in {len(drifted):,} of {plural(len(rows), 'tensor')}.",
        f"Compared with {ours}, {theirs} is typically {summary} in {plural(count, 'tensor')}.",
        f"It differs most in {worst}. {effect}",
        "Check that both had the same preprocessing. If the model will meet both, this joins them:",
        command=commands.merge(),
    )


def _direction(row: Row) -> str:
    times, move = times_as_wide(row), row.get("move") or 0
    if times >= max(SAME_FACTOR, 1 + move):
        return "wider" if row["factor"] > 1 else "narrower"
    if 1 + move >= SAME_FACTOR:
        return "moved up" if row["offset"] > 0 else "moved down"
    return (
        "wider in some runs"
        if row["clipped"] or (row["shift"] or 0) > 0
        else "narrower in some runs"
    )


def _change(row: Row) -> str:
    direction, factor = _direction(row), row["factor"]
    if direction in ("wider", "narrower") and 0 < factor < np.inf:
        return f"{times_as_wide(row):.3g} times {direction}"
    return (
        f"{direction} by {abs(row['offset']):.3g}" if direction.startswith("moved") else direction
    )
