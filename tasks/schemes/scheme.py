"""Scheme: the formats in which one operator keeps its weights and its activations."""

from typing import NamedTuple

from calispan.tasks.schemes import DYNAMIC, WEIGHTS_ONLY
from calispan.tasks.schemes.format import Format, Granularity

INT8, UINT8, INT16 = Format(8), Format(8, signed=False), Format(16, symmetric=True)
ACTIVATIONS = {each.dtype: each for each in (UINT8, INT8, INT16, Format(16, signed=False))}
WEIGHTS_16, WEIGHTS_8, WEIGHTS_7 = (
    Format(bits, symmetric=True, granularity=Granularity.CHANNEL) for bits in (16, 8, 7)
)
ONES_UINT8 = Format(8, signed=False, like_one=True)
DYNAMIC_INT8 = Format(8, signed=False, granularity=Granularity.RUN)


class Scheme(NamedTuple):
    """None stands for floats."""

    weights: Format | None = None
    activations: Format | None = None

    @property
    def name(self) -> str:
        """What users call it: as a rule, the type of its activations."""
        if self.is_hybrid:
            return DYNAMIC if self.activations else WEIGHTS_ONLY
        return self.activations.dtype if self.activations else "float32"

    @property
    def dtype(self) -> str:
        """What --dtype calls it."""
        return self.name.replace("uint16", "int16")

    @property
    def bits(self) -> int:
        """Of its activations."""
        return self.activations.bits if self.activations else 32

    @property
    def is_hybrid(self) -> bool:
        """Whether it has integer weights, but takes and gives floats. It needs no range."""
        return bool(self.weights) and self.activations in (None, DYNAMIC_INT8)


FLOAT = Scheme()
