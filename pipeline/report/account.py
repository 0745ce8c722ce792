"""Account: what a report says about a quantized model, from `quantize` or from `compare`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calispan.tasks.checkers.verdict import Verdict
from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.models.model import Model
from calispan.tasks.support.text_table import Row, number
from calispan.tasks.targets.target import Target

EXACT_DB = 80
"""Anything finer is exact, as far as int8 goes."""
SLOWER = 0.9
"""A speed closer to the float model's is within the noise of timing."""
_WORST_SAMPLES, _CULPRITS = 20, 3


@dataclass(frozen=True, eq=False)
class Account:
    """What takes another run of the models is measured only when it is asked for."""

    model: Model
    quantized_name: str
    dataset: Dataset
    """The samples that were scored."""
    kind_of_sample: str
    given_samples: Sequence[int]
    """All that the job was given."""
    scores: Scores
    size: int
    float_size: int
    measure_speed: Callable[[], float]
    measure_tensors: Callable[[], list[Row]]
    """Gives them as `activations` does."""
    steps: Sequence[Row] | None
    """None if the recipe is not known."""
    exceptions: Sequence[Row]
    shortfalls: Sequence[str] = ()
    size_note: str = ""
    target: Target | None = None
    """None if it is not known."""
    io: str | None = None
    flags: Sequence[str] = ()
    """The others that shaped the model."""
    packing_flags: Sequence[str] = ()
    """Those that ask for its weights in blocks, if it has them so."""
    check: str = ""
    """How it was checked for its target, in sentences."""
    blame: Sequence[Row] | None = None
    """None if no layer was tried with more precision."""
    times: Sequence[Row] = ()
    """The operators that take longest."""

    @cached_property
    def speed(self) -> float:
        return self.measure_speed()

    @cached_property
    def tensors(self) -> list[Row]:
        return self.measure_tensors()

    @property
    def culprits(self) -> list[Row]:
        if self.blame:
            return [
                row for each in self.blame for row in self.tensors if row["name"] == each["name"]
            ]
        rounded = (row for row in self.tensors if row["can_round"] and not row["cut"])
        noisy = (row for row in rounded if row["sqnr_db"] < EXACT_DB)
        return list(noisy)[:_CULPRITS]

    @cached_property
    def worst_samples(self) -> list[Row]:
        decibels, agreement = self.scores.by_sample.T
        places = np.lexsort((agreement, decibels))[:_WORST_SAMPLES]
        samples = [int(self.dataset.samples[place]) for place in places]
        files = (next(self.dataset.source.read([sample])).file for sample in samples)
        return [
            {
                "sample": sample,
                "file": file,
                "sqnr_db": number(decibels[i]),
                "top1": number(agreement[i]),
            }
            for i, sample, file in zip(places, samples, files, strict=True)
        ]


def activations(ranked: Sequence[Row], graph: Graph) -> list[Row]:
    """Without the weights. `can_round` is false where an operator can only pass error on.

    Between a transformer's layers, a norm can seem to add noise just by taking a small mean.
    """
    layers = {op.name for op in graph.operators if graph.layer(op) and op.kind is not Kind.NORM}
    sums = (op for op in graph.operators if op.kind is Kind.ADD and layers.intersection(op.inputs))
    layers |= {op.name for op in sums}  # A bias is often fused with its layer.
    # What a rectifier cuts off seems to be noise, since the range leaves it out.
    cut = {
        x for x, own in graph.readers.items() if own and all(y.kind is Kind.RECTIFIER for y in own)
    }
    return [
        {
            **row,
            "can_round": row["name"] in layers or not graph.has_attention,
            "cut": row["name"] in cut,
        }
        for row in ranked
        if row["name"] not in graph.fixed and not row["op_type"].startswith("Constant")
    ]


def check_row(target: Target, verdict: Verdict) -> Row:
    return {"target": target.name, "how": verdict.how, "by": verdict.by, "summary": str(verdict)}
