"""Inputs for the tests."""

import html
import multiprocessing
import os
import re
import signal
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import calispan
from calispan.tasks.graph.tensors import Tensor, TensorKey
from calispan.tasks.statistics.extremes import blank_runs

ROOT = Path(__file__).parent.parent
SECRET = "not-to-be-shown"
FLT_MAX = float(np.finfo(np.float32).max)


def random_samples(count, shape, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def f32(*rows):
    return [np.array(row, np.float32) for row in rows]


def write_dataset(path, samples, raw=False, group="value", **options):
    """ONE's calibration HDF5. A sample is an array, or a tuple with one array per input."""
    with h5py.File(path, "w") as file:
        parent = file.create_group(group)
        if raw:
            parent.attrs["rawData"] = "1"
        for number, sample in enumerate(samples):
            for position, tensor in enumerate(sample if isinstance(sample, tuple) else [sample]):
                data = np.frombuffer(tensor.tobytes(), np.uint8) if raw else tensor
                parent.create_dataset(f"{number}/{position}", data=data, **options)
    return Path(path)


def make_runs(minima, maxima, digest=""):
    """Named runs of one input and a chain of operators."""
    minima = np.asarray(minima, np.float32)
    keys = [TensorKey(0, 0, "input", 0)]
    keys += [TensorKey(0, 0, "op", k) for k in range(minima.shape[1] - 1)]
    tensors = [
        Tensor(key, f"layer/{i}", "RELU" if i else "INPUT", "float32", 2)
        for i, key in enumerate(keys)
    ]
    runs = blank_runs(tensors, range(len(minima)), "calib.h5", digest)
    runs.minima[:], runs.maxima[:] = minima, maxima
    return runs


@st.composite
def any_runs(draw):
    shape = draw(st.tuples(st.integers(1, 13), st.integers(1, 13)))
    pairs = np.sort(
        draw(arrays("f4", (2, *shape), elements=st.floats(width=32, allow_nan=False))), 0
    )
    pairs[:, draw(arrays(bool, shape))] = np.nan
    return make_runs(*pairs)


def entries(runs):
    """Runs as the references give them: a {key: (min, max)} for each run."""
    return [
        {
            str(tensor.key): (float(low), float(high))
            for tensor, low, high in zip(runs.tensors, lows, highs, strict=True)
            if not np.isnan(low)
        }
        for lows, highs in zip(runs.minima, runs.maxima, strict=True)
    ]


def snapshot(folder):
    """Every file under a folder, with its bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def commands_in(page):
    """As a report's buttons copy them."""
    boxes = re.findall(r'class="command"><code[^>]*>(.*?)</code>', Path(page).read_text(), re.S)
    return [html.unescape(re.sub("<[^>]*>", "", box)) for box in boxes]


def refused(pattern):
    return pytest.raises(calispan.CalispanError, match=pattern)


def warned(pattern):
    return pytest.warns(calispan.CalispanWarning, match=pattern)


def missing(reason):
    """Skip for lack of a reference program, except in CI, which must have them all."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def die(where, count, arguments, how="SIGKILL"):
    """Run the command on one worker, and signal it just before that call of that function."""
    from tests import dying_job

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([dying_job.__name__])
    with tempfile.NamedTemporaryFile("r") as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        given = where, count, how, [*arguments, "--workers", "1"], dict(os.environ), log.name
        job = context.Process(target=dying_job.run, args=given)
        job.start()
        job.join()
        said = log.read()
    assert job.exitcode == (-signal.SIGKILL if how == "SIGKILL" else 130), said
    return said
