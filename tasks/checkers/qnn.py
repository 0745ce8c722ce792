"""Qualcomm's compiler for its NPU, through ONNX Runtime: nothing may be left on the CPU."""

from calispan.tasks.backends import read_graph
from calispan.tasks.checkers import programs
from calispan.tasks.checkers.apart import call_apart
from calispan.tasks.checkers.onnx_rules import ROUNDING, named_in, on_disk
from calispan.tasks.checkers.verdict import COMPILED, Fault, Verdict
from calispan.tasks.models.files import ModelFiles

_NAME = "Qualcomm's compiler"


def check(files: ModelFiles, samples: object) -> Verdict:
    with on_disk(files) as path:
        (ran,) = call_apart(programs.qnn, [(str(path),)])
    if ran.result is None:
        return Verdict(COMPILED, _NAME, named_in(ran, files))
    # The runtime renames tensors as it optimises, but keeps a node's own name.
    names = {op.alias: op.name for op in read_graph(files).operators if op.alias}
    left = [
        Fault(names.get(alias, output), op_type, "it is left on the CPU")
        for op_type, alias, output in ran.result
    ]
    return Verdict(COMPILED, _NAME, [x for x in left if x.op_type not in ROUNDING] or left)
