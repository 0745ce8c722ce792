"""Describe any dataset, model or result file as plain data."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from calispan.pipeline.publishing.outputs import PathArg
from calispan.tasks.backends import FORMATS
from calispan.tasks.core.runs import Runs
from calispan.tasks.datasets import open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats import hdf5, nnkit, ommd, zarr_store
from calispan.tasks.formats.ranges_json import read_ranges
from calispan.tasks.formats.results import read_runs
from calispan.tasks.frontends import ModelLike, load_model
from calispan.tasks.frontends.hub import HUB
from calispan.tasks.frontends.hugging_face import is_saved_model
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.statistics import OPTIONAL
from calispan.tasks.storage.paths import as_path, is_remote
from calispan.tasks.support.errors import file_errors
from calispan.tasks.support.python_terms import public

Summary = dict[str, Any]


@public
def inspect(
    path: PathArg | Dataset, model: ModelLike | None = None, *, group: str = "value"
) -> Summary:
    """What a file holds, ready for JSON. Its "kind" says which other keys there are.

    Args:
        path: A dataset, model or result file, or a Dataset.
        model: A model that names a result's tensors, or that a dataset is checked against.
        group: The group or array that holds a dataset's samples.
    """
    if isinstance(path, Dataset):
        return {"path": path.source.label, **_dataset(path)}
    if str(path).startswith(HUB):
        return {"path": str(path), **_model(load_model(path))}
    path = as_path(path)
    with file_errors(path):
        path.stat()
    return {"path": str(path), **_summarise(path, model, group)}


def _summarise(path: Path, model: ModelLike | None, group: str) -> Summary:
    suffix = path.suffix.lower()
    is_saved = not is_remote(path) and path.is_dir() and is_saved_model(path)
    if suffix.lstrip(".") in (*FORMATS, "pt2") or is_saved:
        return _model(load_model(path))
    if suffix in ommd.SUFFIXES:
        return _runs(read_runs(path, model))
    if suffix == ".json":
        ranges = read_ranges(path)
        return {
            "kind": "ranges",
            "method": ranges.method,
            "runs": ranges.runs,
            "tensors": ranges.rows(),
        }
    if zarr_store.is_run_store(path):
        finished = not zarr_store.is_unfinished(path)
        if not zarr_store.holds_runs(path):
            return {"kind": "runs", "finished": finished, "runs": 0, "tensors": []}
        return {"finished": finished, **_runs(read_runs(path, model))}
    if suffix in hdf5.SUFFIXES and group == "value":
        with hdf5.read_hdf5(path) as file:
            is_runs = isinstance(file.get("value/run_0"), h5py.Group)
            is_dump = nnkit.is_dump(file) and not isinstance(file.get("value/0"), h5py.Group)
        if is_runs:
            return _runs(read_runs(path, model))
        if is_dump:
            tensors = [_input(InputSpec(n, t.dtype, t.shape)) for n, t in nnkit.read_dump(path)]
            return {"kind": "tensor export", "tensors": tensors}
    return _dataset(open_dataset(path, model, group=group))


def _dataset(dataset: Dataset) -> Summary:
    if dataset.model_inputs:
        dataset.read(dataset.samples[0])  # Says so if the model does not fit.
    inputs = [_input(spec) for spec in dataset.inputs]
    return {
        "kind": "dataset",
        "samples": len(dataset),
        "raw": dataset.raw,
        "preprocessing": dataset.preprocessing or None,
        "inputs": inputs,
    }


def _model(model: Model) -> Summary:
    return {
        "kind": "model",
        "format": model.format,
        "digest": model.digest,
        "operators": model.operators,
        "non_float_tensors": model.skipped,
        "refusal": model.refusal or None,
        "caveat": model.caveat or None,
        "signatures": [each.name for each in model.signatures] or None,
        "subgraphs": list(map(str, model.subgraphs)) or None,
        "inputs": [_input(spec) for spec in model.inputs],
        "tensors": [tensor.row() for tensor in model.tensors],
    }


def _runs(runs: Runs) -> Summary:
    tensors = [row | {end: _number(row[end]) for end in ("min", "max")} for row in runs.rows()]
    return {
        "kind": "runs",
        "runs": len(runs),
        "model_digest": runs.model_digest or None,
        **{name: name in runs.statistics for name in OPTIONAL},
        "recordings": list(runs.recordings) or None,
        "tensors": tensors,
    }


def _input(spec: InputSpec) -> Summary:
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": list(spec.shape)}


def _number(value: float | None) -> float | str | None:
    """JSON has no infinity."""
    return value if value is None or np.isfinite(value) else str(value)
