"""What every sample source must do."""

import pickle
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import calispan
from tests import models
from tests.helpers import entries, refused, write_dataset
from tests.references import one_minmax

# Whole numbers, so that images can hold them too.
SAMPLES = np.random.default_rng(0).integers(0, 256, (12, 1, 5, 4, 3)).astype("f4")


def folder(samples, suffix, save):
    Path("data").mkdir(exist_ok=True)
    for number, sample in enumerate(samples):
        save(f"data/s{number}{suffix}", sample)
    return "data"


def raw_folder(samples):
    return folder(samples, ".bin", lambda path, x: x.tofile(path))


def npy_folder(samples):
    return folder(samples, ".npy", np.save)


def image_folder(samples):
    return folder(samples, ".png", lambda path, x: Image.fromarray(x[0].astype("u1")).save(path))


def listed(make, suffix):
    def build(samples):
        make(samples)
        Path("list.txt").write_text("".join(f"data/s{i}{suffix}\n" for i in range(len(samples))))
        return "list.txt"

    return build


def saved(name, save):
    def build(samples):
        save(name, samples)
        return name

    return build


def stacked_hdf5(path, samples):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", data=samples.astype(">f4"), chunks=(5, *samples.shape[1:]))


def stacked_zarr(path, samples):
    zarr.create_array(path, data=samples, chunks=(5, *samples.shape[1:]), overwrite=True)


SOURCES = {
    "ONE typed": lambda x: write_dataset("x.h5", x),
    "ONE raw": lambda x: write_dataset("x.h5", x, raw=True),
    "raw folder": raw_folder,
    "raw list": listed(raw_folder, ".bin"),
    "npy folder": npy_folder,
    "npy list": listed(npy_folder, ".npy"),
    "images": image_folder,
    "image list": listed(image_folder, ".png"),
    "npy": saved("x.npy", np.save),
    "npy float64 Fortran": saved("x.npy", lambda p, x: np.save(p, x[:, 0].astype("f8", "F"))),
    "npz": saved("x.npz", lambda p, x: np.savez(p, labels=np.arange(3), t0=x)),
    "npz compressed": saved("x.npz", lambda p, x: np.savez_compressed(p, x[:, 0])),
    "stacked HDF5": saved("x.h5", stacked_hdf5),
    "stacked Zarr": saved("x.zarr", stacked_zarr),
    "NumPy": lambda x: x[:, 0],
    "Dask": lambda x: {"t0": dask.array.from_array(x, chunks=(5, 1, 2, 4, 3)) + 0},
}


@pytest.fixture(params=SOURCES)
def make(request):
    return SOURCES[request.param]


@pytest.fixture
def model(tmp_path):
    """It takes raw pixels, and says so."""
    return models.chain(tmp_path / "m.onnx", shape=(1, 5, 4, 3), pixels="NominalRange_0_255")


def expected(samples):
    return [{"input_0": one_minmax(x), "op_0": one_minmax(-x)} for x in samples]


def test_samples_come_in_order_as_the_model_needs_them(make, model):
    dataset = pickle.loads(pickle.dumps(calispan.open_dataset(make(SAMPLES), model)))
    assert (len(dataset), dataset.num_inputs) == (12, 1)
    np.testing.assert_array_equal(dataset.read(10), SAMPLES[10], strict=True)
    np.testing.assert_array_equal(calispan.lazy_array(dataset, chunk_size=5), SAMPLES, strict=True)
    assert entries(calispan.record(dataset, model, chunk_size=7)) == expected(SAMPLES)


def test_a_choice_of_samples_keeps_their_indices(make, model):
    dataset = calispan.open_dataset(make(SAMPLES), model, limit=10, exclude="0, 3-5,11")
    runs = calispan.record(dataset, model, chunk_size=4)
    assert runs.samples.tolist() == [1, 2, 6, 7, 8, 9]
    assert entries(runs) == expected(SAMPLES[runs.samples])


def test_it_converts_to_ones_layout(make, model):
    calispan.write_dataset(make(SAMPLES), model, "one.h5")
    with h5py.File("one.h5") as file:
        assert "rawData" not in file["value"].attrs
        stored = np.stack([file[f"value/{i}/0"] for i in range(len(file["value"]))])
    np.testing.assert_array_equal(stored, SAMPLES, strict=True)


def test_its_tasks_run_elsewhere(make, model, monkeypatch):
    graph = pickle.dumps(calispan.plan(make(SAMPLES), model, chunk_size=5).graph)
    monkeypatch.chdir("/")
    assert entries(pickle.loads(graph).compute()) == expected(SAMPLES)


def test_the_fingerprint_follows_the_data(make, model):
    data = make(SAMPLES)
    before = calispan.plan(data, model).fingerprint
    assert calispan.plan(data, model, chunk_size=1).fingerprint == before
    assert calispan.plan(make(SAMPLES[::-1].copy()), model).fingerprint != before


def test_another_models_inputs_are_refused(make, tmp_path):
    with refused("other.tflite"):
        calispan.record(make(SAMPLES), models.chain(tmp_path / "other.tflite", shape=(1, 7)))
