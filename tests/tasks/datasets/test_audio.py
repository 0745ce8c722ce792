"""Recordings as raw samples."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import calispan
from calispan.tasks.datasets import audio
from tests.control_flow import onnx_model
from tests.deployed import sqnr
from tests.helpers import refused, warned
from tests.pretrained import sound


def taking(inputs):
    return onnx_model("m.onnx", f"main ({inputs}) => (float[A, B] y) {{ y = Cast <to = 1> (x) }}")


def written(name, values, rate=8000, **options):
    Path("d", name).parent.mkdir(exist_ok=True, parents=True)
    soundfile.write(f"d/{name}", values, rate, **options)


@pytest.mark.parametrize(
    ("name", "least"), [("a.wav", 50), ("a.FLAC", 50), ("a.ogg", 18), ("a.mp3", 18)]
)
def test_a_recording_is_mixed_down_and_resampled(name, least):
    left, right = sound(1, 44100, 1), sound(1, 44100, 2)
    written(name, np.column_stack([left, right]), 44100)
    found = calispan.open_dataset("d", taking("float[1, N] x"), sample_rate=16000).read(0)
    wanted = (sound(1, 16000, 1) + sound(1, 16000, 2)) / 2
    assert found.shape == (1, 16000) and sqnr(wanted[99:-99], found[0, 99:-99]) > least


def test_a_fixed_length_cuts_frames_and_the_rate_is_fed():
    written("a.wav", values := np.arange(10, dtype=np.int16))
    written("b.wav", values[:2] + 50)
    model = taking("int16[B, 4] x, int64 sr")
    dataset = calispan.open_dataset("d", model, sample_rate=8000, hop_length=3)
    frames = [dataset.read(i)[0].tolist() for i in dataset.samples]
    assert frames == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9], [50, 51, 0, 0]]
    assert dataset.read(0, 1) == 8000


def test_what_is_not_known_is_not_guessed():
    written("a.wav", sound(1, 8000))
    with refused("which sample rate"):
        calispan.open_dataset("d", taking("float[1, N] x"))
    with refused("Give processor= if it takes features"):
        calispan.open_dataset("d", taking("float[1, 80, 30] x"), sample_rate=8000)
    with refused("not made of recordings"):
        calispan.open_dataset(np.ones((2, 4)), sample_rate=8000)


@pytest.mark.parametrize("frame_length", [None, 8000])
@pytest.mark.parametrize(("kept", "message"), [(0, "decode"), (20, "decode"), (9000, "cut off")])
def test_a_damaged_recording_is_named_or_skipped(kept, message, frame_length):
    for name in ("a.wav", "b.wav", "c.wav"):
        written(name, sound(1, 8000))
    Path("d/b.wav").write_bytes(Path("d/b.wav").read_bytes()[:kept])
    model, options = taking("float[1, N] x"), {"sample_rate": 8000, "frame_length": frame_length}
    with refused(rf"sample 1 \(b.wav\): .*{message}"):
        calispan.record(calispan.open_dataset("d", model, **options), model)
    with warned("skipping 1 bad sample"):
        runs = calispan.record(calispan.open_dataset("d", model, skip_bad=1, **options), model)
    assert runs.samples.tolist() == [0, 2]


def test_a_long_recording_is_read_in_blocks_that_join(monkeypatch):
    monkeypatch.setattr(audio, "_BLOCK_SECONDS", 2)
    written("a.wav", sound(7, 11025), 11025, subtype="FLOAT")
    dataset = calispan.open_dataset("d", sample_rate=8000, frame_length=3000)
    found = np.concatenate([x.tensors[0][0] for x in dataset.load()])
    assert len(found) == 54000 and sqnr(sound(7, 8000)[99:54000], found[99:]) > 80
    with refused("longer than 2 s, and no frame_length"):
        calispan.open_dataset("d", sample_rate=8000)


def test_features_beside_their_recordings_are_the_samples():
    for name in "ab":
        written(f"{name}.wav", sound(1, 8000))
        np.save(f"d/{name}.npy", np.ones(3, "f4"))
    assert calispan.open_dataset("d").read(1).shape == (3,)
