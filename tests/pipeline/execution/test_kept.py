from pathlib import Path

import numpy as np
import pytest
import xarray

import calispan
from tests import models
from tests.helpers import die, entries, random_samples, refused, snapshot, write_dataset


@pytest.mark.filterwarnings("ignore:The model is poor", "ignore:The range that was set")
@pytest.mark.parametrize("build", [models.small_cnn, models.onnx_cnn])
@pytest.mark.thorough(but="small_cnn")
def test_later_tries_record_nothing_and_give_the_same_models(build, monkeypatch):
    model = build(Path("m.onnx" if build is models.onnx_cnn else "m.tflite"))
    samples = random_samples(40, calispan.load_model(model).inputs[0].shape)
    tries = [
        {"method": "minmax"},
        {"method": "auto"},
        {"method": "moving-average", "moving_avg_batch": 3},
        {"method": "mse", "corrections": {"input_0": (-4, 4)}},
        {"method": "minmax", "dtype": "int16"},
    ]

    def made(**options):
        output = model.with_stem("q")
        calispan.quantize(samples, model, output, overwrite=True, scheduler="sync", **options)
        return output.read_bytes()

    expected = [made(**options) for options in tries]
    assert len(set(expected)) >= 4
    assert made(**tries[0], runs="kept.zarr") == expected[0]
    monkeypatch.setattr("calispan.pipeline.measuring.plan.record_chunk", lambda *_: 1 / 0)
    assert [made(**options, runs="kept.zarr") for options in tries[1:]] == expected[1:]


def test_it_is_a_run_store_of_the_users_model(cnn, calib):
    calib = calib.name
    calispan.quantize(calib, cnn, "q.tflite", method="minmax", runs="kept.zarr")
    kept, plain = calispan.read_runs("kept.zarr", cnn), calispan.record(calib, cnn, histograms=True)
    assert entries(kept) == entries(plain)
    assert kept.to_xarray().compute().equals(plain.to_xarray())
    assert xarray.open_zarr("kept.zarr", consolidated=False).attrs["finished"]


def test_any_other_store_is_refused_and_left_alone(cnn, calib, tmp_path):
    other = models.small_cnn(tmp_path / "other.tflite", seed=1)
    calispan.quantize(calib, cnn, "q.tflite", method="minmax", runs="quantize.zarr")
    calispan.compare(calib, cnn, "q.tflite", runs="compare.zarr")
    calispan.record(calib, cnn, "record.zarr")
    calispan.write_array(calib, None, "packed.zarr")
    some, before = calispan.open_dataset(calib, limit=33), snapshot(tmp_path)
    for data, model, store, reason in [
        (calib, other, "quantize.zarr", "differs in its model"),
        (some, cnn, "quantize.zarr", "differs in its choice of samples"),
        (calib, cnn, "compare.zarr", "belongs to `calispan compare`"),
        (calib, cnn, "record.zarr", "not made by `calispan quantize --runs`"),
        (calib, cnn, "packed.zarr", "not made by"),
        (calib, cnn, "runs.bin", "must end in .zarr"),
    ]:
        with refused(reason):
            calispan.quantize(data, model, "q.tflite", runs=store, overwrite=True)
    with refused("differs in its quantized model"):
        calispan.compare(calib, cnn, other, runs="compare.zarr")
    with refused("belongs to `calispan quantize`"):
        calispan.compare(calib, cnn, "q.tflite", runs="quantize.zarr")
    with refused("holds a comparison"):
        calispan.read_runs("compare.zarr")
    assert snapshot(tmp_path) == before


def test_record_spares_an_unfinished_one(cnn, calib, tmp_path):
    command = ["quantize", calib, "--model", cnn, "-o", "q.tflite", "--runs", "kept.zarr"]
    die("calispan.pipeline.execution.graph._work", 3, command)
    before = snapshot("kept.zarr")
    for options in ({}, {"append": True}):
        with refused("exists|unfinished"):
            calispan.record(calib, cnn, "kept.zarr", **options)
    assert snapshot("kept.zarr") == before


def test_bad_data_leaves_no_store_to_get_in_the_way(cnn):
    write_dataset("bad.h5", [*random_samples(3, (1, 8, 8, 3)), np.zeros(2, "f4")])
    with refused("sample 3"):
        calispan.quantize("bad.h5", cnn, "q.tflite", method="minmax", runs="kept.zarr")
    assert not Path("kept.zarr").exists()
