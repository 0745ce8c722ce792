"""The tasks that pack one chunk of one input, and store it."""

from typing import Any

from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.pack import pack
from calispan.tasks.datasets.dataset import Dataset


def pack_chunk(chunk: Dataset, input: int, axis: int, shape: tuple[int, ...]) -> NDArray[Any]:
    tensors = [sample.tensors[input] for sample in chunk.load()]
    for sample, tensor in zip(chunk.samples, tensors, strict=True):
        if tensor.shape != shape:
            raise CalispanError(
                f"{chunk.source.label}: sample {sample}, input {input} has shape {tensor.shape}, "
                f"but the first sample has {shape}. Only samples of one shape can be packed."
            )
    return pack(tensors, axis)


def store_block(stored: Any, index: tuple[int, ...], block: NDArray[Any], axis: int) -> int:
    """Write one whole chunk of a Zarr array, and return how many samples it held."""
    if block.size:
        stored.blocks[index] = block
    return int(block.shape[axis])
