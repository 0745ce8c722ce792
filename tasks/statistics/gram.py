"""The Gram matrix of each layer's input: the sum, over its patches x, of x times x transposed.

Each sample gives up to 64 patches, chosen by its own values. They are rounded to whole numbers of
at most 20 bits, in a unit that the sample's size sets. All sums are then exact, and so the same in
any order. Of samples whose units differ, those of the two largest units count.

A patch with more than 1,024 entries is cut into equal blocks, and products between blocks are left
out. So a layer takes at most about 4 kB for each entry of its patch, and for each of the two units.
A model that would need over 256 MB for them has narrower blocks.
"""

import json
import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.core.statistic import Arrays, Observation, Statistic, Variable
from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import Patches, tunable_layers
from calispan.tasks.graph.rotation import GROUP_SIZES
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.support.blas import one_thread

PATCHES_PER_SAMPLE, WIDEST_BLOCK = 64, 1024
_BITS, _OCTAVES_PER_UNIT = 20, 6
_MOST_PATCHES = 2 ** (63 - 2 * _BITS)  # Any more could overflow.
_PATCHES_PER_PRODUCT = 1024
_NARROWEST_BLOCK, _BYTES_OF_SUMS, _BYTES_WAITING = 32, 2**28, 2**26


class _Key(NamedTuple):
    column: int
    patches: str
    """How the tensor is read, since layers that read it alike share one matrix."""
    unit: int
    """As a power of two."""


class _Sums(NamedTuple):
    patches: int
    totals: NDArray[np.int64]
    """Groups by blocks by entries. Zeros fill the last block up."""
    products: NDArray[np.int64]
    """Groups by blocks by the upper triangle."""


class Moments(NamedTuple):
    """One layer's input, in the same blocks."""

    sums: Mapping[int, _Sums]

    @property
    def means(self) -> NDArray[np.float64]:
        total = sum(np.ldexp(x.totals, unit) for unit, x in self.sums.items())
        return np.asarray(total / sum(x.patches for x in self.sums.values()))

    def covariances(self, block: int) -> NDArray[np.float64]:
        """Groups by entries by entries."""
        means, patches = self.means[:, block], sum(x.patches for x in self.sums.values())
        upper = sum(np.ldexp(x.products[:, block], 2 * unit) for unit, x in self.sums.items())
        groups, width = means.shape
        square = np.take(upper / patches, _places(width), axis=1).reshape(groups, width, width)
        square -= means[:, :, np.newaxis] * means[:, np.newaxis]
        return np.asarray(square)


@dataclass(frozen=True, eq=False)
class Gram:
    sums: Mapping[_Key, _Sums]

    reads_derived: ClassVar[bool] = True
    is_large: ClassVar[bool] = True

    @property
    def tables(self) -> Arrays:
        return {}

    def of(self, column: int, patches: Patches) -> Moments | None:
        found = {key.unit: x for key, x in self.sums.items() if key[:2] == (column, repr(patches))}
        return (
            Moments(found)
            if found and all(x.patches < _MOST_PATCHES for x in found.values())
            else None
        )

    @classmethod
    def collector(
        cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]
    ) -> "_Collector":
        model = graph()
        columns = {model.name_of(t): column for column, t in enumerate(tensors)} if model else {}
        layers = tunable_layers(model).values() if model else ()
        return _Collector({(columns[x.source], x.patches) for x in layers if x.source in columns})

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        sums: dict[_Key, _Sums] = {}
        for key, more in (item for part in parts for item in part.sums.items()):
            own = sums.get(key)
            sums[key] = (
                _Sums(
                    own.patches + more.patches,
                    own.totals + more.totals,
                    own.products + more.products,
                )
                if own
                else more
            )
        largest = {key[:2]: key.unit for key in sorted(sums)}
        return cls(
            {k: sums[k] for k in sorted(sums) if k.unit >= largest[k[:2]] - _OCTAVES_PER_UNIT}
        )

    def of_runs(self, rows: Any) -> None:
        return None

    def of_tensors(self, columns: Sequence[int]) -> Self:
        return type(self)(
            {
                key._replace(column=new): sums
                for new, old in enumerate(columns)
                for key, sums in self.sums.items()
                if key.column == old
            }
        )

    def state(self) -> Arrays:
        index = [[*key, sums.patches, *sums.totals.shape] for key, sums in self.sums.items()]
        state = {"index": np.array([json.dumps(entry) for entry in index], str)}
        for number, sums in enumerate(self.sums.values()):
            state |= {f"totals/{number}": sums.totals, f"products/{number}": sums.products}
        return state

    @classmethod
    def from_state(cls, state: Arrays) -> Self:
        index = enumerate(map(json.loads, state["index"].tolist()))
        return cls(
            {
                _Key(*x[:3]): _Sums(x[3], state[f"totals/{n}"], state[f"products/{n}"])
                for n, x in index
            }
        )

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        flat = (x.ravel() for sums in self.sums.values() for x in (sums.totals, sums.products))
        return {
            "gram_index": Variable(("gram",), self.state()["index"].astype(object)),
            "gram_sums": Variable(("gram_entry",), np.concatenate([np.zeros(0, np.int64), *flat])),
        }

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self:
        state, flat = {"index": stored["gram_index"]}, stored["gram_sums"]
        for number, (*_, groups, blocks, width) in enumerate(map(json.loads, state["index"])):
            for name, length in {"totals": width, "products": width * (width + 1) // 2}.items():
                own, flat = np.split(flat, [groups * blocks * length])
                state[f"{name}/{number}"] = own.reshape(groups, blocks, length)
        return cls.from_state(state)


class _Collector:
    def __init__(self, inputs: Collection[tuple[int, Patches]]) -> None:
        self._inputs = [(column, patches, repr(patches)) for column, patches in inputs]
        self.reads = {column for column, _ in inputs}
        entries = 1 + sum(x.group_width * math.prod(x.kernel) for _, x in inputs)
        fitting = 1 << (_BYTES_OF_SUMS // (4 * entries)).bit_length() >> 1
        self._widest = min(WIDEST_BLOCK, max(_NARROWEST_BLOCK, fitting))
        self._waiting_bytes = 0
        self._waiting: dict[_Key, list[NDArray[np.float32]]] = {}
        self._sums: dict[_Key, _Sums] = {}

    def add(self, observation: Observation) -> None:
        for sample in range(observation.samples):
            for column, patches, name in self._inputs:
                if observation.has(column) and (values := observation.values(sample, column)).size:
                    seed = zlib.crc32(values.flat[:: 1 + values.size // 256].tobytes())
                    self._add(column, name, patches.of(values, PATCHES_PER_SAMPLE, seed))
            for key in list(self._waiting) if self._waiting_bytes > _BYTES_WAITING else ():
                self._multiply(key)

    def _add(self, column: int, name: str, rows: NDArray[np.float32]) -> None:
        largest = max(rows.max(), -rows.min())
        if not largest < FLT_MAX:
            rows = rows[:, (np.abs(rows) < FLT_MAX).all(axis=(0, 2))]
            largest = np.abs(rows).max(initial=0)
        if rows.size:
            # A sample of zeros has the unit of one near 1, so that it counts beside such.
            octaves = -(-math.frexp(largest or 1)[1] // _OCTAVES_PER_UNIT) * _OCTAVES_PER_UNIT
            key = _Key(column, name, octaves - _BITS)
            waiting = self._waiting.setdefault(key, [])
            waiting.append(np.rint(np.ldexp(rows, -key.unit)))
            self._waiting_bytes += rows.nbytes
            if sum(each.shape[1] for each in waiting) >= _PATCHES_PER_PRODUCT:
                self._multiply(key)

    def _multiply(self, key: _Key) -> None:
        from calispan.tasks.statistics.channel_sums import add_upper_triangles  # It needs Numba.

        self._waiting_bytes -= sum(each.nbytes for each in self._waiting[key])
        rows = np.concatenate(self._waiting.pop(key), axis=1, dtype=float)
        groups, count, entries = rows.shape
        blocks = -(-entries // self._widest)
        unit = max(GROUP_SIZES) if blocks > 1 else 1  # No rotation may straddle two blocks.
        width = -(-entries // (blocks * unit)) * unit
        if entries < blocks * width:
            rows = np.pad(rows, [(0, 0), (0, 0), (0, blocks * width - entries)])
        rows = rows.reshape(groups, count, blocks, width)
        shapes = ((groups, blocks, length) for length in (width, width * (width + 1) // 2))
        sums = self._sums.get(key) or _Sums(0, *(np.zeros(shape, np.int64) for shape in shapes))
        sums.totals[...] += rows.sum(axis=1).astype(np.int64)
        with one_thread():
            for block in range(blocks):
                own = rows[:, :, block]
                add_upper_triangles(own.swapaxes(1, 2) @ own, sums.products[:, block])
        self._sums[key] = sums._replace(patches=sums.patches + count)

    def drain(self) -> Gram:
        for key in list(self._waiting):
            self._multiply(key)
        found, self._sums = self._sums, {}
        return Gram.merged([Gram(found)])


STATISTIC: type[Statistic] = Gram


@cache
def _places(width: int) -> NDArray[np.intp]:
    """Where each entry of a symmetric matrix is in its upper triangle."""
    places = np.zeros((width, width), np.intp)
    places[np.triu_indices(width)] = range(width * (width + 1) // 2)
    return np.asarray(np.maximum(places, places.T).ravel())
