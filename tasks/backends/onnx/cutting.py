"""Cut some nodes out of an ONNX model, and run them with the weights that they are given."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from calispan.tasks.backends.onnx.constant_folding import take_branch
from calispan.tasks.backends.onnx.engine import runtime_errors, start_session
from calispan.tasks.backends.onnx.external_data import point_to
from calispan.tasks.backends.onnx.graph import graph_of
from calispan.tasks.backends.onnx.ir_models import read_model
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.rewriting import Rewriting
from calispan.tasks.backends.protocol import Part, RunPart
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.graph import Operator
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.roles import BRANCH, role_of
from calispan.tasks.support.errors import CalispanError, file_errors
from calispan.tasks.support.mapped import mapped_file

_LEAST_IR_VERSION = 4  # Before, every initializer had to be an input too.
_MOST_PREPACKED_BYTES = 2**27


def mapped_model(files: ModelFiles) -> ir.Model:
    """With its external weights as arrays that view their files."""
    model = read_model(files)
    model.ir_version = max(model.ir_version, _LEAST_IR_VERSION)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(stored := value.const_value, ir.ExternalTensor):
            with file_errors(stored.path):
                content = mapped_file(Path(stored.path))[stored.offset or 0 :][: stored.nbytes]
            if len(content) < stored.nbytes:
                raise CalispanError(f"{stored.path}: is cut off. Copy or export the model again.")
            if stored.dtype.bitwidth < 8:
                packed = np.frombuffer(content, np.uint8)
                value.const_value = ir.PackedTensor(packed, stored.dtype, shape=stored.shape)
            else:
                values = np.frombuffer(content, stored.dtype.numpy())
                value.const_value = ir.Tensor(values.reshape(stored.shape.numpy()), stored.dtype)
    return model


class OnnxCutter:
    def __init__(self, files: ModelFiles) -> None:
        self._model = model = mapped_model(files)
        self.graph = self.for_prompts = graph_of(model, files.model)
        for switch in (x for x in model.graph.inputs if role_of(x.name or "") == BRANCH):
            nodes = Nodes(model.graph, None)
            for node in [node for node in switch.consumers() if node.op_type == "If"]:
                node.replace_input_with(0, nodes.constant("no_cache", np.array(False)))
                take_branch(Rewriting(nodes, node))
            self.for_prompts = graph_of(model, files.model)
        self._nodes = {x.name: node for node in model.graph for x in node.outputs}

    def part(
        self, operators: Sequence[Operator], ends: Sequence[str], outputs: Sequence[str]
    ) -> Part:
        graph = self.for_prompts
        inputs = tuple(name for name in ends if name not in graph.constants)
        # A subgraph's own constants are inside its node.
        outer = self._model.graph.initializers.keys() | self._nodes.keys()
        constants = [name for name in ends if name in graph.constants and name in outer]
        weights = tuple(x for x in graph.floats(constants) if len(graph.type_of(x).shape or ()) > 1)
        made = helper.make_graph(
            [ir.serde.serialize_node(self._nodes[operator.name]) for operator in operators],
            "part",
            [],
            list(map(helper.make_empty_tensor_value_info, outputs)),
            [numpy_helper.from_array(graph.constants[x], x) for x in constants if x not in weights],
        )
        sets = [helper.make_opsetid(*each) for each in self._model.opset_imports.items()]
        proto = helper.make_model(made, opset_imports=sets, ir_version=self._model.ir_version)
        return Part(proto.SerializeToString(), inputs, weights, tuple(outputs))


def open_part(part: Part, weights: Sequence[NDArray[Any]], often: bool) -> RunPart:
    """As inputs, weights are never copied. As constants, they make a product a third faster."""
    named, sessions, lock = (
        dict(zip(part.weights, weights, strict=True)),
        list[Any](),
        threading.Lock(),
    )
    is_fixed = often and sum(values.nbytes for values in weights) <= _MOST_PREPACKED_BYTES
    constants, fed = (named, {}) if is_fixed else ({}, named)

    def run(inputs: Sequence[NDArray[Any]]) -> Any:
        given = dict(zip(part.inputs, inputs, strict=True))
        with lock:
            if not sessions:
                sessions.append(_session(part, given, fed, constants))
        with runtime_errors():
            return sessions[0].run(part.outputs, given | fed)

    return run


def _session(part: Part, given: Arrays, fed: Arrays, constants: Arrays) -> Any:
    """The file need not say what type a tensor has, so the first run's arrays do."""
    proto, files = onnx.load_from_string(part.content), dict[str, Any]()
    for name, values in {**given, **fed, **constants}.items():
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        if name in constants:
            tensor = proto.graph.initializer.add(name=name, data_type=kind, dims=values.shape)
            tensor.data_location, file = onnx.TensorProto.EXTERNAL, str(len(files))
            point_to(tensor, file, 0, values.nbytes)
            files[file] = np.ravel(values).view(np.uint8)
        else:
            shape = values.shape if name in fed else None
            proto.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
    return start_session(proto, Path(), files=files, varying=True)
