"""Rotation: spread a layer's input over groups of channels, before it is smoothed and rounded.

After a GELU, nearly every channel rests near zero and has rare spikes, which no factor for each
channel can cure. Spread over 32 channels, a spike is under a fifth as high. The layer's weights are
rotated back, as in QuaRot (Ashkboos et al. 2024).
"""

from collections.abc import Mapping

from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import Tunable
from calispan.tasks.graph.rotation import rotatable
from calispan.tasks.passes.smoothing import ChannelsOf, Smoothing, best_smoothing

_WORTH_IT = 0.9  # The added product takes time, so it must cut the noise to this share.


def rotations(
    graph: Graph,
    layers: Mapping[str, Tunable],
    smoothed: Mapping[str, Smoothing],
    rotated_channels: ChannelsOf,
    bits: int,
) -> dict[str, Smoothing]:
    """By tensor, wherever it does better than the best smoothing alone."""
    found = {}
    for name, size in rotatable(layers.values()).items():
        if name in smoothed and (figures := rotated_channels(name, -1)):
            readers = [layers[reader] for reader in smoothed[name].edit.readers]
            rotation = best_smoothing(graph, readers, figures, bits, size)
            if rotation.noise < _WORTH_IT * smoothed[name].noise:
                found[name] = rotation
    return found
