"""Quantize .tflite and .circle models with ai-edge-quantizer, and mend what it gets wrong."""

import io
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
from ai_edge_quantizer import qtyping, quantizer

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.apply_edits import edited, mark_rescaled
from calispan.tasks.backends.litert.attachments import with_attachments_of
from calispan.tasks.backends.litert.circle_operators import (
    hide_circle_operators,
    restore_circle_operators,
)
from calispan.tasks.backends.litert.describe import FLOAT_TYPES
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.finer_forms import clip_addends, global_pools_to_means
from calispan.tasks.backends.litert.flatbuffer import grid_of, text
from calispan.tasks.backends.litert.graph import graph_of
from calispan.tasks.backends.litert.greeting import without_greeting
from calispan.tasks.backends.litert.hybrid_forms import make_hybrid
from calispan.tasks.backends.litert.io_types import set_io_types
from calispan.tasks.backends.litert.layer_weights import store_weights
from calispan.tasks.backends.litert.more_kernels import quantize_others
from calispan.tasks.backends.litert.onert import reroute_quantizing
from calispan.tasks.backends.litert.ones_schemes import make_unsigned, set_ones_softmax
from calispan.tasks.backends.litert.preparing import tidy
from calispan.tasks.backends.litert.recurrent import quantize_cell
from calispan.tasks.backends.litert.versions import set_versions
from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.format import Grid
from calispan.tasks.schemes.scheme import INT8, INT16, ONES_UINT8, WEIGHTS_16
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.targets.target import Form

_LONGEST_SCOPE = 1000  # It cuts longer ones off.
_quantizing = threading.Lock()


class _Quantizer(quantizer.Quantizer):  # type: ignore[misc]
    def _ensure_model_qsv_sufficient(self, calibration_result: object) -> None:
        """It would load the model in LiteRT, which takes time and fails on circle's operators."""


def quantize(prepared: ModelFiles, edits: Edits, recipe: Recipe) -> tuple[bytes, Outcome]:
    tree, is_circle = edited(prepared, edits), prepared.model.format == "circle"
    target, activations = recipe.target, recipe.target.scheme.activations
    for editor in GraphEditor.of_all(tree):
        clip_addends(editor, recipe)
        if target.form is Form.TUNED and not (is_circle and activations == INT8):  # onert lacks it.
            global_pools_to_means(editor)
    tidy(tree)
    graph, signatures = graph_of(tree), flatbuffer.signature_names(tree)
    hidden = hide_circle_operators(tree)
    # To dequantize an output, the quantizer rewires "operator -1". An empty one takes that place.
    editors = enumerate(GraphEditor.of_all(tree))
    guarded = {
        i: x
        for i, x in editors
        if any(set(op.inputs) & set(x.graph.outputs) for op in x.graph.operators)
    }
    for editor in guarded.values():
        editor.operator(flatbuffer.Op.DEQUANTIZE, [], [])
    content = _quantized(flatbuffer.serialise(tree), graph, recipe)
    tree = flatbuffer.parse(content, prepared.model.label)
    for number in guarded:
        tree.subgraphs[number].operators.pop()
    restore_circle_operators(tree, hidden)
    integer, grids, dynamic = {}, dict[str, Grid](), []
    for number, scope in graph.scopes.items():
        editor = GraphEditor(tree, number)
        if activations == ONES_UINT8:
            make_unsigned(editor, graph, recipe)
        elif target.scheme.weights == WEIGHTS_16:
            set_ones_softmax(editor)
        elif not target.allows_float and scope.is_entry:
            quantize_others(editor, recipe)
        tensors = editor.graph.tensors
        found = {text(t.name): grid for t in tensors if (grid := grid_of(t))}
        grids |= {name: grid for name, grid in found.items() if name in graph.makers}
        for stored in list(editor.graph.operators):
            name = text(tensors[stored.outputs[0]].name) if stored.outputs else ""
            operator = graph.makers.get(name)
            if not operator or operator.name not in recipe.integer:
                continue
            scheme, edit = recipe.scheme(operator.name), edits.layers.get(operator.name)
            layer = editor, stored, graph, operator, scheme, edit.quantized if edit else None
            if dtype := _integer_type(editor, stored):
                integer[operator.name] = dtype
                store_weights(*layer)
            elif not is_circle and quantize_cell(editor, stored):
                integer[operator.name] = scheme.name
                dynamic.append(operator.name)
            elif scheme.is_hybrid and (kind := make_hybrid(*layer)):
                integer[operator.name] = kind
        if scope.is_entry:
            grids |= set_io_types(editor, graph, recipe, number, signatures)
        if is_circle:
            reroute_quantizing(editor)
    mark_rescaled(tree, edits)
    flatbuffer.name_uniquely(tree)
    if len(tree.subgraphs) > 1:
        GraphEditor(tree).share_equal_buffers()
    GraphEditor(tree).drop_unused()
    if not is_circle:  # ONE numbers versions in its own way.
        set_versions(tree)
    floats, content = _float_operators(tree), flatbuffer.serialise(tree, prepared.content[4:8])
    return with_attachments_of(prepared.content, content), Outcome(integer, grids, dynamic, floats)


def _float_operators(tree: Any) -> list[str]:
    found = set()
    for graph in tree.subgraphs:
        for operator in graph.operators:
            name, touched = (
                flatbuffer.operator_name(tree, operator),
                operator.inputs + operator.outputs,
            )
            ends = graph.inputs + graph.outputs if name.endswith("QUANTIZE") else ()
            if any(
                x >= 0 and x not in ends and graph.tensors[x].type in FLOAT_TYPES for x in touched
            ):
                found.add(name)
    return sorted(found)


def _quantized(content: bytes, graph: Graph, recipe: Recipe) -> bytes:
    values = {
        name: {
            key: np.full((1,) * len(graph.type_of(name).shape or ()), end, np.float32)
            for key, end in zip(("min", "max"), ends, strict=True)
        }
        for name, ends in recipe.ranges.items()
    }
    with _quietly():
        tool = _configured(content, graph, recipe)
        return bytes(tool.quantize(values, enable_progress_report=False).quantized_model)


def _integer_type(editor: GraphEditor, stored: Any) -> str:
    """That of an operator which has come to touch no float, or else ""."""
    touched = [editor.graph.tensors[x] for x in stored.outputs + stored.inputs if x >= 0]
    found = [grid.dtype for grid in map(grid_of, touched) if grid]
    return found[0] if found and all(t.type != flatbuffer.Type.FLOAT32 for t in touched) else ""


def _configured(content: bytes, graph: Graph, recipe: Recipe) -> Any:
    """Inputs and outputs stay floats here, and so does an operator that lacks its type's kernel."""
    tool = _Quantizer(bytearray(content))
    tool.update_quantization_recipe(".*", "*", algorithm_key="no_quantize")
    formats = {name: recipe.scheme(name).activations for name in recipe.static}
    for bits in (INT8.bits, INT16.bits):
        chosen = [op for op in graph.operators if (x := formats.get(op.name)) and x.bits == bits]
        scopes = "^(?:{})".format("|".join(map(_scope, chosen)))
        if chosen:
            tool.add_static_config(scopes, "*", bits, 8)
            # With a scale per channel, this operator gives zeros.
            tool.add_static_config(
                scopes, "BATCH_MATMUL", bits, 8, qtyping.QuantGranularity.TENSORWISE
            )
    for end in ("INPUT", "OUTPUT"):
        tool.update_quantization_recipe("", end, algorithm_key="no_quantize")
    return tool


def _scope(operator: Operator) -> str:
    """An operator's scope is its outputs' names, each ended by ";"."""
    scope = "".join(f"{name};" for name in operator.outputs if name)
    return re.escape(scope[:_LONGEST_SCOPE]) + ("$" if len(scope) <= _LONGEST_SCOPE else "")


@contextmanager
def _quietly() -> Iterator[None]:
    """It gives advice, draws progress bars and sets up logging, all for the whole process."""
    with _quantizing, without_greeting(), redirect_stderr(io.StringIO()):
        handlers = logging.root.handlers[:]
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            logging.root.handlers[:] = handlers
