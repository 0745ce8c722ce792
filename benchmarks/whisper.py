"""Whisper's merged decoder, which chooses between two branches with an If, from speech to int8.

python -m benchmarks.whisper

It needs the bench-quality extra, and espeak-ng to speak the sentences. The int8 decoder then
transcribes other sentences, beside the float one.
"""

import subprocess
import tempfile
import this
import wave
from codecs import decode
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import calispan
from benchmarks.isolated import run_isolated
from benchmarks.pretrained import tokenizer_of
from benchmarks.workloads import write_samples

_WHISPER = "openai/whisper-tiny"
_MOST_TOKENS, _CALIBRATION_SENTENCES, _STEPS_KEPT = 30, 12, (0, 1, 4, 6)
_START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


def spoken(sentence, folder):
    """At 16 kHz."""
    subprocess.run(["espeak-ng", "-s", "140", "-w", folder / "speech.wav", sentence], check=True)
    with wave.open(str(folder / "speech.wav")) as file:
        values, rate = np.frombuffer(file.readframes(-1), np.int16) / 2**15, file.getframerate()
    return np.interp(np.arange(0, len(values), rate / 16000), np.arange(len(values)), values)


def decoded(session, heard, tokenizer):
    """The text, and the inputs of each step. The first step has no cache, and the others do."""
    names, outputs = (
        [x.name for x in ends] for ends in (session.get_inputs(), session.get_outputs())
    )
    cache = {name: np.zeros((1, 6, 1, 64), np.float32) for name in names if "past" in name}
    tokens, steps = [tokenizer.token_to_id(x) for x in _START], []
    while len(steps) < _MOST_TOKENS and tokens[-1] != tokenizer.token_to_id("<|endoftext|>"):
        feed = {
            **cache,
            "input_ids": np.array([tokens[-1:] if steps else tokens]),
            "encoder_hidden_states": heard,
            "use_cache_branch": np.array([bool(steps)]),
        }
        logits, *present = session.run(None, feed)
        for name, values in zip(outputs[1:], present, strict=True):
            if name.startswith("present") and ("decoder" in name or not steps):
                cache[name.replace("present", "past_key_values")] = values
        steps.append(tuple(feed[name] for name in names))
        tokens.append(int(logits[0, -1].argmax()))
    return tokenizer.decode(tokens, skip_special_tokens=True), steps


def main():
    encoder, decoder = (
        hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx")
        for name in ("encoder_model", "decoder_model_merged")
    )
    tokenizer = tokenizer_of(_WHISPER)
    listen, exact = map(onnxruntime.InferenceSession, (encoder, decoder))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        speech, features = folder / "speech.npz", folder / "features.npy"
        np.savez(speech, *(spoken(x, folder) for x in decode(this.s, "rot13").splitlines()[2:]))
        run_isolated("whisper_features.py", _WHISPER, speech, features)
        heard = [listen.run(None, {"input_features": x})[0] for x in np.load(features)]
        given, unseen = heard[-_CALIBRATION_SENTENCES:], heard[:-_CALIBRATION_SENTENCES]
        runs = (decoded(exact, each, tokenizer)[1] for each in given)
        write_samples(
            folder / "data.h5", (x for run in runs for i, x in enumerate(run) if i in _STEPS_KEPT)
        )
        result = calispan.quantize(folder / "data.h5", decoder, folder / "int8.onnx", progress=True)
        print(result, f"{result.size / result.float_size:.0%} of the size,", sep="\n")
        print(
            f"{result.integer_weights:.0%} of weights in int8, {result.speed:.2f} times the speed"
        )
        for each in unseen:
            for session in (exact, onnxruntime.InferenceSession(folder / "int8.onnx")):
                print(decoded(session, each, tokenizer)[0])


if __name__ == "__main__":
    main()
