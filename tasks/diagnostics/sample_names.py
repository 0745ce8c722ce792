"""Say which samples are meant, in the user's terms: datasets, folders and indices."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.core.selection import index_spans
from calispan.tasks.support.errors import listing
from calispan.tasks.support.text_table import Row

_MOST_NAMED, _NEARLY_ALL = 5, 0.9


def origin(runs: Runs, place: int | np.intp) -> Row:
    names = ("file", "dataset")
    return {"sample": int(runs.samples[place]), **{x: runs.arrays[x][place] for x in names}}


def datasets_of(runs: Runs) -> list[str]:
    return [name for name in dict.fromkeys(runs.arrays["dataset"]) if name]


def sample_name(row: Row, with_dataset: bool) -> str:
    dataset = f" of {row['dataset']}" if with_dataset and row["dataset"] else ""
    return f"{row['sample']}{dataset}" + (f" ({row['file']})" if row["file"] else "")


def what_tells_apart(runs: Runs, places: NDArray[np.intp]) -> str:
    """Such as "the files in photos/night". It is empty if the runs are scattered."""
    for words, labels in _labellings(runs):
        every, own = Counter(labels), Counter(labels[place] for place in places)
        theirs = [label for label, count in own.items() if count >= _NEARLY_ALL * every[label]]
        covered = sum(own[label] for label in theirs)
        if all(theirs) and len(theirs) <= _MOST_NAMED and covered >= _NEARLY_ALL * len(places):
            exact = covered == len(places) == sum(every[label] for label in theirs)
            return f"{'' if exact else 'mostly '}{words} {listing(theirs)}"
    (dataset, *others), samples = (
        dict.fromkeys(runs.arrays["dataset"][places]),
        runs.samples[places],
    )
    if others:
        return ""
    of = f" of {dataset}" if datasets_of(runs)[1:] else ""
    if len(spans := index_spans(samples)) <= _MOST_NAMED:
        return f"sample{'s' * (len(samples) > 1)} {listing(spans)}{of}"
    if len(samples) >= _NEARLY_ALL * (np.ptp(samples) + 1):
        return f"mostly samples {samples.min()}-{samples.max()}{of}"
    return ""


def _labellings(runs: Runs) -> Iterator[tuple[str, Sequence[str]]]:
    yield "the samples of", list(runs.arrays["dataset"])
    files = runs.arrays["file"]
    if not any(files):
        return
    folders = [name.split("/")[:-1] for name in files]
    for depth in range(1, 1 + max(map(len, folders))):
        yield "the files in", ["/".join(parts[:depth]) for parts in folders]
    yield "the files that end in", [PurePosixPath(name).suffix for name in files]
