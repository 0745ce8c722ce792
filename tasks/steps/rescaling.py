"""What smoothing and equalising share: a layer's channels are scaled, and its weights undo it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Channels
from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import Tunable, as_matrix, as_stored, by_output
from calispan.tasks.graph.rotation import rotated
from calispan.tasks.schemes.format import Format

Vector = NDArray[np.float64]
_HEADROOM = 1.5
_MOST_OUTPUTS = 512  # More rows of weights add little to an estimate.


@dataclass(frozen=True, eq=False)
class Rescaling:
    """The layer now reads (x - shift) / inputs, and gives its result times `outputs`.

    With a `rotation`, x is the input after groups of that many channels are rotated.
    """

    axes: tuple[int, int]
    inputs: Vector | None = None
    shift: Vector | None = None
    outputs: Vector | None = None
    rotation: int = 0

    @cached_property
    def key(self) -> bytes:
        """The same for two that do the same."""
        parts = (
            b"-" if x is None else x.tobytes() for x in (self.inputs, self.shift, self.outputs)
        )
        return hashlib.sha256(b"%d" % self.rotation + b"/".join(parts)).digest()

    def __call__(self, weights: NDArray[Any]) -> NDArray[Any]:
        return as_stored(self.matrix(as_matrix(weights, self.axes)), weights, self.axes)

    def matrix(self, matrix: NDArray[Any]) -> NDArray[Any]:
        if self.rotation:
            matrix = self.rotated(matrix[..., 0])[..., np.newaxis]
        if self.inputs is not None:
            matrix = matrix * by_output(self.inputs.astype(np.float32), matrix)
        if self.outputs is not None:
            matrix = matrix * self.outputs.astype(np.float32)[:, np.newaxis, np.newaxis]
        return matrix

    def bias(self, layer: Tunable, graph: Graph) -> Vector:
        bias = layer.bias
        if self.shift is not None:
            bias = bias + np.einsum("oik,i->o", layer.matrix(graph), self.rotated(self.shift))
        return bias if self.outputs is None else bias * self.outputs

    def rotated(self, values: NDArray[Any]) -> NDArray[Any]:
        """Along the last axis. The same call undoes it."""
        return rotated(values, self.rotation) if self.rotation else values


def plausible_extremes(figures: Channels) -> tuple[Vector, Vector]:
    """A channel that was quiet in calibration may wake on other data, and must not be cut off.

    So each is taken to reach somewhat further than the median one, within the tensor's extremes.
    """
    low, high, means = figures.minima, figures.maxima, figures.means
    below, above = (_HEADROOM * np.median(reach) for reach in (means - low, high - means))
    return np.clip(means - below, low.min(), low), np.clip(means + above, high, high.max())


class NoiseEstimate:
    """The rounding noise in one layer's output, in closed form, as its input's channels are scaled.

    Rounding an input adds its step squared times the squared weights. Rounding a weight adds its
    step squared times that input's variance; bias correction takes care of the mean.
    """

    def __init__(self, matrix: NDArray[Any], variances: Vector, weights: Format) -> None:
        groups, self._unit_noise = len(variances) // matrix.shape[1], weights.noise(-1, 1)
        step = max(1, len(matrix) // _MOST_OUTPUTS) if groups == 1 else 1
        grouped = matrix[::step].reshape(groups, -1, *matrix.shape[1:])
        self._largest = np.abs(grouped).max(axis=3)
        self._squares = np.square(grouped).sum(axis=(1, 3), dtype=float).ravel() * step
        self._variances, self._taps = variances, matrix.shape[2] * step

    @property
    def largest_weights(self) -> Vector:
        """Of each input channel."""
        return np.asarray(self._largest.max(axis=1).ravel(), float)

    @property
    def signal(self) -> float:
        return float(self._squares @ self._variances) or 1.0

    def noise(self, inputs: Vector, input_noise: float) -> float:
        """With each channel divided by its entry of `inputs`, and then given that much noise."""
        factors = inputs.reshape(len(self._largest), 1, -1).astype(np.float32)
        largest = (self._largest * factors).max(axis=2).astype(float)
        variances = (self._variances / inputs**2).reshape(len(factors), -1).sum(axis=1)
        from_weights = (largest**2).sum(axis=1) @ variances * self._taps * self._unit_noise
        return float(input_noise * (self._squares @ inputs**2) + from_weights)


def relative_noise(estimates: Iterable[NoiseEstimate], inputs: Vector, input_noise: float) -> float:
    return sum(estimate.noise(inputs, input_noise) / estimate.signal for estimate in estimates)
