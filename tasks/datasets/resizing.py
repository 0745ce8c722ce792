"""Resize an image as the library did that a model was trained with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

PLAIN = "plain-bilinear"
INTERPOLATIONS = ("bilinear", PLAIN, "bicubic", "lanczos", "nearest")
Size = tuple[int, int]
"""Width and height."""


def resized(image: Any, size: Size, interpolation: str, crop: bool = False) -> NDArray[Any]:
    """With `crop`, the centre is first cut out in the proportions of `size`."""
    from PIL import Image, ImageOps

    if interpolation != PLAIN:
        kind = Image.Resampling[interpolation.upper()]
        return np.asarray(ImageOps.fit(image, size, kind) if crop else image.resize(size, kind))
    steps = np.divide(image.size, size)
    steps[:] = steps.min() if crop else steps
    pixels = np.asarray(image)
    for axis, own, wanted, step in zip((1, 0), image.size, size, steps, strict=True):
        # Each new pixel mixes the two that lie nearest its centre, however far the image shrinks.
        places = np.clip((np.arange(wanted) + 0.5 - wanted / 2) * step + own / 2 - 0.5, 0, own - 1)
        below = places.astype(int)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - 1 - axis))
        first, second = (pixels.take(np.minimum(x, own - 1), axis) for x in (below, below + 1))
        pixels = first * (1 - share) + second * share
    return pixels


def resized_then_cropped(
    image: Any, shorter: int, size: tuple[int | None, int | None], interpolation: str
) -> NDArray[Any]:
    """Sizes and places are rounded as by torchvision's Resize and CenterCrop."""
    width, height = (int(shorter * side / min(image.size)) for side in image.size)
    pixels = resized(image, (width, height), interpolation)
    across, down = size[0] or width, size[1] or height
    left, top = round((width - across) / 2), round((height - down) / 2)
    return pixels[top : top + down, left : left + across]
