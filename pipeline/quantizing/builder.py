"""Builder: turn recipes into models, and never do the same work twice."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job, joined_lists
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.backends import derived, writer_for
from calispan.tasks.graph import Kind
from calispan.tasks.graph.edits import Edits, LayerEdit
from calispan.tasks.graph.layers import twins
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.format import QuantizedWeight
from calispan.tasks.schemes.scheme import FLOAT, WEIGHTS_8
from calispan.tasks.steps import changes_for
from calispan.tasks.steps.protocol import Changes, Evidence
from calispan.tasks.steps.rescaling import Rescaling
from calispan.tasks.support.memory import release_memory
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.work.build import Built, build_chunk
from calispan.tasks.work.weights import Rounded, ToRound, round_chunk, set_aside

SMALL_MODEL_BYTES = 16 * 2**20
# A round holds all of its models, and a session of each, at once.
_ROUND_BYTES, _MOST_IN_A_ROUND = 320 * 2**20, 64
_PROCESSES_FROM_OPERATORS = 1500  # In all of a round's models. Fewer do not repay the start-up.


@dataclass(eq=False)
class Builder:
    prepared: ModelFiles
    """The float model that the others are built from."""
    evidence: Evidence
    where: Scheduler
    progress: bool = False
    _built: dict[str, Built | str] = field(default_factory=dict)
    """The latest models, by their recipes' keys."""
    _rounded: dict[object, Rounded] = field(default_factory=dict)

    @cached_property
    def is_small(self) -> bool:
        return self.prepared.size <= SMALL_MODEL_BYTES

    @cached_property
    def round_size(self) -> int:
        """How many models may be built and run at once."""
        return max(1, min(_MOST_IN_A_ROUND, _ROUND_BYTES // self.prepared.size))

    def build(self, recipes: Sequence[Recipe]) -> list[Built | str]:
        """At most a round of models, or why there are none. Older ones may be deleted."""
        wanted, model = {recipe.key: recipe for recipe in recipes}, self.prepared.model
        new = {key: recipe for key, recipe in wanted.items() if key not in self._built}
        others = [key for key in self._built if key not in wanted]
        for key in others[: max(0, len(others) + len(new) - self.round_size - 1)]:
            if isinstance(old := self._built.pop(key), Built):
                old.files.discard(self.prepared)
        if new:
            long = len(new) * model.operators >= _PROCESSES_FROM_OPERATORS
            job = Job(
                name="quantize",
                activity="Building",
                rows=[(recipe, self.edits(recipe)) for recipe in new.values()],
                chunk_size=1,
                work=partial(build_chunk, model),
                merge=None,
                finish=joined_lists,
                models=[self.prepared],
                needs_processes=long and writer_for(model.format).HOLDS_THE_GIL,
            )
            self._built |= zip(new, execute(job, self.where), strict=True)
            self.tidy()
        return [self._built[recipe.key] for recipe in recipes]

    def float_edits(self, recipe: Recipe) -> Edits:
        """Those that keep the model's function."""
        return changes_for(recipe, self.evidence).float_edits(self.evidence)

    def tuned_float(self, recipe: Recipe) -> ModelFiles:
        """The float model after those edits."""
        edits, model = self.float_edits(recipe), self.prepared.model
        if not edits.layers:
            return self.prepared
        return derived(model, writer_for(model.format).edit(self.prepared, edits))

    def edits(self, recipe: Recipe) -> Edits:
        changes = changes_for(recipe, self.evidence)
        edits = changes.float_edits(self.evidence)
        if recipe.target.floats_between_layers:
            edits = replace(edits, tables=self._tables)
        if not any(changes.weights):
            return edits
        layers = dict(edits.layers)
        for name, (weight, correction) in self._rounded_layers(recipe, changes).items():
            own, twin = layers.get(name, LayerEdit()), self._twins.get(name)
            bias = self.evidence.layers[name].bias if own.bias is None else own.bias
            layers[name] = LayerEdit(own.weights, bias + correction, weight)
            fitted = changes.weights.rounding or changes.weights.scaling
            if fitted and twin and twin in layers and not {name, twin} & edits.layers.keys():
                # Rounded for its own inputs, it would need its own copy of the weights.
                layers[name] = LayerEdit(quantized=layers[twin].quantized)
        return replace(edits, layers=layers)

    def tidy(self) -> None:
        """Only a model whose weights are in memory leaves much behind."""
        if self._weights_fill_memory:
            release_memory()

    @property
    def _weights_fill_memory(self) -> bool:
        return len(self.prepared.content) > SMALL_MODEL_BYTES

    @cached_property
    def _twins(self) -> dict[str, str]:
        return twins(self.evidence.graph, self.evidence.layers)

    @cached_property
    def _tables(self) -> dict[str, QuantizedWeight]:
        """They are the same in every recipe, and can be most of a model's weights."""
        graph, found = self.evidence.graph, {}
        for operator in graph.operators:
            if operator.kind is Kind.LOOKUP and graph.layer(operator):
                name = operator.inputs[0]
                if name in graph.constants and graph.type_of(name).dtype == FLOAT.name:
                    table = WEIGHTS_8.round_weights(graph.constants[name], operator.axis)
                    found[operator.name] = set_aside(table, self.prepared.model)
        return found

    def _rounded_layers(self, recipe: Recipe, changes: Changes) -> dict[str, Rounded]:
        evidence, keys, rows = self.evidence, {}, {}
        for name, layer in evidence.layers.items():
            if name in recipe.integer and (moments := evidence.moments(layer)):
                rescaling = changes.rescalings.get(name, Rescaling(layer.axes))
                to = recipe.scheme(name).weights or evidence.formats[0]
                keys[name] = key = name, rescaling.key, changes.weights, to
                if key not in self._rounded:
                    rows[key] = ToRound(layer.weights_name, moments, rescaling, to)
        if rows:
            if self._weights_fill_memory:  # They are in memory too.
                self._rounded = {x: self._rounded[x] for x in keys.values() if x not in rows}
            job = Job(
                name="round",
                activity="Rounding",
                rows=list(rows.values()),
                chunk_size=1,
                work=partial(round_chunk, self.prepared.model, changes.weights),
                merge=None,
                finish=joined_lists,
                models=[self.prepared],
                unit="layers",
            )
            self._rounded |= zip(rows, execute(job, self.where, self.progress), strict=True)
        return {name: self._rounded[key] for name, key in keys.items()}
