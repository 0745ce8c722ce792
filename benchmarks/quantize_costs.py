"""What `quantize` costs as a model grows: python -m benchmarks.quantize_costs [PART ...]

The parts are size, depth, report and decoder.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper

from benchmarks.sweep.catalogue import MODELS
from benchmarks.workloads import write_samples
from tests.decoders import onnx_decoder, write_text

_WIDTH, _LARGE_BYTES, _SAMPLES, _WORDS = 2048, 3 * 10**9, 64, 32000


def chain(folder, layers, width):
    """Residual layers of four nodes each. Their weights go to a file as they are made."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "m.data").open("wb") as file:
        for i in range(layers):
            values = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
            tensor = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=values.shape)
            place = {"location": "m.data", "offset": file.tell(), "length": file.write(values)}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensor.data_location = TensorProto.EXTERNAL
            weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
                helper.make_node("Tanh", [f"product{i}"], [f"bent{i}"]),
                helper.make_node("Mul", [f"bent{i}", "share"], [f"part{i}"]),
                helper.make_node("Add", [f"x{i}", f"part{i}"], [f"x{i + 1}"]),
            ]
    weights.append(helper.make_tensor("share", TensorProto.FLOAT, [], [layers**-0.5]))
    given, taken = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, (1, width)) for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [given], [taken], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, folder / "m.onnx")
    np.save(folder / "x.npy", random.standard_normal((_SAMPLES, 1, width), np.float32))


def quantized(folder, *flags, data="x.npy", model="m.onnx"):
    """What it printed, its seconds, and its peak memory in all processes, without mapped files."""
    command = [sys.executable, "-m", "calispan", "quantize", data, "--model", model]
    command += ["-o", "q.onnx", "--overwrite", "--json", *map(str, flags)]
    start, peak = time.perf_counter(), 0
    with (folder / "out").open("w") as out:
        job = psutil.Popen(command, cwd=folder, stdout=out, stderr=subprocess.DEVNULL)
        while job.poll() is None:
            with suppress(psutil.Error):
                found = [each.memory_info() for each in (job, *job.children(recursive=True))]
                peak = max(peak, sum(each.rss - each.shared for each in found))
            time.sleep(0.02)
    printed = json.loads((folder / "out").read_text())
    assert printed["status"] == "ok", printed
    return printed, time.perf_counter() - start, peak


def size(folder):
    chain(folder, -(-_LARGE_BYTES // (4 * _WIDTH**2)), _WIDTH)
    found, seconds, peak = quantized(folder)
    print(
        f"{found['float_size'] / 1e9:.2f} GB to {found['size'] / 1e9:.2f} GB in {seconds:.0f} s "
        f"and {peak / 1e9:.2f} GB of memory: {found['sqnr_db']:.1f} dB, "
        f"{found['integer_weights']:.0%} of weights in int8."
    )


def depth(folder):
    times = []
    for nodes in (100, 1000):
        chain(folder, nodes // 4, 16)
        floor = round(quantized(folder)[0]["sqnr_db"] + 3, 1)
        found, seconds, _ = quantized(folder, "--min-sqnr", floor)
        times.append(seconds)
        share = found["integer_multiply_adds"]
        print(f"{nodes} nodes, --min-sqnr {floor}: {seconds:.1f} s, {share:.0%} stays in int8.")
    print(f"Ten times the depth takes {times[1] / times[0]:.1f} times as long.")


def decoder(folder):
    """Generated ones of 3 and 6 GB go to 4 bits, with 16 passages of 128 tokens."""
    write_text(folder / "x.txt", 16, words=_WORDS, lengths=(128, 129))
    costs = []
    for layers in (26, 52):
        (folder / "m.data").unlink(missing_ok=True)
        onnx_decoder(folder / "m.onnx", layers, 1536, 4096, _WORDS, apart=True)
        flags = "--tokenizer", "tokenizer.json", "--weight-bits", 4
        found, seconds, peak = quantized(folder, *flags, data="x.txt")
        costs.append((seconds, peak))
        print(
            f"{layers} layers: {found['float_size'] / 1e9:.2f} GB to {found['size'] / 1e9:.2f} GB "
            f"in {seconds:.0f} s and {peak / 1e9:.2f} GB of memory: KL {found['kl']:.3f}.",
            flush=True,
        )
    print(
        "The deeper takes {:.2f} times the time, and {:.2f} times the memory.".format(
            *np.divide(*costs[::-1])
        )
    )


def report(folder):
    """Whisper's encoder has large activations, and a report compares every one of them."""
    entry = MODELS["whisper-encoder"]
    given = {"data": write_samples(folder / "x.h5", entry.samples(32, 0)), "model": entry.file()}
    plain, reported = (quantized(folder, *x, **given)[2] for x in ((), ("--report", "q.html")))
    print(f"--report takes the peak from {plain / 1e9:.2f} GB to {reported / 1e9:.2f} GB.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (size, depth, report, decoder)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as name:
            parts[part](Path(name))
