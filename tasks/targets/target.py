"""Target: what one kind of hardware runs well. Searches and writers both read it."""

from dataclasses import dataclass, replace
from enum import StrEnum

from calispan.tasks.graph import MOVING, Graph, Kind, Operator
from calispan.tasks.schemes.scheme import DYNAMIC_INT8, FLOAT, INT16, Scheme

_LAYERS = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.LOOKUP)
_CARRYING = MOVING | {
    *(Kind.ADD, Kind.MULTIPLY, Kind.RECTIFIER, Kind.SLOPED, Kind.SIGMOID, Kind.POOL, Kind.PAD)
}


class Form(StrEnum):
    """How the graph is written."""

    PLAIN = "plain"
    """As the format's own quantizer would write it."""
    TUNED = "tuned"
    """With the operators that the target's runtime is fastest or most exact with."""


@dataclass(frozen=True)
class Target:
    name: str
    schemes: dict[str, tuple[Scheme, ...]]
    """For each model format, those that a model can have. The first that fits a request counts."""
    scheme: Scheme
    """That of every operator which has none of its own."""
    integer_tensors: bool
    """Whether every tensor is best an integer one, the model's inputs and outputs too."""
    allows_float: bool = True
    has_hybrids: bool = True
    """Whether a layer with integer weights can take and give floats."""
    form: Form = Form.PLAIN
    layer_cost: float = 0.005
    """What it costs to give any layer more precision, as a share of all multiply-adds."""
    io_cost: float = 1.0
    """The same for making an input or an output a float one."""

    @property
    def wide(self) -> Scheme:
        """The scheme of an operator that needs finer activations."""
        return Scheme(self.scheme.weights, INT16)

    @property
    def fallbacks(self) -> list[Scheme]:
        """What an operator can be raised to, best first. No kernel goes from uint8 to int16."""
        can_widen = self.scheme != self.wide and self.scheme.name != "uint8"
        return [FLOAT] * self.allows_float + [self.wide] * can_widen

    @property
    def hybrids(self) -> list[Scheme]:
        """What a layer can have that is cheaper than floats, cheapest first."""
        kinds = (DYNAMIC_INT8, None) if self.has_hybrids and self.allows_float else ()
        return [Scheme(self.scheme.weights, activations) for activations in kinds]

    @property
    def floats_between_layers(self) -> bool:
        """Whether a product's kernel gives floats, which spares one rounding at no cost."""
        return self.form is Form.TUNED and self.allows_float and not self.integer_tensors

    def tuned(self) -> "Target":
        return replace(self, form=Form.TUNED)

    def selected(self, graph: Graph) -> set[str]:
        """The operators that gain from being integer ones."""
        if not self.allows_float or (self.integer_tensors and not graph.has_attention):
            return {operator.name for operator in graph.operators}
        return _layers_and_carriers(graph)

    def gives_floats(self, graph: Graph, operator: Operator, integer: set[str]) -> bool:
        """Whether one of the `integer` operators leaves its result unrounded."""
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
        return made.union(graph.sources if everything and not self.floats_between_layers else ())


def _layers_and_carriers(graph: Graph) -> set[str]:
    """Every layer with weights, and the operators that carry a convolution's result to a layer.

    A convolution's integer kernel gives integers, so going through floats there would only cost
    time. Elsewhere, residual sums, norms and softmaxes lose much in int8 and gain little.
    """
    layers = {op.name for op in graph.operators if op.kind in _LAYERS and graph.layer(op)}
    layers.update(op.name for op in graph.operators if op.kind is Kind.RECURRENT)
    integer: set[str] = set()  # The tensors that a convolution's integers can reach.
    carriers = []
    for operator in graph.operators:
        data = [name for name in graph.floats(operator.inputs) if name not in graph.fixed]
        if operator.name in layers:
            integer.update(operator.outputs if operator.kind is Kind.CONVOLUTION else ())
        elif operator.kind in _CARRYING and data and integer.issuperset(data):
            integer.update(operator.outputs)
            carriers.append(operator)
    chosen = set(layers)
    for operator in reversed(carriers):
        readers = (reader for name in operator.outputs for reader in graph.readers[name])
        if operator.kind is Kind.RECTIFIER or any(reader.name in chosen for reader in readers):
            chosen.add(operator.name)
    return chosen
