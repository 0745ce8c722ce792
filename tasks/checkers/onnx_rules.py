"""What a target asks of an ONNX model, as far as its file shows it."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import defs

from calispan.tasks.backends import exported, read_graph
from calispan.tasks.checkers.apart import Called
from calispan.tasks.checkers.verdict import Fault
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import file_errors
from calispan.tasks.targets.target import Target

ROUNDING = ("QuantizeLinear", "DequantizeLinear")
_DYNAMIC = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


def faults(target: Target, files: ModelFiles) -> list[Fault]:
    graph = read_graph(files)
    found = [
        Fault(x.name, x.op_type, why) for x in graph.operators if (why := _why(target, graph, x))
    ]
    free = (x for x in files.model.inputs if target.fixed_shapes and None in x.shape)
    return [*(Fault(spec.name, "INPUT", "its shape is not fixed") for spec in free), *found]


def _why(target: Target, graph: Graph, operator: Operator) -> str:
    if not defs.has(operator.op_type) and target.name != "openvino":
        return "it is one of ONNX Runtime's own operators"
    if operator.op_type in _DYNAMIC and target.name != "openvino":
        return "it rounds as it runs, which the target cannot"
    if operator.op_type not in ROUNDING:
        rounded = (graph.makers.get(x) for x in graph.floats(operator.inputs[:1]))
        in_float = any(not x or x.op_type not in ROUNDING for x in rounded)
        return (
            "it runs on floats" if not target.has_float and operator.computes and in_float else ""
        )
    stored = operator.name if operator.op_type == ROUNDING[0] else operator.inputs[0]
    dtype, zeros = graph.type_of(stored).dtype, graph.constants.get("".join(operator.inputs[2:]))
    if target.rounds_inputs_only:
        if dtype != "int8":
            return f"it has {dtype}, and only int8 can be rounded"
        return "its zero point is not 0" if zeros is not None and zeros.any() else ""
    signed = target.name == "qnn" and stored not in graph.constants and not dtype.startswith("uint")
    return f"it has {dtype}, and activations must be unsigned" if signed else ""


@contextmanager
def on_disk(files: ModelFiles) -> Iterator[Path]:
    """As a user would get it."""
    with tempfile.TemporaryDirectory() as folder, file_errors(folder, "write"):
        for file, pieces in exported(files, files.model, path := Path(folder, "m.onnx")).items():
            with file.open("wb") as stream:
                stream.writelines(pieces)
        yield path


def named_in(failure: Called, files: ModelFiles) -> list[Fault]:
    """The operators whose type or name a toolchain's error has in it."""
    last = failure.printed.strip().rpartition("\n")[2]
    words = set(re.findall(r"[\w/.@-]+", last)) | set(re.findall(r"[A-Za-z]+", last))
    operators = [x for x in read_graph(files).operators if x.op_type not in ROUNDING]
    named = [x for x in operators if x.alias in words] or [
        x for x in operators if x.op_type in words
    ]
    return [Fault(x.name, x.op_type, "it cannot take this operator") for x in named] or [
        Fault("", "", failure.last_words)
    ]
