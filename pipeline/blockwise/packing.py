"""Packing: what the user asks of weights in blocks, and whether a job goes that way at all."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from dask.utils import parse_bytes

from calispan.tasks.backends import packer_for, stored_size, with_content
from calispan.tasks.graph import Graph
from calispan.tasks.graph.matrices import find_matrices
from calispan.tasks.models.model import Model
from calispan.tasks.models.roles import BRANCH, roles_of
from calispan.tasks.schemes import HYBRIDS, WEIGHTS_ONLY
from calispan.tasks.support.errors import CalispanError, listing

_BLOCK = 32
_LARGE_BYTES, _NEARLY_ALL = 2**30, 0.9
_FLOAT_ENDS = {"--dtype": HYBRIDS, "--io": ("float32",), "--integer-only": ()}
_FITTING = {**_FLOAT_ENDS, "--target": ("cpu",), "--method": ("auto",)}


class Packing(NamedTuple):
    bits: int
    block: int = _BLOCK
    max_size: int | None = None
    rounds_inputs: bool = True
    """Whether the kernels may round their inputs to int8 as they run."""

    @property
    def flags(self) -> list[str]:
        return [
            *("--weight-bits", str(self.bits)),
            *["--block-size", str(self.block)] * (self.bits == 8 or self.block != _BLOCK),
            *["--dtype", WEIGHTS_ONLY] * (not self.rounds_inputs),
        ]

    def __str__(self) -> str:
        return f"{self.bits} bits in blocks of {self.block}"


def choose_packing(
    model: Model,
    bits: int | None,
    block: int | None,
    max_size: int | str | None,
    others: Mapping[str, object],
) -> Packing | None:
    """`others` has the flags that may stand against it, with their values."""
    if max_size is not None and bits != 4:
        raise CalispanError("--max-size shares out 4 and 8 bits. Give --weight-bits 4 too.")
    if block is not None and bits not in (4, 8):
        raise CalispanError("--block-size needs --weight-bits 4, or --weight-bits 8.")
    given = {flag: value for flag, value in others.items() if value}
    against = [flag for flag, value in given.items() if value not in _FITTING.get(flag, ())]
    if bits != 4 and block is None:
        is_free = bits in (None, 8) and not against and "--dtype" not in given
        return Packing(8) if is_free and _needs_blocks(model) else None
    asking = "--weight-bits 4" if bits == 4 else "--block-size"
    if model.format == "circle":
        raise CalispanError(f"{model.label}: {asking} is for .onnx and .tflite models.")
    if ends := [flag for flag in against if flag in _FLOAT_ENDS]:
        raise CalispanError(f"With {asking}, activations stay floats. Leave {listing(ends)} out.")
    if against:
        raise CalispanError(
            f"{asking} is for the cpu target, and has no ranges and no recipe. "
            f"Leave {listing(against)} out."
        )
    if model.keeps_state:
        raise CalispanError(
            f"{model.label}: keeps state, which {asking} cannot follow. Use 8 bits."
        )
    if (block := _BLOCK if block is None else block) not in (
        sizes := packer_for(model.format).BLOCK_SIZES
    ):
        raise CalispanError(
            f"{model.label}: --block-size can be {listing(sizes)}, but not {block}."
        )
    return Packing(bits or 8, block, _bytes(max_size), given.get("--dtype") != WEIGHTS_ONLY)


def float_weights(graph: Graph) -> int:
    """How many there are."""
    shapes = (graph.type_of(name).shape or () for name in graph.floats(graph.constants))
    return sum(math.prod(length or 0 for length in shape) for shape in shapes)


def _needs_blocks(model: Model) -> bool:
    """It is large; or it is a merged decoder, of which text reaches only one branch."""
    if model.format != "onnx" or model.keeps_state:
        return False
    if BRANCH in (roles := roles_of(model.inputs)):
        return all(roles)
    if stored_size(model) <= _LARGE_BYTES:
        return False
    graph = packer_for(model.format).open_cutter(with_content(model)).graph
    packed = sum(matrix.size * len(matrix.stored) for matrix in find_matrices(graph))
    return packed >= _NEARLY_ALL * float_weights(graph)


def _bytes(size: int | str | None) -> int | None:
    try:
        return None if size is None else int(parse_bytes(size))
    except (ValueError, OverflowError):
        raise CalispanError(
            f"--max-size must be a size, such as 90MB or 1.5GB, not '{size}'."
        ) from None
