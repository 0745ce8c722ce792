"""Models that several tests use."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.model_builder import ModelBuilder


def small_cnn(path, seed=0, dress_weights=lambda model, weights: model.constant(weights)):
    """Takes (1, 8, 8, 3). `dress_weights` turns the first filter into a tensor."""
    random = np.random.default_rng(seed)
    model = ModelBuilder()
    x = model.input((1, 8, 8, 3))
    weights = dress_weights(model, random.normal(0, 0.3, (8, 3, 3, 3)))
    x = model.conv(x, weights, random.normal(0, 0.1, 8), activation="RELU")
    y = model.conv(x, random.normal(0, 0.3, (1, 3, 3, 8)), np.zeros(8), depthwise=True)
    x = model.mean(model.op("ADD", [x, y]), [1, 2])
    x = model.dense(x, random.normal(0, 1, (5, 8)), np.zeros(5))
    return model.save(path, [model.softmax(x)])


def chain(path, operators=("NEG",), shape=(1, 4), pixels=None):
    """Operators of one input and one output, in a row. `pixels` is ONNX's name for their range."""
    if path.suffix == ".onnx":
        nodes = [(code.title(), [f"t{i}"], f"t{i + 1}") for i, code in enumerate(operators)]
        model = onnx.load(onnx_model(path, nodes, {"t0": shape}))
        helper.set_model_props(model, {"Image.NominalPixelRange": pixels} if pixels else {})
        onnx.save(model, path)
        return path
    model = ModelBuilder()
    x = model.input(shape)
    for code in operators:
        x = model.op(code, [x])
    return model.save(path, [x])


def onnx_model(
    path, nodes, inputs, weights=(), dtype="float32", outputs=None, opset=None, **saving
):
    """Nodes are (operator, inputs, outputs[, attributes]). Inputs named *ids are int64."""

    def value(name, shape):
        element = helper.np_dtype_to_tensor_dtype(
            np.dtype("int64" if name.endswith("ids") else dtype)
        )
        return helper.make_tensor_value_info(name, element, shape)

    graph = helper.make_graph(
        [
            helper.make_node(op, x, y.split(), f"node/{y}", **dict(*rest))
            for op, x, y, *rest in nodes
        ],
        "test",
        [value(name, shape) for name, shape in inputs.items()],
        [value(name, None) for name in outputs or nodes[-1][2].split()],
        [numpy_helper.from_array(np.asarray(w, dtype), name) for name, w in dict(weights).items()],
    )
    opsets = [helper.make_opsetid("", opset or (17 if dtype == "float32" else 19))]
    opsets += [helper.make_opsetid(node.domain, 1) for node in graph.node if node.domain]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    onnx.save(onnx.shape_inference.infer_shapes(model), path, **saving)
    return path


def onnx_cnn(path, dtype="float32", **saving):
    """Takes (1, 3, 8, 8). Its Conv, BatchNormalization and Relu invite fusion."""
    random = np.random.default_rng(0)
    weights = {"w": random.normal(0, 0.3, (16, 3, 3, 3)), "v": random.normal(0, 1, (16, 5))}
    weights |= {name: random.uniform(0.5, 1, 16) for name in ("gamma", "beta", "mean", "var")}
    nodes = [
        ("Conv", ["x", "w"], "conv"),
        ("BatchNormalization", ["conv", "gamma", "beta", "mean", "var"], "norm"),
        ("Relu", ["norm"], "relu"),
        ("GlobalAveragePool", ["relu"], "pool"),
        ("Flatten", ["pool"], "flat"),
        ("MatMul", ["flat", "v"], "y"),
    ]
    return onnx_model(path, nodes, {"x": (1, 3, 8, 8)}, weights, dtype, **saving)
