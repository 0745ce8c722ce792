"""The per-channel figures that large layers' inputs would have after a rotation."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from calispan.tasks.core.statistic import Observation, Statistic
from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import tunable_layers
from calispan.tasks.graph.rotation import rotatable, rotated
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.statistics.layer_channels import LayerChannels
from calispan.tasks.statistics.per_channel import ChannelCollector


class RotatedChannels(LayerChannels):
    prefix = "rotated_"

    @classmethod
    def collector(
        cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]
    ) -> ChannelCollector:
        model = graph()
        columns = {model.name_of(t): column for column, t in enumerate(tensors)} if model else {}
        sizes = rotatable(tunable_layers(model).values() if model else ())
        return _Collector(len(tensors), {columns[x]: sizes[x] for x in sizes if x in columns})


class _Collector(ChannelCollector):
    def __init__(self, tensors: int, sizes: Mapping[int, int]) -> None:
        super().__init__([-1] * tensors, sizes)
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
