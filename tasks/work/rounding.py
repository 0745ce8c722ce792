"""The task that rounds some layers' weights."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from calispan.tasks.backends import read_graph
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.graph.layers import as_matrix
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.model import Model
from calispan.tasks.passes.rescaling import Rescaling
from calispan.tasks.passes.rounding import Rounding, round_layer
from calispan.tasks.statistics.gram import Moments
from calispan.tasks.support.stopping import check_not_stopped


class ToRound(NamedTuple):
    weights: str
    moments: Moments
    rescaling: Rescaling


def round_chunk(
    model: Model,
    bits: int,
    compensate: bool,
    unsigned: bool,
    bench: Workbench,
    rows: range,
    chunk: Sequence[ToRound],
) -> Arrays:
    part: dict[str, Any] = {}
    with bench.borrowed("graph", lambda: read_graph(bench.loaded(model))) as graph:
        for row, (name, moments, rescaling) in zip(rows, chunk, strict=True):
            check_not_stopped()
            matrix = as_matrix(graph.constants[name], rescaling.axes)
            found = round_layer(matrix, moments, rescaling, bits, compensate, unsigned)
            part |= {f"{row}/{field}": values for field, values in found._asdict().items()}
    return part


def roundings(count: int, parts: Iterable[Arrays]) -> list[Rounding]:
    whole = {name: values for part in parts for name, values in part.items()}
    return [
        Rounding(*(whole[f"{row}/{field}"] for field in Rounding._fields)) for row in range(count)
    ]
