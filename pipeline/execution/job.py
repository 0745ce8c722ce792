"""Job: work in chunks, described so that one executor can run it anywhere and resume it."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, ResourceError

Result = TypeVar("Result", covariant=True)
Fingerprint = Mapping[str, str]
"""Everything that decides a job's result, part by part. Chunks and workers do not."""


@dataclass(frozen=True, eq=False)
class Job(Generic[Result]):
    """Each chunk of rows gives a *part*, which must be named arrays if it is to be saved.

    The functions must pickle.
    """

    name: str
    activity: str
    """What the progress bar calls it."""
    rows: Dataset | Sequence[Any]
    chunk_size: int
    work: Callable[[Workbench, range, Any], Any]
    """From a chunk's places and its rows to its part."""
    merge: Callable[[Iterable[Arrays]], Arrays] | None
    """From consecutive parts to one. Without it, they stay apart."""
    finish: Callable[[Iterable[Any]], Result]
    """From the parts that are left, in order, to the result."""
    models: Sequence[Model | ModelFiles] = ()
    """Those that `work` gets from the workbench."""
    identity: str = ""
    """Names the tasks. Without it, they differ from those of every other job."""
    unit: str = "samples"
    merge_width: int = 16
    """How many parts are merged, and so held, at once."""
    most_merged: int | None = None
    """How many rows a saved part may cover, where its size grows with them."""
    needs_processes: bool = False
    """Whether threads would only take turns."""
    stores: Sequence[Path] = ()
    """The folders that `work` itself reads or writes."""

    def shared_paths(self) -> list[Path]:
        """What every worker must be able to see."""
        data = self.rows.source.shared_paths() if isinstance(self.rows, Dataset) else ()
        models = (m if isinstance(m, Model) else m.model for m in self.models)
        weights = (path for m in models for path in m.weight_files[:1])
        return [*islice(data, 1), *weights, *self.stores]


def joined_lists(parts: Iterable[list[Any]]) -> list[Any]:
    return [item for part in parts for item in part]


def token_of(*values: object) -> str:
    """A short name for a fingerprint's items, or for other plain values."""
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:16]


def job_token(fingerprint: Fingerprint) -> str:
    return token_of(*sorted(fingerprint.items()))


def entry_fingerprint(model: Model | None) -> Fingerprint:
    """How the data enters the model, as far as that is not the usual way."""
    if not model:
        return {}
    found = {
        "signature": model.signature if model.entry else "",
        "state": model.state if model.streams else "",
        "feedback": " ".join(map(str, model.feedback)),
        "inputs": " ".join(model.overridden),
    }
    return {key: value for key, value in found.items() if value}


def is_bad_input(error: BaseException) -> bool:
    """Bad input fails every try, and mending it makes another job, so its work is of no use."""
    return isinstance(error, CalispanError) and not isinstance(error, ResourceError)
