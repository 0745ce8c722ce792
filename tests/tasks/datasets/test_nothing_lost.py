"""Data that is missing, damaged or changing is never read as if it were whole."""

import json
import os
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import zarr
from PIL import Image

import calispan
from calispan.pipeline.measuring import plan as planning
from tests.helpers import random_samples, refused, write_dataset

SAMPLES = random_samples(4, (600,))


def flip(path, place):
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 0xFF
    Path(path).write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: flip(path, 900)])
def test_a_packed_array_is_whole_or_refused(damage):
    calispan.write_array(abs(SAMPLES) * [[0], [0], [1], [1]], None, "p.zarr", chunk_size=2)
    assert len(calispan.record("p.zarr")) == 4
    damage(Path("p.zarr/c/1/0"))
    with refused(r"p\.zarr: .*(missing|damaged)"):
        calispan.record("p.zarr")


@pytest.mark.parametrize("layout", [{"chunks": (2, 600)}, {"chunks": (1, 600), "shards": (2, 600)}])
def test_absent_chunks_of_another_writer_are_refused(layout):
    zarr.create_array("x.zarr", data=abs(SAMPLES) * [[0], [0], [1], [1]], **layout)
    with refused("2 samples were never written, or are lost: 0-1.*sparse=True"):
        calispan.record("x.zarr")
    runs = calispan.record(calispan.open_dataset("x.zarr", sparse=True))
    assert runs.maxima[:, 0].tolist() == [0, 0, *abs(SAMPLES[2:]).max(axis=1)]


@pytest.mark.parametrize("name", ["x", "value/0/0"])
def test_hdf5_that_was_never_written_or_lost_its_source(name):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset(name, (4, 2), "f4")
    with refused("never written"):
        calispan.record("x.h5")
    layout = h5py.VirtualLayout((4, 2), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4, 2))
    with h5py.File("x.h5", "w") as file:
        file.create_virtual_dataset(name, layout)
    with refused("in gone.h5, which cannot be found"):
        calispan.record("x.h5")


def test_a_filter_is_read_through_hdf5plugin_or_named(monkeypatch):
    write_dataset("x.h5", SAMPLES.round(), **hdf5plugin.Zstd())
    assert len(calispan.record("x.h5")) == 4
    h5py.h5z.unregister_filter(hdf5plugin.ZSTD_ID)
    try:
        with refused("compressed with Zstd.*hdf5plugin"):
            calispan.record("x.h5")
    finally:
        hdf5plugin.register("zstd")


def test_a_changed_byte_in_an_npz():
    np.savez("x.npz", SAMPLES)
    flip("x.npz", 6000)
    with refused("x.npz.*Bad CRC"):
        calispan.record("x.npz")


@pytest.mark.parametrize(
    "change", [lambda: np.save("x.npy", -SAMPLES), lambda: os.truncate("x.npy", 200)]
)
def test_data_that_changes_during_a_job(change, monkeypatch):
    np.save("x.npy", SAMPLES)
    os.utime("x.npy", (0, 0))
    original = planning.record_chunk
    monkeypatch.setattr(planning, "record_chunk", lambda *given: (change(), original(*given))[1])
    with refused("x.npy: changed while the job was reading it"):
        calispan.record("x.npy", None, ["r.zarr", "r.bin"], scheduler="sync")
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


@pytest.mark.parametrize("white", [4095, 65535])
def test_a_deep_image_is_scaled_by_its_stated_maximum(white):
    Path("a.pgm").write_bytes(
        b"P5 2 1 %d " % white + (np.array([1, 2]) * white // 5).astype(">u2").tobytes()
    )
    assert calispan.open_dataset("a.pgm").read(0)[0, 0, :, 0].tolist() == [51, 102]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_an_image_that_states_no_range_is_refused(dtype):
    Image.fromarray(np.full((2, 2), 300, dtype)).save("a.tiff")
    with refused("does not say which value is white"):
        calispan.open_dataset("a.tiff")


def test_a_linked_folder_is_read_and_a_loop_is_refused():
    for folder in ("images", "elsewhere"):
        Path(folder).mkdir()
        Image.new("L", (2, 2)).save(f"{folder}/a.png")
    Path("images/more").symlink_to("../elsewhere")
    assert len(calispan.open_dataset("images")) == 2
    Path("images/again").symlink_to(".")
    with refused("images/again: is a link"):
        calispan.open_dataset("images")


def test_bad_samples_are_skipped_and_listed_only_when_asked(cli):
    Path("images").mkdir()
    for number in range(5):
        Image.new("L", (2, 2), number).save(f"images/{number}.png")
    for number in (0, 3):
        Path(f"images/{number}.png").write_text("no image")
    assert "--skip-bad" in cli("record", "images", "-o", "r.zarr", status=1).err
    summary = json.loads(cli("record", "images", "-o", "r.zarr", "--skip-bad", 2, "--json").out)
    assert [row["sample"] for row in summary["skipped"]] == [0, 3]
    assert "3.png" in zarr.open("r.zarr").attrs["recordings"][0]["skipped"][1]["reason"]
    assert calispan.read_runs("r.zarr").maxima.tolist() == [[1], [2], [4]]


@pytest.mark.parametrize("name", ["x.h5", "x.npz", "cnn.tflite"])
@pytest.mark.filterwarnings("ignore")
def test_one_overwritten_byte_never_gives_a_traceback(name, cnn):
    samples = random_samples(2, (1, 8, 8, 3))
    write_dataset("x.h5", samples)
    np.savez_compressed("x.npz", samples)
    whole, refusals = Path(name).read_bytes(), 0
    for place in np.random.default_rng(0).integers(len(whole), size=60):
        Path(name).write_bytes(whole)
        flip(name, place)
        try:
            calispan.load_model(name) if name == cnn.name else calispan.record(
                name, scheduler="sync"
            )
        except calispan.CalispanError as error:
            assert name in str(error)
            refusals += 1
    assert refusals


def test_a_cut_off_gzip_chunk():
    zarr.create_array("x.zarr", data=SAMPLES, compressors=zarr.codecs.GzipCodec())
    os.truncate("x.zarr/c/0/0", 100)
    with refused(r"x\.zarr.*damaged"):
        calispan.record("x.zarr")


@pytest.mark.parametrize("name", ["max", "observed"])
def test_a_store_whose_arrays_differ_in_length_or_that_lost_one(name):
    calispan.record(SAMPLES, None, "r.zarr")
    zarr.open_array(f"r.zarr/{name}").resize((3, 1))
    with refused(f"'{name}' has 3 runs, not 4"):
        calispan.read_runs("r.zarr")
    Path(f"r.zarr/{name}/zarr.json").unlink()
    with refused(f"'{name}' is missing"):
        calispan.read_runs("r.zarr")


def test_runs_share_their_strings():
    calispan.record(random_samples(50, (1,)), None, "r.zarr")
    assert len(set(map(id, calispan.read_runs("r.zarr").origins["dataset"]))) == 1
