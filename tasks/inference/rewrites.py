"""Check that a rewritten float model gives what the user's own file does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calispan.tasks.backends import read_graph
from calispan.tasks.core.differences import difference
from calispan.tasks.graph.parts import Parts
from calispan.tasks.inference.sampling import as_array
from calispan.tasks.inference.viewer import Viewer
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import CalispanError

# Float arithmetic in another order differs by far less than these, and int8 by more.
SAME_FUNCTION_NOISE, SAME_IN_FLOAT16 = 1e-6, 1e-4
SAMPLES_TO_CHECK = 4
_RANDOM = ("random", "bernoulli", "multinomial")
_FREE_LENGTH = 32

Outputs = Sequence[Sequence[Any]]
"""Samples by outputs."""


def agree(
    wanted: Outputs, found: Outputs, noise: float = SAME_FUNCTION_NOISE, parts: Sequence[Parts] = ()
) -> bool:
    """With the outputs' `parts`, selected rows may change places."""
    selections = [x.selection for x in parts] or [None] * len(wanted[0])
    errors = [list(map(difference, *pair, selections)) for pair in zip(wanted, found, strict=True)]
    return not any(
        any(x.misshapen for x in output)
        or sum(x.noise for x in output) > noise * sum(x.signal for x in output)
        or (not output[0].values and np.mean([x.agreement for x in output]) < 0.9)
        for output in zip(*errors, strict=True)
    )


def check_same(
    original: ModelFiles, wanted: Outputs, found: Outputs, parts: Sequence[Parts] = ()
) -> None:
    if not agree(wanted, found, SAME_IN_FLOAT16, parts):
        operators = read_graph(original).operators
        if not any(op.op_type.lower().startswith(_RANDOM) for op in operators):
            raise CalispanError(
                f"{original.model.label}: its outputs change when it is made ready for quantizing, "
                "as by converting its operator set. Export it with a later one, such as 21."
            )


def check_on_made_up_inputs(original: ModelFiles, rewritten: ModelFiles) -> None:
    """Where there is no data. A model that rejects these inputs cannot be checked."""
    if original.content == rewritten.content:
        return
    random, inputs = np.random.default_rng(0), []
    for spec in original.model.inputs:
        shape = [n or (_FREE_LENGTH if axis else 1) for axis, n in enumerate(spec.shape)]
        values = random.normal(size=shape) if spec.dtype.kind == "f" else np.ones(shape)
        inputs.append(np.asarray(values, spec.dtype))
    found: list[list[Any]] = []
    for loaded in (original, rewritten):
        viewer = Viewer(loaded, ())
        try:
            viewer.run(inputs)
        except (RuntimeError, ValueError):
            if loaded is original:
                return
            found.append([np.zeros(0)] * len(found[0]))
        else:
            found.append(list(map(as_array, viewer.outputs())))
    check_same(original, found[:1], found[1:])
