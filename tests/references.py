"""Results and parsers that owe nothing to calispan."""

import importlib.util
import os
import pickle
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.helpers import FLT_MAX, missing

_ONERT = """
import pickle, sys, onert
session = onert.infer.session(sys.argv[1], "cpu")
outputs = [[y.copy() for y in session.infer(x)] for x in pickle.load(sys.stdin.buffer)]
pickle.dump(outputs, open(sys.argv[2], "wb"))
"""


def run_onert(model, samples, dump=True):
    """onert's outputs for each sample, and the bytes of its minmax.bin."""
    if not importlib.util.find_spec("onert"):
        missing("onert has wheels only for Linux and Python up to 3.12")
    inputs = [list(sample) if isinstance(sample, tuple) else [sample] for sample in samples]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-c", _ONERT, str(model), f"{folder}/outputs"],
            input=pickle.dumps(inputs),
            env={**os.environ, "MINMAX_DUMP": str(int(dump)), "WORKSPACE_DIR": folder},
            check=True,
        )
        outputs = pickle.loads(Path(folder, "outputs").read_bytes())
        return outputs, Path(folder, "minmax.bin").read_bytes() if dump else b""


def reference_tensors(model, sample):
    """Every tensor by name, from LiteRT's reference kernels."""
    interpreter = Interpreter(
        str(model),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample)
    interpreter.invoke()
    details = [d for d in interpreter.get_tensor_details() if d["name"] and d["shape"].size]
    return {d["name"]: interpreter.get_tensor(d["index"]) for d in details if d["name"][0] == "t"}


def one_minmax(values):
    """ONE's rule, a value at a time."""
    kept = [x for x in np.ravel(values).tolist() if x == x and x != -FLT_MAX]
    return (min(kept), max(kept)) if kept else None


def _key(subgraph, entry):
    return f"model_0/subg_{subgraph}/{entry}" if subgraph else entry


def parse_ommd(content):
    magic, version, count = struct.unpack_from("<III", content)
    assert (magic, version) == (0x4F4D4D44, 1)
    position, runs = 12, []
    for _ in range(count):
        operators, inputs = struct.unpack_from("<II", content, position)
        position += 8
        runs.append({})
        for kind in ["op"] * operators + ["input"] * inputs:
            model, subgraph, index, low, high = struct.unpack_from("<IIIff", content, position)
            assert model == 0
            runs[-1][_key(subgraph, f"{kind}_{index}")] = (low, high)
            position += 20
    assert position == len(content)
    return runs


def parse_minmax_hdf5(path):
    runs = []
    with h5py.File(path) as file:
        for run in range(len(file["value"])):
            runs.append({})
            for subgraph, group in file[f"value/run_{run}/model_0"].items():
                for name, dataset in group.items():
                    assert dataset.dtype == ">f4" and dataset.shape == (2,) and not dataset.attrs
                    runs[-1][_key(int(subgraph[5:]), name)] = tuple(dataset[()].tolist())
    return runs


def assert_close_by_key(found, expected, tolerance=1e-3):
    assert [set(run) for run in found] == [set(run) for run in expected]
    for ours, theirs in zip(found, expected, strict=True):
        for key, pair in theirs.items():
            magnitude = max((abs(x) for x in pair if np.isfinite(x)), default=0)
            np.testing.assert_allclose(ours[key], pair, 0, tolerance * magnitude, err_msg=key)


def parse_store(path):
    import xarray

    store = xarray.open_zarr(path, consolidated=False).load()
    assert store.attrs["finished"]
    return [
        {
            key: (float(low), float(high))
            for key, low, high, seen in zip(store.key.values, *run, strict=True)
            if seen
        }
        for run in zip(store["min"].values, store["max"].values, store.observed.values, strict=True)
    ]
