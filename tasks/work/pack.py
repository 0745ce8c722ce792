"""Pack one chunk: one input into a Zarr array, or every input for ONE's HDF5."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.pack import pack
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.source import Sample
from calispan.tasks.formats import packed_array
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.support.stopping import check_not_stopped


def pack_chunk(chunk: Dataset, input: int, axis: int, shape: tuple[int, ...]) -> NDArray[Any]:
    tensors = []
    for index, sample in zip(chunk.samples, chunk.without_state.load(), strict=True):
        check_not_stopped()
        tensors.append(sample.tensors[input])
        if tensors[-1].shape != shape:
            raise CalispanError(
                f"{chunk.source.label}: sample {index}, input {input} has shape "
                f"{tensors[-1].shape}, but the first sample has {shape}. "
                "Only samples of one shape can be packed."
            )
    return pack(tensors, axis)


def store_chunk(
    path: Path,
    label: str,
    input: int,
    axis: int,
    shape: tuple[int, ...],
    bench: Workbench,
    rows: range,
    chunk: Dataset,
) -> Arrays:
    """The block goes into the array, so the result is only a mark that it is there."""
    packed_array.write_block(path, label, axis, rows, pack_chunk(chunk, input, axis, shape))
    return {}


def pack_samples(raw: bool, bench: Workbench, rows: range, chunk: Dataset) -> Arrays:
    """Each batch's files as "<batch>", and its inputs as "<batch>/<input>"."""
    part = {}
    for number, batch in enumerate(chunk.batches(raw)):
        check_not_stopped()
        part[str(number)] = np.array(batch.files, str)
        part |= {f"{number}/{position}": block for position, block in enumerate(batch.blocks)}
    return part


def unpack_samples(inputs: int, parts: Iterable[Arrays]) -> Iterator[Sample]:
    for part in parts:
        for number in range(len(part) // (1 + inputs)):
            blocks = [part[f"{number}/{position}"] for position in range(inputs)]
            for row, file in enumerate(part[str(number)].tolist()):
                yield Sample([block[row, ...] for block in blocks], file)
