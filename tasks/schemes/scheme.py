"""Scheme: the formats in which one operator keeps its weights and its activations."""

from typing import NamedTuple

from calispan.tasks.schemes.format import Format, Granularity

INT8, UINT8, INT16 = Format(8), Format(8, signed=False), Format(16, symmetric=True)
ACTIVATIONS = {each.dtype: each for each in (UINT8, INT8, INT16)}
WEIGHTS_8, WEIGHTS_7 = (Format(x, symmetric=True, granularity=Granularity.CHANNEL) for x in (8, 7))
ONES_UINT8 = Format(8, signed=False, like_one=True)


DYNAMIC_INT8 = Format(8, signed=False, granularity=Granularity.RUN)
DYNAMIC, WEIGHTS_ONLY = "dynamic", "weights"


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
    def is_hybrid(self) -> bool:
        """Whether it has integer weights, but takes and gives floats. It needs no range."""
        return bool(self.weights) and self.activations in (None, DYNAMIC_INT8)


FLOAT = Scheme()
