"""Target: what one kind of hardware runs well. Searches and writers both read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.graph.layers import tunable_layers
from calispan.tasks.schemes.scheme import DYNAMIC_INT8, FLOAT, WEIGHTS_8, Scheme
from calispan.tasks.targets.placement import Prices, cheapest, is_layer, layers_and_carriers


class Form(StrEnum):
    """How the graph is written."""

    PLAIN = "plain"
    """As the format's own quantizer would write it."""
    TUNED = "tuned"
    """With the operators that the target's runtime is fastest or most exact with."""


@dataclass(frozen=True)
class Target:
    name: str
    format: str
    schemes: tuple[Scheme, ...]
    """Those that a model can have. The first that fits a request counts."""
    integer_io: bool = False
    """Whether the model's inputs and outputs become integers too."""
    has_float: bool = True
    has_hybrids: bool = False
    """Whether a layer with integer weights can take and give floats."""
    lacking: Mapping[str, str] = field(default_factory=dict)
    """For a scheme's name, or "" for all, the types of operator that have no kernel in it."""
    rewritten: str = ""
    """The types that are written in an equal form, besides those that it lacks."""
    fast: str = ""
    """If not all, the types of operator that are fast with integers."""
    prices: Prices | None = None
    """If it has them, they decide which operators are integer ones."""
    dynamic_products: bool = False
    """Whether a transformer's products are faster dynamic. Their kernel then has the rounding of
    the input inside it, and needs no other operator at either boundary."""
    is_here: bool = False
    """Whether it is a processor like this machine's, so that a speed measured here tells."""
    fixed_shapes: bool = False
    rounds_inputs_only: bool = False
    """Whether only a layer's input and weights are rounded. The compiler fuses the rest itself."""
    plain_kernels: bool = False
    """Whether models are scored without this processor's kernels, which round or overflow."""
    layer_cost: float = 0.005
    """What it costs to give any layer more precision, as a share of all multiply-adds."""
    io_cost: float = 1.0
    """The same for making an input or an output a float one."""

    # A request or a recipe sets these.
    scheme: Scheme = FLOAT
    """That of every operator which has none of its own."""
    integer_only: bool = False
    form: Form = Form.PLAIN

    @property
    def allows_float(self) -> bool:
        return self.has_float and not self.integer_only

    @property
    def float_ban(self) -> str:
        """The flag that allows no float."""
        return "--integer-only" if self.has_float else f"--target {self.name}"

    @property
    def wide(self) -> Scheme:
        """The scheme of an operator that needs finer activations, if there is one."""
        own = (x for x in (self.scheme, *self.schemes) if x.weights == self.scheme.weights)
        return next((x for x in own if x.bits == 16 and not self.scheme.is_hybrid), self.scheme)

    @property
    def fallbacks(self) -> list[Scheme]:
        """What an operator can be raised to, best first."""
        return [FLOAT] * self.allows_float + [self.wide] * (self.wide != self.scheme)

    @property
    def hybrids(self) -> list[Scheme]:
        """What a layer can have that is cheaper than floats, cheapest first."""
        # With no integer kernel to overflow, stored weights can use all of their bits.
        found = [Scheme(self.scheme.weights, DYNAMIC_INT8), Scheme(WEIGHTS_8)]
        return found if self.has_hybrids and self.allows_float else []

    @property
    def floats_between_layers(self) -> bool:
        """Whether a product's kernel gives floats, which spares one rounding at no cost."""
        return self.form is Form.TUNED and self.allows_float and self.format == "onnx"

    def tuned(self) -> "Target":
        return replace(self, form=Form.TUNED)

    def lacks(self, op_type: str, scheme: Scheme) -> bool:
        return any(op_type in self.lacking.get(key, "").split() for key in ("", scheme.name))

    def rewrites(self, op_type: str) -> bool:
        return op_type in self.rewritten.split() or self.lacks(op_type, self.scheme)

    def avoids(self, op_type: str) -> bool:
        """Whether such an operator is missing or slow with integers."""
        is_slow = bool(self.fast) and op_type not in self.fast.split()
        return is_slow or self.lacks(op_type, self.scheme)

    def placed(self, graph: Graph) -> set[str] | None:
        """The only operators that can have its scheme, in any form of the graph. None is all."""
        if self.scheme.is_hybrid or (self.rounds_inputs_only and self.allows_float):
            return {operator.name for operator in graph.operators if is_layer(graph, operator)}
        if not self.prices or not self.allows_float:
            return None
        # A transformer's residual sums and norms lose too much in int8.
        sound = layers_and_carriers(graph) if graph.has_attention else graph.makers
        return cheapest(
            graph, self.prices, lambda x: x.name in sound and not self.avoids(x.op_type)
        )

    def selected(self, graph: Graph) -> set[str]:
        """The operators that gain from being integer ones."""
        if (placed := self.placed(graph)) is not None:
            return placed
        if not self.allows_float or (self.integer_io and not graph.has_attention):
            return {operator.name for operator in graph.operators}
        return layers_and_carriers(graph)

    def faster_hybrids(self, graph: Graph, static: set[str]) -> dict[str, Scheme]:
        """Those of a transformer's `static` layers that are better off taking floats."""
        if not (self.dynamic_products and self.allows_float and graph.has_attention):
            return {}
        (dynamic, stored), layers = self.hybrids, tunable_layers(graph).values()
        # A convolution that gives floats runs in float, so rounding its input would only lose.
        return {
            layer.name: dynamic if layer.operator.kind is Kind.PRODUCT else stored
            for layer in layers
            if layer.name in static and self.gives_floats(graph, layer.operator, static)
        }

    def gives_floats(self, graph: Graph, operator: Operator, integer: set[str]) -> bool:
        """Whether one of the `integer` operators leaves its result unrounded."""
        if self.scheme.is_hybrid or self.rounds_inputs_only:
            return True
        if not self.floats_between_layers or not graph.layer(operator):
            return False
        if operator.kind is Kind.CONVOLUTION and graph.has_attention:
            # It only embeds a transformer's input, and is too small for its kernel to matter.
            return integer.isdisjoint(reader.name for reader in graph.readers[operator.name])
        return operator.kind in (Kind.PRODUCT, Kind.LOOKUP)

    def rounded_tensors(self, graph: Graph) -> set[str]:
        """Those that are integers as soon as they are made, if the selected operators are."""
        selected = self.selected(graph)
        makers = (x for x in graph.operators if x.name in selected)
        made = {y for x in makers if not self.gives_floats(graph, x, selected) for y in x.outputs}
        everything = all(operator.name in selected for operator in graph.operators)
        at_once = everything and (self.integer_io or not self.allows_float)
        return made.union(graph.sources if at_once else ())
