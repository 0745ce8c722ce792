import h5py
import numpy as np
import pytest

import calispan
from tests.helpers import entries, make_runs, refused


def test_a_foreign_file_is_read_and_keeps_its_extras():
    with h5py.File("x.h5", "w") as file:
        file["notes"] = "kept"
        file["value/run_0/model_0/subg_0/input_0"] = np.array([1, 2], "<f4")
        file["value/run_0/model_0/subg_0/op_0"] = np.array([3, 4], ">f4")
        file["value/run_0/model_0/subg_0/remark"] = "ignored"
    calispan.merge(make_runs([[5, 6]], [[7, 8]]), "x.h5", append=True)
    assert entries(calispan.read_runs("x.h5"))[0] == {"input_0": (1, 2), "op_0": (3, 4)}
    with h5py.File("x.h5") as file:
        assert (file["notes"][()], list(file["value"])) == (b"kept", ["run_0", "run_1"])


def test_other_subgraphs_survive_conversion():
    with h5py.File("x.h5", "w") as file:
        file["value/run_0/model_1/subg_2/op_3"] = np.array([3, 4], ">f4")
    calispan.merge("x.h5", "x.bin")
    calispan.merge("x.bin", "y.h5")
    assert entries(calispan.read_runs("y.h5")) == [{"model_1/subg_2/op_3": (3, 4)}]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("run_2/model_0/subg_0/op_0", [1.0, 2]),
        ("run_1/model_0/subg_0/op_0", [1.0, 2, 3]),
        ("run_1/model_0/subg_0/op_0", 1.0),
        ("run_1/model_0/subg_0/op_0", [b"a", b"b"]),
        ("run_1/0/0", [1.0, 2]),
        ("run_1", [1.0, 2]),
    ],
)
def test_malformed_runs(name, value):
    with h5py.File("x.h5", "w") as file:
        file["value/run_0/model_0/subg_0/op_0"] = [1.0, 2]
        file[f"value/{name}"] = value
    with refused(r"x\.h5: cannot read /value/run_1"):
        calispan.read_runs("x.h5")


def test_a_dataset_is_not_a_result(calib):
    with refused("not a min/max file"):
        calispan.read_runs(calib)
