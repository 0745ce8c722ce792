"""Data is read in the one way that it can be meant, or it is refused."""

import json
import os
from pathlib import Path

import flatbuffers
import h5py
import numpy as np
import pytest
import zarr
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import calispan
from tests import models
from tests.helpers import entries, random_samples, refused, snapshot, write_dataset
from tests.model_builder import ModelBuilder

SAMPLES = random_samples(64, (6,))


def image(name="a.png", value=51):
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (4, 5), (value, value, 255)).save(name)
    return name


def test_the_scaling_of_pixels_must_be_stated(cli):
    model = models.chain(Path("m.tflite"), shape=(1, 5, 4, 3))
    for command, output in (("record", "r.zarr"), ("quantize", "q.tflite"), ("dataset", "d.h5")):
        said = cli(command, image(), "--model", model, "-o", output, status=1).err
        assert "nothing says how pixels are scaled" in said
    line = ["record", "a.png", "--model", model, "-o", "r.zarr"]
    assert "--std 58.395" in cli(*line, "--std", 0.229, status=1).err
    cli(*line, "--mean", 0, "--std", 1)
    assert entries(calispan.read_runs("r.zarr"))[0]["input_0"] == (51, 255)


def normalisation(mean, std):
    """TFLite metadata, with only ModelMetadata's way down to NormalizationOptions."""
    builder = flatbuffers.Builder()

    def table(*fields):
        builder.StartObject(8)
        for number, value in fields:
            is_tag = value is True
            (builder.PrependUint8Slot if is_tag else builder.PrependUOffsetTRelativeSlot)(
                number, int(value), 0
            )
        return builder.EndObject()

    def vector(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    found = table(*enumerate([builder.CreateNumpyVector(np.float32([x])) for x in (mean, std)]))
    found = table((0, True), (1, found))
    for field in (4, 2, 3):
        found = table((field, vector(found)))
    builder.Finish(found, b"M001")
    return np.frombuffer(builder.Output(), np.uint8)


def test_a_models_own_metadata_states_the_scaling():
    model = ModelBuilder()
    y = model.op("NEG", [model.input((1, 5, 4, 3))])
    model.model.buffers.append(schema.BufferT(normalisation(127.5, 127.5)))
    model.model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.model.buffers) - 1)]
    runs = calispan.record(image(), model.save(Path("m.tflite"), [y]))
    assert entries(runs)[0]["input_0"] == pytest.approx((-0.6, 1))
    model = models.chain(Path("m.onnx"), shape=(1, 3, 5, 4), pixels="Normalized_0_1")
    assert entries(calispan.record(image(), model))[0]["input_0"] == pytest.approx((0.2, 1))


def test_a_deep_tiff_whose_zero_is_white():
    Image.fromarray(np.full((5, 4), 13107, "u2")).save("a.tif")
    black_is_zero = bytes.fromhex("0601 0300 01000000 0100")
    content = Path("a.tif").read_bytes()
    assert content.count(black_is_zero) == 1
    Path("a.tif").write_bytes(content.replace(black_is_zero, black_is_zero[:-2] + b"\0\0"))
    dataset = calispan.open_dataset("a.tif", preprocessing=calispan.Preprocessing(std=1))
    assert set(dataset.read(0).ravel()) == {204}


@pytest.fixture
def any_batch():
    weights = {"w": random_samples(6, (4,), 1)}
    return models.onnx_model(
        Path("m.onnx"), [("MatMul", ["x", "w"], "y")], {"x": ("n", 6)}, weights
    )


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("size", [1, 16, 24])
def test_samples_are_counted_alike_however_they_are_batched(any_batch, kind, size):
    batches = kind([SAMPLES[i : i + size] for i in range(0, 64, size)])
    runs = calispan.record(batches, any_batch)
    assert runs.maxima[:, 0].tolist() == SAMPLES.max(axis=1).tolist()


def test_stored_batches_are_split_too(any_batch):
    for data in (SAMPLES.reshape(4, 16, 6), write_dataset("x.h5", SAMPLES.reshape(4, 16, 6))):
        assert len(calispan.record(data, any_batch)) == 64


def test_a_first_axis_that_is_time_is_not_split():
    nodes = [("Softmax", ["x"], "y", {"axis": 0})]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": ("t", 6)})
    assert len(calispan.record(list(SAMPLES.reshape(4, 16, 6)), model)) == 4


@pytest.mark.parametrize("name", ["x.npy", "a.png"])
def test_a_group_is_refused_where_there_are_none(cli, name):
    np.save("x.npy", SAMPLES)
    image()
    said = cli("record", name, "--group", "test", "-o", "r.bin", status=1).err
    assert "--group test would do nothing" in said


def test_a_list_whose_files_are_in_two_places():
    Path("lists").mkdir()
    Path("lists/l.txt").write_text("0.npy\n")
    for number, name in enumerate(("0.npy", "lists/0.npy")):
        np.save(name, SAMPLES[number])
    with refused("both in the working directory and beside the list"):
        calispan.record("lists/l.txt")


def test_a_folder_with_as_many_images_as_arrays():
    for number in range(3):
        image(f"d/{number}.png")
        np.save(f"d/{number}.npy", SAMPLES[0])
    with refused("3 images and 3 .npy files"):
        calispan.open_dataset("d")


def test_hdf5_with_absent_chunks():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", (8, 6), "f4", chunks=(2, 6))[:4] = SAMPLES[:4]
    with refused("4 samples were never written.*4-7"):
        calispan.record("x.h5")
    assert len(calispan.record(calispan.open_dataset("x.h5", limit=4))) == 4
    assert len(calispan.record(calispan.open_dataset("x.h5", sparse=True))) == 8


def test_a_half_written_tensor_in_ones_layout():
    write_dataset("x.h5", SAMPLES[:3])
    with h5py.File("x.h5", "a") as file:
        file.create_dataset("value/3/0", (6,), "f4", chunks=(3,))[:3] = 1
    with refused("value/3/0 was never written, or only in part"):
        calispan.record("x.h5")


def test_an_input_of_zeros_beside_real_ones_is_not_missing():
    group = zarr.create_group("x.zarr")
    for name, values in (("a", SAMPLES), ("b", 0 * SAMPLES)):
        group.create_array(name, data=values, chunks=(8, 6))
    assert calispan.record("x.zarr").maxima[:, 1].tolist() == [0] * 64


@pytest.mark.parametrize("shape", [(5, 40), (2, 20_000)])
def test_our_own_dataset_notices_any_flipped_byte(shape):
    samples = random_samples(shape[0], shape[1:])
    calispan.write_dataset(samples, None, "d.h5")
    content, wanted = Path("d.h5").read_bytes(), entries(calispan.record(samples))
    refusals = 0
    for place in np.random.default_rng(0).integers(len(content), size=30).tolist():
        changed = bytearray(content)
        changed[place] ^= 0x40
        Path("flipped.h5").write_bytes(changed)
        try:
            found = calispan.open_dataset("flipped.h5")
            np.testing.assert_array_equal([found.read(i) for i in found.samples], samples)
            assert entries(calispan.record(found, workers=1)) == wanted
        except calispan.CalispanError:
            refusals += 1
    assert refusals > 10


def test_kept_scores_are_reused_only_for_the_same_content(cli, cnn):
    samples = random_samples(20, (1, 8, 8, 3))
    calispan.quantize(samples, cnn, "q.tflite", method="minmax")
    with h5py.File("x.h5", "w") as file:
        file["train/x"], file["test/x"] = samples, samples * 40
    np.save("x.npy", samples)
    line = ["--model", cnn, "--quantized", "q.tflite", "--min-sqnr", 20, "--json", "--runs"]
    cli("compare", "x.h5", "--group", "train", *line, "a.zarr")
    cli("compare", "x.npy", *line, "b.zarr")
    times = Path("x.npy").stat()
    np.save("x.npy", samples * 40)
    os.utime("x.npy", ns=(times.st_atime_ns, times.st_mtime_ns))
    for data, store in ((["x.h5", "--group", "test"], "a.zarr"), (["x.npy"], "b.zarr")):
        before = snapshot(store)
        said = json.loads(cli("compare", *data, *line, store, status=1).out)
        assert "differs in its data" in said["error"] and snapshot(store) == before
