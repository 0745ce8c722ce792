"""Find out which kind of source a path or a Python value is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from calispan.tasks.datasets import audio, images
from calispan.tasks.datasets.arrays import ArraySource
from calispan.tasks.datasets.listings import list_folder, read_list
from calispan.tasks.datasets.media import RAW_SUFFIXES, Media, ending, open_files
from calispan.tasks.datasets.numpy_files import npy_header, npz_headers
from calispan.tasks.datasets.one_hdf5 import open_one_hdf5
from calispan.tasks.datasets.source import DEFAULT_GROUP, Source
from calispan.tasks.datasets.stored_arrays import (
    hdf5_array,
    numpy_array,
    zarr_array,
)
from calispan.tasks.formats import hdf5
from calispan.tasks.formats.zarr_io import is_zarr, zarr_errors
from calispan.tasks.storage.paths import as_path, for_zarr, is_folder, is_path
from calispan.tasks.support.errors import CalispanError, file_errors, listing, log, plural

_RIVAL_SHARE = 0.25


def open_source(data: Any, group: str, media: Media, sparse: bool) -> Source:
    """The source, not yet fitted to a model."""
    if not is_path(data):
        check_no_group("Data in memory", group)
        return _in_memory(data)
    path = as_path(data)
    suffix = path.suffix.lower()
    with file_errors(path):
        if is_folder(path):
            return _zarr(path, group, sparse) if is_zarr(path) else _folder(path, media)
        path.stat()
    if suffix in hdf5.SUFFIXES or hdf5.is_hdf5(path):
        return _hdf5(path, group, sparse)
    if suffix == ".npy":
        check_no_group(path, group)
        return ArraySource(str(path), {"0": numpy_array(path, "", npy_header(path))})
    if suffix == ".npz":
        headers = npz_headers(path).items()
        members = {x.removesuffix(".npy"): numpy_array(path, x, header) for x, header in headers}
        if group not in members and group != DEFAULT_GROUP:
            raise CalispanError(f"{path}: has no array '{group}'. It holds {listing(members)}.")
        return ArraySource(
            str(path), members if group == DEFAULT_GROUP else {group: members[group]}
        )
    if suffix in (*images.SUFFIXES, *audio.SUFFIXES):
        return open_files(str(path), path.absolute().parent, [(path.name,)], media)
    return open_files(str(path), *read_list(path), media, path.absolute())


def holds_arrays(path: Path) -> bool:
    """Whether it is one of the formats that are read as they are."""
    return path.suffix.lower() in (*hdf5.SUFFIXES, ".npy", ".npz", ".zarr")


def check_no_group(label: object, group: str) -> None:
    if group != DEFAULT_GROUP:
        raise CalispanError(
            f"{label}: has no groups or named arrays, so --group {group} would do nothing. "
            "Leave it out."
        )


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "rechunk")


def _in_memory(data: Any) -> Source:
    if isinstance(data, Mapping):
        arrays = {str(name): array for name, array in data.items()}
    else:
        arrays = {str(i): x for i, x in enumerate(data if isinstance(data, tuple) else [data])}
    for name, array in arrays.items():
        if not is_array(array):
            raise CalispanError(
                f"Input {name} is a {type(array).__name__}. Give a path, a NumPy or Dask array "
                "with samples along its first axis, or a tuple or dict with one array per input."
            )
    return ArraySource("arrays", arrays)


def _hdf5(path: Path, group: str, sparse: bool) -> Source:
    with hdf5.read_hdf5(path) as file:
        node = file.get(group, file if group == DEFAULT_GROUP else None)
        if isinstance(node, h5py.Dataset):
            found = {node.name.rpartition("/")[2]: node}
        elif isinstance(node, h5py.Group) and not any(x in node for x in ("0", "1", "run_0")):
            found = {name: item for name, item in node.items() if isinstance(item, h5py.Dataset)}
        else:
            found = {}
        arrays = {name: hdf5_array(path, item) for name, item in found.items()}
    if arrays:
        return ArraySource(str(path), arrays, sparse=sparse)
    return open_one_hdf5(path, group, sparse)


def _zarr(path: Path, group: str, sparse: bool) -> Source:
    import zarr

    with zarr_errors(path):
        node = zarr.open(for_zarr(path), mode="r")
        if "calispan_format" in node.attrs:
            raise CalispanError(f"{path}: holds recorded runs, not samples. Give the dataset.")
        if isinstance(node, zarr.Array):
            check_no_group(path, group)
        elif group != DEFAULT_GROUP or group in node:
            if group not in node:
                raise CalispanError(f"{path}: has no '{group}'. It holds {listing(node)}.")
            node = node[group]
        found = [node] if isinstance(node, zarr.Array) else list(node.array_values())
        found.sort(key=lambda item: item.path)
        arrays = {item.basename or "0": zarr_array(path, item) for item in found}
    return ArraySource(str(path), arrays, sparse=sparse)


def _folder(path: Path, media: Media) -> Source:
    """Images or recordings from the whole tree, else .npy or raw files from the folder itself."""
    names = list_folder(path)
    own = [name for name in names if "/" not in name]
    kinds = {
        "images": ending(names, images.SUFFIXES),
        ".npy files": ending(own, (".npy",)),
        "raw files": ending(own, RAW_SUFFIXES),
    }
    # Features may lie beside the recordings that they were made from.
    if any(media.listening) or media.home or not any(kinds.values()):
        kinds["recordings"] = ending(names, audio.SUFFIXES)
    (kind, most), (rival, next_most), *_ = sorted(kinds.items(), key=lambda item: -len(item[1]))
    # One file of another kind may be the labels, or a preview.
    if next_most and len(next_most) >= min(len(most), max(2, _RIVAL_SHARE * len(most))):
        raise CalispanError(
            f"{path}: holds {len(most):,} {kind} and {len(next_most):,} {rival}, and either could "
            "be the samples. Move one kind out of it, or give a list file that names the samples."
        )
    chosen = most if most and kind != "raw files" else own
    if not chosen:
        raise CalispanError(
            f"{path}: holds no samples. Expected images, recordings, .npy files or raw files."
        )
    if len(chosen) < len(names):
        others = sorted(set(names) - set(chosen))
        log.info(f"{path}: ignoring {plural(len(others), 'other file')}: {listing(others, 3)}.")
    return open_files(str(path), path.absolute(), [(name,) for name in chosen], media)
