"""Run one other quantizer: python -m benchmarks.four_bit.peers TOOL IDS.npy MODEL OUTPUT"""

import os
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK = 32


def _feeds(rows, proto):
    pasts = {x.name: x.type.tensor_type.shape.dim for x in proto.graph.input if "past" in x.name}
    caches = {x: np.zeros((1, y[1].dim_value, 0, y[3].dim_value), "f4") for x, y in pasts.items()}
    mask, places = np.ones_like(rows[:1]), np.arange(rows.shape[1])[None]
    return [
        {"input_ids": x[None], "attention_mask": mask, "position_ids": places, **caches}
        for x in rows
    ]


def _plain(model):
    """With every layer as a MatMul on a constant of its own, which is what the peers look for."""
    proto, nodes = onnx.load(model), []
    stored = {x.name: x for x in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type == "Transpose" and node.input[0] in stored:
            turned = numpy_helper.to_array(stored[node.input[0]]).T
            proto.graph.initializer.append(numpy_helper.from_array(turned, node.output[0]))
        elif node.op_type == "Gemm" and not any(x.i for x in node.attribute):
            product = f"{node.output[0]}_product"
            nodes.append(helper.make_node("MatMul", node.input[:2], [product], node.name))
            nodes.append(helper.make_node("Add", [product, node.input[2]], node.output, product))
        else:
            nodes.append(node)
    graph = proto.graph
    proto.graph.CopyFrom(
        helper.make_graph(nodes, "plain", graph.input, graph.output, graph.initializer)
    )
    return proto


def nncf(rows, model, output):
    """With AWQ and scale estimation. From operator set 21 on, ONNX Runtime loads what it writes."""
    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    import nncf

    proto = _plain(model)
    proto.opset_import[0].version = 21
    options = {"group_size": BLOCK, "awq": True, "scale_estimation": True, "subset_size": len(rows)}
    data = nncf.Dataset(_feeds(rows, proto))
    onnx.save(
        nncf.compress_weights(
            proto, mode=nncf.CompressWeightsMode.INT4_ASYM, dataset=data, **options
        ),
        output,
    )


def _ort(proto, output, configure):
    from onnxruntime.quantization import matmul_nbits_quantizer as library

    (head,) = (x.name for x in proto.graph.node if "logits" in x.output)
    tool = library.MatMulNBitsQuantizer(
        proto,
        block_size=BLOCK,
        accuracy_level=4,
        nodes_to_exclude=[head],
        algo_config=configure(library),
    )
    tool.process()
    tool.model.save_model_to_file(output)


def ort_nearest(rows, model, output):
    """ONNX Runtime's own three leave the embedding and the head in float."""
    _ort(_plain(model), output, lambda _: None)


def ort_k_quant(rows, model, output):
    _ort(_plain(model), output, lambda library: library.KQuantWeightOnlyQuantConfig())


def ort_gptq(rows, model, output):
    """It runs the whole model on every passage for each layer, which takes hours."""
    feeds = _feeds(rows, proto := _plain(model))
    _ort(proto, output, lambda library: library.GPTQWeightOnlyQuantConfig(feeds, block_size=BLOCK))


TOOLS = {tool.__name__: tool for tool in (nncf, ort_nearest, ort_k_quant, ort_gptq)}

if __name__ == "__main__":
    name, ids, model, output = sys.argv[1:]
    TOOLS[name](np.load(ids), model, output)
