"""Rules that make a float ONNX model simpler, and keep what it computes."""

from collections.abc import Callable, Collection

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, LiftConstantsToInitializersPass

from calispan.tasks.backends.onnx.constant_folding import decide_branches, fold_constants
from calispan.tasks.backends.onnx.fused_forms import RUNTIME_DOMAIN
from calispan.tasks.backends.onnx.graph import zero_pads
from calispan.tasks.backends.onnx.ir_models import drop_unused, infer_shapes, read_model, serialised
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.products import plain_einsum, plain_gemm
from calispan.tasks.backends.onnx.rewriting import Rewriting
from calispan.tasks.backends.onnx.unfusing import FUSED
from calispan.tasks.models.files import ModelFiles

Rule = Callable[[ir.Model, Nodes], object]
_KEPT = "calispan_kept"


def simplify(prepared: ModelFiles, rules: Collection[str], kept: Collection[str]) -> bytes | None:
    model = read_model(prepared)
    before, nodes = list(model.graph.all_nodes()), Nodes(model.graph, prepared.model.scratch)
    if any(node.op_type in ("Einsum", "FusedMatMul") for node in before):
        infer_shapes(model)
    model.meta[_KEPT] = kept
    # No rule removes an output, so for now the tensors that must stay are outputs.
    counts = {graph: len(graph.outputs) for graph in model.graphs()}
    for node in before:
        for value in node.outputs:
            if value.name in kept and node.graph is not None and not value.is_graph_output():
                node.graph.outputs.append(value)
    for rule in (rule for name, rule in RULES.items() if name in rules):
        rule(model, nodes)
    drop_unused(model)
    for graph, count in counts.items():
        while len(graph.outputs) > count:
            graph.outputs.pop()
    return None if list(model.graph.all_nodes()) == before else serialised(model)


def _for_each(op_type: str, rewrite: Callable[[Rewriting], None], domain: str = "") -> Rule:
    def rule(model: ir.Model, nodes: Nodes) -> None:
        for node in list(model.graph.all_nodes()):
            if (node.domain, node.op_type) == (domain, op_type):
                rewrite(Rewriting(nodes, node, model.meta[_KEPT]))

    return rule


def _constants(model: ir.Model, nodes: Nodes) -> None:
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    fold_constants(model, nodes)


def _idle_dropout(new: Rewriting) -> None:
    (data, _, training), mode = new.given(3), new.constant(2)
    masks = any(x.uses() or x.is_graph_output() for x in new.node.outputs[1:])
    if not masks and (training is None or (mode is not None and not mode.item())):
        new.finish(new.op("Identity", data))


def _loop_constants(new: Rewriting) -> None:
    """Paddle carries weights round a loop as if they changed. No layer inside would have any."""
    body, (count, going, *given) = new.attributes["body"], new.node.inputs
    fixed = []
    for place, (first, inner) in enumerate(zip(given, body.inputs[2:], strict=True)):
        last = body.outputs[1 + place]
        copy = last.producer()
        source = copy.inputs[0] if copy and copy.op_type == "Identity" else last
        is_constant = first is not None and first.const_value is not None
        if is_constant and source is inner and inner.name not in new.kept:
            fixed.append(place)
    if not fixed:
        return
    for place in reversed(fixed):
        body.outputs.pop(1 + place)
        body.inputs.pop(2 + place).replace_all_uses_with(given[place])
    carried = (value for place, value in enumerate(given) if place not in fixed)
    total = len(new.node.outputs)
    made = iter(new.outputs(new.op("Loop", count, going, *carried, body=body), total - len(fixed)))
    new.finish(*(new.op("Identity", given[i]) if i in fixed else next(made) for i in range(total)))


def _padded_convolution(new: Rewriting) -> None:
    data, *others = new.given(3)
    pad = (
        None if data is None or data.is_graph_output() or len(data.uses()) > 1 else data.producer()
    )
    if not pad or pad.op_type != "Pad" or pad.domain or not (pads := zero_pads(pad)):
        return
    if pads[:2] != ((0, 0), (0, 0)) or min(map(min, pads)) < 0:
        return
    if new.attributes.pop("auto_pad", "NOTSET") in ("NOTSET", "VALID"):
        added = [each[side] for side in range(2) for each in pads[2:]]
        own = new.attributes.pop("pads", [0] * len(added))
        total = list(map(sum, zip(added, own, strict=True)))
        new.finish(new.op("Conv", pad.inputs[0], *others, pads=total, **new.attributes))


RULES: dict[str, Rule] = {
    "constants": _constants,
    "decided branches": decide_branches,
    "dropouts": _for_each("Dropout", _idle_dropout),
    "copies": lambda model, _: IdentityEliminationPass()(model),
    "loop constants": _for_each("Loop", _loop_constants),
    **{name: _for_each(name, rewrite, RUNTIME_DOMAIN) for name, rewrite in FUSED.items()},
    "Einsum": _for_each("Einsum", plain_einsum),
    "Gemm": _for_each("Gemm", plain_gemm),
    "pads": _for_each("Conv", _padded_convolution),
}
