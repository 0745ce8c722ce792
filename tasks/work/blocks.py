"""The tasks that run one block on a chunk of samples, and that round some rows of its weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import packer_for
from calispan.tasks.backends.protocol import Part, RunPart
from calispan.tasks.blockwise.grams import Compensation, grams_of, weighed
from calispan.tasks.blockwise.rounding import round_rows
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats.activations import Activations, Tensors
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.schemes.blocks import BlockFormat, PackedWeight
from calispan.tasks.support.blas import one_thread
from calispan.tasks.support.errors import CalispanError, one_line
from calispan.tasks.support.mapped import room_for
from calispan.tasks.support.stopping import check_not_stopped

FLOAT, QUANTIZED = "float", "quantized"
"""The streams: a sample's activations in each of the two models."""
_VALUES_AT_ONCE, _FEWEST_ROWS = 2**19, 256


class StandIn(NamedTuple):
    """What takes a constant's place in the quantized model."""

    form: BlockFormat
    is_turned: bool
    weight: PackedWeight | None = None
    """Without one, the constant is rounded to the nearest steps."""

    def values(self, exact: NDArray[Any]) -> NDArray[Any]:
        found = room_for(exact.shape, exact.dtype)
        given, made = (exact.T, found.T) if self.is_turned else (exact, found)
        for rows in row_pieces(*made.shape):
            own = (
                self.weight.rows(rows) if self.weight else round_rows(given[rows], self.form, None)
            )
            made[rows] = own.floats(self.form, made.shape[1])
        return found


def row_pieces(rows: int, columns: int) -> list[slice]:
    count = max(1, min(-(-rows * columns // _VALUES_AT_ONCE), rows // _FEWEST_ROWS))
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


class Runnable(NamedTuple):
    """A part of the model, with the only weights that a worker needs for it."""

    label: str
    format: str
    part: Part
    """Without content, all that is wanted is given."""
    weights: Mapping[str, NDArray[Any]]
    stand_ins: Mapping[str, StandIn]
    runs_often: bool = True

    def run(
        self, bench: Workbench, samples: Iterable[Tensors], rounded: Iterable[str] = ()
    ) -> list[Tensors]:
        """Each sample with the part's outputs added. The `rounded` constants are stood in for."""
        if not self.part.content:
            return list(samples)
        replaced, found = frozenset(rounded), []

        def weight(name: str) -> NDArray[Any]:
            if name not in replaced:
                return self.weights[name]
            return bench.once(name, work=partial(self.stand_ins[name].values, self.weights[name]))

        def opened() -> RunPart:
            return packer.open_part(
                self.part, list(map(weight, self.part.weights)), self.runs_often
            )

        packer, key = packer_for(self.format), (self.part.content, replaced)
        try:
            with (
                nullcontext(bench.once(key, work=opened))
                if packer.SHARES_PARTS
                else bench.borrowed(key, opened) as run
            ):
                for sample in samples:
                    check_not_stopped()
                    made = run([sample[name] for name in self.part.inputs])
                    found.append({**sample, **dict(zip(self.part.outputs, made, strict=True))})
        except (RuntimeError, ValueError) as error:
            raise CalispanError(
                f"{self.label} failed on a sample: {one_line(error)} Check the samples' shapes "
                "and values."
            ) from error
        return list(found)


class Boundaries(NamedTuple):
    """Where one block's tasks read and write."""

    inputs: Activations
    before: Activations | None
    after: Activations | None
    leaving: Sequence[str]
    halfway: Activations
    """For the last layer's input in the quantized stream, so that it is not computed twice."""

    def load(self, stream: str, chunk: int) -> list[Tensors]:
        inputs = self.inputs.load(str(chunk))
        carried = self.before.load(f"{stream}-{chunk}") if self.before else [{} for _ in inputs]
        return [x | y for x, y in zip(inputs, carried, strict=True)]

    def save(self, stream: str, chunk: int, samples: Sequence[Tensors]) -> None:
        if self.after:
            self.after.save(f"{stream}-{chunk}", [{x: y[x] for x in self.leaving} for y in samples])


def store_inputs(
    inputs: Activations, names: Sequence[str], size: int, _: Workbench, rows: range, chunk: Dataset
) -> Arrays:
    """So that a sample is read and prepared once, and not for every block."""
    samples = [dict(zip(names, sample.tensors, strict=True)) for sample in chunk.load()]
    inputs.save(str(rows.start // size), samples)
    return {}


class Watch(NamedTuple):
    """What the Gram matrices of one stage are taken from."""

    source: str
    columns: int
    aim: str
    aim_columns: int
    mask: str


def chunk_grams(
    exact: Runnable | None,
    quantized: Runnable,
    watch: Watch,
    ends: Boundaries,
    bench: Workbench,
    _: range,
    chunks: Sequence[int],
) -> Arrays:
    """If `ends` has a place after the block, what will be needed there is saved on the way."""
    (chunk,) = chunks
    found = quantized.run(bench, ends.load(QUANTIZED, chunk), quantized.stand_ins)
    wanted = exact.run(bench, ends.load(FLOAT, chunk)) if exact else found
    if ends.after:
        ends.save(FLOAT, chunk, wanted)
        ends.halfway.save(str(chunk), [{watch.source: x[watch.source]} for x in found])
    tokens = []
    for theirs, own in zip(wanted, found, strict=True):
        given, aim = own[watch.source].reshape(-1, watch.columns), None
        shape = len(given), watch.aim_columns
        if watch.aim and own[watch.aim].size == theirs[watch.aim].size == math.prod(shape):
            aim = theirs[watch.aim].reshape(shape), own[watch.aim].reshape(shape)
        elif watch.aim:  # The sum spreads it over more places, or the models chose other rows.
            aim = (np.zeros(shape, np.float32),) * 2
        tokens.append(weighed(given, aim, own.get(watch.mask)))
    return grams_of(tokens)


def advance(
    rest: Runnable,
    from_halfway: bool,
    ends: Boundaries,
    bench: Workbench,
    _: range,
    chunks: Sequence[int],
) -> Arrays:
    """To the block's end. From halfway, the float stream is there already."""
    (chunk,) = chunks
    given = ends.load(QUANTIZED, chunk)
    if from_halfway:
        given = [{**x, **y} for x, y in zip(given, ends.halfway.load(str(chunk)), strict=True)]
    else:
        ends.save(FLOAT, chunk, rest.run(bench, ends.load(FLOAT, chunk)))
    ends.save(QUANTIZED, chunk, rest.run(bench, given, rest.stand_ins))
    return {}


class Rows(NamedTuple):
    """Some of one matrix's."""

    name: str
    values: NDArray[Any]
    form: BlockFormat
    shift: NDArray[np.float32] | None


def round_piece(
    known: Compensation | None,
    predictor: NDArray[np.float32] | None,
    _bench: Workbench,
    _rows: range,
    chunk: Sequence[Rows],
) -> PackedWeight:
    """`predictor` gives what the layer's input lacks, if that is what the stage aims at."""
    ((name, values, form, shift),) = chunk
    if not np.isfinite(values := np.asarray(values, np.float32)).all():
        raise CalispanError(f"The weights {name} are not all finite. Export the model again.")
    with one_thread():
        shift = shift if predictor is None else values @ predictor
    return round_rows(values if shift is None else values + shift, form, known)
