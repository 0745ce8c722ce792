from pathlib import Path

import h5py
import numpy as np
import pytest

import calispan
from tests.helpers import refused
from tests.model_builder import ModelBuilder


@pytest.fixture
def model():
    """Two inputs, and raw files for two samples of them."""
    Path("d").mkdir()
    for name, value in {"a0": 1, "b0": 2, "a 1": 3, "b1": 4}.items():
        np.full(2, value, "f4").tofile(f"d/{name}")
    model = ModelBuilder()
    y = model.op(
        "ADD", [model.input((2,), name="serving_default_x:0"), model.input((2,), name="y")]
    )
    return model.save(Path("m.tflite"), [y])


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("list.txt", 'd/a0 d/b0\n"d/a 1" d/b1\n'),
        ("LIST.TXT", '\ufeff\r\n d/a0  d/b0 \r\n\r\n\t"d/a 1"\td/b1'),
        ("list", 'd/a0 d/b0\r"d/a 1" d/b1\r'),
        ("d/list.txt", 'a0 b0\n"a 1" b1\n'),
    ],
)
def test_a_list_however_it_was_saved(path, text, model):
    Path(path).write_bytes(text.encode())
    assert calispan.record(path, model).maxima.tolist() == [[1, 2, 3], [3, 4, 7]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"d/a0 d/b0\n\nd/a0 d/gone", "line 3: there is no file 'd/gone'"),
        (b"d/a0 d/b0\nd/a0", "line 2 has 1 file, but line 1 has 2"),
        (b"d/a0\n", "has 8 bytes, but the model's 2 inputs need 16"),
        (b"\n \n", "lists no files"),
        ("d/a0 d/b0".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_lists(content, message, model):
    Path("list.txt").write_bytes(content)
    with refused(message):
        calispan.record("list.txt", model)


def test_a_folders_files_hold_all_inputs_joined(model):
    Path("joined").mkdir()
    np.array([1, 1, 2, 2], "f4").tofile("joined/0")
    Path("joined/.DS_Store").write_text("junk")
    assert calispan.record("joined", model).maxima.tolist() == [[1, 2, 3]]


def test_without_a_model_raw_files_stay_raw(model, cli):
    Path("list.txt").write_text("d/a0 d/b0")
    cli("dataset", "list.txt", "-o", "raw.h5")
    with h5py.File("raw.h5") as file:
        assert file["value"].attrs["rawData"] == b"1"
        assert file["value/0"].attrs["desc"] == b"d/a0,d/b0"
        assert file["value/0/1"][()].tobytes() == Path("d/b0").read_bytes()
    assert calispan.record("raw.h5", model).arrays["file"].tolist() == ["d/a0,d/b0"]


def test_arrays_are_matched_to_inputs_by_name(model):
    x, y = np.ones((1, 2), "f4"), np.full((1, 2), 2, "f4")
    np.savez("named.npz", y=y, x=x)
    for data in ("named.npz", {"y": y, "x": x}, (x, y)):
        assert calispan.record(data, model).maxima.tolist() == [[1, 2, 3]]
    with refused("holds a, b, but the inputs"):
        calispan.record({"a": x, "b": y}, model)
    with refused("same number of samples"):
        calispan.record((x, np.ones((2, 2), "f4")), model)
    with refused("has type uint8, but .* expects float32"):
        calispan.record((x, y.astype("u1")), model)


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_truncated_arrays(name, kept):
    (np.save if name == "x.npy" else np.savez)(name, np.ones((30, 30)))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * kept)])
    with refused(f"{name}: .*cut-off"):
        calispan.record(name)


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ("5-3", "rising span"),
        ("x", "rising span"),
        ("1-99999999999", "no sample"),
        ("0-3", "every"),
    ],
)
def test_bad_exclusions(exclude, message):
    with refused(message):
        calispan.open_dataset(np.ones((4, 2)), exclude=exclude)
