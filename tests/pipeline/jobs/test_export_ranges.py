import json
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from circle_schema.v0_10 import circle
from onnxruntime import quantization

import calispan
from calispan.pipeline.cli.one_programs import minmax_embedder_main, record_minmax_main
from tests import models
from tests.helpers import ROOT, make_runs, random_samples, refused, warned
from tests.references import reference_tensors, run_onert

SAMPLES = random_samples(37, (1, 8, 8, 3))


def read_circle(path):
    return circle.Model.ModelT.InitFromPackedBuf(Path(path).read_bytes(), 0)


def embedded(path):
    found = {t.name.decode(): t.quantization for t in read_circle(path).subgraphs[0].tensors}
    return {name: (*q.min, *q.max) for name, q in found.items() if q and q.min is not None}


def by_name(ranges):
    return {tensor.name: ranges[tensor.name] for tensor in ranges.tensors}


def test_a_circle_with_ranges_is_otherwise_unchanged(cli, calib, tmp_path):
    model = models.small_cnn(tmp_path / "m.circle")
    runs = calispan.record(calib, model, "runs.bin")
    cli("ranges", "runs.bin", "--model", model, "--to", "model", "-o", "out.circle")
    assert embedded("out.circle") == by_name(calispan.estimate_ranges(runs))
    before, after = (np.fromfile(path, "<u4") for path in (model, "out.circle"))
    assert (before != after[: len(before)]).sum() == 7  # One pointer for each observed tensor.
    np.testing.assert_equal(
        run_onert("out.circle", SAMPLES[:2])[0], run_onert(model, SAMPLES[:2])[0]
    )
    other = models.chain(tmp_path / "other.circle")
    outcome = cli("ranges", "runs.bin", "--model", other, "-o", "x.circle", status=1)
    assert "not recorded from" in outcome.err


def test_a_tflites_attached_files_survive(cnn):
    with zipfile.ZipFile(cnn, "a") as archive:
        archive.writestr("labels.txt", "cat")
    calispan.export_ranges(calispan.estimate_ranges(calispan.record(SAMPLES, cnn)), "o.tflite", cnn)
    assert zipfile.Path("o.tflite", "labels.txt").read_text() == "cat"
    np.testing.assert_equal(*(reference_tensors(m, SAMPLES[0]) for m in (cnn, "o.tflite")))


def test_ai_edge_quantizer_takes_our_file(cli, cnn, calib):
    from ai_edge_quantizer import quantizer, recipe
    from ai_edge_quantizer.utils import calibration_utils

    runs = calispan.record(calib, cnn, "runs.zarr")
    cli("ranges", "runs.zarr", "--to", "ai-edge-quantizer", "-o", "qsv.json")
    values, _ = calibration_utils.load_calibration_results("qsv.json")
    result = quantizer.Quantizer(str(cnn), recipe.static_wi8_ai8()).quantize(values)
    run = Interpreter(model_content=bytes(result.quantized_model)).get_signature_runner()
    scale, zero = run.get_input_details()["t0"]["quantization"]
    assert scale == pytest.approx((runs.maxima[:, 0].max() - runs.minima[:, 0].min()) / 255)
    ((name, found),) = run(t0=np.round(SAMPLES[0] / scale + zero).astype("i1")).items()
    np.testing.assert_allclose(
        (found + 128.0) / 256, reference_tensors(cnn, SAMPLES[0])[name], atol=0.05
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_onnx_runtime_takes_our_file(dtype, cli, tmp_path):
    model, samples = models.onnx_cnn(tmp_path / "m.onnx", dtype), random_samples(9, (1, 3, 8, 8))
    calispan.record(samples, model, "runs.bin")
    cli("ranges", "runs.bin", "--model", model, "--to", "onnxruntime", "-o", "cache.json")
    quantization.quantize_static(model, "q.onnx", None, calibration_cache_path="cache.json")
    feed = {"x": samples[0].astype(dtype)}
    found, wanted = (onnxruntime.InferenceSession(m).run(None, feed)[0] for m in ("q.onnx", model))
    np.testing.assert_allclose(found, wanted, atol=0.05 * abs(wanted).max())
    with refused("already quantized"):
        calispan.record(samples, "q.onnx")


def test_minmax_agrees_with_onnx_runtimes_calibrator(tmp_path):
    model, samples = models.onnx_cnn(tmp_path / "m.onnx"), random_samples(9, (1, 3, 8, 8))
    feeds = iter({"x": x} for x in samples)
    calibrator = quantization.create_calibrator(model)
    calibrator.collect_data(type("Reader", (), {"get_next": lambda _: next(feeds, None)})())
    theirs = calibrator.compute_data()
    ours = by_name(calispan.estimate_ranges(calispan.record(samples, model)))
    assert set(ours) == set(theirs)
    for name, ends in ours.items():
        np.testing.assert_allclose(ends, np.ravel(theirs[name].range_value), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "to"),
    [("m.circle", "model"), ("m.tflite", "ai-edge-quantizer"), ("m.onnx", "onnxruntime")],
)
def test_an_export_never_holds_a_bad_range(name, to, tmp_path):
    model = models.chain(tmp_path / name, ["RELU"])
    with warned("infinity"):
        runs = calispan.record(np.array([[-np.inf, 0, 1, 2]]), model)
    with refused(r"input_0 \(t0\), which is infinite.*corrections="):
        calispan.export_ranges(calispan.estimate_ranges(runs), "out", model, to=to)
    assert not Path("out").exists()
    calispan.export_ranges(
        calispan.estimate_ranges(runs, corrections={"t0": (-1, 2)}), "out", model, to=to
    )


def test_our_json():
    with warned("No range is written for op_0"):
        calispan.export_ranges(
            calispan.estimate_ranges(make_runs([[-1, 0]], [[4.1, np.inf]])), "r.json"
        )
    first, second = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)["tensors"]
    assert first["uint8"] == {"scale": pytest.approx(0.02), "zero_point": 50}
    assert (second["max"], second["int8"], second["flag"]) == (None, None, "infinite")
    for path in ("r.json", ROOT / "tests/released/ranges-v1.json"):
        assert calispan.read_ranges(path)["layer/0"] == (-1, pytest.approx(4.1))


@pytest.mark.parametrize("scales", [[0.1], [0.1] * 8])
def test_record_minmax_as_one_quantize_calls_it(scales, cli, calib, tmp_path):
    def dress(model, weights):
        return model.scale(model.constant(weights), scales)

    model = models.small_cnn(tmp_path / "m.circle", dress_weights=dress)
    runs = calispan.record(calib, model)
    flags = (
        f"--input_model {model} --output_model o.circle --input_data {calib} --min_percentile 1.0"
    )
    flags += " --max_percentile 99.0 --moving_avg_batch 16 --moving_avg_const 0.1 --mode"
    for mode, extra in {
        "percentile": "--verbose",
        "moving_average": "--generate_profile_data",
    }.items():
        cli(*flags.split(), mode, extra, program=record_minmax_main)
        expected = calispan.estimate_ranges(runs, method=mode.replace("_", "-"))
        assert embedded("o.circle") == by_name(expected)
        tree = read_circle("o.circle")
        np.testing.assert_allclose(tree.subgraphs[0].tensors[1].quantization.scale, scales)
    tables = {entry.name: tree.buffers[entry.buffer].data.tobytes() for entry in tree.metadata}
    assert struct.unpack_from("<7I", tables[b"ONE_op_table"]) == (6, 0, 1, 0, 1, 1, 1)
    assert len(run_onert("o.circle", SAMPLES[:1])[0]) == 1


def test_record_minmax_on_random_data_lists_and_folders(cli, tmp_path):
    flags = ["--input_model", models.chain(tmp_path / "m.circle"), "--output_model", "o.circle"]
    assert "--random_data" in cli(*flags, program=record_minmax_main, status=1).err
    said = cli(*flags, "--random_data", "--num_threads", 2, program=record_minmax_main).out
    assert "3 records" in said
    assert -5 <= embedded("o.circle")["t0"][0] < embedded("o.circle")["t0"][1] < 5
    Path("d").mkdir()
    np.arange(4, dtype="f4").tofile("d/0")
    Path("list").write_text("d/0\n")
    for data, kind in (("d", "directory"), ("list", "filelist")):
        cli(*flags, "--input_data", data, "--input_data_format", kind, program=record_minmax_main)
        assert embedded("o.circle") == {"t0": (0, 3), "t1": (-3, 0)}
    cli("--no_such_flag", program=record_minmax_main, status=255)


def test_minmax_embedder_on_ones_value_test(cli, tmp_path):
    with h5py.File("m.minmax", "w") as file:
        for run in (0, 1):
            for name, j in {"input_0": 0, "op_0": 0, "op_1": 1}.items():
                pair = np.array([0, 7]) + 10000 * run + 10 * j
                file[f"value/run_{run}/model_0/subg_0/{name}"] = pair.astype(">f4")
    model = models.chain(tmp_path / "m.circle", ["NEG", "NEG"])
    cli(
        "--min_percentile",
        0,
        "--max_percentile",
        100,
        model,
        "m.minmax",
        program=minmax_embedder_main,
    )
    assert embedded("out.circle") == {"t0": (0, 10007), "t1": (0, 10007), "t2": (10, 10017)}
