"""Speech from espeak-ng and synthesised notes, as each audio model takes them."""

import io
import json
import subprocess
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import get_window, resample_poly

from benchmarks.sweep.texts import sentences
from benchmarks.sweep.wheels import member, session

RATE, SILERO, WAKE_WORD = 16000, "silero-vad 6.0.0", "openwakeword 0.4.0"
_VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+f2", "en-us+m3")


def _spoken(text, random):
    """The voice varies, which `benchmarks.whisper.spoken` has no setting for."""
    speed, pitch = map(str, random.integers((130, 35), (185, 65)))
    command = ["espeak-ng", "--stdout", "-v", random.choice(_VOICES), "-s", speed, "-p", pitch]
    output = subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout
    with wave.open(io.BytesIO(output)) as file:
        values = np.frombuffer(file.readframes(-1), np.int16) / 2**15
        return resample_poly(values, RATE, file.getframerate()) * random.uniform(0.2, 1)


def recording(seconds, random, prose, longest_pause=2.5):
    """Pauses and sentences in turn, over a hiss."""
    parts, length = [], int(seconds * RATE)
    while sum(map(len, parts)) < length:
        pause = np.zeros(int(random.uniform(0.3, longest_pause) * RATE))
        parts += [pause, _spoken(random.choice(prose), random)]
    hiss = random.normal(0, 10 ** random.uniform(-3.5, -2.2), length)
    return np.float32(np.concatenate(parts)[:length] + hiss).clip(-1, 1)


def voice_steps(count, seed):
    """Steps of Silero along recordings: 64 old values, 512 new ones, and its state at the time.

    It has a network of its own for telephone speech, so every other recording has half the rate.
    """
    random, model = np.random.default_rng(seed), session(member(SILERO, "silero_vad.onnx"))
    samples = []
    while len(samples) < count:
        sound = np.pad(recording(8, random, sentences(seed), 4), (64, 0))
        state, steps, divisor = np.zeros((2, 1, 128), np.float32), [], 1 + len(samples) // 16 % 2
        sound, rate = resample_poly(sound, 1, divisor).astype(np.float32), RATE // divisor
        for chunk in sliding_window_view(sound, 576 // divisor)[:: 512 // divisor]:
            feed = {"input": chunk[None].copy(), "state": state, "sr": np.array(rate, np.int64)}
            steps.append(list(feed.values()))
            state = model.run(None, feed)[1]
        samples += [steps[i] for i in random.choice(len(steps), 16, replace=False)]
    return samples[:count]


def whisper_spectrograms(count, seed):
    """From 3 to 30 seconds of speech, padded to 30 with silence as Whisper pads it."""
    settings = Path(hf_hub_download("openai/whisper-tiny", "preprocessor_config.json")).read_text()
    filters = np.array(json.loads(settings)["mel_filters"])
    random, samples = np.random.default_rng(seed), []
    for _ in range(count):
        sound = recording(random.uniform(3, 30), random, sentences(seed), 1)
        sound = np.pad(np.pad(sound, (0, 30 * RATE - len(sound))), 200, "reflect")
        frames = sliding_window_view(sound, 400)[::160][:3000] * get_window("hann", 400)
        levels = np.log10(np.maximum(filters @ np.abs(np.fft.rfft(frames)).T ** 2, 1e-10))
        samples.append([np.float32(np.maximum(levels, levels.max() - 8)[None] / 4 + 1)])
    return samples


def _wake_windows(count, seed):
    """Sixteen overlapping spectrograms of two seconds. Every other clip ends with "Alexa".

    The voices are robotic, so the wake word model is sure of only some of those clips.
    """
    random, model = np.random.default_rng(seed), session(member(WAKE_WORD, "melspectrogram.onnx"))
    for number in range(count):
        if number % 2:
            sound = recording(4, random, sentences(seed), 1)
        else:
            word = _spoken("Alexa", random)
            end = np.flatnonzero(np.abs(word) > 1e-3)[-1]  # The model fires just after this.
            sound = np.pad(word[:end], (2 * RATE, int(random.uniform(0.05, 0.25) * RATE)))
            sound += random.normal(0, 0.002, len(sound))
        whole = np.float32(sound[None, -2 * RATE :] * 32767).round()  # It takes 16-bit values.
        levels = model.run(None, {"input": whole})[0].reshape(-1, 32, 1) / 10 + 2
        yield np.array([levels[8 * i : 8 * i + 76] for i in range(16)])


def wake_spectrograms(count, seed):
    return [[x[[i // 2 % 16]]] for i, x in enumerate(_wake_windows(count, seed))]


def wake_embeddings(count, seed):
    model = session(member(WAKE_WORD, "embedding_model.onnx"))
    found = (model.run(None, {"input_1": x})[0] for x in _wake_windows(count, seed))
    return [[x.reshape(1, 16, 96)] for x in found]


def notes(count, seed):
    """Two seconds of plucked notes that overlap, at 22,050 Hz."""
    random, time, samples = np.random.default_rng(seed), np.arange(43844) / 22050, []
    for _ in range(count):
        sound = random.normal(0, 0.001, len(time))
        for key in random.integers(40, 85, random.integers(2, 8)):
            age = np.maximum(time - random.uniform(-0.3, 1.7), 0)
            phase, dullness = 2 * np.pi * 440 * 2 ** ((key - 69) / 12) * age, random.uniform(1, 2)
            tone = sum(np.sin(k * phase) / k**dullness for k in range(1, 7))
            sound += tone * np.exp(-age * random.uniform(1, 4)) * random.uniform(0.04, 0.15)
        samples.append([np.float32(sound)[None, :, None]])
    return samples
