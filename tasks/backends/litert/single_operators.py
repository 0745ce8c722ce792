"""Each operator as a model of its own, to time it, or to find the one that a runtime fails on."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import DTYPES, has_scale, is_constant, text
from calispan.tasks.backends.litert.greeting import without_greeting
from calispan.tasks.backends.litert.running_copy import make_runnable
from calispan.tasks.backends.litert.subgraphs import called
from calispan.tasks.backends.protocol import Timed
from calispan.tasks.models.files import ModelFiles

_RUNS = 5


class Single(NamedTuple):
    name: str
    op_type: str
    content: bytes
    inputs: list[NDArray[Any]]
    """Random values, in the types that it stores."""


def single_operators(files: ModelFiles) -> Iterator[Single]:
    """Those of the entry point that read an activation, and only floats or quantized ones."""
    tree, random = flatbuffer.parse(files.content, files.model.label), np.random.default_rng(0)
    graph = tree.subgraphs[files.model.entry]
    for operator in graph.operators:
        read = [x for x in dict.fromkeys(operator.inputs) if x >= 0]
        fed = {x: graph.tensors[x] for x in read if not is_constant(tree, graph.tensors[x])}
        is_signal = all(has_scale(x) or x.type == flatbuffer.Type.FLOAT32 for x in fed.values())
        if not fed or not is_signal or not operator.outputs or called(operator):
            continue
        alone, inner = copy.copy(tree), copy.copy(graph)
        inner.tensors, inner.operators = list(map(copy.copy, graph.tensors)), [copy.copy(operator)]
        inner.inputs, inner.outputs, inner.operators[0].opcodeIndex = list(fed), operator.outputs, 0
        alone.subgraphs, alone.operatorCodes = [inner], [tree.operatorCodes[operator.opcodeIndex]]
        alone.signatureDefs = alone.metadata = alone.metadataBuffer = None
        GraphEditor(alone).drop_unused()
        yield Single(
            text(graph.tensors[operator.outputs[0]].name),
            flatbuffer.operator_name(tree, operator),
            flatbuffer.serialise(alone, files.content[4:8]),
            [_made_up(random, tensor) for tensor in fed.values()],
        )


def _made_up(random: np.random.Generator, tensor: Any) -> NDArray[Any]:
    """Above zero, where a root or a logarithm is defined."""
    if not (grid := flatbuffer.grid_of(tensor)):
        return np.asarray(random.uniform(0.1, 1, tensor.shape), DTYPES[tensor.type])
    top = np.iinfo(grid.dtype).max
    return np.asarray(
        random.integers(min(grid.zero_point + 1, top), top + 1, tensor.shape), grid.dtype
    )


def run_alone(single: Single) -> tuple[list[NDArray[Any]], float]:
    """LiteRT's outputs, and its quickest time."""
    tree, times = flatbuffer.parse(single.content, single.name), []
    make_runnable(tree, keep_integers=True)
    with without_greeting():
        interpreter = Interpreter(model_content=flatbuffer.serialise(tree), num_threads=1)
        interpreter.allocate_tensors()
    for index, values in zip(tree.subgraphs[0].inputs, single.inputs, strict=True):
        interpreter.set_tensor(index, values)
    for _ in range(_RUNS):
        start = time.perf_counter()
        interpreter.invoke()
        times.append(time.perf_counter() - start)
    return list(map(interpreter.get_tensor, tree.subgraphs[0].outputs)), min(times)


def operator_times(files: ModelFiles, inputs: Sequence[NDArray[Any]]) -> list[Timed]:
    """LiteRT has no profiler in Python. So each runs alone, at the shapes that the file stores."""
    found = []
    for single in single_operators(files):
        with suppress(RuntimeError, ValueError):
            found.append(Timed(single.name, single.op_type, run_alone(single)[1]))
    return found
