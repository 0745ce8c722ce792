import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.tasks.methods import METHODS
from tests import models
from tests.deployed import infer, sqnr
from tests.helpers import FLT_MAX, random_samples, refused, warned
from tests.model_builder import ModelBuilder


@pytest.fixture(params=[".tflite", ".onnx"])
def job(request, tmp_path):
    """Samples, a float model and where its quantized twin goes."""
    if request.param == ".onnx":
        shape, model = (1, 3, 8, 8), models.onnx_cnn(tmp_path / "m.onnx")
    else:
        shape, model = (1, 8, 8, 3), models.small_cnn(tmp_path / "m.tflite")
    return random_samples(64, shape), model, model.with_stem("q")


def test_auto_publishes_the_best_candidate_on_held_out_samples(job):
    samples, model, output = job
    result = calispan.quantize(samples, model, output)
    assert result.held_out and len(result.scored_samples) == 16 and result.ranges.runs == 48
    assert {"minmax", "mse", "percentile", "percentile, ends whole"} <= set(result.candidates)
    assert result.scores.sqnr_db == max(s.sqnr_db for s in result.candidates.values()) > 25

    held_out = samples[list(result.scored_samples)]
    wanted, found = infer(model, held_out), infer(output, held_out)
    assert result.scores.sqnr_db == pytest.approx(sqnr(wanted, found), abs=0.1)
    assert result.scores.top1 == np.mean(wanted.argmax(-1) == found.argmax(-1))
    cosines = (wanted * found).sum(-1) / np.sqrt((wanted**2).sum(-1) * (found**2).sum(-1))
    assert result.scores.cosine == pytest.approx(cosines.mean(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:The model is written as it is")
def test_auto_clips_a_stray_sample_and_int16_is_finer(job):
    samples, model, output = job
    clean = samples.copy()
    samples[0] *= 60

    def quality(**options):
        options |= {"keep_outliers": True, "repair": False, "overwrite": True}
        calispan.quantize(samples, model, output, **options)
        return sqnr(infer(model, clean[1:]), infer(output, clean[1:]))

    whole = quality(method="minmax")
    assert quality() > whole + 3
    assert quality(method="minmax", dtype="int16") > whole + 10


def test_too_few_samples_use_minmax_and_say_so(job):
    samples, model, output = job
    with warned("With 5 distinct samples, none can be held out.*minmax"):
        result = calispan.quantize(samples[:5], model, output)
    assert (result.method, result.held_out, result.ranges.runs) == ("minmax", False, 5)
    assert result.ranges.maxima[0] == samples[:5].max()


def test_float16_weights_are_folded_and_metadata_is_kept(tmp_path):
    def as_halves(model, weights):
        model.model.buffers.append(schema.BufferT(data=np.frombuffer(b"kept", np.uint8)))
        model.model.metadata = [schema.MetadataT("note", len(model.model.buffers) - 1)]
        return model.op("DEQUANTIZE", [model.constant(weights, "float16")])

    model, output = models.small_cnn(tmp_path / "m.tflite", 0, as_halves), tmp_path / "q.tflite"
    samples = random_samples(20, (1, 8, 8, 3))
    calispan.quantize(samples, model, output, method="mse")
    assert sqnr(infer(model, samples), infer(output, samples)) > 25
    tree = schema.ModelT.InitFromPackedBuf(output.read_bytes())
    notes = {entry.name: bytes(tree.buffers[entry.buffer].data) for entry in tree.metadata}
    assert notes[b"note"] == b"kept"


def test_a_float16_onnx_model(tmp_path):
    model, output = models.onnx_cnn(tmp_path / "m.onnx", "float16"), tmp_path / "q.onnx"
    samples = random_samples(20, (1, 3, 8, 8)).astype(np.float16)
    calispan.quantize(samples, model, output, method="minmax")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(output).graph.node}
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.parametrize("fill", [-1e9, -FLT_MAX])
def test_an_attention_mask_stays_in_float(tmp_path, suffix, fill):
    path, weights, hidden = tmp_path / f"m{suffix}", random_samples(4, (4,)), [[0, 0, 0, 1]]
    if suffix == ".onnx":
        nodes = [
            ("MatMul", ["x", "w"], "scores"),
            ("Mul", ["hidden", "fill"], "mask"),
            ("Add", ["scores", "mask"], "masked"),
            ("Softmax", ["masked"], "y"),
        ]
        constants = {"w": weights, "hidden": hidden, "fill": fill}
        models.onnx_model(path, nodes, {"x": (1, 4)}, constants)
    else:
        model = ModelBuilder()
        scores = model.dense(model.input((1, 4)), weights, np.zeros(4))
        mask = model.op("MUL", [model.constant(hidden), model.constant([fill])], name="mask (1)")
        model.save(path, [model.softmax(model.op("ADD", [scores, mask]))])
    samples, output = random_samples(20, (1, 4)), path.with_stem("q")
    calispan.quantize(samples, path, output, method="minmax")
    assert 30 < sqnr(infer(path, samples), infer(output, samples)) < 80


def test_a_large_output_does_not_hide_a_small_one(tmp_path):
    def two_outputs(name, small):
        nodes = [("Mul", ["x", "big"], "large"), ("Mul", ["x", "tiny"], "small")]
        weights = {"big": 1e4, "tiny": small}
        outputs = ["large", "small"]
        return models.onnx_model(tmp_path / name, nodes, {"x": (1, 4)}, weights, outputs=outputs)

    exact, damaged = two_outputs("a.onnx", 1e-3), two_outputs("b.onnx", 1.1e-3)
    scores = calispan.compare(random_samples(9, (1, 4)), exact, damaged).scores
    assert [row["sqnr_db"] for row in scores.outputs] == pytest.approx([np.inf, 20], abs=1e-3)
    assert scores.sqnr_db == pytest.approx(20 + 10 * np.log10(2), abs=1e-3)


def test_compare_ranks_the_damaged_tensor_first(job, cli):
    samples, model, output = job
    name = calispan.load_model(model).tensors[3].name
    with warned("ruined|poor"):
        options = {"method": "minmax", "corrections": {name: (0, 0.3)}, "repair": False}
        calispan.quantize(samples, model, output, **options)
    np.save("data.npy", samples)
    command = ["compare", "data.npy", "--model", model, "--quantized", output]
    found = json.loads(cli(*command, "--json", status=1).out)
    assert found["tensors"][0]["name"] == name
    wanted = sqnr(infer(model, samples), infer(output, samples))
    assert found["sqnr_db"] == pytest.approx(wanted, abs=0.1)
    assert f"On 64 samples: SQNR {found['sqnr_db']:.1f} dB" in cli(*command, status=1).out


def test_compare_refuses_an_unrelated_model(cnn, calib, tmp_path):
    with refused("other.onnx takes"):
        calispan.compare(calib, cnn, models.onnx_cnn(tmp_path / "other.onnx"))


def test_a_model_that_does_not_run_is_not_published(cnn, calib, monkeypatch):
    def broken(*_):
        return [calispan.CalispanError("it cannot load.")]

    monkeypatch.setattr("calispan.pipeline.measuring.scoring.output_scores", broken)
    with refused("no working model came out.*it cannot load"):
        calispan.quantize(calib, cnn, "q.tflite", method="minmax")
    assert not Path("q.tflite").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model m.circle -o q.circle --dtype uint8 --keep-int16 ADD", "between uint8 and int16"),
        ("--model cnn.tflite -o q.onnx", "must end in .tflite"),
        ("--model cnn.tflite -o cnn.tflite --overwrite", "own input"),
        ("--model cnn.tflite -o q.tflite --max-percentile 99", "Choose one to set"),
        ("--model cnn.tflite -o q.tflite --set nothing=0,1", "No float tensor is named"),
    ],
)
def test_refusals(cnn, calib, cli, tmp_path, arguments, message):
    models.small_cnn(tmp_path / "m.circle")
    assert re.search(message, cli("quantize", calib, *arguments.split(), status=1).err)


@pytest.mark.thorough(but="tflite")
def test_the_command_prints_its_table_and_none_of_the_quantizers_chatter(job):
    samples, model, output = job
    np.save("data.npy", samples)
    command = [sys.executable, "-m", "calispan", "quantize", "data.npy", "--model", model]
    done = subprocess.run([*command, "-o", output], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Against the float model, on 16 held-out samples:")
    assert all(word in done.stdout for word in (*METHODS, "sqnr db", "cosine", "top1"))
    verbs = {line.partition(":")[0] for line in done.stderr.splitlines()}
    assert verbs == {"Recording", "Quantizing", "Rounding"}


def test_compare_refuses_a_model_of_another_input_shape(tmp_path):
    paths = []
    for width in (4, 6):
        model = ModelBuilder()
        paths.append(
            model.save(tmp_path / f"{width}.tflite", [model.op("RELU", [model.input((1, width))])])
        )
    with refused(r"6.tflite takes \(1, 6\), but .*4.tflite takes \(1, 4\)"):
        calispan.compare(random_samples(3, (1, 4)), *paths)


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_an_option_for_the_data_points_to_open_dataset(cnn, calib, method):
    with refused("open_dataset"):
        calispan.quantize(calib, cnn, "out.tflite", method=method, std=255)


def stored_weights(path):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [x.astype(int) for x in tensors if x.dtype == np.int8 and x.ndim > 1]


def test_no_pair_of_products_overflows_16_bits_unless_8_bits_are_asked_for(tmp_path, cli):
    model = models.onnx_cnn(tmp_path / "m.onnx")
    np.save("data.npy", random_samples(9, (1, 3, 8, 8)))
    command = ["quantize", "data.npy", "--model", model, "--method", "minmax", "-o"]
    cli(*command, "default.onnx")
    cli(*command, "wide.onnx", "--weight-bits", 8)
    # The kernels take activations as 0 to 255, whatever their type in the file.
    assert [2 * 255 * abs(w).max() < 2**15 for w in stored_weights("default.onnx")] == [True] * 2
    assert [abs(w).max() for w in stored_weights("wide.onnx")] == [127, 127]


def test_a_tflite_has_8_bit_weights(cnn, calib):
    with refused("weights have 8 bits, not 7"):
        calispan.quantize(calib, cnn, "q.tflite", weight_bits=7)
