"""Scores: how close a quantized model comes to its float model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.graph import Graph
from calispan.tasks.core.model import Model
from calispan.tasks.core.text_table import Row


@dataclass(frozen=True)
class Scores:
    """Over all outputs, and for each. None marks a measure that does not apply."""

    sqnr_db: float | None
    """From the mean of the outputs' noise-to-signal ratios, so that none hides another."""
    cosine: float | None
    top1: float | None
    outputs: tuple[Row, ...]

    @property
    def merit(self) -> tuple[float, float]:
        """Higher is better. Agreement decides where no output is a float."""
        return self.sqnr_db or 0, self.top1 or 0

    def __str__(self) -> str:
        forms = {"SQNR {:.1f} dB": self.sqnr_db, "cosine {:.4f}": self.cosine}
        forms["top-1 agreement {:.1%}"] = self.top1
        return (
            ", ".join(form.format(x) for form, x in forms.items() if x is not None) or "no signal"
        )

    def row(self) -> Row:
        return {"sqnr_db": self.sqnr_db, "cosine": self.cosine, "top1": self.top1}


def score(errors: NDArray[np.float64], names: Sequence[str]) -> Scores:
    """`errors` is samples by outputs by `Difference`."""
    ratios = _noise_ratios(errors)
    outputs: tuple[Row, ...] = tuple(
        {
            "output": name,
            "sqnr_db": _decibels(ratios[i]),
            "cosine": _mean(errors[:, i, 2]),
            "top1": _mean(errors[:, i, 3]),
        }
        for i, name in enumerate(names)
    )
    cosine, top1 = (
        min((row[key] for row in outputs if row[key] is not None), default=None)
        for key in ("cosine", "top1")
    )
    return Scores(_decibels(_mean(ratios)), cosine, top1, outputs)


def rank_tensors(errors: NDArray[np.float64], model: Model, graph: Graph) -> list[Row]:
    """Matched tensors, by how much noise each adds to what its operator was given.

    Ranking by SQNR alone would put the culprit behind every tensor that follows it.
    """
    ratios = dict(zip((t.name for t in model.tensors), _noise_ratios(errors), strict=True))
    ratios = {name: ratio for name, ratio in ratios.items() if not np.isnan(ratio)}
    given: dict[str, float] = {}
    for node in graph.operators:
        worst = max((ratios.get(name, given.get(name, 0)) for name in node.inputs), default=0)
        given |= dict.fromkeys(node.outputs, worst)
    matched = [tensor for tensor in model.tensors if tensor.name in ratios]
    with np.errstate(invalid="ignore"):
        matched.sort(key=lambda t: np.nan_to_num(given.get(t.name, 0) - ratios[t.name]))
    return [
        {
            **tensor.row(),
            "sqnr_db": _decibels(ratios[tensor.name]),
            "inputs_sqnr_db": _decibels(given.get(tensor.name) or None),
        }
        for tensor in matched
    ]


def _noise_ratios(errors: NDArray[np.float64]) -> NDArray[np.float64]:
    signal, noise = errors[..., :2].sum(axis=0).T
    return np.asarray(noise / np.where(signal > 0, signal, np.nan))


def _mean(values: NDArray[np.float64]) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def _decibels(ratio: float | None) -> float | None:
    with np.errstate(divide="ignore"):
        return None if ratio is None or np.isnan(ratio) else float(-10 * np.log10(ratio))
