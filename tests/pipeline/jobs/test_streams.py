"""State that goes from one sample to the next, until the end of a file."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile

import calispan
from tests import models
from tests.deployed import sqnr
from tests.helpers import random_samples, refused

FEED_BACK = {"next": "state"}
FILES = [random_samples(length, (4,), seed=length) for length in (7, 30, 12)]


def cell(name="m.onnx", keeps=0.9):
    nodes = [
        ("MatMul", ["x", "w"], "given"),
        ("MatMul", ["state", "keeps"], "kept"),
        ("Add", ["given", "kept"], "next"),
        ("MatMul", ["next", "w"], "y"),
    ]
    weights = {"w": random_samples(4, (4,)), "keeps": keeps * np.eye(4)}
    inputs = {"state": ("n", 4), "x": ("n", 4)}
    return models.onnx_model(Path(name), nodes, inputs, weights, outputs=["y", "next"])


def streamed(model, files=FILES):
    """Each step's outputs, as a program would run it."""
    session, found = onnxruntime.InferenceSession(model), []
    for frames in files:
        state = np.zeros((1, 4), np.float32)
        for frame in frames:
            found.append(session.run(None, {"x": frame[None], "state": state}))
            state = found[-1][1]
    return np.array(found)[:, :, 0]


@pytest.fixture
def folder():
    Path("d").mkdir()
    for number, frames in enumerate(FILES):
        np.save(f"d/{number}.npy", frames)
    return "d"


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 3, "chunk_size": 1}])
def test_each_file_is_a_stream_from_zeros(folder, options):
    runs = calispan.record(folder, model := cell(), feed_back=FEED_BACK, **options)
    wanted = streamed(model)[:, 1].max(axis=1)
    np.testing.assert_allclose(runs.select("next").maxima[:, 0], wanted, 1e-5)
    assert len(calispan.plan(folder, model, feed_back=FEED_BACK, workers=3).chunks) == 3
    dumped = dict(calispan.dump(folder, model, sample=9, feed_back=FEED_BACK))
    np.testing.assert_allclose(dumped["state"][0], streamed(model)[8, 1], 1e-5)


def test_recordings_are_cut_into_frames(cli):
    Path("d").mkdir()
    for number, frames in enumerate(FILES):
        soundfile.write(f"d/{number}.wav", frames.ravel(), 8000, "FLOAT")
    flags = ["--feed-back", "next=state", "--sample-rate", 8000]
    cli("record", "d", "--model", cell(), *flags, "-o", "r.zarr")
    found = calispan.read_runs("r.zarr").select("y").minima[:, 0]
    np.testing.assert_allclose(found, streamed("m.onnx")[:, 0].min(axis=1), 1e-4)
    packed = calispan.lazy_array(
        calispan.open_dataset(
            "d", calispan.load_model("m.onnx", feed_back=FEED_BACK), sample_rate=8000
        )
    )
    assert np.array_equal(packed.compute()[:, 0], np.vstack(FILES))


def test_a_findings_command_feeds_the_state_back_too(folder):
    np.save("d/3.npy", FILES[0][:1] * 1000)
    calispan.record(folder, cell(), "r.zarr", feed_back=FEED_BACK)
    commands = [x.command for x in calispan.diagnose("r.zarr").findings if "--model" in x.command]
    assert commands and all("--feed-back next=state" in x for x in commands)


def test_a_quantized_model_is_scored_on_its_own_state(folder):
    exact, other = cell(), cell("other.onnx", 0.89)
    found = calispan.compare(folder, exact, other, feed_back=FEED_BACK).scores.outputs[0]
    assert found["sqnr_db"] == pytest.approx(
        sqnr(streamed(exact)[:, 0], streamed(other)[:, 0]), 0.01
    )


def test_quantizing_covers_the_state_that_builds_up(folder, cli):
    for number in range(3, 12):  # So that the state of another stream lies within their range.
        np.save(f"d/{number}.npy", random_samples(30, (4,), seed=100 + number))
    cli("quantize", folder, "--model", cell(), "--feed-back", "next=state", "-o", "q.onnx")
    unseen = [random_samples(20, (4,), seed=99)]
    assert sqnr(streamed("m.onnx", unseen), streamed("q.onnx", unseen)) > 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feed_back": {"state": "next"}}, "no output 'state' .* y, next. The output comes first"),
        ({"feed_back": {"next": "state", "y": "x"}}, "no input for the data"),
        ({"feed_back": FEED_BACK, "state": "reset"}, "contradict"),
    ],
)
def test_mistakes_are_named(folder, options, message):
    with refused(message):
        calispan.record(folder, cell(), **options)
