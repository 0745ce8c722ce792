"""A whole calibration of a small clothes classifier that ships with the package."""

import hashlib
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from calispan.pipeline.jobs.record import record
from calispan.pipeline.jobs.report import report
from calispan.pipeline.publishing.outputs import PathArg, checked_output
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.core.runs import Runs
from calispan.tasks.datasets import one_hdf5
from calispan.tasks.datasets.source import Sample
from calispan.tasks.formats.zarr_store import holds_runs, is_unfinished
from calispan.tasks.storage.durable import write_whole
from calispan.tasks.storage.paths import (
    as_path,
    exists,
    files_under,
    is_file,
    is_folder,
    make_folder,
    open_binary,
    read_optional,
)
from calispan.tasks.support.errors import CalispanError, file_errors
from calispan.tasks.support.python_terms import public

_MODEL, _DATASET, _LABELS, _REPORT = "fashion.tflite", "calib.h5", "labels.txt", "report.html"
_WRITTEN = ".calispan-demo.json"
_RESULTS = ("minmax.bin", "minmax.h5", "minmax.zarr")
_PHOTOS, _PHOTO_COUNT = "photos", 64


@public
def demo(folder: PathArg = "calispan-demo", *, progress: bool = False) -> Runs:
    """Write a model and 400 Fashion-MNIST images to `folder`, calibrate there, and report.

    Args:
        folder: Where the files go. Only those that the demo wrote, unchanged, are replaced.
        progress: Show progress on standard error.
    """
    folder = as_path(folder)
    model = (files(__name__) / _MODEL).read_bytes()
    with (files(__name__) / "fashion_samples.npz").open("rb") as file:
        bundled = dict(np.load(file))
    samples = [Sample([image[None, :, :, None] / np.float32(255)]) for image in bundled["images"]]
    labels = "".join(f"{label}\n" for label in bundled["labels"]).encode()
    written = _claim(folder, {_MODEL: model, _LABELS: labels})

    def note(*names: str) -> None:
        with file_errors(folder, "write"):
            written.update({name: _digest(folder / name) for name in names})
            write_whole(folder / _WRITTEN, json.dumps(written, indent=1).encode())

    publish_one(checked_output(folder / _MODEL, True, []), lambda path: path.write_bytes(model))
    publish_one(checked_output(folder / _LABELS, True, []), lambda path: path.write_bytes(labels))
    publish_one(checked_output(folder / _DATASET, True, []), partial(one_hdf5.write, samples))
    note(_MODEL, _LABELS, _DATASET)
    _write_photos(folder / _PHOTOS, bundled["images"][:_PHOTO_COUNT])
    results = [folder / name for name in _RESULTS]
    runs = record(
        folder / _DATASET,
        folder / _MODEL,
        results,
        histograms=True,
        overwrite=True,
        progress=progress,
    )
    note(*_RESULTS)
    report(runs, folder / _MODEL, folder / _REPORT, overwrite=True)
    note(_REPORT)
    return runs


def _write_photos(folder: Path, images: NDArray[np.uint8]) -> None:
    """For the manual's examples. Whatever has that name already may be the user's own."""
    with file_errors(folder, "write"):
        if exists(folder):
            return
        make_folder(folder)
        for number, pixels in enumerate(images):
            Image.fromarray(pixels).save(file := io.BytesIO(), "png")
            write_whole(folder / f"{number}.png", file.getvalue())


def _claim(folder: Path, bundled: Mapping[str, bytes]) -> dict[str, str]:
    """The digests of what the demo wrote there before. Any other file in its way is refused."""
    written: dict[str, str] = {}
    with file_errors(folder, "write"):
        make_folder(folder)
        with suppress(ValueError, TypeError, RecursionError):
            written = dict(json.loads(read_optional(folder / _WRITTEN) or "{}"))
        for name in (_MODEL, _DATASET, _LABELS, _REPORT, *_RESULTS):
            own = [hashlib.sha256(x).hexdigest() for x in (b"", bundled.get(name, b""))]
            if _digest(folder / name) not in (written.get(name), *own):
                raise CalispanError(
                    f"{folder / name}: exists, and is not the demo's own, or has been changed. "
                    "Use a new folder."
                )
    return written


def _digest(path: Path) -> str:
    """A store that holds no runs yet counts as nothing."""
    digest, is_empty = (
        hashlib.sha256(),
        is_folder(path) and is_unfinished(path) and not holds_runs(path),
    )
    for file in [path] if is_file(path) else [path / x for x in sorted(files_under(path))]:
        with open_binary(file) as stream:
            for block in () if is_empty else iter(partial(stream.read, 2**20), b""):
                digest.update(block)
    return digest.hexdigest()
