"""Run and read models as their users would, with the runtimes alone."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter


def infer(path, samples, output=0, **options):
    """That output for each sample, as floats."""
    if Path(path).suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        name = session.get_inputs()[0].name
        return np.array([session.run(None, {name: x})[output] for x in samples], float)
    interpreter = Interpreter(str(path), **options)
    interpreter.allocate_tensors()
    given, taken = interpreter.get_input_details()[0], interpreter.get_output_details()[output]
    outputs = []
    for x in samples:
        if -1 in given["shape_signature"]:
            interpreter.resize_tensor_input(given["index"], x.shape)
            interpreter.allocate_tensors()
        scale, zero = given["quantization"]
        if scale:
            limits = np.iinfo(given["dtype"])
            x = np.clip(np.round(x / scale) + zero, limits.min, limits.max).astype(given["dtype"])
        interpreter.set_tensor(given["index"], x)
        interpreter.invoke()
        y, (scale, zero) = interpreter.get_tensor(taken["index"]), taken["quantization"]
        outputs.append((y.astype(float) - zero) * (scale or 1))
    return np.array(outputs)


def sqnr(wanted, found):
    assert wanted.shape == found.shape
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(wanted**2) / np.sum((wanted - found) ** 2))


def constants(path):
    """Every stored array."""
    if Path(path).suffix == ".onnx":
        return list(map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer))
    tree = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    types = {code: name.lower() for name, code in vars(schema.TensorType).items()}
    stored = ((t, tree.buffers[t.buffer].data) for g in tree.subgraphs for t in g.tensors)
    return [np.frombuffer(x, types[t.type]).reshape(t.shape) for t, x in stored if x is not None]


def weight_types(path):
    """The type of each stored matrix or filter, in order of size."""
    weights = (x for x in constants(path) if sum(length > 1 for length in x.shape) > 1)
    return [x.dtype.name for x in sorted(weights, key=np.size)]


def activation_types(path):
    if Path(path).suffix == ".onnx":
        graph = onnx.load(path).graph
        zeros = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
        return {
            onnx.numpy_helper.to_array(t).dtype.name for t in graph.initializer if t.name in zeros
        }
    interpreter = Interpreter(str(path))
    made = {i for op in interpreter._get_ops_details() for i in op["outputs"]}
    return {
        np.dtype(t["dtype"]).name for t in interpreter.get_tensor_details() if t["index"] in made
    }
