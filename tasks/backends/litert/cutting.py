"""Cut some operators out of a .tflite, and run them with the weights that they are given."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import text
from calispan.tasks.backends.litert.graph import graph_of
from calispan.tasks.backends.litert.greeting import without_greeting
from calispan.tasks.backends.litert.running_copy import make_runnable
from calispan.tasks.backends.litert.subgraphs import keep_subgraphs
from calispan.tasks.backends.litert.weights import load_tree
from calispan.tasks.backends.protocol import Part, RunPart
from calispan.tasks.graph import Operator
from calispan.tasks.models.files import ModelFiles


class LiteRtCutter:
    def __init__(self, files: ModelFiles) -> None:
        self._tree, self._entry = load_tree(files), files.model.entry
        self.graph = self.for_prompts = graph_of(self._tree)
        main = self._tree.subgraphs[self._entry]
        self._places = {text(tensor.name): index for index, tensor in enumerate(main.tensors)}
        self._makers = {index: stored for stored in main.operators for index in stored.outputs}

    def part(
        self, operators: Sequence[Operator], ends: Sequence[str], outputs: Sequence[str]
    ) -> Part:
        graph, places = self.graph, self._places
        inputs = tuple(name for name in ends if name not in graph.constants)
        constants = graph.floats(x for x in ends if x in graph.constants and x in places)
        weights = tuple(name for name in constants if graph.constants[name].ndim == 2)
        tree = copy.copy(self._tree)
        tree.subgraphs = list(map(copy.copy, tree.subgraphs))
        main = tree.subgraphs[self._entry]
        main.operators = [self._makers[places[operator.name]] for operator in operators]
        main.inputs, main.outputs = ([places[x] for x in names] for names in (inputs, outputs))
        for each in tree.subgraphs:
            each.tensors = list(map(copy.copy, each.tensors))
            each.operators = copy.deepcopy(each.operators)
        for name in weights:
            main.tensors[places[name]].buffer = 0
        tree.signatureDefs = tree.metadata = tree.metadataBuffer = None
        keep_subgraphs(tree, [self._entry])
        GraphEditor(tree).drop_unused()
        return Part(flatbuffer.serialise(tree), inputs, weights, tuple(outputs))


def open_part(part: Part, weights: Sequence[NDArray[Any]], often: bool) -> RunPart:
    editor = GraphEditor(tree := flatbuffer.parse(part.content, "a block"))
    graph = editor.graph
    places = {text(tensor.name): index for index, tensor in enumerate(graph.tensors)}
    for name, values in zip(part.weights, weights, strict=True):
        editor.fill(places[name], values)
    make_runnable(tree)
    with without_greeting():
        interpreter = Interpreter(model_content=flatbuffer.serialise(tree), num_threads=1)
        interpreter.allocate_tensors()
    sources, results = list(graph.inputs), list(graph.outputs)
    shapes = [tuple(graph.tensors[index].shape) for index in sources]

    def run(inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if shapes != (given := [values.shape for values in inputs]):
            for index, shape in zip(sources, given, strict=True):
                interpreter.resize_tensor_input(index, np.array(shape, np.int32))
            interpreter.allocate_tensors()
            shapes[:] = given
        for index, values in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, values)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, results))

    return run
