"""Run one other quantizer: python -m benchmarks.quality.peers TOOL DATA.npz MODEL OUTPUT"""

import os
import sys
from pathlib import Path

import numpy as np


def _feeds(samples, names):
    return [dict(zip(names, sample, strict=True)) for sample in samples]


def _onnx(samples, model):
    import onnx

    proto = onnx.load(model)
    convolutional = not any(node.op_type == "Softmax" for node in proto.graph.node)
    return proto, _feeds(samples, [value.name for value in proto.graph.input]), convolutional


def nncf(samples, model, output, seven_bits=False):
    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    import nncf
    import onnx

    proto, feeds, convolutional = _onnx(samples, model)
    preset = {} if convolutional else {"model_type": nncf.ModelType.TRANSFORMER}
    if seven_bits:
        everywhere = nncf.OverflowFix.ENABLE
        preset["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=everywhere)
    onnx.save(nncf.quantize(proto, nncf.Dataset(feeds), subset_size=len(feeds), **preset), output)


def nncf_7_bits(samples, model, output):
    """With its overflow fix on every layer, as it advises for processors without VNNI."""
    nncf(samples, model, output, seven_bits=True)


def ort_static(samples, model, output):
    """Pre-processed, per channel, with 7-bit weights, and only the products of a transformer."""
    from onnxruntime import quantization

    _, feeds, convolutional = _onnx(samples, model)
    remaining = iter(feeds)
    reader = type("Reader", (), {"get_next": lambda _: next(remaining, None)})()
    quantization.quant_pre_process(model, output, skip_symbolic_shape=True)
    products = ["MatMul", "Gemm"]
    only = {
        "op_types_to_quantize": [*products, "Gather"],
        "extra_options": {"OpTypesToExcludeOutputQuantization": products, "MatMulConstBOnly": True},
    }
    quantization.quantize_static(
        output,
        output,
        reader,
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        **({} if convolutional else only),
    )


def ort_dynamic(samples, model, output):
    from onnxruntime import quantization

    quantization.quantize_dynamic(model, output, per_channel=True, reduce_range=True)


def ai_edge(samples, model, output):
    """Its all-integer recipe. It calibrates only through a signature, so the model is given one."""
    from ai_edge_quantizer import quantizer, recipe

    from calispan.tasks.backends.litert import flatbuffer

    tree = flatbuffer.parse(Path(model).read_bytes(), model)
    graph, schema = tree.subgraphs[0], flatbuffer.schema
    inputs, outputs = (
        [schema.TensorMapT(graph.tensors[index].name, index) for index in indices]
        for indices in (graph.inputs, graph.outputs)
    )
    tree.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]
    tool = quantizer.Quantizer(bytearray(flatbuffer.serialise(tree)), recipe.static_wi8_ai8())
    feeds = _feeds(samples, [flatbuffer.text(each.name) for each in inputs])
    found = tool.calibrate({"serving_default": feeds}, num_threads=os.cpu_count())
    Path(output).write_bytes(tool.quantize(found).quantized_model)


TOOLS = {".onnx": (nncf, nncf_7_bits, ort_static, ort_dynamic), ".tflite": (ai_edge,)}

if __name__ == "__main__":
    name, data, model, output = sys.argv[1:]
    (tool,) = (each for each in TOOLS[Path(model).suffix] if each.__name__ == name)
    tool(list(zip(*np.load(data).values(), strict=True)), model, output)
