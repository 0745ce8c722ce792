"""Accuracy by labels, and the user's own metric."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import calispan
from tests.deployed import infer
from tests.helpers import refused


@pytest.fixture
def labels(uneven, samples):
    """The float model is right on all but the first 20."""
    found = infer(uneven, samples).argmax(axis=-1).ravel()
    found[:20] = (found[:20] + 1) % 32
    np.save("labels.npy", found)
    return found


def test_both_accuracies_by_original_index(uneven, run, cli, samples, labels):
    output, outcome = run(uneven, "--labels", "labels.npy", "--exclude", "5-14", "--json")
    command = ["compare", "data.npy", "--model", uneven, "--quantized", output, "--labels"]
    compared = cli(*command, "labels.npy", "--exclude", "5-14", "--json")
    right = np.delete(infer(output, samples).argmax(axis=-1).ravel() == labels, range(5, 15))
    for found in (json.loads(each.out)["metric"] for each in (outcome, compared)):
        assert (found["float_model"], found["quantized"]) == pytest.approx(
            (180 / 190, right.mean())
        )
    assert "drops by" in cli(*command, "labels.npy", "--max-drop", 0, status=1).err


def test_max_drop_is_met_on_held_out_samples(uneven, run, samples, labels):
    def drop(*flags):
        output, outcome = run(uneven, "--labels", "labels.npy", "--json", "--io", "float32", *flags)
        held = json.loads(outcome.out)["scored_samples"]
        assert len(held) == 50
        right = (
            infer(m, samples[held]).argmax(axis=-1).ravel() == labels[held]
            for m in (uneven, output)
        )
        return np.subtract(*map(np.mean, right))

    assert drop("--max-drop", 1) > 0.04 + 1e-9 >= drop("--max-drop", 0.04)
    assert "Give --labels" in run(uneven, "--max-drop", 0.01, status=1)[1].err


@pytest.mark.parametrize(
    ("net", "scheduler"), [(".tflite", "threads"), (".onnx", "processes")], indirect=["net"]
)
@pytest.mark.thorough(but="threads")
def test_a_metric_gets_each_samples_index_and_outputs(scheduler, uneven, samples):
    wanted, output = infer(uneven, samples), uneven.with_stem("q")

    def closeness(index, outputs):
        return -np.abs(outputs[0] - wanted[index]).mean()

    options = {"method": "minmax", "metric": closeness, "scheduler": scheduler}
    result = calispan.quantize(samples, uneven, output, max_drop=0.02, **options)
    held = list(result.scored_samples)
    assert result.scores.metric.float_model == pytest.approx(0, abs=1e-5)
    assert result.scores.metric.quantized == pytest.approx(
        -abs(infer(output, samples) - wanted)[held].mean(), abs=1e-4
    )
    assert result.scores.metric.drop <= 0.02 and result.exceptions


def twin(model):
    """Another file with the same function."""
    proto = onnx.load(model)
    proto.doc_string = "twin"
    onnx.save(proto, "twin.onnx")
    return "twin.onnx"


@pytest.mark.parametrize("form", ["{}\n", "{}\r\n", " {}.0 \r\n\r\n", '"{}",\r'])
@pytest.mark.parametrize("net", [".onnx"], indirect=True)
def test_a_label_file_however_it_was_saved(form, uneven, samples, labels):
    Path("l.txt").write_bytes("".join(map(form.format, labels)).encode("utf-8-sig"))
    found = calispan.compare(samples, uneven, twin(uneven), labels="l.txt")
    assert found.scores.metric.quantized == 0.9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class\n1\n2\n3", "line 1 is 'class'"),
        ("1\n2", "has 2 labels, but arrays has 3 samples"),
        ("1\n2.5\n3", "sample 1 has class 2.5"),
        ("1\n-1\n3", "sample 1 has class -1"),
        ("1\n2\n32", "sample 2 has class 32, but the model's classes are 0 to 31"),
    ],
)
@pytest.mark.parametrize("net", [".onnx"], indirect=True)
def test_bad_labels(text, message, uneven, samples):
    Path("l.txt").write_text(text)
    with refused(f"l.txt: .*{message}"):
        calispan.compare(samples[:3], uneven, twin(uneven), labels="l.txt")
