"""Choose among the formats that hold runs."""

from os import PathLike
from pathlib import Path
from typing import Protocol

import h5py

from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import CalispanError, file_errors, warn
from calispan.tasks.core.runs import Runs
from calispan.tasks.formats import hdf5, minmax_hdf5, ommd, zarr_io, zarr_store
from calispan.tasks.formats.matching import name_tensors


class RunsFormat(Protocol):
    def read(self, path: Path) -> Runs: ...

    def write(self, runs: Runs, path: Path) -> None: ...

    def append(self, runs: Runs, existing: Path, path: Path) -> None:
        """Write the runs of `existing` and then `runs` to `path`."""


def format_of(path: Path) -> RunsFormat:
    suffix = path.suffix.lower()
    if suffix in ommd.SUFFIXES:
        return ommd
    if suffix in hdf5.SUFFIXES:
        return minmax_hdf5
    if suffix == zarr_io.SUFFIX:
        return zarr_store
    raise CalispanError(
        f"{path}: the suffix picks the result format. Use .bin or .ommd for OMMD, "
        ".h5 or .hdf5 for ONE's HDF5, or .zarr for a run store."
    )


def read_runs(
    path: str | PathLike[str], model: ModelLike | None = None, *, recover: bool = False
) -> Runs:
    """Read a result file of any format.

    Args:
        path: An OMMD file, ONE's min/max HDF5 or a run store.
        model: The recorded model, which adds the names that ONE's formats lack.
        recover: Take the whole runs of a cut-off OMMD file, instead of refusing it.
    """
    path = Path(path)
    with file_errors(path):
        is_hdf5 = h5py.is_hdf5(path)
    try:
        result_format = minmax_hdf5 if is_hdf5 else format_of(path)
    except CalispanError:
        raise CalispanError(
            f"{path}: not recorded runs. Give a .bin, .ommd, .h5 or .zarr result, which "
            "`calispan record` makes from data."
        ) from None
    runs = ommd.read(path, recover) if result_format is ommd else result_format.read(path)
    if zarr_store.is_unfinished(zarr_store.locate(path)):
        warn(
            f"{path}: a job that writes it is unfinished. These are the runs from before that job."
        )
    return runs if model is None else name_tensors(runs, str(path), load_model(model))
