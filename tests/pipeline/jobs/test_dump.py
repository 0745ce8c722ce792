from pathlib import Path

import h5py
import numpy as np

import calispan
from tests.helpers import f32, refused, write_dataset
from tests.model_builder import ModelBuilder


def test_nnkits_layout(cli):
    model = ModelBuilder()
    x = model.input((1, 2), name="größe/in:0")
    for _ in range(11):
        x = model.op("ADD", [x, model.constant([1])])
    model.save(Path("m.tflite"), [x])
    write_dataset("x.h5", f32([[0, 0]], [[1, 2]]))
    cli("dump", "x.h5", "--model", "m.tflite", "--sample", 1, "-o", "dump.h5")

    with h5py.File("dump.h5") as file:
        assert file["value/11"].dtype == ">f4"
        assert file["value/11"][()].tolist() == [[12, 13]]
        name = file["name"].attrs.get_id("0")
        assert name.shape == ()
        assert name.get_type().get_size() == len("größe/in:0".encode())
        assert name.get_type().get_strpad() == h5py.h5t.STR_NULLTERM
    names, tensors = zip(*calispan.read_dump("dump.h5"), strict=True)
    assert names[0] == "größe/in:0"
    np.testing.assert_array_equal(tensors, [[[1 + i, 2 + i]] for i in range(12)])
    assert calispan.inspect("dump.h5")["kind"] == "tensor export"


def test_refusals(cnn, calib):
    with refused("has no sample 37"):
        calispan.dump(calib, cnn, sample=37)
    with refused("own input"):
        calispan.dump(calib, cnn, calib, overwrite=True)
    with refused("not a tensor export"):
        calispan.read_dump(calib)
