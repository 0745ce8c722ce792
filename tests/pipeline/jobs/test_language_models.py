"""Decoders with a cache, from text alone, and their scores."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import calispan
from tests.decoders import divergence, onnx_decoder, predictions, write_text
from tests.helpers import refused

TEXT = ["text.txt", "--tokenizer", "tokenizer.json"]


def text(**options):
    return calispan.open_dataset("text.txt", tokenizer="tokenizer.json", **options)


def one_by_one(count):
    return range(count - 8, count + 1)


def test_record_feeds_an_empty_cache(cli):
    rows = write_text(count=40)
    assert "warning" not in cli("record", *TEXT, "--model", onnx_decoder(), "-o", "r.zarr").err
    table = onnx.numpy_helper.to_array(onnx.load("m.onnx").graph.initializer[0])
    found = calispan.read_runs("r.zarr").select("embedded").maxima[:, 0]
    assert found.tolist() == [table[row].max() for row in rows]
    assert not any("past_key" in x.detail for x in calispan.diagnose("r.zarr").findings)


def test_the_scores_are_those_of_numpy(cli):
    rows, other = write_text(count=6), onnx_decoder("other.onnx", loud={"1.down": 1.5})
    command = ["compare", *TEXT, "--model", onnx_decoder(), "--quantized", other, "--json"]
    found = json.loads(cli(*command).out)
    wanted, own = predictions("m.onnx", rows), predictions(other, rows)
    assert found["kl"] == pytest.approx(divergence(wanted, own), 1e-3)
    assert found["top1"] == pytest.approx(
        np.mean(np.vstack(wanted).argmax(1) == np.vstack(own).argmax(1))
    )
    for name, logs in (("float_perplexity", wanted), ("perplexity", own)):
        chosen = [x[np.arange(len(row) - 1), row[1:]] for x, row in zip(logs, rows, strict=True)]
        assert found[name] == pytest.approx(np.exp(-np.concatenate(chosen).mean()), 1e-3)
    assert [row["output"] for row in found["outputs"]] == ["logits"]
    assert "not at most" in cli(*command, "--max-kl", found["kl"] / 2, status=1).err


def changed(change, name="other.onnx", **options):
    change(model := onnx.load(onnx_decoder(name, **options)))
    onnx.save(model, name)
    return name


def test_the_default_gate_is_the_divergence_and_not_the_decibels():
    def shift(model):  # That changes no probability.
        model.graph.node[-1].output[0] = "plain"
        model.graph.node.append(onnx.helper.make_node("Add", ["plain", "shift"], ["logits"]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(9), "shift"))

    write_text(count=6)
    found = calispan.compare(text(), onnx_decoder(), changed(shift))
    assert found.scores.sqnr_db < 0 and not found.shortfalls
    broken = onnx_decoder("broken.onnx", loud={"1.down": 30})
    assert "KL divergence" in calispan.compare(text(), "m.onnx", broken).shortfalls[0]


def test_a_fault_that_only_the_cache_shows_is_found():
    def spoil(model):
        branch = next(x.g for x in model.graph.node[0].attribute if x.name == "then_branch")
        next(node for node in branch.node if node.output == ["last"]).input[1] = (
            "constant -1000000000.0"
        )

    write_text(count=4)
    found = calispan.compare(text(), onnx_decoder(merged=True), changed(spoil, merged=True))
    assert found.scores.language.kl == 0 and "with its cache in use" in found.shortfalls[0]


@pytest.mark.parametrize("form", ["dynamic", "int8", "merged"])
def test_int8_decodes_with_its_cache(form):
    write_text()
    model, dtype = onnx_decoder(merged=form == "merged"), "int8" if form == "int8" else None
    result = calispan.quantize(text(), model, "q.onnx", dtype=dtype)
    unseen = write_text("unseen.txt", 6, seed=1)
    found = divergence(*(predictions(x, unseen, one_by_one) for x in (model, "q.onnx")))
    assert found < 3 * result.scores.language.kl < 0.03
    assert result.scores.language.kl == min(x.language.kl for x in result.candidates.values())
    assert Path("q.onnx").stat().st_size < 0.5 * model.stat().st_size


@pytest.mark.thorough
def test_int8_is_repaired_until_it_meets_the_bar():
    write_text(count=96)
    plain = calispan.quantize(text(), model := onnx_decoder(), "q.onnx").scores.language.kl
    result = calispan.quantize(text(), model, "fine.onnx", max_kl=plain / 2)
    assert result.scores.language.kl < plain / 2 and "KL divergence" in str(result.exceptions)


def test_mistakes_are_named(cnn, calib):
    def one_token(model):
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1

    write_text()
    with refused("does not predict each next token"):
        calispan.quantize(calib, cnn, "q.tflite", max_kl=0.1)
    with refused("max_kl must be above 0"):
        calispan.quantize(text(), onnx_decoder(), "q.onnx", max_kl=0)
    with refused("takes one token at a time.*decoder_model_merged.onnx"):
        calispan.record(text(), changed(one_token))
