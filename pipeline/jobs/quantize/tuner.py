"""Tuner: work out the edits that a recipe's steps stand for, from the recorded statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.backends import backend_for
from calispan.tasks.core.recipe import (
    BIAS_CORRECTION,
    EQUALISING,
    FLOAT,
    ROTATION,
    ROUNDING,
    SMOOTHING,
    Recipe,
)
from calispan.tasks.core.runs import Channels, Runs
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.edits import Edits, LayerEdit
from calispan.tasks.graph.layers import Tunable, tunable_layers, twins
from calispan.tasks.models.model import Loaded
from calispan.tasks.passes.equalising import Equalising, equalising
from calispan.tasks.passes.rescaling import Rescaling
from calispan.tasks.passes.rotating import rotations
from calispan.tasks.passes.rounding import OnGrid, Rounding
from calispan.tasks.passes.selection import worth_quantizing
from calispan.tasks.passes.smoothing import Smoothing, smoothings
from calispan.tasks.work.rounding import ToRound, round_chunk, roundings

STATISTICS = ("per_channel", "rotated_channels", "gram")


@dataclass(eq=False)
class Tuner:
    """Steps depend on the graph and the data, not on which operators repair later raises."""

    prepared: Loaded
    graph: Graph
    runs: Runs | None
    """None will do for recipes with no step beyond selection."""
    integer_only: bool
    bits: int
    where: Scheduler
    progress: bool = False
    _equalisings: dict[str, Equalising] = field(default_factory=dict)
    _rounded: tuple[object, dict[str, Rounding]] = field(default_factory=lambda: (None, {}))

    @cached_property
    def selected(self) -> set[str]:
        """A format with integer ends is for integer hardware, so all is quantized if it can be."""
        all_integer = (
            backend_for(self.prepared.model.format).INTEGER_ENDS and not self.graph.has_attention
        )
        if self.integer_only or all_integer:
            return {operator.name for operator in self.graph.operators}
        return worth_quantizing(self.graph)

    def with_step(self, recipe: Recipe, step: str, pinned: Mapping[str, Any]) -> Recipe | None:
        """None if the step would change nothing. The `pinned` tensors keep their own range."""
        stepped = replace(recipe, steps={**recipe.steps, step: None})
        if step in (SMOOTHING, ROTATION):
            wanted = (
                (name, found)
                for name, found in self._offered(step).items()
                if name not in pinned
                and any(recipe.precision(x) != FLOAT for x in found.edit.readers)
            )
            added = {name + found.edit.suffix: found.ends for name, found in wanted}
            # A shift takes the input's mean far from zero, where rounded weights move it most.
            steps = {BIAS_CORRECTION: None, **stepped.steps}
            return (
                replace(recipe, steps=steps, ranges={**recipe.ranges, **added}) if added else None
            )
        if step == EQUALISING:
            return stepped if self._equalising(stepped).tensors else None
        return stepped if any(recipe.precision(name) != FLOAT for name in self._layers) else None

    def float_edits(self, recipe: Recipe) -> Edits:
        """Those that keep the model's function."""
        layers = {}
        for name, rescaling in self._rescalings(recipe).items():
            layer = self._layers[name]
            moved = rescaling.shift is not None or (
                rescaling.outputs is not None and layer.bias.any()
            )
            layers[name] = LayerEdit(
                rescaling, rescaling.bias(layer, layer.matrix(self.graph)) if moved else None
            )
        inputs = {name: found.edit for name, found in self._smoothed(recipe).items()}
        return Edits(layers=layers, inputs=inputs, rescaled=self._equalising(recipe).tensors)

    def edits(self, recipe: Recipe) -> Edits:
        edits = self.float_edits(recipe)
        if not {BIAS_CORRECTION, ROUNDING} & recipe.steps.keys():
            return edits
        layers = dict(edits.layers)
        for name, found in self._roundings(recipe).items():
            if recipe.precision(name) != FLOAT:
                layer, (weights, bias) = self._layers[name], layers.get(name, LayerEdit())
                twin = self._twins.get(name)
                if twin and found.steps.size and not {name, twin} & edits.layers.keys():
                    # Rounded for its own inputs, it would need its own copy of the weights.
                    layers[name] = LayerEdit(layers.get(twin, LayerEdit()).weights)
                    continue
                bias = layer.bias if bias is None else bias
                if found.steps.size:
                    weights = OnGrid(layer.axes, found.steps, found.scales)
                layers[name] = LayerEdit(weights, bias + found.correction)
        return replace(edits, layers=layers)

    @cached_property
    def _layers(self) -> dict[str, Tunable]:
        return tunable_layers(self.graph)

    @cached_property
    def _twins(self) -> dict[str, str]:
        return twins(self.graph, self._layers)

    @cached_property
    def _integer(self) -> set[str]:
        """The tensors that are rounded as they are made. Selection has products give floats."""
        everything = len(self.selected) == len({operator.name for operator in self.graph.operators})
        rounds_all = self.integer_only or backend_for(self.prepared.model.format).INTEGER_ENDS
        makers = (op for op in self.graph.operators if op.name in self.selected)
        made = (
            x
            for op in makers
            if rounds_all or op.kind not in (Kind.PRODUCT, Kind.LOOKUP)
            for x in op.outputs
        )
        return {*made, *(self.graph.sources if rounds_all and everything else ())}

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {tensor.name: column for column, tensor in enumerate(self.prepared.model.tensors)}

    def _channels(self, name: str, axis: int, statistic: str = "per_channel") -> Channels | None:
        assert self.runs
        if name not in self._columns:
            return None
        recorded: Any = self.runs.statistics[statistic]
        figures: Channels = recorded.of(self._columns[name])
        rank = len(self.graph.type_of(name).shape or ())
        # Where the rank is unknown, a last axis is recorded as such, since nothing can move it.
        along = figures.axis is not None and (
            figures.axis == axis % rank if rank else axis in (-1, figures.axis)
        )
        return figures if along and np.isfinite(figures[1:]).all() else None

    @cached_property
    def _smoothings(self) -> dict[str, Smoothing]:
        return smoothings(self.graph, self._layers, self._integer, self._channels, self.bits)

    @cached_property
    def _rotations(self) -> dict[str, Smoothing]:
        channels = partial(self._channels, statistic="rotated_channels")
        return rotations(self.graph, self._layers, self._smoothings, channels, self.bits)

    def _offered(self, step: str) -> dict[str, Smoothing]:
        if step == ROTATION:
            return self._rotations
        return {name: each for name, each in self._smoothings.items() if each.pays}

    def _smoothed(self, recipe: Recipe) -> dict[str, Smoothing]:
        """A rotation brings a smoothing of its own, and so replaces the plain one."""
        return {
            name: each
            for step in (SMOOTHING, ROTATION)
            if step in recipe.steps
            for name, each in self._offered(step).items()
            if name + each.edit.suffix in recipe.ranges
        }

    def _equalising(self, recipe: Recipe) -> Equalising:
        if EQUALISING not in recipe.steps:
            return Equalising({}, frozenset())
        key = repr(sorted(recipe.ranges.items()))
        if key not in self._equalisings:
            found = equalising(
                self.graph, self._layers, self._integer, self._channels, recipe.ranges, self.bits
            )
            self._equalisings[key] = found
        return self._equalisings[key]

    def _rescalings(self, recipe: Recipe) -> dict[str, Rescaling]:
        found = dict(self._equalising(recipe).rescalings)
        for smoothing in self._smoothed(recipe).values():
            for name, own in smoothing.rescalings.items():
                found[name] = replace(own, outputs=found[name].outputs if name in found else None)
        return found

    def _roundings(self, recipe: Recipe) -> dict[str, Rounding]:
        """Only the last are kept, since they are a quarter of the model's size."""
        equalised, compensate = self._equalising(recipe), ROUNDING in recipe.steps
        smoothed = [name + each.edit.suffix for name, each in self._smoothed(recipe).items()]
        key = smoothed, id(equalised) if equalised.tensors else None, compensate
        if self._rounded[0] != key:
            self._rounded = None, {}
            self._rounded = (
                key,
                self._round(self._rescalings(recipe), compensate, recipe.dtype == "uint8"),
            )
        return self._rounded[1]

    def _round(
        self, rescalings: Mapping[str, Rescaling], compensate: bool, unsigned: bool
    ) -> dict[str, Rounding]:
        assert self.runs
        gram: Any = self.runs.statistics["gram"]
        rows = {
            name: ToRound(layer.weights_name, moments, rescalings.get(name, Rescaling(layer.axes)))
            for name, layer in self._layers.items()
            if (moments := gram.of(self._columns.get(layer.source), layer.patches))
        }
        if not rows:
            return {}
        job = Job(
            name="round",
            activity="Quantizing",
            rows=list(rows.values()),
            chunk_size=1,
            work=partial(round_chunk, self.prepared.model, self.bits, compensate, unsigned),
            merge=None,
            finish=partial(roundings, len(rows)),
            models=[self.prepared],
            unit="layers",
        )
        return dict(zip(rows, execute(job, self.where, self.progress), strict=True))
