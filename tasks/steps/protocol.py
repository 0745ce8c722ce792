"""Step: what one must offer, what it is given, and what it gives back."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from calispan.tasks.core.runs import Channels, Runs
from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import Edits, InputEdit, LayerEdit
from calispan.tasks.graph.layers import Tunable, tunable_layers
from calispan.tasks.schemes.format import Format
from calispan.tasks.schemes.scheme import INT16
from calispan.tasks.statistics.gram import Moments
from calispan.tasks.steps.layer_weights import WeightRules
from calispan.tasks.steps.rescaling import Rescaling
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.targets.target import Target

Value = TypeVar("Value")


@dataclass(eq=False)
class Evidence:
    """What steps work from. None of it depends on which operators are later left in float."""

    graph: Graph
    target: Target
    runs: Runs | None = None
    """The calibration samples' statistics. They may be absent if no step needs any."""
    pinned: Collection[str] = ()
    """The tensors whose range the user has set."""
    _known: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def layers(self) -> dict[str, Tunable]:
        return tunable_layers(self.graph)

    @cached_property
    def rounded(self) -> set[str]:
        return self.target.tuned().rounded_tensors(self.graph)

    @property
    def formats(self) -> tuple[Format, Format]:
        """Of the weights, and of the activations."""
        weights, activations = self.target.scheme
        assert weights
        return weights, activations or INT16  # Floats add as good as no noise.

    def channels(self, name: str, axis: int, statistic: str = "layer_channels") -> Channels | None:
        """A tensor's finite figures, if they were taken along this axis."""
        if name not in self._columns:
            return None
        figures: Channels = self._recorded(statistic).of(self._columns[name])
        rank = len(self.graph.type_of(name).shape or ())
        # Where the rank is unknown, a last axis is recorded as such, since nothing can move it.
        along = figures.axis is not None and (
            figures.axis == axis % rank if rank else axis in (-1, figures.axis)
        )
        return figures if along and np.isfinite(figures[1:]).all() else None

    def moments(self, layer: Tunable) -> Moments | None:
        found: Moments | None = self._recorded("gram").of(
            self._columns.get(layer.source), layer.patches
        )
        return found

    def once(self, key: Hashable, work: Callable[[], Value]) -> Value:
        """The result of `work`, which is remembered under that key."""
        if key not in self._known:
            self._known[key] = work()
        found: Value = self._known[key]
        return found

    def _recorded(self, statistic: str) -> Any:
        assert self.runs
        return self.runs.statistics[statistic]

    @cached_property
    def _columns(self) -> dict[str, int]:
        assert self.runs
        return {tensor.name: column for column, tensor in enumerate(self.runs.tensors)}


@dataclass(frozen=True, eq=False)
class Changes:
    """What the steps so far do to the model."""

    inputs: Mapping[str, InputEdit] = field(default_factory=dict)
    rescalings: Mapping[str, Rescaling] = field(default_factory=dict)
    """By layer. They undo `inputs` and `rescaled`, so the float model keeps its function."""
    rescaled: frozenset[str] = frozenset()
    weights: WeightRules = field(default_factory=WeightRules)

    def with_rules(self, **rules: Any) -> "Changes":
        return replace(self, weights=self.weights._replace(**rules))

    def float_edits(self, evidence: Evidence) -> Edits:
        layers = {}
        for name, rescaling in self.rescalings.items():
            layer = evidence.layers[name]
            moved = rescaling.shift is not None or (
                rescaling.outputs is not None and layer.bias.any()
            )
            work = partial(rescaling.bias, layer, evidence.graph)
            bias = evidence.once(("bias", name, rescaling.key), work) if moved else None
            layers[name] = LayerEdit(rescaling, bias)
        return Edits(layers=layers, inputs=self.inputs, rescaled=self.rescaled)


class Step(Protocol):
    """A module with these members."""

    NAME: str
    """As recipes and reports have it."""
    NEEDS: tuple[str, ...]
    """The statistics that it reads."""
    KEEPS_FUNCTION: bool
    """Whether it changes the float model, which must then be checked to give the same."""

    def propose(self, evidence: Evidence, recipe: Recipe) -> Recipe | None:
        """The recipe with this step in it, or None if that would change nothing."""

    def apply(self, evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
        """Add its own changes to those of the steps before it."""


def for_any_layer(evidence: Evidence, recipe: Recipe, *names: str) -> Recipe | None:
    """The proposal of a step that works on the weights of every integer layer."""
    return None if recipe.integer.isdisjoint(evidence.layers) else recipe.with_steps(*names)
