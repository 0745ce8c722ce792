"""The Reader for .onnx.

Recording needs no onnx-ir, and importing it would add 0.3 s to its start-up. So `describe` and the
runtime read the protobuf itself, and only a graph is read through onnx-ir.
"""

from calispan.tasks.backends.onnx.defaults import without_defaults as without_defaults
from calispan.tasks.backends.onnx.describe import describe as describe
from calispan.tasks.graph import Graph
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import require


def read_graph(files: ModelFiles) -> Graph:
    require("onnx_ir", "onnx")
    from calispan.tasks.backends.onnx import graph

    return graph.read_graph(files)
