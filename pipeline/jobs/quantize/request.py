"""What the user asks of `quantize`, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from calispan.tasks.backends import backend_for, read_graph, with_content
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.recipe import DTYPES, FLOAT, IO_TYPES, Bounds
from calispan.tasks.core.selection import find_tensor
from calispan.tasks.graph.tensors import TensorKey
from calispan.tasks.methods import METHODS, ClippingOptions, Method, owners_of
from calispan.tasks.methods.candidates import method_for
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, one_of


@dataclass(frozen=True)
class Request:
    model: Model
    method: Method | None
    """None stands for auto."""
    dtype: str
    weight_bits: int
    corrections: Mapping[str, Bounds]
    """By name, since preparing the model can move its operators."""
    keep_float: tuple[str, ...]
    keep_int16: tuple[str, ...]
    integer_only: bool
    io: str | None
    goal: Goal
    keep_outliers: bool
    tuned_float: bool
    output_name: str

    def __post_init__(self) -> None:
        model, backend = self.model, backend_for(self.model.format)
        if self.weight_bits not in (widths := backend.weight_bits(self.dtype)):
            raise CalispanError(
                f"{model.label}: a .{model.format} model's weights have "
                f"{' or '.join(map(str, sorted(widths)))} bits, not {self.weight_bits}."
            )
        if self.io is not None:
            one_of("io", self.io, IO_TYPES)
        if self.io not in (None, FLOAT) and not backend.INTEGER_ENDS:
            raise CalispanError(
                f"{model.label}: a .{model.format} model keeps its float inputs and outputs. "
                "Leave --io out."
            )
        if self.dtype == "uint8" and self.keep_int16:
            raise CalispanError(
                "No kernel goes between uint8 and int16. Use --keep-float, or --dtype int8."
            )
        if self.integer_only and self.keep_float:
            raise CalispanError(
                "--integer-only and --keep-float contradict each other. Use --keep-int16 instead."
            )


def named_method(method: str, dtype: str, options: ClippingOptions) -> Method | None:
    one_of("method", method, ("auto", *METHODS))
    one_of("dtype", dtype, DTYPES)
    tuned = [name for name, value in options.items() if value is not None and owners_of(name)]
    if method == "auto" and tuned:
        raise CalispanError(f"auto tries each method as it is. Choose one to set {min(tuned)}.")
    named = method_for("minmax" if method == "auto" else method, dtype, options)
    return None if method == "auto" else named


def by_name(model: Model, corrections: Mapping[str, Bounds] | None) -> dict[str, Bounds]:
    if not corrections:
        return {}
    tensors = [
        model.tensors[find_tensor(model.tensors, name, strictly=True)] for name in corrections
    ]
    names = prepared_names(model)
    return {names[t.key]: ends for t, ends in zip(tensors, corrections.values(), strict=True)}


def prepared_names(model: Model) -> Mapping[TensorKey, str]:
    """What each tensor is called once the model is prepared, where no name is repeated."""
    names = {tensor.key: tensor.name for tensor in model.tensors}
    plain = not model.subgraphs and len(set(names.values()) - {""}) == len(names)
    return names if plain else read_graph(with_content(model)).keyed


def patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
