"""Layers as matrices: each output channel is one row of weights times one patch of the input."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Graph, Kind, Operator, Window


class Patches(NamedTuple):
    """How a layer reads its input. A patch lists each channel's values under the kernel in turn."""

    axis: int
    group_width: int
    """How many channels one output reads. Fewer than all, in a grouped convolution."""
    kernel: tuple[int, ...] = ()
    window: Window | None = None

    def of(self, values: NDArray[Any], most: int, seed: int) -> NDArray[Any]:
        """Up to `most` of one sample's patches, as groups by patches by their entries."""
        values = np.moveaxis(values, self.axis, -1)
        if self.window:
            values = self._windows(values, self.window)
        grid = values.shape[: values.ndim - 1 - len(self.kernel)] or (1,)
        values, count = values if values.ndim > 1 else values[np.newaxis], math.prod(grid)
        chosen = (
            np.arange(count)
            if count <= most
            else np.random.default_rng(seed).choice(count, most, replace=False)
        )
        rows = values[np.unravel_index(chosen, grid)]
        return rows.reshape(len(chosen), -1, self.group_width * math.prod(self.kernel)).swapaxes(
            0, 1
        )

    def _windows(self, values: NDArray[Any], window: Window) -> NDArray[Any]:
        """From batch, places and channels, to those and then the kernel's places."""
        rank = len(self.kernel)
        reach = [
            (size - 1) * step + 1 for size, step in zip(self.kernel, window.dilations, strict=True)
        ]
        if window.pads is None:
            sizes = zip(values.shape[1:-1], window.strides, reach, strict=True)
            totals = [
                max(0, (-(-size // stride) - 1) * stride + span - size)
                for size, stride, span in sizes
            ]
            pads = [(total // 2, total - total // 2) for total in totals]
        else:
            pads = list(zip(window.pads[:rank], window.pads[rank:], strict=True))
        if np.any(pads):
            values = np.pad(values, [(0, 0), *pads, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(
            values, reach, axis=tuple(range(1, rank + 1))
        )
        steps = (1, *window.strides, 1, *window.dilations)
        return windows[tuple(slice(None, None, step) for step in steps)]


@dataclass(frozen=True, eq=False)
class Tunable:
    """A convolution or product whose float32 weights and bias are plain constants."""

    operator: Operator
    source: str
    """The tensor that it reads."""
    weights_name: str
    axes: tuple[int, int]
    """Those of the weights that run over the output's channels, and over the input's."""
    outputs: int
    output_axis: int
    patches: Patches
    bias: NDArray[np.float64]

    @property
    def name(self) -> str:
        return self.operator.name

    def matrix(self, graph: Graph) -> NDArray[np.float32]:
        return as_matrix(graph.constants[self.weights_name], self.axes)


def as_matrix(weights: NDArray[Any], axes: tuple[int, int]) -> NDArray[Any]:
    """Output channels by the input channels of their group by the kernel's places."""
    turned = np.moveaxis(weights, axes, (0, 1))
    return turned.reshape(*turned.shape[:2], -1)


def as_stored(matrix: NDArray[Any], like: NDArray[Any], axes: tuple[int, int]) -> NDArray[Any]:
    turned = matrix.reshape(np.moveaxis(like, axes, (0, 1)).shape)
    return np.moveaxis(turned, (0, 1), axes)


def by_output(channels: NDArray[Any], matrix: NDArray[Any]) -> NDArray[Any]:
    """One value for each input channel, shaped to broadcast over the matrix."""
    groups = channels.reshape(-1, matrix.shape[1], 1)
    return groups.repeat(len(matrix) // len(groups), axis=0) if len(groups) > 1 else groups


def tunable_layers(graph: Graph) -> dict[str, Tunable]:
    found = (_tunable(graph, operator) for operator in graph.operators)
    return {layer.name: layer for layer in found if layer}


def twins(graph: Graph, layers: Mapping[str, Tunable]) -> dict[str, str]:
    """Each layer that has the same weights as one in an earlier subgraph, with that one."""
    first: dict[object, Tunable] = {}
    found = {}
    for layer in layers.values() if len(graph.scopes) > 1 else ():
        weights = np.ascontiguousarray(graph.constants[layer.weights_name])
        key = layer.axes, weights.shape, hashlib.sha256(weights.data).digest()
        if first.setdefault(key, layer).operator.subgraph != layer.operator.subgraph:
            found[layer.name] = first[key].name
    return found


def _tunable(graph: Graph, operator: Operator) -> Tunable | None:
    layer = graph.layer(operator)
    if not layer or layer.weight_axis is None or layer.weight_input_axis is None:
        return None
    name = operator.inputs[layer.weights]
    dtype, shape = graph.type_of(name)
    is_product = operator.kind is Kind.PRODUCT
    if name not in graph.constants or dtype != "float32" or not shape or 0 in shape:
        return None
    if (len(shape) != 2) if is_product else not operator.window:
        return None
    axes = layer.weight_axis % len(shape), layer.weight_input_axis % len(shape)
    sizes = [length or 0 for length in shape]
    outputs, width = sizes[axes[0]], sizes[axes[1]]
    source = operator.inputs[layer.data]
    given = graph.type_of(source).shape
    if is_product and given and given[max(layer.input_axis, -len(given))] not in (None, width):
        return None  # LiteRT flattens the input by itself.
    bias_name = "".join(operator.inputs[layer.bias :][:1]) if layer.bias is not None else ""
    bias = graph.constants.get(bias_name) if bias_name else np.zeros(outputs)
    if bias is None or bias.shape not in ((outputs,), (1, outputs)):
        return None
    kernel = tuple(size for axis, size in enumerate(sizes) if axis not in axes)
    patches = Patches(layer.input_axis, width, kernel, operator.window)
    return Tunable(
        operator,
        source,
        name,
        axes,
        outputs,
        layer.output_axis,
        patches,
        bias.ravel().astype(float),
    )
