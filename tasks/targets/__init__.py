"""The targets, one table each, and how a request chooses among them."""

from dataclasses import replace

from calispan.tasks.models.model import Model
from calispan.tasks.schemes import DEFAULT_DTYPE, DTYPES
from calispan.tasks.schemes.scheme import INT8, INT16, ONES_UINT8, WEIGHTS_7, WEIGHTS_8, Scheme
from calispan.tasks.support.errors import CalispanError, listing, one_of
from calispan.tasks.targets.target import Target

_W8A8, _W8A16 = Scheme(WEIGHTS_8, INT8), Scheme(WEIGHTS_8, INT16)
# Without VNNI, an x86 kernel adds two products in 16 bits, which 8-bit weights can overflow.
_W7A8, _W7A16 = Scheme(WEIGHTS_7, INT8), Scheme(WEIGHTS_7, INT16)

PROCESSOR = Target(
    name="processor",
    schemes={"onnx": (_W7A8, _W8A8, _W8A16, _W7A16)},
    scheme=_W7A8,
    integer_tensors=False,
)
INTEGER_HARDWARE = Target(
    name="integer hardware",
    schemes={"tflite": (_W8A8, _W8A16), "circle": (_W8A8, _W8A16, Scheme(ONES_UINT8, ONES_UINT8))},
    scheme=_W8A8,
    integer_tensors=True,
)
TARGETS = (PROCESSOR, INTEGER_HARDWARE)


def choose_target(
    model: Model,
    dtype: str = DEFAULT_DTYPE,
    weight_bits: int | None = None,
    integer_only: bool = False,
    name: str | None = None,
) -> Target:
    """The named table, or else the first for the model's format, with those overrides."""
    one_of("dtype", dtype, DTYPES)
    tables = {each.name: each for each in TARGETS if model.format in each.schemes}
    one_of("target", name := name or next(iter(tables)), tables)
    target = tables[name]
    found = (x for x in target.schemes[model.format] if x.name == dtype)
    if not (schemes := {x.weights.bits: x for x in found if x.weights}):
        formats = [
            x for t in TARGETS for x, own in t.schemes.items() if any(y.name == dtype for y in own)
        ]
        raise CalispanError(
            f"{model.label}: --dtype {dtype} is only for {listing(f'.{x}' for x in formats)} "
            f"models. Use --dtype {target.scheme.name}."
        )
    if weight_bits is not None and weight_bits not in schemes:
        raise CalispanError(
            f"{model.label}: a .{model.format} model's weights have "
            f"{' or '.join(map(str, sorted(schemes)))} bits, not {weight_bits}."
        )
    scheme = schemes[weight_bits or next(iter(schemes))]
    allows_float, has_hybrids = target.allows_float and not integer_only, model.format != "circle"
    return replace(target, scheme=scheme, allows_float=allows_float, has_hybrids=has_hybrids)
