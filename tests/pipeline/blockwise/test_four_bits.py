"""Weights in blocks, judged by the runtimes alone."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import calispan
from calispan.pipeline.blockwise import flow, packing
from calispan.pipeline.report.model_findings import findings
from tests import models
from tests.decoders import divergence, onnx_decoder, predictions, tflite_decoder, write_text
from tests.deployed import constants, infer, sqnr
from tests.helpers import random_samples, refused, warned

TEXT = ["text.txt", "--tokenizer", "tokenizer.json"]


def quantized(model, output="q.onnx", **options):
    data = calispan.open_dataset("text.txt", tokenizer="tokenizer.json")
    return calispan.quantize(data, model, output, **{"weight_bits": 4, **options})


@pytest.fixture(autouse=True)
def unseen():
    write_text(count=64, lengths=(32, 33))
    return write_text("unseen.txt", 8, seed=1, lengths=(32, 33))


def decoded(model, other, rows):
    steps = lambda count: range(count - 8, count + 1)  # noqa: E731
    return divergence(*(predictions(x, rows, steps) for x in (model, other)))


def bits_by_layer(path):
    nodes = (x for x in onnx.load(path).graph.node if x.op_type == "MatMulNBits")
    return {x.output[0]: onnx.helper.get_node_attr_value(x, "bits") for x in nodes}


def test_it_beats_the_runtimes_own_rounding_and_runs_in_its_packed_kernel(unseen, cli):
    model = onnx_decoder(head="own")
    found = json.loads(
        cli("quantize", *TEXT, "--model", model, "--weight-bits", 4, "-o", "q.onnx", "--json").out
    )
    peer = MatMulNBitsQuantizer(str(model), block_size=32, accuracy_level=4)
    peer.process()
    peer.model.save_model_to_file("peer.onnx")
    own = decoded(model, "q.onnx", unseen)
    assert own < 0.6 * decoded(model, "peer.onnx", unseen) and own == pytest.approx(
        found["kl"], 0.3
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "loaded.onnx"
    onnxruntime.InferenceSession("q.onnx", options)
    graph = onnx.load("loaded.onnx").graph
    layers, stored = (
        [x for x in graph.node if x.op_type == "MatMulNBits"],
        {x.name for x in graph.initializer},
    )
    assert len(layers) == 2 * 7 + 1 and all(stored >= set(x.input[1:]) - {""} for x in layers)
    onnx.checker.check_model("q.onnx")
    assert {x.name for x in Path().iterdir() if "q.onnx" in x.name} == {"q.onnx"}


@pytest.mark.parametrize(
    "options", [{}, {"head": "copied"}, {"merged": True}, {"apart": True}], ids=str
)
def test_each_matrix_is_stored_once_and_the_positions_stay_exact(options, unseen):
    result = quantized(model := onnx_decoder(**options))
    stored = constants("q.onnx")
    assert sum(x.ndim == 3 for x in stored) == 2 * 7 + 1
    assert [x.shape for x in stored if x.ndim == 2 and x.dtype == np.float32] == [(256, 32)]
    assert decoded(model, "q.onnx", unseen) < 1.5 * result.scores.language.kl < 0.05


@pytest.mark.parametrize("block", [16, 128, 256])
@pytest.mark.thorough(but="128")
def test_a_block_need_not_divide_a_row(block, unseen):
    quantized(model := onnx_decoder(width=160, hidden=72, layers=1), block_size=block)
    assert decoded(model, "q.onnx", unseen) < 0.05


def test_the_measured_harms_are_those_of_the_whole_model(unseen, monkeypatch):
    def truth(name):
        proto = onnx.load(model)
        (tensor,) = (x for x in proto.graph.initializer if x.name == name)
        blocks = onnx.numpy_helper.to_array(tensor).T.reshape(-1, 32)
        steps = np.ptp(blocks, axis=1, keepdims=True) / 15
        rounded = (np.rint(blocks / steps) * steps).reshape(tensor.dims[::-1]).T
        tensor.raw_data = rounded.tobytes()
        onnx.save(proto, "one.onnx")
        return divergence(wanted, predictions("one.onnx", unseen))

    harms, measure = {}, flow.measure_harms
    monkeypatch.setattr(flow, "measure_harms", lambda x: harms.update(measure(x)) or harms)
    result = quantized(model := onnx_decoder(layers=3, head="own", loud={"1.down": 6}))
    wanted = predictions(model, unseen)
    truths = {name: truth(name) for name in harms if name != "table"}
    ratios = [harms[name] / truths[name] for name in truths]
    assert (
        min(ratios) > 0.35
        and max(ratios) < 2.5
        and max(truths.values()) > 30 * min(truths.values())
    )
    raised = {name for name, bits in bits_by_layer("q.onnx").items() if bits == 8}
    assert raised and raised == {row["name"] for row in result.exceptions} - {"embedded"}
    assert all(truths[f"{x}.weight"] > np.median([*truths.values()]) for x in raised - {"logits"})


@pytest.mark.thorough
def test_a_budget_is_kept_and_used():
    model = onnx_decoder(width=128, hidden=256)
    with refused(r"takes 0.2\d+ MB with every layer in 4 bits"):
        quantized(model, max_size="100kB")
    small, large = (quantized(model, f"{x}.onnx", max_size=x) for x in (260_000, "0.35MB"))
    assert 230_000 < Path("260000.onnx").stat().st_size == small.size <= 260_000
    assert 320_000 < large.size <= 350_000
    assert large.scores.language.kl < 0.6 * small.scores.language.kl


@pytest.mark.thorough
def test_a_bar_raises_more_layers_or_refuses(unseen):
    plain = quantized(model := onnx_decoder(), runs="kept.zarr").scores.language.kl
    quantized(model, "fine.onnx", max_kl=plain / 3, runs="kept.zarr")
    assert (
        decoded(model, "fine.onnx", unseen) < plain / 2 and 4 in bits_by_layer("fine.onnx").values()
    )
    with refused("even in 8 bits, logits has a KL divergence of .*, not at most 1e-09"):
        quantized(model, "none.onnx", max_kl=1e-9)
    assert [x.name for x in Path().glob("*none*")] == [".none.onnx.blocks.zarr"]


def test_layers_can_stay_in_float_and_kernels_can_compute_in_it():
    quantized(onnx_decoder(), keep_float="0.*", dtype="weights")
    assert not any(name.startswith("0.") for name in bits_by_layer("q.onnx"))
    layer = next(x for x in onnx.load("q.onnx").graph.node if x.op_type == "MatMulNBits")
    assert onnx.helper.get_node_attr_value(layer, "accuracy_level") == 1


def test_a_large_model_goes_by_blocks_in_int8_too(unseen, monkeypatch):
    monkeypatch.setattr(packing, "_LARGE_BYTES", 1000)
    quantized(model := onnx_decoder(width=128), weight_bits=None)
    assert set(bits_by_layer("q.onnx").values()) == {8} and decoded(model, "q.onnx", unseen) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_encoder_with_biases_and_transposed_weights(dtype):
    random = np.random.default_rng(0)
    weights = {"w": random.normal(0, 0.2, (96, 64)), "v": random.normal(0, 0.2, (96, 64))}
    weights |= {"b": random.normal(0, 1, 96), "c": random.normal(0, 1, (1, 64))}
    nodes = [
        ("Gemm", ["x", "w", "b"], "hidden", {"transB": 1}),
        ("Tanh", ["hidden"], "bent"),
        ("Gemm", ["bent", "v", "c"], "change"),
        ("Add", ["x", "change"], "y"),
    ]
    model = models.onnx_model(Path("e.onnx"), nodes, {"x": ("n", 64)}, weights, dtype)
    data = (random_samples(80, (16, 8)) @ random_samples(8, (64,)) / 3).astype(dtype)
    result = calispan.quantize(data[:64], model, "q.onnx", weight_bits=4)
    assert (
        sqnr(*(infer(x, data[64:]) for x in (model, "q.onnx"))) > 27 and not result.scores.language
    )


@pytest.mark.parametrize("lookup", ["GATHER", "EMBEDDING_LOOKUP"])
@pytest.mark.parametrize("max_size", [None, "62kB"])
@pytest.mark.thorough(but="None-GATHER")
def test_a_tflite_stays_delegated(lookup, max_size, unseen):
    def left_over(path):
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
        operators = interpreter._get_ops_details()
        pieces = [x for x in operators if x["op_name"] == "DELEGATE"]
        layers = [x for x in operators if x["op_name"] == "FULLY_CONNECTED"]
        return len(pieces), sum(any(x["inputs"][1] in y["inputs"] for y in pieces) for x in layers)

    result = quantized(model := tflite_decoder(lookup=lookup), "q.tflite", max_size=max_size)
    assert left_over("q.tflite") == left_over(model) == (1, 2 * 6 + 1)
    assert (
        divergence(*(predictions(x, unseen) for x in (model, "q.tflite")))
        < 1.5 * result.scores.language.kl
        < 0.06
    )
    assert result.size < 0.24 * result.float_size


@pytest.mark.thorough
def test_the_reports_command_lowers_the_divergence(cli):
    result = quantized(onnx_decoder(), report="r.html")
    assert "KL divergence" in Path("r.html").read_text() and result.plot_depth()
    (command,) = (x.command for x in findings(result._account, Path().absolute()) if x.command)
    assert (
        json.loads(cli(*shlex.split(command)[1:], "--json").out)["kl"]
        < result.scores.language.kl / 1.9
    )


def test_a_merged_decoder_takes_samples_of_both_branches(unseen):
    model = onnx_decoder(merged=True)
    text = calispan.open_dataset("text.txt", model, tokenizer="tokenizer.json")
    items = [{x.name: text.read(n, i) for i, x in enumerate(text.inputs)} for n in text.samples]
    for item in items[::2]:
        item |= {x: np.ones((1, 2, 3, 32), "f4") for x in item if x.startswith("past")}
        item |= {"attention_mask": np.ones((1, 35), int), "use_cache_branch": np.array([True])}
    calispan.quantize(items, model, "q.onnx", weight_bits=4)
    assert decoded(model, "q.onnx", unseen) < 0.03


def test_a_few_samples_are_not_called_held_out():
    write_text(count=3)
    with warned("With 3 distinct samples, none can be held out"):
        assert not quantized(onnx_decoder()).held_out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weight-bits 4 --dtype int8", "activations stay floats. Leave --dtype out"),
        ("--weight-bits 4 --io int8 --integer-only", "Leave --io, --integer-only out"),
        ("--weight-bits 4 --target qnn", "is for the cpu target"),
        ("--weight-bits 4 --save-recipe r.json", "Leave --save-recipe out"),
        ("--weight-bits 4 --block-size 48", "can be 16, 32, 64, 128, 256"),
        ("--weight-bits 4 --max-size big", "such as 90MB"),
        ("--weight-bits 3", "not 3"),
        ("--block-size 32", "needs --weight-bits 4"),
        ("--max-size 1MB", "Give --weight-bits 4 too"),
    ],
)
def test_mistakes_are_named(flags, message, cli):
    command = ["quantize", *TEXT, "--model", onnx_decoder(), "-o", "q.onnx", *flags.split()]
    assert message in cli(*command, status=1).err


def test_a_convolutional_model_is_refused(cnn, calib):
    with refused("only the weights of matrix products and lookups"):
        calispan.quantize(calib, cnn, "q.tflite", weight_bits=4)
