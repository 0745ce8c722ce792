"""The per-channel figures of only those tensors whose channels a step could rescale."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Self

from calispan.tasks.core.statistic import Arrays, Statistic, Variable
from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import tunable_layers
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.graph.tied_channels import TiedChannels
from calispan.tasks.statistics.per_channel import PerChannel


class LayerChannels(PerChannel):
    prefix: ClassVar[str] = "layer_"

    @classmethod
    def wanted(cls, graph: Graph) -> Collection[str]:
        layers = tunable_layers(graph)
        tied = (name for name, own in TiedChannels(graph, layers).numbers.items() if own.any())
        return {*tied, *(layer.source for layer in layers.values())}

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        return {
            self.prefix + name: variable._replace(
                dimensions=tuple(self.prefix * (x == "channel") + x for x in variable.dimensions)
            )
            for name, variable in super().variables(tensors).items()
        }

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self:
        own = {x.removeprefix(cls.prefix): stored[x] for x in stored if x.startswith(cls.prefix)}
        return super().from_variables(own)


STATISTIC: type[Statistic] = LayerChannels
