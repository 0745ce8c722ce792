import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import calispan
from tests import models
from tests.helpers import f32, random_samples, refused, write_dataset
from tests.model_builder import ModelBuilder


def test_counts_and_tensors_of_a_named_group():
    samples = [tuple(np.full(2, 100 * i + j, "f4") for j in range(12)) for i in range(12)]
    dataset = calispan.open_dataset(write_dataset("x.h5", samples, group="a/b"), group="a/b")
    dataset = pickle.loads(pickle.dumps(dataset))
    assert (len(dataset), dataset.num_inputs, dataset.raw) == (12, 12, False)
    assert dataset.read(10, 11).tolist() == [1011, 1011]
    assert dataset.read(2, 3, raw=True).tobytes() == samples[2][3].tobytes()
    assert calispan.record(dataset).minima[:, 10].tolist() == [100 * i + 10 for i in range(12)]
    with refused(r"x\.h5: has no sample 12. Choose from 0 to 11"):
        dataset.read(12)


@pytest.mark.parametrize("shape", [(), (3,), (200, 100)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8", "<i4", "?", "u1", "i1", ">i2", "f2"])
def test_types_and_byte_orders(dtype, shape):
    samples = [np.array(abs(x) * 20).astype(dtype) for x in random_samples(2, shape)]
    tensor = calispan.open_dataset(write_dataset("x.h5", samples)).read(1)
    np.testing.assert_array_equal(tensor, samples[1].astype(np.dtype(dtype).name), strict=True)


def test_large_tensors_however_they_are_stored():
    samples = random_samples(4, (200, 100))
    write_dataset("other.h5", samples[::-1])
    for userblock in (0, 1024):
        with h5py.File("x.h5", "w", userblock_size=userblock) as file:
            file["value/0/0"] = samples[0]
            file.create_dataset("value/1/0", data=samples[1], compression="gzip")
            file["value/2/0"] = h5py.ExternalLink("other.h5", "value/1/0")
            file["value/3/0"] = samples[3].astype(">f4")
        np.testing.assert_array_equal(calispan.lazy_array("x.h5", chunk_size=4).compute(), samples)


def test_raw_bytes_take_their_meaning_from_the_model(cnn):
    samples = random_samples(3, (1, 8, 8, 3))
    path = write_dataset("raw.h5", samples, raw=True)
    np.testing.assert_array_equal(calispan.open_dataset(path, cnn).read(2), samples[2], strict=True)
    bare = calispan.open_dataset(path)
    assert bare.raw
    assert bare.read(1, raw=True).tobytes() == samples[1].tobytes()
    with refused("raw bytes.*model="):
        calispan.record(path)


@pytest.mark.parametrize("values", [3, 5, 8])
def test_a_raw_record_of_the_wrong_size(values, tmp_path):
    model = models.chain(tmp_path / "m.tflite", shape=(None, 4))
    path = write_dataset("raw.h5", f32([0] * 4, [0] * values), raw=True)
    with refused(rf"raw\.h5: sample 1, input 0 has {4 * values} bytes, but .* expects 16 bytes"):
        calispan.record(path, model)


def test_raw_records_give_one_dynamic_axis_its_length(tmp_path):
    model = models.chain(tmp_path / "m.tflite", shape=(1, None))
    dataset = calispan.open_dataset(write_dataset("raw.h5", f32([1] * 4, [1] * 7), raw=True), model)
    assert [dataset.read(i).shape for i in (0, 1)] == [(1, 4), (1, 7)]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "float16", "int32", "int64", "bool"])
def test_the_models_own_type_is_accepted(dtype, tmp_path):
    model = ModelBuilder()
    y = model.op("CAST", [model.input((3,), dtype)])
    path = write_dataset("x.h5", [np.array([0, 1, 1], dtype)])
    runs = calispan.record(path, model.save(tmp_path / "m.tflite", [y]))
    assert (runs.minima[0, -1], runs.maxima[0, -1]) == (0, 1)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (np.zeros(4, "f4"), r"sample 1, input 0 has shape \(4,\), but .* expects \(1, 4\)"),
        (np.zeros((1, 4)), "sample 1, input 0 has type float64, but .* expects float32"),
        (tuple(f32([[0] * 4], [0])), "sample 1 has 2 inputs"),
        (np.array([b"text"]), "cannot read sample 1"),
    ],
)
def test_a_sample_that_does_not_fit(second, message, tmp_path):
    path = write_dataset("x.h5", [np.zeros((1, 4), "f4"), second])
    with refused(message):
        calispan.record(path, models.chain(tmp_path / "m.tflite"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["value/0/0", "value/2/0"], "named 0 to 1, but it also holds 2"),
        (["value/0/0", "value/notes"], "also holds notes"),
        (["value/0/0", "value/2/0", "value/x/0"], "cannot read sample 1"),
        (["value/0/image"], "no dataset named 0"),
        (["value/0", "name/x"], "nnkit"),
        (["value/run_0/model_0/x"], "recorded runs"),
        (["data/0/0"], "no group 'value'.*data.*group="),
    ],
)
def test_other_layouts(names, message):
    with h5py.File("x.h5", "w") as file:
        for name in names:
            file[name] = np.zeros(2, "f4")
    with refused(message):
        calispan.record("x.h5")


@pytest.mark.parametrize("kept", [0, 0.001, 0.3, 0.999])
def test_a_truncated_dataset(calib, kept):
    content = calib.read_bytes()
    Path("cut.h5").write_bytes(content[: int(len(content) * kept)])
    with refused(r"cut\.h5: .*cut-off"):
        calispan.record("cut.h5")


def test_a_file_that_another_program_is_writing(calib):
    hold = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", hold, calib], stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        with refused("HDF5_USE_FILE_LOCKING"):
            calispan.open_dataset(calib)
        writer.communicate(b"\n")
