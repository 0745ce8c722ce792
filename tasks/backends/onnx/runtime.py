"""The Runtime for .onnx, which is ONNX Runtime."""

from collections.abc import Collection

from calispan.tasks.backends.onnx.profiling import operator_times as operator_times
from calispan.tasks.backends.onnx.reader import read_graph
from calispan.tasks.backends.onnx.session import OnnxSession
from calispan.tasks.backends.protocol import FloatView, Probes, Session
from calispan.tasks.models.files import ModelFiles

MAY_ABORT = False


def open_session(loaded: ModelFiles, probes: Probes) -> Session:
    return OnnxSession(loaded, probes)


def float_view(
    loaded: ModelFiles, float_inputs: Collection[int], names: Collection[str]
) -> FloatView:
    """In QDQ form, a tensor's quantized values are the output of the pair that follows it."""
    operators = read_graph(loaded).operators if names else ()
    quantized, dequantized = (
        {op.inputs[0]: op.outputs[0] for op in operators if op.op_type == op_type}
        for op_type in ("QuantizeLinear", "DequantizeLinear")
    )
    columns = {tensor.name: column for column, tensor in enumerate(loaded.model.tensors)}
    places = {name: dequantized.get(quantized.get(name, ""), name) for name in names}
    return FloatView(loaded, {name: columns[at] for name, at in places.items() if at in columns})
