"""nnkit's HDF5 tensor export: one sample's tensors at /value/<n>, named in /name."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t
from numpy.typing import NDArray

from calispan.tasks.core.minmax import as_float32
from calispan.tasks.formats.hdf5 import read_hdf5, write_hdf5
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import CalispanError

NamedTensor = tuple[str, NDArray[Any]]


def read_dump(path: str | PathLike[str]) -> list[NamedTensor]:
    """The (name, values) pairs of an nnkit export, in order.

    Args:
        path: An HDF5 file that `dump` or nnkit wrote.
    """
    with read_hdf5(as_path(path)) as file:
        if not is_dump(file):
            raise CalispanError(f"{path}: not a tensor export: expected groups /value and /name.")
        names = file["name"].attrs
        tensors = []
        for number in sorted(filter(str.isdecimal, file["value"]), key=int):
            name, values = names.get(number, b""), file["value"][number]
            if not isinstance(values, h5py.Dataset) or values.dtype.kind not in "biuf":
                raise CalispanError(f"{path}: /value/{number} is not a numeric dataset.")
            text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
            tensors.append((text, np.asarray(values[()], values.dtype.newbyteorder("="))))
        return tensors


def is_dump(file: h5py.File) -> bool:
    return all(isinstance(file.get(group), h5py.Group) for group in ("value", "name"))


def write(tensors: Iterable[NamedTensor], path: Path) -> None:
    with write_hdf5(path) as file:
        values, names = file.create_group("value"), file.create_group("name")
        for number, (name, tensor) in enumerate(tensors):
            values.create_dataset(str(number), data=as_float32(tensor), dtype=">f4")
            # nnkit's strings are null-terminated in type, yet have no room for the terminator.
            encoded = np.array(name.encode())
            string = h5t.C_S1.copy()
            string.set_size(encoded.itemsize)
            attribute = h5a.create(names.id, b"%d" % number, string, h5s.create(h5s.SCALAR))
            attribute.write(encoded, mtype=string)
