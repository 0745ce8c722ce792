"""Image files, resized and normalised for a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, one_of, warn
from calispan.tasks.core.model import Model
from calispan.tasks.datasets.files import UndecodableError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
_CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class Preprocessing:
    """How images become tensors: resize, then (pixel - mean) / std on values 0 to 255.

    Args:
        resize: "stretch", or "crop" to cut out the centre first.
        mean: One number, or one per channel in the order that `channels` gives.
        std: Likewise.
        channels: "rgb" or "bgr".
        layout: "nhwc" or "nchw". By default it is taken from the model.
    """

    resize: str = "stretch"
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    channels: str = "rgb"
    layout: str | None = None

    def __post_init__(self) -> None:
        one_of("resize", self.resize, ("stretch", "crop"))
        one_of("channels", self.channels, ("rgb", "bgr"))
        one_of("layout", self.layout or "nhwc", ("nhwc", "nchw"))
        for name in ("mean", "std"):
            values = np.ravel(getattr(self, name)).astype(float)
            if len(values) not in _CHANNEL_COUNTS or not np.isfinite(values).all():
                raise CalispanError(f"{name} needs 1 or 3 finite numbers, not {values.tolist()}.")
            object.__setattr__(self, name, tuple(values.tolist()))
        if not np.all(self.std):
            raise CalispanError("std must not be 0.")
        if np.max(np.abs(self.std)) < 1:
            warn(
                "mean and std apply to pixels from 0 to 255. If these are for pixels from 0 to 1, "
                "as PyTorch's are, multiply both by 255."
            )


@dataclass(frozen=True)
class ImageDecoder:
    options: Preprocessing
    layout: str = "nhwc"
    size: tuple[int | None, int | None] = (None, None)
    """Width and height. None keeps the image's own."""
    colours: int = 3
    dtype: str = "float32"
    batch_axis: bool = True

    def __call__(self, paths: Sequence[Path]) -> list[NDArray[Any]]:
        pixels = np.atleast_3d(self._pixels(paths[0])).astype(np.float32)
        if self.options.channels == "bgr":
            pixels = pixels[:, :, ::-1]
        pixels = (pixels - np.array(self.options.mean, "f4")) / np.array(self.options.std, "f4")
        if np.dtype(self.dtype).kind != "f":
            pixels = pixels.round()
        if self.layout == "nchw":
            pixels = pixels.transpose(2, 0, 1)
        return [np.ascontiguousarray(pixels[np.newaxis] if self.batch_axis else pixels, self.dtype)]

    def _pixels(self, path: Path) -> NDArray[np.uint8]:
        from PIL import Image, ImageOps

        with path.open("rb") as file:
            try:
                image = ImageOps.exif_transpose(Image.open(file))
                if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
                    image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
                if image.mode == "P":
                    image = image.convert("RGBA")
                image = image.convert("RGB" if self.colours == 3 else "L")
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise UndecodableError(f"cannot decode the image ({error})") from error
        size = (self.size[0] or image.width, self.size[1] or image.height)
        if self.options.resize == "crop":
            return np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR))
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR))

    def for_model(self, model: Model) -> Self:
        spec = model.inputs[0]
        shapes = {"nhwc": spec.shape[-3:], "nchw": (*spec.shape[-2:], *spec.shape[-3:-2])}
        layouts = [
            layout
            for layout, shape in shapes.items()
            if len(spec.shape) in (3, 4)
            and shape[-1] in _CHANNEL_COUNTS
            and self.options.layout in (None, layout)
        ]
        if len(layouts) != 1 or len(model.inputs) != 1:
            raise CalispanError(
                f"{model.label}: takes {' and '.join(map(str, model.inputs))}, but images need one "
                "input with 1 or 3 channels, in one clear place. Check --layout, or give arrays."
            )
        height, width, colours = shapes[layouts[0]]
        if max(np.size(self.options.mean), np.size(self.options.std)) > (colours or 0):
            raise CalispanError(f"{model.label}: takes grey images. Give one --mean and one --std.")
        if spec.dtype.kind in "iu":
            low, high = self._value_range()
            if round(low) < np.iinfo(spec.dtype).min or round(high) > np.iinfo(spec.dtype).max:
                raise CalispanError(
                    f"{model.label}: takes {spec.dtype}, which cannot hold {low:g} to {high:g}. "
                    "Change --mean and --std."
                )
        return replace(
            self,
            layout=layouts[0],
            size=(width, height),
            colours=colours or 3,
            dtype=spec.dtype.name,
            batch_axis=len(spec.shape) == 4,
        )

    def _value_range(self) -> tuple[float, float]:
        ends = (np.array([[0], [255]]) - self.options.mean) / self.options.std
        return ends.min(), ends.max()

    @property
    def description(self) -> str:
        options = self.options
        mean, std = (",".join(f"{x:g}" for x in np.ravel(v)) for v in (options.mean, options.std))
        size = "x".join(str(length or "any") for length in self.size)
        resize = f"bilinear {options.resize} to {size}" if any(self.size) else "own size"
        low, high = self._value_range()
        return (
            f"{resize}, {options.channels.upper() if self.colours == 3 else 'grey'}, "
            f"{self.layout.upper()}, (pixel - {mean}) / {std}, giving {self.dtype} "
            f"from {low:.4g} to {high:.4g}"
        )
