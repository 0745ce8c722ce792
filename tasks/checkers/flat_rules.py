"""What a target asks of a .tflite or .circle model, as far as its file shows it."""

import math
from typing import Any

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.flatbuffer import DTYPES, grid_of, has_scale, text
from calispan.tasks.backends.litert.ones_schemes import FIXED_INT16, FIXED_UINT8
from calispan.tasks.checkers.verdict import Fault
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.targets.target import Target

_ONES_TYPES = {
    "uint8": ({"uint8", "int32"}, FIXED_UINT8),
    "int16": ({"int16", "int64"}, FIXED_INT16),
}


def faults(target: Target, files: ModelFiles) -> list[Fault]:
    tree, found = flatbuffer.parse(files.content, files.model.label), []
    for graph in tree.subgraphs:
        for operator in filter(lambda x: x.outputs, graph.operators):
            op_type = flatbuffer.operator_name(tree, operator)
            touched = [graph.tensors[x] for x in operator.outputs + operator.inputs if x >= 0]
            why = _why(target, op_type, touched)
            if not why and target.name == "one" and not op_type.endswith("QUANTIZE"):
                why = _not_ones(flatbuffer.opcode(tree, operator), touched)
            if why:
                found.append(Fault(text(touched[0].name), op_type, why))
    return found


def _why(target: Target, op_type: str, touched: list[Any]) -> str:
    """The operator's first output comes first."""
    in_float, grid = any(x.type == flatbuffer.Type.FLOAT32 for x in touched), grid_of(touched[0])
    if in_float and not target.has_float:
        return "it runs on floats"
    if in_float and any(map(has_scale, touched)) and not op_type.endswith("QUANTIZE"):
        return "it has integer weights beside floats"
    lacking = grid and any(target.lacks(op_type, x) for x in target.schemes if x.name == grid.dtype)
    return "it has no such kernel" if lacking else ""


def _not_ones(code: int, touched: list[Any]) -> str:
    types = {DTYPES[tensor.type].name for tensor in touched if has_scale(tensor)}
    if not types:
        return ""
    fixed = next((grids for allowed, grids in _ONES_TYPES.values() if types <= allowed), None)
    if fixed is None:
        return f"it has {' and '.join(sorted(types))}, where ONE has only uint8 or only int16"
    grid, wanted = grid_of(touched[0]), fixed.get(code)
    if "int16" in types and any(x.zero_point for x in filter(None, map(grid_of, touched))):
        return "its zero point is not 0"
    if (
        grid
        and wanted
        and (
            grid.zero_point != wanted.zero_point
            or not math.isclose(grid.scale, wanted.scale, rel_tol=1e-6)
        )
    ):
        return f"its scale must be {wanted.scale:.6g}, and its zero point {wanted.zero_point}"
    return ""
