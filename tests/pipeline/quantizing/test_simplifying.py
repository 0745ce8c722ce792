"""Simplifying keeps a model's outputs and its interface. The runtimes themselves are the judges."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper

import calispan
from calispan.pipeline.quantizing.simplifying import simplified
from calispan.tasks.backends import prepare, read_graph, with_content
from calispan.tasks.backends.onnx import simplifying
from calispan.tasks.targets import choose_target
from tests import models
from tests.deployed import infer
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder, schema

MS, SHAPE = {"domain": "com.microsoft"}, (1, 4, 4, 4)


def simpler(path, kept=()):
    """With no check to fall back on."""
    files = with_content(calispan.load_model(path))
    target = choose_target(files.model, "int8", name="cpu")
    files = prepare(files, target.scheme)
    found, graph = simplified((files, read_graph(files)), target, kept, lambda _: True)
    (output := path.with_stem("simple")).write_bytes(found.content)
    return output, graph


@pytest.fixture(autouse=True)
def no_rule_is_left_out(caplog, request):
    caplog.set_level("INFO", "calispan")
    yield
    said = [x.message for x in caplog.get_records("call") if "left out" in x.message]
    assert bool(said) == ("left_out" in request.node.name), said


def whole(name, values):
    return "Constant", [], name, {"value": numpy_helper.from_array(np.int64(values))}


# Each choice is called at once, in the turn that defines it.
# ruff: noqa: B023
def random_onnx(random):
    """Every axis but the first has one length, so a constant along the wrong one would fit."""
    nodes, weights, names = [], {}, ["x"]

    def stored(*shape, low=-1):
        weights[name := f"c{len(weights)}"] = random.uniform(low, 1, shape) * (
            0.3 if len(shape) > 1 and low < 0 else 1
        )
        return name

    def factor():
        return stored(
            *[(), (1,), (4,), (4, 1), (4, 1, 1), (1, 4, 1, 1)][random.integers(6)], low=0.5
        )

    for y in map("t{}".format, range(14)):
        x = names[-1] if random.random() < 0.85 else random.choice(names)
        pads, shared = (
            random.integers(3, size=2).tolist(),
            "shared" if random.random() < 0.2 else None,
        )
        weights.setdefault("shared", random.uniform(-0.3, 0.3, (4, 4, 1, 1)))
        choices = [
            lambda: [
                ("Conv", [x, shared or stored(4, 4, 1, 1), *[stored(4)] * random.integers(2)], y)
            ],
            lambda: [
                (
                    "ConvTranspose",
                    [x, stored(4, 4 // (n := int(random.integers(1, 3))), 1, 1)],
                    y,
                    {"group": n},
                )
            ],
            lambda: [("MatMul", [x, stored(4, 4)], y)],
            lambda: [
                (
                    "BatchNormalization",
                    [x, stored(4), stored(4), stored(4), stored(4, low=0.3)],
                    y,
                    {"epsilon": 0.1},
                )
            ],
            lambda: [(random.choice(["Add", "Sub", "Mul", "Div"]), [x, factor()], y)],
            lambda: [(random.choice(["Add", "Sub", "Mul"]), [factor(), x], y)],
            lambda: [("Mul", [x, stored()], y)],
            lambda: [(random.choice(["Relu", "Identity", "Dropout"]), [x], y)],
            lambda: [("Add", [x, random.choice(names)], y)],
            lambda: [
                whole(f"{y}/pads", [0, 0, *pads, 0, 0, 0, 0]),
                (
                    "Pad",
                    [x, f"{y}/pads"],
                    f"{y}/padded",
                    {"mode": random.choice(["constant", "edge"])},
                ),
                (
                    "Conv",
                    [f"{y}/padded", stored(4, 4, 3, 3)],
                    y,
                    {"pads": [0, 0, 2 - pads[0], 2 - pads[1]]},
                ),
            ],
            lambda: [
                (
                    "FusedConv",
                    [x, stored(4, 4, 1, 1), stored(4), random.choice(names)],
                    y,
                    {"activation": "LeakyRelu", "activation_params": [0.2], **MS},
                )
            ],
            lambda: [
                (
                    "FusedMatMul",
                    [x, stored(4, 4)],
                    y,
                    {"alpha": 0.7, "transA": pads[0] % 2, "transB": pads[1] % 2, **MS},
                )
            ],
            lambda: [
                (
                    "Einsum",
                    [x, stored(4, 4)],
                    y,
                    {"equation": random.choice(["...i,oi->...o", "bchw,oc->bohw", "bchw,hz"])},
                )
            ],
            lambda: [("Einsum", [stored(4, 4, 4, 4), x], y, {"equation": "wopc,bchw->bpho"})],
        ]
        nodes += choices[random.integers(len(choices))]()
        names.append(y)
    outputs = list(dict.fromkeys([names[-1], str(random.choice(names[1:]))]))
    nodes = [(str(op), list(map(str, x)), *rest) for op, x, *rest in nodes]
    return models.onnx_model(Path("m.onnx"), nodes, {"x": SHAPE}, weights, outputs=outputs), names


def random_tflite(random):
    flat = ModelBuilder()
    tensors = [flat.input(SHAPE, name="x")]

    def factor():
        return flat.constant(
            random.uniform(0.5, 1.5, [(), (4,), (4, 1), (1, 1, 1, 4)][random.integers(4)])
        )

    def convolution(x, kernel=3):
        depthwise, activation = random.random() < 0.3, random.choice(["NONE", "NONE", "RELU6"])
        shape = (1 if depthwise else 4, kernel, kernel, 4)
        return flat.conv(
            x, random.normal(0, 0.2, shape), random.normal(size=4), 1, depthwise, activation
        )

    def padded(x):
        before = random.choice([1, 1, 0, 2], 2)
        pads = [[0, 0], *([n, 2 - n] for n in before), [0, 0]]
        y = convolution(flat.op("PAD", [x, flat.constant(pads, "int32")], (1, 6, 6, 4)))
        flat.graph.operators[-1].builtinOptions.padding = schema.Padding.VALID
        flat.graph.tensors[y].shape = list(SHAPE)
        return y

    def arithmetic(x, other):
        code, order = random.choice(["ADD", "SUB", "MUL"]), random.choice([1, -1])
        options = getattr(schema, f"{code.title()}OptionsT")(int(random.random() < 0.2))
        return flat.op(code, [x, other][::order], SHAPE, options)

    def dense(x):
        given = [x, flat.constant(random.normal(0, 0.5, (4, 4))), -1]
        return flat.op(
            "FULLY_CONNECTED", given, options=schema.FullyConnectedOptionsT(keepNumDims=True)
        )

    def transposed(x):
        given = [
            flat.constant(SHAPE, "int32"),
            flat.constant(random.normal(0, 0.5, (4, 1, 1, 4))),
            x,
        ]
        return flat.op("TRANSPOSE_CONV", given, SHAPE, schema.TransposeConvOptionsT(0, 1, 1))

    choices = [
        *(convolution, padded, dense, transposed),
        *[lambda x: arithmetic(x, factor())] * 3,
        lambda x: arithmetic(x, int(random.choice(tensors))),
        lambda x: flat.op("DIV", [x, factor()]),
        *[lambda x: flat.op(random.choice(["RELU", "RELU6", "RELU_N1_TO_1"]), [x])] * 2,
    ]
    for _ in range(14):
        x = tensors[-1] if random.random() < 0.85 else int(random.choice(tensors))
        tensors.append(choices[random.integers(len(choices))](x))
    outputs = dict.fromkeys([tensors[-1], int(random.choice(tensors[1:]))])
    return flat.save(Path("m.tflite"), outputs), [flat.graph.tensors[x].name for x in tensors]


def interface(path):
    if path.suffix == ".onnx":
        graph = onnx.load(path).graph
        return [x.SerializeToString() for x in (*graph.input, *graph.output)]
    interpreter = Interpreter(str(path))
    ends = interpreter.get_input_details() + interpreter.get_output_details()
    return interpreter.get_signature_list(), [
        (x["name"], x["dtype"], x["shape"].tolist()) for x in ends
    ]


@pytest.mark.parametrize("build", [random_onnx, random_tflite])
@pytest.mark.thorough(but="onnx")
def test_random_graphs_keep_their_outputs_their_interface_and_the_values_of_each_name(build):
    data, removed = random_samples(2, SHAPE), 0
    for seed in range(40):
        model, names = build(random := np.random.default_rng(seed))
        whole = read_graph(with_content(calispan.load_model(model)))
        live = set(whole.outputs)
        for operator in reversed(whole.operators):
            live.update(operator.inputs if operator.name in live else ())
        kept = str(random.choice([name for name in names if name in live]))
        output, graph = simpler(model, [kept])
        assert interface(output) == interface(model), seed
        for i in range(len(graph.outputs)):
            wanted = infer(model, data, i)
            np.testing.assert_allclose(
                infer(output, data, i), wanted, 0, 1e-4 * abs(wanted).max() + 1e-6, err_msg=seed
            )
        left = {*graph.sources, *graph.makers}
        assert kept in left, seed
        removed += len(set(names) - left)
        if seed < 8:
            before, after = (
                calispan.estimate_ranges(calispan.record(data, x, scheduler="sync"))
                for x in (model, output)
            )
            for name in left.intersection(names):
                assert after[name] == pytest.approx(before[name], rel=1e-3, abs=1e-4), (seed, name)
    assert removed > 80


def same_outputs(model, feed):
    output, graph = simpler(model)
    wanted, found = (onnxruntime.InferenceSession(x).run(None, feed) for x in (model, output))
    for x, y in zip(wanted, found, strict=True):
        np.testing.assert_allclose(y, x, atol=1e-4)
    return [op.op_type for op in graph.operators]


def test_fused_embeddings_and_attention_with_a_mask_and_a_cache():
    random = np.random.default_rng(0)
    nodes = [
        *(("Cast", [f"{x}_ids"], x, {"to": 6}) for x in ("token", "kind", "mask")),
        (
            "EmbedLayerNormalization",
            ["token", "kind", "words", "places", "kinds", "gain", "gain", "mask"],
            "e lengths",
            MS,
        ),
        ("Attention", ["e", "qkv", "bias", "lengths"], "a", {"num_heads": 2, **MS}),
        (
            "Attention",
            ["a", "qkv", "bias", "", "past"],
            "y present",
            {"num_heads": 2, "unidirectional": 1, **MS},
        ),
    ]
    shapes = {
        "words": (9, 8),
        "places": (7, 8),
        "kinds": (2, 8),
        "gain": 8,
        "qkv": (8, 24),
        "bias": 24,
    }
    weights = {name: random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    feed = {
        "token_ids": random.integers(9, size=(2, 5)),
        "kind_ids": random.integers(2, size=(2, 5)),
    }
    feed |= {
        "mask_ids": np.int64(np.arange(5) < [[3], [5]]),
        "past": random_samples(2, (2, 2, 3, 4)),
    }
    model = models.onnx_model(Path("m.onnx"), nodes, {x: y.shape for x, y in feed.items()}, weights)
    found = same_outputs(model, feed)
    assert found.count("MatMul") == 6 and not {"Attention", "EmbedLayerNormalization"} & set(found)


def test_a_fused_gemm_with_factors():
    own = {
        "alpha": 0.5,
        "beta": 2.0,
        "transB": 1,
        "activation": "LeakyRelu",
        "activation_alpha": 0.3,
    }
    weights = {"w": random_samples(3, (4,)), "b": np.arange(3)}
    model = models.onnx_model(
        Path("m.onnx"), [("FusedGemm", ["x", "w", "b"], "y", own | MS)], {"x": (2, 4)}, weights
    )
    assert same_outputs(model, {"x": random_samples(2, (4,))}) == ["Gemm", "LeakyRelu"]


@pytest.mark.parametrize(("axis", "left"), [(0, 2), (1, 1)])
def test_a_branch_on_a_fixed_length_is_decided_and_what_is_dead_goes(axis, left):
    def branch(name):
        stored = [
            numpy_helper.from_array(random_samples(4, (4,), seed=i), f"{name}{i}") for i in range(2)
        ]
        nodes = [
            helper.make_node("MatMul", ["x", f"{name}{i}"], [name + "/dead" * i]) for i in range(2)
        ]
        return helper.make_graph(
            nodes, name, [], [helper.make_tensor_value_info(name, 1, None)], stored
        )

    nodes = [
        *(whole("axis", axis), whole("four", 4), ("Shape", ["x"], "shape")),
        *(("Gather", ["shape", "axis"], "length"), ("Equal", ["length", "four"], "which")),
        ("If", ["which"], "y", {x: branch(x) for x in ("then_branch", "else_branch")}),
    ]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (None, 4)})
    assert same_outputs(model, {"x": random_samples(3, (4,))}).count("MatMul") == left
    assert sum(x.shape == (4, 4) for x in simpler(model)[1].constants.values()) == left


def test_weights_that_a_loop_only_carries_become_a_layers_own():
    def values(**types):
        return [
            helper.make_tensor_value_info(*each, () if each[1] != 1 else None)
            for each in types.items()
        ]

    inside = [
        ("Identity", ["go"], ["on"]),
        ("Identity", ["u"], ["same"]),
        ("MatMul", ["h", "u"], ["next"]),
    ]
    given, made = values(turn=7, go=9, u=1, h=1), values(on=9, same=1, next=1)
    body = helper.make_graph([helper.make_node(*each) for each in inside], "body", given, made)
    nodes = [whole("turns", 3), ("Loop", ["turns", "", "w", "x"], "last y", {"body": body})]
    model = models.onnx_model(
        Path("m.onnx"), nodes, {"x": (1, 8)}, {"w": random_samples(8, (8,)) / 2}, outputs=["y"]
    )
    same_outputs(model, {"x": random_samples(1, (8,))})
    result = calispan.quantize(random_samples(40, (1, 8)), model, "q.onnx", method="minmax")
    assert result.integer_weights == 1 and result.scores.sqnr_db > 20


def test_a_rule_that_changes_the_outputs_is_left_out_alone(monkeypatch):
    def wrong(model, _):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setitem(simplifying.RULES, "constants", wrong)
    proto = onnx.load(model := models.onnx_cnn(Path("m.onnx")))
    proto.graph.node.append(helper.make_node("Neg", ["x"], ["dead"]))
    onnx.save(proto, model)
    calispan.quantize(random_samples(40, (1, 3, 8, 8)), model, "q.onnx", method="minmax")
    assert not {"Abs", "BatchNormalization"} & {x.op_type for x in onnx.load("q.onnx").graph.node}
