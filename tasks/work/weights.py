"""The task that rounds some layers' weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calispan.tasks.backends import read_graph
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.model import Model
from calispan.tasks.schemes.format import Format, QuantizedWeight
from calispan.tasks.statistics.gram import Moments
from calispan.tasks.steps.layer_weights import WeightRules, round_layer
from calispan.tasks.steps.rescaling import Rescaling, Vector
from calispan.tasks.support.mapped import LARGE_BYTES, Mapped
from calispan.tasks.support.stopping import check_not_stopped

Rounded = tuple[QuantizedWeight, Vector]
"""With what to add to the bias."""


class ToRound(NamedTuple):
    weights: str
    moments: Moments
    rescaling: Rescaling
    to: Format


def round_chunk(
    model: Model,
    rules: WeightRules,
    bench: Workbench,
    _: range,
    chunk: Sequence[ToRound],
) -> list[Rounded]:
    found = []
    with bench.borrowed("graph", lambda: read_graph(bench.loaded(model))) as graph:
        for name, moments, rescaling, to in chunk:
            check_not_stopped()
            weight, correction = round_layer(graph.constants[name], moments, rescaling, rules, to)
            found.append((set_aside(weight, model), correction))
    return found


def set_aside(weight: QuantizedWeight, model: Model) -> QuantizedWeight:
    """Large integers go to the model's scratch folder, if it has one."""
    if model.scratch and (integers := np.asarray(weight.integers)).nbytes >= LARGE_BYTES:
        return replace(weight, integers=Mapped.saved(integers, model.scratch))
    return weight
