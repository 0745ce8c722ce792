import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray

import calispan
from tests import models
from tests.helpers import ROOT, entries, refused, warned


def test_xarray_sees_names_counts_and_origins(tmp_path):
    model = models.chain(tmp_path / "m.tflite")
    np.save("x.npy", np.array([[0, 0, 0, 0], [1, np.nan, np.inf, 2], [np.nan] * 4], "f4"))
    with warned("NaN"):
        calispan.record(calispan.open_dataset("x.npy", exclude=[0]), model, "runs.zarr")
    with warnings.catch_warnings(action="error"):
        store = xarray.open_zarr("runs.zarr", consolidated=False)
    negated = store.sel(tensor="t1").load()
    assert (negated.op_type, negated.key) == ("NEG", "op_0")
    assert negated["sample"].values.tolist() == [1, 2]
    assert negated.nonfinite.values.tolist() == [2, 4]
    assert negated.observed.values.tolist() == [True, False]
    assert set(negated.dataset.values) == {"x.npy"}
    assert set(negated.model_digest.values) == {calispan.load_model(model).digest}


def test_version_1_opens_whole():
    runs = calispan.read_runs(ROOT / "tests/released/runs-v1.zarr")
    assert entries(runs) == [{"input_0": (1, 4), "op_0": (-4, -1)}, {}]
    assert [(t.name, t.op_type) for t in runs.tensors] == [("t0", "INPUT"), ("t1", "NEG")]
    assert (runs.samples.tolist(), runs.nonfinite.tolist()) == ([0, 2], [[0, 0], [4, 4]])


def test_a_later_version_is_refused():
    root = Path(shutil.copytree(ROOT / "tests/released/runs-v1.zarr", "x.zarr"), "zarr.json")
    metadata = json.loads(root.read_text())
    metadata["attributes"]["calispan_version"] = 99
    root.write_text(json.dumps(metadata))
    with refused("version 99.*Upgrade"):
        calispan.read_runs("x.zarr")


@pytest.mark.parametrize("part", ["max/c/0/0", "sample/zarr.json", "min/zarr.json", "key/c/0"])
def test_a_lost_file_is_noticed(part, calib):
    calispan.record(calib, None, "x.zarr")
    Path("x.zarr", part).unlink()
    with refused(r"x\.zarr"):
        calispan.merge("x.zarr", "x.bin")


def test_lazy_runs_never_show_another_jobs_values(calib):
    calispan.record(calib, None, "x.zarr")
    runs = calispan.read_runs("x.zarr")
    calispan.record(np.ones((2, 2)), None, "x.zarr", overwrite=True)
    with refused("changed after it was opened"):
        runs.minima.sum()
