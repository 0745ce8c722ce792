"""Models with branches, loops and functions, each with the same steps in NumPy.

Each builder gives the model's path, and a function from a sample to every value that each named
tensor holds on the way.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from ai_edge_litert import schema_py_generated as schema

from tests.helpers import random_samples
from tests.model_builder import ModelBuilder

SHAPE, TURNS = (1, 8), 3
V, W = random_samples(2, (8, 8), seed=5) / 3


def _steps(x, turns):
    """In each turn: V and a tanh if the values sum to over 0, and otherwise W."""
    seen = defaultdict(list)
    for _ in range(turns):
        if x.sum() > 0:
            seen["product"].append(x @ V.T)
            seen["bent"].append(x := np.tanh(x @ V.T))
        else:
            seen["other"].append(x := x @ W.T)
    return {**seen, "y": [x]}


def _layer(model, x, weights, name):
    inputs = [x, weights, model.constant(np.zeros(8))]
    return model.op("FULLY_CONNECTED", inputs, SHAPE, schema.FullyConnectedOptionsT(), name=name)


def _choose(model, x, weights, name):
    """W is handed to the branch that uses it, and V is that branch's own."""
    with model.inside() as first:
        given, _ = model.input(SHAPE), model.input(W.shape)
        product = _layer(model, given, model.constant(V), "product")
        model.graph.outputs = [model.op("TANH", [product], name="bent")]
    with model.inside() as second:
        model.graph.outputs = [_layer(model, model.input(SHAPE), model.input(W.shape), "other")]
    total = model.op("SUM", [x, model.constant([1], "int32")], (1,), schema.ReducerOptionsT())
    test = model.op("GREATER", [total, model.constant([0])], dtype="bool")
    return model.op("IF", [test, x, weights], SHAPE, schema.IfOptionsT(first, second), name=name)


def branch(name):
    model = ModelBuilder()
    y = _choose(model, model.input(SHAPE), model.constant(W), "y")
    return model.save(Path(name), [y]), lambda x: _steps(x, 1)


def loop(name):
    """The branch is inside the loop, which carries W round."""
    model = ModelBuilder()

    def carried():
        return model.input((1,), "int32"), model.input(SHAPE), model.input(W.shape)

    with model.inside() as condition:
        limit = [carried()[0], model.constant([TURNS], "int32")]
        model.graph.outputs = [model.op("LESS", limit, dtype="bool")]
    with model.inside() as body:
        turn, x, weights = carried()
        turn = model.op("ADD", [turn, model.constant([1], "int32")], dtype="int32")
        model.graph.outputs = [turn, _choose(model, x, weights, "next"), weights]
    inputs = [model.constant([0], "int32"), model.input(SHAPE), model.constant(W)]
    outputs = [model.tensor((1,), "int32"), model.tensor(SHAPE, name="y"), model.tensor(W.shape)]
    model.node("WHILE", inputs, outputs, schema.WhileOptionsT(condition, body))
    return model.save(Path(name), outputs[1:2]), lambda x: _steps(x, TURNS)


def composite(name):
    model = ModelBuilder()
    with model.inside() as body:
        product = _layer(model, model.input(SHAPE), model.input(V.shape), "product")
        model.graph.outputs = [model.op("TANH", [product], name="bent")]
    inputs = [model.input(SHAPE), model.constant(V)]
    options = schema.StableHLOCompositeOptionsT("test.layer", body, np.zeros(0, np.uint8))
    y = model.op("STABLEHLO_COMPOSITE", inputs, SHAPE, options, name="y")
    return model.save(Path(name), [y]), _two_steps


def _two_steps(x):
    return {"product": [x @ V.T], "y": [np.tanh(x @ V.T)]}


def onnx_model(name, text, opset=17, **constants):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "own" : 1, "ai.onnx.ml" : 1]>'
    proto = onnx.parser.parse_model(header + text)
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), key) for key, x in constants.items())
    proto.graph.initializer.extend(arrays)
    onnx.save(proto, name)
    return Path(name)


_CHOOSE = """
    total = ReduceSum <keepdims = 0> ({x})
    test = Greater(total, zero)
    {y} = If(test) <
        then_branch = first () => (float[1, 8] bent) {{
            product = MatMul({x}, V)
            bent = Tanh(product)
        }},
        else_branch = second () => (float[1, 8] other) {{ other = MatMul({x}, W) }}
    >
"""
_CONSTANTS = {"V": V.T, "W": W.T, "zero": np.float32(0)}


def _onnx(name, nodes, functions="", **constants):
    text = f"main (float[1, 8] x) => (float[1, 8] y) {{ {nodes} }} {functions}"
    return onnx_model(name, text, **constants)


def onnx_branch(name):
    return _onnx(name, _CHOOSE.format(x="x", y="y"), **_CONSTANTS), lambda x: _steps(x, 1)


def onnx_loop(name):
    nodes = f"""y = Loop(turns, , x) <body = body (int64 turn, bool going, float[1, 8] state)
        => (bool still, float[1, 8] next) {{
            still = Identity(going)
            {_CHOOSE.format(x="state", y="next")}
        }}>"""
    return _onnx(name, nodes, turns=np.int64(TURNS), **_CONSTANTS), lambda x: _steps(x, TURNS)


def onnx_scan(name):
    """It goes through the gains backwards, along their second axis."""
    gains = np.array([[0.5, 2, -1]], np.float32)
    nodes = """y = Scan(x, gains) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        body = body (float[1, 8] state, float[1] gain) => (float[1, 8] next) {
            product = MatMul(state, V)
            next = Mul(product, gain)
        }>"""

    def steps(x):
        seen = defaultdict(list)
        for gain in gains[0, ::-1]:
            seen["product"].append(x @ V.T)
            seen["next"].append(x := x @ V.T * gain)
        return {**seen, "y": [x]}

    return _onnx(name, nodes, gains=gains, V=V.T), steps


def onnx_functions(name):
    """One function calls another twice, with two values of an attribute."""
    functions = """
        <domain: "own", opset_import: ["" : 17]>
        Layer <slope: float = 0.5> (given, weights) => (result) {
            product = MatMul(given, weights)
            result = LeakyRelu <alpha: float = @slope> (product)
        }
        <domain: "own", opset_import: ["" : 17, "own" : 1]>
        Pair (given, first, second) => (result) {
            middle = own.Layer(given, first)
            result = own.Layer <slope = 0.25> (middle, second)
        }"""

    def steps(x):
        middle = np.maximum(x @ V.T, x @ V.T / 2)
        last = middle @ W.T
        products = {"y/middle/product": [x @ V.T], "y/product": [last]}
        return {**products, "y/middle": [middle], "y": [np.maximum(last, last / 4)]}

    return _onnx(name, "y = own.Pair(x, V, W)", functions, V=V.T, W=W.T), steps


def two_signatures(name):
    """Both use the same stored weights, and the same names for their tensors."""
    model = ModelBuilder()
    y = model.dense(model.input(SHAPE, name="x"), V, np.zeros(8), name="y")
    shared = model.graph.tensors[1].buffer
    with model.inside():
        padded = model.op(
            "TILE", [model.input((1, 4), name="x"), model.constant([1, 2], "int32")], SHAPE
        )
        weights = model.tensor(V.shape)
        model.graph.tensors[weights].buffer = shared
        model.graph.outputs = [_layer(model, padded, weights, "y")]
    return model.save(Path(name), [y], signatures=("encode", "decode"))


CASES = {
    "branch.tflite": branch,
    "loop.tflite": loop,
    "loop.circle": loop,
    "composite.tflite": composite,
    "branch.onnx": onnx_branch,
    "loop.onnx": onnx_loop,
    "scan.onnx": onnx_scan,
    "functions.onnx": onnx_functions,
}
