"""Quantization: what `quantize` made, and how good it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.graph import Graph
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.text_table import Row, html_table, text_table
from calispan.tasks.passes.precisions import NO_INTEGER_FORM, NO_SIGNAL


@dataclass(frozen=True, repr=False)
class Quantization:
    """What `quantize` chose, and the scores of every candidate that ran, best first."""

    ranges: Ranges
    candidates: Mapping[str, Scores]
    scored_samples: tuple[int, ...]
    held_out: bool
    size: int
    """The file's, in bytes."""
    float_size: int
    integer_weights: float | None
    """The share of weights that are stored as integers, or None if the model has none."""
    integer_multiply_adds: float | None
    io: list[Row]
    """Each integer input and output, with its scale and zero point."""
    exceptions: list[Row]
    """The operators that have more precision than the rest, and why."""

    @property
    def method(self) -> str:
        return self.ranges.method

    @property
    def scores(self) -> Scores:
        return self.candidates[self.method]

    def rows(self) -> list[Row]:
        return [{"method": name, **scores.row()} for name, scores in self.candidates.items()]

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, as `quantize --json` prints it."""
        plain = ("held_out", "size", "float_size", "integer_weights", "integer_multiply_adds")
        return {
            "method": self.method,
            **self.scores.to_dict(),
            **{name: getattr(self, name) for name in (*plain, "io", "exceptions")},
            "candidates": self.rows(),
            "scored_samples": list(self.scored_samples),
        }

    def __repr__(self) -> str:
        return f"<Quantization by {self.method}: {self.scores}>"

    def __str__(self) -> str:
        return text_table(self.rows())

    def _repr_html_(self) -> str:
        return html_table(repr(self)[1:-1], self.rows())


def io_rows(graph: Graph, recipe: Recipe, built: Built) -> list[Row]:
    return [
        {"side": side, "name": name, **built.grids[name]._asdict()}
        for side, names in (("input", graph.inputs), ("output", graph.outputs))
        for name in names
        if name in recipe.ends and recipe.ends[name].dtype != "float32"
    ]


def exception_rows(graph: Graph, recipe: Recipe, passed_over: str) -> list[Row]:
    """Operators that only move values, and were never to be quantized, would be clutter."""
    return [
        {"name": name, "op_type": graph.makers[name].op_type, "precision": dtype, "why": why}
        for name, (dtype, why) in recipe.operators.items()
        if dtype != recipe.dtype
        and why != NO_SIGNAL
        and (graph.makers[name].computes or why not in (NO_INTEGER_FORM, passed_over))
    ]
