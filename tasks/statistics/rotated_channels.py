"""The per-channel figures that large layers' inputs would have after a rotation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from calispan.tasks.core.statistic import Arrays, Observation, Statistic, Variable
from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import tunable_layers
from calispan.tasks.graph.rotation import rotatable, rotated
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.statistics.per_channel import ChannelCollector, PerChannel

_PREFIX = "rotated_"


class RotatedChannels(PerChannel):
    @classmethod
    def collector(
        cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]
    ) -> ChannelCollector:
        model = graph()
        columns = {model.name_of(t): column for column, t in enumerate(tensors)} if model else {}
        sizes = rotatable(tunable_layers(model).values() if model else ())
        return _Collector(len(tensors), {columns[x]: sizes[x] for x in sizes if x in columns})

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        return {
            _PREFIX + name: variable._replace(
                dimensions=tuple(_PREFIX * (x == "channel") + x for x in variable.dimensions)
            )
            for name, variable in super().variables(tensors).items()
        }

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self:
        own = {x.removeprefix(_PREFIX): stored[x] for x in stored if x.startswith(_PREFIX)}
        return super().from_variables(own)


class _Collector(ChannelCollector):
    def __init__(self, tensors: int, sizes: Mapping[int, int]) -> None:
        super().__init__([-1] * tensors)
        self._sizes = sizes

    def add(self, observation: Observation) -> None:
        for column in filter(observation.has, self._sizes):
            size = self._sizes[column]
            for sample in range(observation.samples):
                values = observation.values(sample, column)
                if values.ndim and not values.shape[-1] % size:  # LiteRT may flatten it first.
                    with np.errstate(all="ignore"):
                        values = rotated(values, size)
                    self.add_values(column, values, (sample, column) not in observation.doubtful)

    def drain(self) -> RotatedChannels:
        return RotatedChannels.from_state(super().drain().state())


STATISTIC: type[Statistic] = RotatedChannels
