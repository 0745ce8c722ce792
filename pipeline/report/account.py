"""Account: what a report says about a quantized model, from `quantize` or from `compare`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.models.model import Model
from calispan.tasks.schemes import DEFAULT_DTYPE
from calispan.tasks.support.text_table import Row, number
from calispan.tasks.targets.recipe import Recipe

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
    target_flags: Sequence[str] = ()
    """Those that fit the model to its hardware, which another try must keep."""
    can_be_finer: bool = True
    """Whether its hardware has more precision to give to a layer."""

    @cached_property
    def speed(self) -> float:
        return self.measure_speed()

    @cached_property
    def tensors(self) -> list[Row]:
        return self.measure_tensors()

    @property
    def culprits(self) -> list[Row]:
        noisy = (row for row in self.tensors if row["can_round"] and row["sqnr_db"] < EXACT_DB)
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
    return [
        {**row, "can_round": row["name"] in layers or not graph.has_attention}
        for row in ranked
        if row["name"] not in graph.fixed and not row["op_type"].startswith("Constant")
    ]


def target_flags(recipe: Recipe, io: str | None = None) -> list[str]:
    name, only = recipe.target.scheme.name, ["--integer-only"] * (not recipe.target.allows_float)
    return [*["--dtype", name] * (name != DEFAULT_DTYPE), *only, *(["--io", io] if io else [])]
