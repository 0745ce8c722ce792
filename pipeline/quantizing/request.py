"""What the user asks of `quantize`, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.selection import find_tensor
from calispan.tasks.graph.lineage import Lineage
from calispan.tasks.graph.tensors import TensorKey
from calispan.tasks.methods import METHODS, ClippingOptions, Method, owners_of
from calispan.tasks.methods.candidates import method_for
from calispan.tasks.models.model import Model
from calispan.tasks.schemes import DTYPES, IO_TYPES
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.search.orders import Orders, matching
from calispan.tasks.support.errors import CalispanError, one_of
from calispan.tasks.targets.recipe import Bounds
from calispan.tasks.targets.target import Target


@dataclass(frozen=True)
class Request:
    model: Model
    method: Method | None
    """None stands for auto."""
    target: Target
    corrections: Mapping[str, Bounds]
    """By name, since preparing the model can move its operators."""
    keep_float: tuple[str, ...]
    keep_int16: tuple[str, ...]
    io: str | None
    goal: Goal
    keep_outliers: bool
    output: Path
    tuned_float: Path | None
    explains: bool = False
    """Whether there will be a report, for which layers are blamed by trying them."""

    def __post_init__(self) -> None:
        model, target = self.model, self.target
        if self.io is not None:
            one_of("io", self.io, IO_TYPES)
        if self.io not in (None, FLOAT.name) and not target.integer_io:
            raise CalispanError(
                f"{model.label}: for {target.name}, a .{model.format} model keeps its float inputs "
                "and outputs. Leave --io out."
            )
        if self.io == FLOAT.name and target.integer_io and not target.has_float:
            raise CalispanError(f"{target.float_ban} has no floats. Leave --io out.")
        if self.keep_int16 and target.wide.bits != 16:
            raise CalispanError(
                f"No kernel goes between {target.scheme.name} and int16 on {target.name}. "
                "Use --keep-float, or leave --dtype out."
            )
        if not target.allows_float and self.keep_float:
            raise CalispanError(
                f"{target.float_ban} and --keep-float contradict each other. "
                "Use --keep-int16 instead."
            )

    def flags(self) -> list[str]:
        """Those that shape the model, besides the ones for its hardware."""
        named = {"--keep-float": self.keep_float, "--keep-int16": self.keep_int16}
        given = {
            "--method": self.method and self.method.name,
            "--min-sqnr": self.goal.min_sqnr,
            "--max-kl": self.goal.max_kl,
        }
        return [
            *(x for flag, own in named.items() for pattern in own for x in (flag, pattern)),
            *(x for flag, value in given.items() if value is not None for x in (flag, str(value))),
            *(x for name, (a, b) in self.corrections.items() for x in ("--set", f"{name}={a},{b}")),
            *["--keep-outliers"] * self.keep_outliers,
        ]

    def orders(self, lineage: Lineage) -> Orders:
        """Each pattern is matched against the user's operators, and applies to their heirs."""
        named = self.keep_int16 or self.keep_float
        keys = {str(key): name for key, name in prepared_names(self.model).items()} if named else {}

        def matched(flag: str, *patterns: str) -> set[str]:
            return lineage.heirs(matching(lineage.before, patterns, keys, flag))

        wide = {pattern: matched("--keep-int16", pattern) for pattern in self.keep_int16}
        return Orders(self.corrections, matched("--keep-float", *self.keep_float), wide, self.io)


def range_type(target: Target) -> str:
    """The type that a method aims its ranges at."""
    return target.scheme.dtype if target.scheme.dtype in DTYPES else DTYPES[0]


def named_method(method: str, dtype: str, options: ClippingOptions) -> Method | None:
    one_of("method", method, ("auto", *METHODS))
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
