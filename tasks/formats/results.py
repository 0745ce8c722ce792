"""Choose among the formats that hold runs."""

from os import PathLike
from pathlib import Path
from typing import Protocol

from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.core.stream import Stream, stream_of
from calispan.tasks.formats import hdf5, minmax_hdf5, ommd, zarr_io, zarr_store, zarr_writing
from calispan.tasks.formats.matching import name_tensors
from calispan.tasks.frontends import ModelLike, load_model
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import CalispanError, warn
from calispan.tasks.support.python_terms import public


class RunsFormat(Protocol):
    def write(self, runs: Stream, path: Path) -> None: ...

    def append(self, runs: Stream, existing: Path, path: Path) -> None:
        """Stage, at `path`, the runs of `existing` and then `runs`."""


def read_head(path: Path) -> Runs:
    """Enough of an output's runs to tell whether others can join them."""
    found = format_of(path)
    if found is zarr_writing:
        runs = zarr_store.Stored(path).stream()
        # An append writes the last chunks again, so damage there is best found before the work.
        take_rows(runs.read(range(max(0, runs.count - 1), runs.count)), slice(None))
        return runs.head
    return ommd.read_head(path) if found is ommd else minmax_hdf5.read_head(path)


def read_published(path: Path) -> Stream:
    """An output's runs, whether or not a job is adding to them."""
    is_store = format_of(path) is zarr_writing
    return zarr_store.Stored(path).stream() if is_store else stream_of(read_runs(path))


def format_of(path: Path) -> RunsFormat:
    suffix = path.suffix.lower()
    if suffix in ommd.SUFFIXES:
        return ommd
    if suffix in hdf5.SUFFIXES:
        return minmax_hdf5
    if suffix == zarr_io.SUFFIX:
        return zarr_writing
    raise CalispanError(
        f"{path}: the suffix picks the result format. Use .bin or .ommd for OMMD, "
        ".h5 or .hdf5 for ONE's HDF5, or .zarr for a run store."
    )


@public
def read_runs(
    path: str | PathLike[str], model: ModelLike | None = None, *, recover: bool = False
) -> Runs:
    """Read a result file of any format.

    Args:
        path: An OMMD file, ONE's min/max HDF5 or a run store.
        model: The recorded model, which adds the names that ONE's formats lack.
        recover: Take the whole runs of a cut-off OMMD file, instead of refusing it.
    """
    path = as_path(path)
    found = _format_held(path)
    if found is zarr_writing:
        runs = zarr_store.read(path)
        _warn_if_unfinished(path)
    else:
        runs = ommd.read(path, recover) if found is ommd else minmax_hdf5.read(path)
    return runs if model is None else name_tensors(runs, str(path), load_model(model))


def read_stream(path: Path, recover: bool = False) -> Stream:
    """Only a run store is left where it is. ONE's formats are read whole."""
    if _format_held(path) is not zarr_writing:
        return stream_of(read_runs(path, recover=recover))
    runs = zarr_store.Stored(path).stream()
    _warn_if_unfinished(path)
    return runs


def _format_held(path: Path) -> RunsFormat:
    if hdf5.is_hdf5(path):
        return minmax_hdf5
    try:
        return format_of(path)
    except CalispanError:
        raise CalispanError(
            f"{path}: not recorded runs. Give a .bin, .ommd, .h5 or .zarr result, which "
            "`calispan record` makes from data."
        ) from None


def _warn_if_unfinished(path: Path) -> None:
    if zarr_store.is_unfinished(zarr_store.locate(path)):
        warn(
            f"{path}: a job that writes it is unfinished. These are the runs from before that job."
        )
