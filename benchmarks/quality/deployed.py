"""Score and time models in their own runtime, with its default options and none of our code."""

import time

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

_TIMING_ROUNDS = 15


def opened(path):
    """A function from one sample's inputs to the model's outputs, as floats, on one thread."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(path, options)
        names = [value.name for value in session.get_inputs()]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    interpreter = Interpreter(model_path=str(path), num_threads=1)
    interpreter.allocate_tensors()
    given, made = interpreter.get_input_details(), interpreter.get_output_details()

    def run(inputs):
        for end, values in zip(given, inputs, strict=True):
            scale, zero = end["quantization"]
            values = np.clip(np.rint(values / scale) + zero, -128, 127) if scale else values
            interpreter.set_tensor(end["index"], values.astype(end["dtype"]))
        interpreter.invoke()
        ends = ((interpreter.get_tensor(end["index"]), *end["quantization"]) for end in made)
        return [(x.astype(np.float32) - zero) * (scale or 1) for x, scale, zero in ends]

    return run


def _surprise(logits, tokens):
    """The mean negative log-likelihood of each next token."""
    logits = logits[0, :-1] - logits[0, :-1].max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), tokens[0, 1:]]
    return float(np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen))


def _unpadded(outputs, inputs):
    """Nobody reads what a text model gives for padding. Its second input is the attention mask."""
    if len(inputs) == 1:
        return outputs
    return [x[:, inputs[1][0] > 0] if x.shape[:2] == inputs[1].shape else x for x in outputs]


def speeds(runs, sample):
    """Of each run but the first, as a multiple of the first one's."""
    runs = list(runs)
    seconds = np.zeros((_TIMING_ROUNDS, len(runs)))
    for place in np.ndindex(seconds.shape):
        start = time.perf_counter()
        runs[place[1]](sample)
        seconds[place] = time.perf_counter() - start
    first, *others = seconds.min(axis=0)
    return [float(first / each) for each in others]


def judged(model, candidates, samples, causal):
    """For each candidate, its worst output's SQNR, and its speed as a multiple of the float's."""
    runs = [opened(path) for path in (model, *candidates)]
    signal, noise, surprise = 0, 0, np.zeros(len(runs))
    for inputs in samples:
        found = [_unpadded(run(inputs), inputs) for run in runs]
        signal += np.array([np.square(x).sum(dtype=float) for x in found[0]])
        noise += np.array(
            [
                [np.square(x - y).sum(dtype=float) for x, y in zip(found[0], own, strict=True)]
                for own in found[1:]
            ]
        )
        if causal:
            surprise += [_surprise(outputs[0], inputs[0]) / len(samples) for outputs in found]
    found = speeds(runs, samples[0])
    return [
        {
            "dB": float((10 * np.log10(signal / own)).min()),
            "perplexity": float(np.exp(surprise[i] - surprise[0])) if causal else None,
            "speed": found[i - 1],
        }
        for i, own in enumerate(noise, 1)
    ]
