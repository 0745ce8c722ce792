"""How a request chooses among the targets."""

from dataclasses import replace

from calispan.tasks.models.model import Model
from calispan.tasks.schemes import DTYPES, HYBRIDS, TARGET_NAMES, WEIGHTS_ONLY
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.support.errors import CalispanError, listing, one_of
from calispan.tasks.support.processor import has_int8_products
from calispan.tasks.targets.tables import TARGETS
from calispan.tasks.targets.target import Target

_IMPLIED = ("cpu", "litert", "one")
"""Those that a type alone can choose, if the format's default lacks it."""


def choose_target(
    model: Model,
    dtype: str | None = None,
    weight_bits: int | None = None,
    integer_only: bool = False,
    name: str | None = None,
) -> Target:
    """The named table, or else the first for the model's format that has that type."""
    one_of("dtype", dtype or DTYPES[0], (*DTYPES, *HYBRIDS))
    one_of("target", name or _IMPLIED[0], TARGET_NAMES)
    named = [each for each in TARGETS if each.name in ([name] if name else _IMPLIED)]
    if not (tables := [each for each in named if each.format == model.format]):
        own = listing((x.name for x in TARGETS if x.format == model.format), 10)
        raise CalispanError(
            f"{model.label}: --target {name} takes {_formats(named)} models. For this one, choose "
            f"from {own}."
        )
    target = next((each for each in tables if _fitting(each, dtype)), tables[0])
    target = replace(target, dynamic_products=False) if dtype else target
    if not dtype and target.prices and not integer_only and not has_int8_products():
        dtype = WEIGHTS_ONLY
    if not (fitting := _fitting(target, dtype or target.schemes[0].dtype)):
        own = " or ".join(dict.fromkeys(scheme.dtype for scheme in target.schemes))
        others = _formats([each for each in named if _fitting(each, dtype)])
        problem = (
            f"--target {name} has no --dtype {dtype}"
            if name
            else f"--dtype {dtype} is only for {others} models"
        )
        raise CalispanError(f"{model.label}: {problem}. Use --dtype {own}.")
    widths = [scheme.weights and scheme.weights.bits for scheme in fitting]
    if weight_bits is not None and weight_bits not in widths:
        raise CalispanError(
            f"{model.label}: for {target.name}, a .{model.format} model's weights have "
            f"{' or '.join(sorted(map(str, widths)))} bits, not {weight_bits}."
        )
    scheme = fitting[widths.index(weight_bits) if weight_bits else 0]
    if integer_only and scheme.is_hybrid:
        raise CalispanError(f"--dtype {dtype} takes and gives floats. Leave --integer-only out.")
    return replace(target, scheme=scheme, integer_only=integer_only)


def faster_flags(target: Target) -> list[str]:
    """Those for a model that is never much slower than float on a processor, if there is one."""
    tables = (x for x in TARGETS if x.format == target.format and x.is_here)
    table = next((x for x in tables if _fitting(x, WEIGHTS_ONLY)), None)
    if not (table and target.is_here and target.allows_float and target.scheme.activations):
        return []
    return [*["--target", table.name] * (table.name != target.name), "--dtype", WEIGHTS_ONLY]


def _fitting(target: Target, dtype: str | None) -> list[Scheme]:
    """Where ONNX's activations are unsigned, int8 and int16 only say how many bits."""
    names = (dtype, f"u{dtype}") if target.format == "onnx" else (dtype,)
    return [scheme for scheme in target.schemes if not dtype or scheme.name in names]


def _formats(targets: list[Target]) -> str:
    return " and ".join(dict.fromkeys(f".{target.format}" for target in targets))
