"""A torch.nn.Module, exported with some items of the data as its examples."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.frontends import exports, pytorch
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing

Item = Mapping[str, NDArray[Any]]
_OPTIONAL = re.compile("mask|ids")
_NO_INPUTS = re.compile(r"labels?|targets?|(start|end)_positions")


def from_module(module: Any, items: Sequence[Item], are_batches: bool | None, to: str) -> Model:
    """`are_batches` says what the items are more likely to be, where the module takes both."""
    label = f"the {type(module).__name__}"
    with pytorch.failure_named(label, "cannot be copied"):
        own = pytorch.for_inference(module)
    keys, names, by_name = _inputs(own, items[0], label)
    call, given = pytorch.Call(own, names, by_name), [[x[key] for key in keys] for x in items]
    lifted = [[x[np.newaxis] for x in batch] for batch in given]
    if are_batches is None:
        are_batches = max(x.ndim for x in given[0]) > 1
    readings = [given, lifted] if are_batches else [lifted, given]
    batches = next((x for x in readings if _has_batch_axis(call, x[0])), None)
    write = partial(
        pytorch.export,
        call,
        batches or _one_that_runs(call, readings, label),
        label,
        has_batch_axis=bool(batches),
    )
    return exports.for_this_process(label, to, write)


def _inputs(module: Any, item: Item, label: str) -> tuple[list[str], list[str], bool]:
    """The item's keys that are inputs, forward's names for them, and whether they go by name."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    plain = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    needed = [x.name for x in plain if x.default is x.empty]
    named = [x.name for x in plain if x.name in item]
    named = [x for x in named if x in needed or not _NO_INPUTS.fullmatch(x)]
    if named and set(needed) <= set(named):
        return named, named, True
    keys, count = [x for x in item if not _NO_INPUTS.fullmatch(x)], max(1, len(needed))
    by_place = all(re.fullmatch(r"(arr_)?\d+", key) for key in keys)
    if len(keys) < count or (len(keys) > count and not by_place):
        raise CalispanError(
            f"{label}: takes {listing(needed or (x.name for x in plain))}, but the samples hold "
            f"{listing(item)}. Name them after its arguments, or give tuples."
        )
    if not by_place:
        return keys, keys, False
    # An optional argument takes the member in its place. The last member is usually the label.
    for key, parameter in list(zip(keys, plain, strict=False))[count:]:
        is_alike = item[key].shape == item[keys[0]].shape and _OPTIONAL.search(parameter.name)
        if _NO_INPUTS.fullmatch(parameter.name) or (key == keys[-1] and not is_alike):
            break
        if item[key].ndim < min(2, item[keys[0]].ndim) and parameter.default is not None:
            break
        count += 1
    return keys[:count], [x.name for x in plain[:count]] or ["input"], False


def _has_batch_axis(call: pytorch.Call, batch: pytorch.Batch) -> bool:
    """Whether twice the rows give twice the results. Sizes are enough, since dropout may be on."""
    with suppress(CalispanError), pytorch.failure_named("", ""):
        once = call.run(batch).values()
        twice = call.run([np.concatenate([x, x]) if x.ndim else x for x in batch]).values()
        return all(2 * x.size == y.size for x, y in zip(once, twice, strict=True) if x.ndim)
    return False


def _one_that_runs(
    call: pytorch.Call, readings: Sequence[Sequence[pytorch.Batch]], label: str
) -> Sequence[pytorch.Batch]:
    failures = []
    for batches in readings:
        try:
            call.run(batches[0])
            return batches
        except Exception as error:  # It is the user's own code.
            failures.append(error)
    shapes = listing(f"{x.dtype} {x.shape}" for x in readings[0][0])
    raise CalispanError(
        f"{label}: fails on the first sample, of {shapes} ({type(failures[0]).__name__}: "
        f"{' '.join(str(failures[0]).split())[:300]}). Give samples as forward takes them."
    ) from failures[0]
