"""Rotation: spread a layer's input over groups of channels, before it is smoothed and rounded.

After a GELU, nearly every channel rests near zero and has rare spikes, which no factor for each
channel can cure. Spread over 32 channels, a spike is under a fifth as high. The layer's weights are
rotated back, as in QuaRot (Ashkboos et al. 2024).
"""

from functools import partial

from calispan.tasks.graph.rotation import rotatable
from calispan.tasks.steps.protocol import Changes, Evidence
from calispan.tasks.steps.smoothquant import (
    Smoothing,
    applying,
    best_smoothing,
    proposing,
    smoothings,
)
from calispan.tasks.targets.recipe import Recipe

NAME, KEEPS_FUNCTION = "rotation", True
NEEDS: tuple[str, ...] = ("layer_channels", "rotated_channels", "gram")
_WORTH_IT = 0.9  # The added product takes time, so it must cut the noise to this share.


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    return proposing(NAME, evidence.once(NAME, partial(_rotations, evidence)), evidence, recipe)


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    return applying(evidence.once(NAME, partial(_rotations, evidence)), recipe, changes)


def _rotations(evidence: Evidence) -> dict[str, Smoothing]:
    """By tensor, wherever it does better than the best smoothing alone."""
    found, smoothed = {}, smoothings(evidence)
    for name, size in rotatable(evidence.layers.values()).items():
        if name in smoothed and (figures := evidence.channels(name, -1, "rotated_channels")):
            readers = [evidence.layers[reader] for reader in smoothed[name].edit.readers]
            rotation = best_smoothing(evidence, readers, figures, size)
            if rotation.noise < _WORTH_IT * smoothed[name].noise:
                found[name] = rotation
    return found
