"""Image files, resized and normalised for a model's input."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.files import UndecodableError
from calispan.tasks.datasets.resizing import INTERPOLATIONS, resized, resized_then_cropped
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, at_least, one_of
from calispan.tasks.support.python_terms import public

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
_CHANNEL_COUNTS, _LONGEST_SIDE = (1, 3), 8192
_TIFF_BITS_PER_SAMPLE, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


@dataclass(frozen=True)
class Preprocessing:
    """How images become tensors: resize, then (pixel - mean) / std on values 0 to 255.

    Args:
        resize: "stretch", or "crop" to cut out the centre first.
        mean: One number, or one per channel in the order that `channels` gives.
        std: Likewise. For a float input, give at least one of the two, unless the model's own
            metadata does. The other is then 0 or 1.
        channels: "rgb" or "bgr". By default, what the model's metadata says, or else "rgb".
        layout: "nhwc" or "nchw". By default it is taken from the model.
        resize_to: First bring the shorter side to this length, and then cut out the centre.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", as Pillow and torchvision
            have them; or "plain-bilinear", which like OpenCV and TensorFlow does not antialias.
    """

    resize: str = "stretch"
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels: str | None = None
    layout: str | None = None
    resize_to: int | None = None
    interpolation: str = "bilinear"

    def __repr__(self) -> str:
        """It is part of a job's fingerprint, so the last two are left out at their defaults."""
        added = [x.name for x in fields(self)[5:] if getattr(self, x.name) != x.default]
        names = [*(x.name for x in fields(self)[:5]), *added]
        return f"Preprocessing({', '.join(f'{x}={getattr(self, x)!r}' for x in names)})"

    @public
    def __post_init__(self) -> None:
        one_of("resize", self.resize, ("stretch", "crop"))
        one_of("channels", self.channels or "rgb", ("rgb", "bgr"))
        one_of("layout", self.layout or "nhwc", ("nhwc", "nchw"))
        one_of("interpolation", self.interpolation, INTERPOLATIONS)
        at_least(1, resize_to=self.resize_to)
        if (self.resize_to or 0) > _LONGEST_SIDE:
            raise CalispanError(f"resize_to must be at most {_LONGEST_SIDE}, not {self.resize_to}.")
        if self.mean is None and self.std is None:
            return
        for name, default in (("mean", 0), ("std", 1)):
            given = getattr(self, name)
            values = np.ravel(default if given is None else given).astype(float)
            if len(values) not in _CHANNEL_COUNTS or not np.isfinite(values).all():
                raise CalispanError(f"{name} needs 1 or 3 finite numbers, not {values.tolist()}.")
            object.__setattr__(self, name, tuple(values.tolist()))
        mean, std = map(np.abs, self.scaling)
        if not std.all():
            raise CalispanError("std must not be 0.")
        if std.min() < 1 or 0 < mean.max() < 1:
            mean, std = (x * (255 if x.max() <= 1 else 1) for x in self.scaling)
            raise CalispanError(
                "mean and std apply to pixels from 0 to 255, but these look meant for pixels from "
                f"0 to 1, as PyTorch's are. Give --mean {_numbers(mean)} --std {_numbers(std)}."
            )

    @property
    def scaling(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The mean and the std. Where none is stated, they leave pixels as they are."""
        return np.array(self.mean or (0.0,)), np.array(self.std or (1.0,))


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
        mean, std = self.options.scaling
        pixels = (pixels - mean.astype("f4")) / std.astype("f4")
        if np.dtype(self.dtype).kind != "f":
            pixels = pixels.round()
        if self.layout == "nchw":
            pixels = pixels.transpose(2, 0, 1)
        return [np.ascontiguousarray(pixels[np.newaxis] if self.batch_axis else pixels, self.dtype)]

    def _pixels(self, path: Path) -> NDArray[Any]:
        image = decoded(path, self.colours)
        options = self.options
        if options.resize_to:
            return resized_then_cropped(image, options.resize_to, self.size, options.interpolation)
        size = (self.size[0] or image.width, self.size[1] or image.height)
        return resized(image, size, options.interpolation, options.resize == "crop")

    def for_model(self, model: Model) -> Self:
        options = self.options
        options = replace(options, channels=options.channels or model.pixels.channels or "rgb")
        # Beside an integer input, metadata describes the floats that it stands for.
        if options.mean is None and model.inputs[0].dtype.kind == "f":
            options = replace(options, mean=model.pixels.mean, std=model.pixels.std)
        fitted = replace(self, options=options)._fitted(model)
        fitted.check_scaling(model.label)
        return fitted

    def check_scaling(self, taker: object) -> None:
        if self.options.mean is None and np.dtype(self.dtype).kind == "f":
            raise CalispanError(
                f"{taker}: nothing says how pixels are scaled for it, and a wrong guess would "
                "spoil every range. Give what the model was trained with: --std 255 for 0 to 1, "
                "--mean 127.5 --std 127.5 for -1 to 1, or --mean 0 --std 1 for raw pixels."
            )

    def _fitted(self, model: Model) -> Self:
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
        if max(map(len, self.options.scaling)) > (colours or 0):
            raise CalispanError(f"{model.label}: takes grey images. Give one --mean and one --std.")
        resizing = (self.options.resize, self.options.interpolation) != ("stretch", "bilinear")
        if resizing and not (width or height or self.options.resize_to):
            raise CalispanError(
                f"{model.label}: takes images of any size, so --resize and --interpolation would "
                "do nothing. Add --resize-to, or leave them out."
            )
        if (self.options.resize_to or math.inf) < max(width or 0, height or 0):
            raise CalispanError(
                f"{model.label}: takes {width}x{height} pixels, which cannot be cut out of a side "
                f"of {self.options.resize_to}. Raise --resize-to."
            )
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
        mean, std = self.options.scaling
        ends = (np.array([[0], [255]]) - mean) / std
        return ends.min(), ends.max()

    @property
    def description(self) -> str:
        options = self.options
        mean, std = map(_numbers, options.scaling)
        size = "x".join(str(length or "any") for length in self.size)
        resize = (
            f"{options.interpolation} {options.resize} to {size}" if any(self.size) else "own size"
        )
        if options.resize_to:
            resize = (
                f"{options.interpolation} to a shorter side of {options.resize_to}, centre {size}"
            )
        low, high = self._value_range()
        return (
            f"{resize}, {(options.channels or 'rgb').upper() if self.colours == 3 else 'grey'}, "
            f"{self.layout.upper()}, (pixel - {mean}) / {std}, giving {self.dtype} "
            f"from {low:.4g} to {high:.4g}"
        )


def decoded(path: Path, colours: int) -> Any:
    """A Pillow image of 8 bits, turned upright."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with io.BytesIO(path.read_bytes()) as file:
        try:
            stored = Image.open(file)
            white, image = _deep_white(stored), ImageOps.exif_transpose(stored)
            if white:  # Pillow would clip these, not scale them.
                levels = np.asarray(image) / (white / 255)
                if getattr(stored, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
                    levels = 255 - levels  # Pillow does that only up to 8 bits.
                image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")
            return image.convert("RGB" if colours == 3 else "L")
        except UnidentifiedImageError as error:
            raise UndecodableError("cannot decode the image (its format is unknown)") from error
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UndecodableError(f"cannot decode the image ({error})") from error


def _numbers(values: NDArray[Any]) -> str:
    return ",".join(f"{x:g}" for x in values)


def _deep_white(image: Any) -> int:
    """The value of white in an image of more than 8 bits, or else 0."""
    if image.mode.startswith("I;16"):
        bits = np.ravel(getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, 16))[0]
        return (1 << int(bits)) - 1
    if image.mode == "I" and image.format in ("PPM", "PNG"):
        return 65535  # Pillow has scaled a PGM's stated maximum to that.
    if image.mode in ("I", "F"):
        raise UndecodableError(
            "its pixels are signed, 32-bit or float, and it does not say which value is white. "
            "Such data can be given as arrays"
        )
    return 0
