from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.tasks.backends import open_session, with_content
from calispan.tasks.backends.protocol import Probes
from tests import models
from tests.helpers import entries, f32, random_samples, refused, write_dataset
from tests.model_builder import ModelBuilder
from tests.references import parse_ommd, reference_tensors


def record(builder, outputs, samples, name="m.tflite", **options):
    model = builder.save(Path(name), outputs)
    return calispan.record(write_dataset("x.h5", samples), model, **options)


def float16_weights(model, weights):
    return model.op("DEQUANTIZE", [model.constant(weights, "float16")])


def int8_weights(model, weights):
    return model.op("DEQUANTIZE", [model.scale(model.constant(weights * 100, "int8"), [0.01])])


@pytest.mark.parametrize("dress", [ModelBuilder.constant, float16_weights, int8_weights])
def test_every_tensor_equals_the_reference_kernels(dress, calib, tmp_path):
    model = models.small_cnn(tmp_path / "m.tflite", dress_weights=dress)
    expected = reference_tensors(model, calispan.open_dataset(calib).read(5))
    runs, dumped = calispan.record(calib, model), calispan.dump(calib, model, sample=5)
    assert len(dumped) == len(runs.tensors) >= 7
    for column, (name, values) in enumerate(dumped):
        np.testing.assert_allclose(values.ravel(), expected[name].ravel(), atol=1e-5)
        assert (runs.minima[5, column], runs.maxima[5, column]) == (values.min(), values.max())
        assert values.shape == expected[name].shape


@pytest.mark.parametrize("scales", [[0.1], [0.1] * 8])
@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_float_weights_with_scales_run(scales, suffix, cnn, calib, tmp_path):
    def dress(model, weights):
        return model.scale(model.constant(weights), scales)

    model = models.small_cnn(tmp_path / f"m{suffix}", dress_weights=dress)
    assert entries(calispan.record(calib, model)) == entries(calispan.record(calib, cnn))


def test_outputs_of_one_operator_stay_apart_until_ones_formats():
    model = ModelBuilder()
    halves = [model.tensor((1, 2)), model.tensor((1, 2))]
    inputs = [model.constant(1, "int32"), model.input((1, 4))]
    model.node("SPLIT", inputs, halves, schema.SplitOptionsT(numSplits=2))
    path = model.save(Path("m.tflite"), halves)
    runs = calispan.record(write_dataset("x.h5", f32([[1, 2, 7, 8]])), path, "runs.bin")
    assert entries(runs) == [{"input_0": (1, 8), "op_0": (1, 2), "op_0:1": (7, 8)}]
    assert parse_ommd(Path("runs.bin").read_bytes()) == [{"input_0": (1, 8), "op_0": (1, 8)}]
    assert entries(calispan.read_runs("runs.bin", path))[0]["op_0:1"] == (1, 8)


@pytest.mark.parametrize("shape", [(), (1,) * 6 + (3,)])
def test_scalars_and_high_ranks(shape, tmp_path):
    model = models.chain(tmp_path / "m.tflite", shape=shape)
    runs = calispan.record(write_dataset("x.h5", [np.full(shape, 3, "f4")] * 2), model)
    assert entries(runs) == [{"input_0": (3, 3), "op_0": (-3, -3)}] * 2
    assert calispan.dump("x.h5", model)[1][1].shape == shape


def test_non_float_tensors_are_counted(cli):
    model = ModelBuilder()
    y = model.op("CAST", [model.op("CAST", [model.input((4,), "int64")], dtype="int32")])
    record(model, [y], [np.arange(4)])
    outcome = cli("record", "x.h5", "--model", "m.tflite", "-o", "runs.bin")
    assert "Skipping 2 non-float tensors" in outcome.err
    assert parse_ommd(Path("runs.bin").read_bytes()) == [{"op_1": (0, 3)}]


def test_a_variable_tensor_forgets_the_last_sample():
    model = ModelBuilder()
    x, state = model.input((1, 2)), model.tensor((1, 2))
    model.graph.tensors[state].isVariable = True
    weights = [model.constant(np.eye(2)), model.constant(np.eye(2)), model.constant([0, 0])]
    y = model.op("RNN", [x, *weights, state], options=schema.RNNOptionsT())
    runs = record(model, [y], f32([[1, 2]], [[1, 2]]), chunk_size=2, state="reset")
    assert [run["op_0"] for run in entries(runs)] == [(1, 2), (1, 2)]


def test_a_resource_variable_forgets_the_last_sample():
    model = ModelBuilder()

    def handle():
        return model.op("VAR_HANDLE", [], (), schema.VarHandleOptionsT("", "sum"), "resource")

    x = model.input((2,))
    model.node("CALL_ONCE", [], [], schema.CallOnceOptionsT(initSubgraphIndex=1))
    variable = handle()
    total = model.op("ADD", [x, model.op("READ_VARIABLE", [variable], (2,))])
    model.node("ASSIGN_VARIABLE", [variable, total], [])
    model.subgraph()
    model.node("ASSIGN_VARIABLE", [handle(), model.constant([0, 0])], [])
    runs = record(model, [total], f32([1, 2], [1, 2]), chunk_size=2, state="reset")
    assert [run["op_3"] for run in entries(runs)] == [(1, 2), (1, 2)]


def test_control_flow_takes_its_condition_from_the_data():
    model = ModelBuilder()
    inputs = [model.input((1,), "bool"), model.input((2,))]
    y = model.op("IF", inputs, (2,), schema.IfOptionsT(1, 2))
    for code in ("NEG", "SQUARE"):
        branch = model.subgraph()
        branch.outputs = [model.op(code, [model.input((2,))])]
    samples = [(np.array([flag]), np.array([2, 3], "f4")) for flag in (True, False)]
    runs = record(model, [y], samples)
    assert [run["op_0"] for run in entries(runs)] == [(-3, -2), (4, 9)]


def test_a_circle_only_operator_is_refused_by_name():
    model = ModelBuilder()
    x = model.input((1, 4))
    y = model.op(-7, [x, x])
    model.model.operatorCodes[0].builtinCode = 0  # As old files have it, where it reads as ADD.
    with refused("m.circle: uses ROPE on a tensor of rank 2"):
        record(model, [y], f32([[1, 2, 3, 4]]), "m.circle")


def test_an_unknown_custom_operator_is_named():
    model = ModelBuilder()
    y = model.op("CUSTOM", [model.input((1, 4))])
    model.model.operatorCodes[0].customCode = "Mystery"
    with refused("m.tflite.*Mystery"):
        record(model, [y], f32([[1, 2, 3, 4]]))


def test_a_quantized_model_is_refused():
    model = ModelBuilder()
    x = model.scale(model.op("QUANTIZE", [model.input((1, 4))], dtype="int8"), [0.1])
    with refused("already quantized"):
        record(model, [model.op("DEQUANTIZE", [x])], f32([[1, 2, 3, 4]]))


def test_a_float_model_with_a_quantized_input_runs():
    model = ModelBuilder()
    y = model.op("DEQUANTIZE", [model.scale(model.input((2,), "uint8"), [0.5])])
    assert entries(record(model, [y], [np.array([2, 8], "u1")])) == [{"op_0": (1, 4)}]


def test_a_failure_inside_the_model_names_the_sample():
    model = ModelBuilder()
    y = model.op("GATHER", [model.constant([1, 2]), model.input((1,), "int32")], (1,))
    with refused("failed on sample 1"):
        record(model, [y], [np.array([i], "i4") for i in (0, 5)])


@pytest.mark.parametrize("name", ["cut.tflite", "cut.circle"])
def test_a_model_cut_off_anywhere_is_refused(name, tmp_path):
    content = models.small_cnn(tmp_path / name).read_bytes()
    for length in [*range(0, len(content), 53), len(content) - 4]:
        Path(name).write_bytes(content[:length])
        with refused(f"{name}: "):
            calispan.load_model(name)


def test_a_model_that_changed_since_it_was_loaded(cnn):
    model = calispan.load_model(cnn)
    models.small_cnn(cnn, seed=1)
    with refused("changed after it was loaded"):
        calispan.record(write_dataset("x.h5", random_samples(1, (1, 8, 8, 3))), model)


def test_a_session_runs_on_while_something_holds_a_view_of_a_tensor():
    loaded = with_content(calispan.load_model(models.chain(Path("m.tflite"))))
    session, held = open_session(loaded, Probes(exposed=frozenset({1}))), []
    for value in (1, 2):
        session.run([np.full((1, 4), value, "f4")])
        held.append(session.tensor(1))
    assert held[1].tolist() == [[-2] * 4]
