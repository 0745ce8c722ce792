"""calispan beside the real onert."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from tests import models
from tests.helpers import FLT_MAX, entries, f32, random_samples, write_dataset
from tests.model_builder import ModelBuilder
from tests.references import assert_close_by_key, parse_ommd, run_onert


def compare(model, samples):
    calispan.record(write_dataset("x.h5", samples), model, "ours.bin")
    theirs = run_onert(model, samples)[1]
    assert_close_by_key(parse_ommd(Path("ours.bin").read_bytes()), parse_ommd(theirs))
    Path("theirs.bin").write_bytes(theirs)
    assert entries(calispan.read_runs("theirs.bin")) == parse_ommd(theirs)


@pytest.mark.parametrize("name", ["m.tflite", "m.circle"])
def test_a_cnn(name, tmp_path):
    compare(models.small_cnn(tmp_path / name), random_samples(5, (1, 8, 8, 3)))


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
def test_nan_masks_and_infinities(tmp_path):
    samples = f32([[1, np.nan, -2, 3]], [[-FLT_MAX, 1, 2, 3]], [[np.inf, -np.inf, 0, 1]])
    compare(models.chain(tmp_path / "m.tflite"), samples)


def test_dead_constant_integer_and_pack_operators(tmp_path):
    model = ModelBuilder()
    x, y = model.input((1, 4)), model.input((1, 4))
    model.op("NEG", [x])
    shifted = model.op("ADD", [y, model.op("NEG", [model.constant([[1, 2, 3, 4]])])])
    whole = model.op("CAST", [model.op("CAST", [shifted], dtype="int32")])
    packed = model.op("PACK", [x, whole], (2, 1, 4), schema.PackOptionsT(valuesCount=2))
    samples = [tuple(pair) for pair in random_samples(3, (2, 1, 4))]
    compare(model.save(tmp_path / "m.tflite", [packed]), samples)


def test_onerts_extra_record_is_dropped_when_a_model_names_the_runs(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 4))
    path = model.save(tmp_path / "m.tflite", [model.op("NEG", [x]), x])
    Path("theirs.bin").write_bytes(run_onert(path, f32([[1, 2, 3, 4]]))[1])
    assert entries(calispan.read_runs("theirs.bin", path)) == [
        {"input_0": (1, 4), "op_0": (-4, -1)}
    ]


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
def test_no_operator_turns_nan_or_infinity_into_another_number(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 4))
    outputs = [model.op(code, [x]) for code in ("EXP", "LOG", "RSQRT")] + [model.op("ADD", [x, x])]
    samples = f32(*([[odd, 1, 2, 3]] for odd in (np.nan, np.inf, -np.inf, 0, 4)))
    compare(model.save(tmp_path / "m.tflite", outputs), samples)
