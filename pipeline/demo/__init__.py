"""A whole calibration of a small clothes classifier that ships with the package."""

from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np

from calispan.pipeline.jobs.record import record
from calispan.pipeline.jobs.report import report
from calispan.pipeline.publishing.outputs import PathArg, checked_output
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.core.errors import CalispanError, file_errors
from calispan.tasks.core.runs import Runs
from calispan.tasks.datasets import one_hdf5
from calispan.tasks.datasets.source import Sample
from calispan.tasks.storage.paths import as_path, make_folder

_MODEL, _DATASET, _LABELS, _REPORT = "fashion.tflite", "calib.h5", "labels.txt", "report.html"
_RESULTS = ("minmax.bin", "minmax.h5", "minmax.zarr")


def demo(folder: PathArg = "calispan-demo", *, progress: bool = False) -> Runs:
    """Write a model and 400 Fashion-MNIST images to `folder`, calibrate there, and report.

    Args:
        folder: Where the files go. Only the demo's own are replaced.
        progress: Show progress on standard error.
    """
    folder = as_path(folder)
    model = (files(__name__) / _MODEL).read_bytes()
    with (files(__name__) / "fashion_samples.npz").open("rb") as file:
        bundled = dict(np.load(file))
    _claim(folder, model)
    publish_one(checked_output(folder / _MODEL, True, []), lambda path: path.write_bytes(model))
    samples = [Sample([image[None, :, :, None] / np.float32(255)]) for image in bundled["images"]]
    publish_one(checked_output(folder / _DATASET, True, []), partial(one_hdf5.write, samples))
    labels = "".join(f"{label}\n" for label in bundled["labels"])
    publish_one(checked_output(folder / _LABELS, True, []), lambda path: path.write_text(labels))
    results = [folder / name for name in _RESULTS]
    runs = record(
        folder / _DATASET,
        folder / _MODEL,
        results,
        histograms=True,
        overwrite=True,
        progress=progress,
    )
    report(runs, folder / _MODEL, folder / _REPORT, overwrite=True)
    return runs


def _claim(folder: Path, model: bytes) -> None:
    """The demo replaces its own files, which it knows by the model beside them, and no others."""
    with file_errors(folder, "write"):
        make_folder(folder)
        if (folder / _MODEL).is_file() and (folder / _MODEL).read_bytes() == model:
            return
    for name in (_MODEL, _DATASET, _LABELS, _REPORT, *_RESULTS):
        if (folder / name).exists():
            raise CalispanError(
                f"{folder / name}: exists, and is not the demo's. Use a new folder."
            )
