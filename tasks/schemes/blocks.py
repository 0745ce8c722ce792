"""Weights in blocks: each run of a row's values has a scale of its own."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BFLOAT16_DROPS = 16  # Of a float32's bits.


@dataclass(frozen=True)
class BlockFormat:
    """Steps count from 0. Without zero points, the middle step stands for zero."""

    bits: int
    block: int
    zero_points: bool
    scale_type: str
    """float32 or float16; or bfloat16, for a float16 of which a runtime keeps only 8 bits."""

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def limits(self) -> tuple[int, int]:
        """Kernels for 8 bits take the grid to be symmetric."""
        return int(self.bits == 8), 2 * self.middle - 1

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block)

    def size(self, rows: int, columns: int) -> int:
        """In bytes."""
        blocks, scale = self.blocks(columns), 4 if self.scale_type == "float32" else 2
        zeros = -(-blocks * self.bits // 8) if self.zero_points else 0
        return rows * (blocks * (self.block * self.bits // 8 + scale) + zeros)

    def as_stored(self, scales: NDArray[np.float32]) -> NDArray[Any]:
        """Above zero, and exactly as the runtime will have them."""
        if self.scale_type == "bfloat16":
            halved = scales.view(np.uint32) + np.uint32(1 << (_BFLOAT16_DROPS - 1))
            scales = (halved >> _BFLOAT16_DROPS << _BFLOAT16_DROPS).view(np.float32)
        if self.scale_type == "float32":
            return scales.clip(1e-30)
        return scales.clip(float(np.finfo(np.float16).smallest_subnormal)).astype(np.float16)

    def packed(self, steps: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Two to a byte if they have 4 bits, the first in the low half."""
        if self.bits == 8:
            return steps
        steps = np.pad(steps, ((0, 0), (0, steps.shape[1] % 2)))
        return np.asarray(steps[:, ::2] | (steps[:, 1::2] << 4), np.uint8)


class PackedWeight(NamedTuple):
    """Each has a row for every output."""

    steps: NDArray[np.uint8]
    """Packed, and padded to whole blocks."""
    scales: NDArray[Any]
    zeros: NDArray[np.uint8]
    """Not packed."""

    def rows(self, chosen: slice) -> "PackedWeight":
        return PackedWeight(*(values[chosen] for values in self))

    def floats(self, form: BlockFormat, columns: int) -> NDArray[np.float32]:
        steps = self.steps if form.bits == 8 else np.stack([self.steps & 15, self.steps >> 4], -1)
        values = steps.reshape(*self.scales.shape, form.block).astype(np.float32)
        values -= self.zeros[..., np.newaxis]
        values *= self.scales.astype(np.float32)[..., np.newaxis]
        return values.reshape(len(values), -1)[:, :columns]
