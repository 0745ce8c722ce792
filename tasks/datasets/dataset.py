"""Dataset: where the samples are, and how to load them as a model needs them."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import overriding
from calispan.tasks.core.pack import pack
from calispan.tasks.datasets.batches import unbatched
from calispan.tasks.datasets.conform import MismatchError, check_typed, decode_raw
from calispan.tasks.datasets.groups import Grouped, fixed_batch, for_one_row, grouped
from calispan.tasks.datasets.images import ImageDecoder
from calispan.tasks.datasets.labels import ColumnLabels, FolderLabels
from calispan.tasks.datasets.python_data import ItemSource
from calispan.tasks.datasets.source import Sample, Source
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import BadSampleError, CalispanError, ResourceError, log, plural
from calispan.tasks.support.text_table import html_table

# A batch of this size stays in the cache, and keeps memory independent of the chunk size.
_BATCH_BYTES = 1024 * 1024


class Batch(NamedTuple):
    """Consecutive samples of one shape: a packed block per input, and each sample's file."""

    blocks: list[NDArray[Any]]
    files: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Calibration samples. It holds no open file and no data, so it pickles cheaply."""

    source: Source
    samples: Sequence[int]
    model_inputs: tuple[InputSpec, ...] | None = None
    model_label: str = ""
    skip_bad: int = 0
    """How many unreadable samples a job may leave out."""
    skipped: tuple[Mapping[str, Any], ...] = ()
    """Each one that was left out for that, with the reason."""
    arguments: tuple[str, ...] = ()
    """The path and flags that give a command this source. Empty for data that is only in Python."""
    stream: Sequence[int] = ()
    """For a model that keeps state, the samples that run in turn. `samples` are among them."""
    fed_back: tuple[tuple[int, InputSpec], ...] = ()
    """The model's inputs that its outputs feed, by their places. Samples have zeros there."""
    labels: ColumnLabels | FolderLabels | None = None
    home: Path | None = None
    """The folder of the Hugging Face processor or tokenizer that goes with it."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def num_inputs(self) -> int:
        return len(self.source.inputs)

    @property
    def raw(self) -> bool:
        """Whether samples are stored as bare bytes, which need a model to be read as tensors."""
        return self.source.raw

    @property
    def inputs(self) -> tuple[InputSpec, ...]:
        """The model's inputs or, without a model, those of the first sample."""
        return self.model_inputs or self.source.inputs

    def read(self, sample: int, input: int = 0, *, raw: bool = False) -> NDArray[Any]:
        """One tensor of one sample.

        Args:
            sample: The sample's original index, whether or not it was chosen.
            input: Which of its tensors.
            raw: Give the stored bytes, as uint8.
        """
        self.check_index("sample", sample, self.source.count)
        self.check_index("input", input, self.num_inputs)
        if raw:
            (stored,) = self.source.read([sample])
            return np.frombuffer(stored.tensors[input].tobytes(), np.uint8)
        (loaded,) = self.chunk([sample]).without_state.load()
        return loaded.tensors[input]

    @property
    def without_state(self) -> "Dataset":
        """Its samples have only the `inputs` that the data holds."""
        return replace(self, fed_back=()) if self.fed_back else self

    def __repr__(self) -> str:
        kind = "raw sample" if self.raw else "sample"
        inputs = ", ".join(map(str, self.inputs))
        steps = f"; {self.preprocessing}" if self.preprocessing else ""
        return f"<Dataset {self.source.label}: {plural(len(self), kind)} of {inputs}{steps}>"

    def _repr_html_(self) -> str:
        rows = [
            {"input": i, "name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape_text}
            for i, spec in enumerate(self.inputs)
        ]
        return html_table(repr(self)[1:-1], rows)

    def for_model(self, model: Model | None) -> "Dataset":
        model = model and overriding(model, self.source.fed(model))
        return (model and self._in_groups(model)) or self._as_it_is(model)

    def _in_groups(self, model: Model) -> "Dataset | None":
        """If it holds single samples, and the model takes batches of a fixed size."""
        if not fixed_batch(model) or self.raw or isinstance(self.source, Grouped):
            return None
        with suppress(CalispanError):
            self._as_it_is(model).read(self.samples[0])
            return None
        with suppress(CalispanError, RuntimeError, ValueError):
            rows = self._as_it_is(for_one_row(model))
            rows.read(rows.samples[0])
            if len(rows) == rows.source.count and (source := grouped(rows.source, model)):
                log.info(
                    f"{model.label} takes batches of {source.size}, so each counts as one sample."
                )
                return replace(rows, source=source, samples=range(source.count))._as_it_is(model)
        return None

    def _as_it_is(self, model: Model | None) -> "Dataset":
        fed = sorted(place for _, place in model.feedback) if model else []
        fed_back = tuple((place, model.inputs[place]) for place in fed) if model else ()
        whole, model = model, model and model.for_data
        source = self._fitted(model)
        if not isinstance(source, Grouped) and (
            source.inputs != self.source.inputs or not self.model_inputs
        ):
            source = unbatched(source, whole, isinstance(source, ItemSource))
        if source.count != self.source.count:  # Batches were split into samples.
            if len(self) != self.source.count:
                raise CalispanError(f"{source.label}: holds batches. Open it with its model.")
            return replace(self, source=source, samples=range(source.count))._as_it_is(whole)
        if model is None:
            return replace(self, source=source)
        if len(source.inputs) != len(model.inputs):
            raise CalispanError(
                f"{source.label}: each sample has {plural(len(source.inputs), 'input')}, but "
                f"{model.label} expects {len(model.inputs)}. Give one tensor per model input."
            )
        stream = (self.stream or self.samples) if model.streams else ()
        fitted = {"model_inputs": model.inputs, "model_label": model.label, "stream": stream}
        return replace(self, source=source, fed_back=fed_back, **fitted)  # type: ignore[arg-type]

    def _fitted(self, model: Model | None) -> Source:
        for sample in self.samples[: self.skip_bad]:
            with suppress(BadSampleError):
                return self.source.for_model(model, sample)
        return self.source.for_model(model, self.samples[min(self.skip_bad, len(self) - 1)])

    def chunk(self, samples: Sequence[int]) -> "Dataset":
        """The part that one task needs."""
        stream = self._leading_to(samples)
        source = self.source.narrow(stream or samples)
        return replace(self, source=source, samples=samples, skipped=(), stream=stream, labels=None)

    def streams_of(self, samples: Sequence[int] | NDArray[Any]) -> NDArray[np.intp]:
        """The number of each sample's stream."""
        return np.searchsorted(self._stream_starts, samples, "right") - 1

    @property
    def stream_length(self) -> int:
        """How many of its samples a stream has on average, or 0 if the model keeps no state."""
        return (self.stream and -(-len(self) // len(set(self.streams_of(self.samples))))) or 0

    @cached_property
    def _stream_starts(self) -> NDArray[np.int64]:
        return np.asarray(self.source.stream_starts, np.int64)

    def _leading_to(self, samples: Sequence[int]) -> Sequence[int]:
        """These samples, and all that come before one of them in its stream."""
        if not self.stream:
            return ()
        lasts = dict(zip(self.streams_of(samples).tolist(), samples, strict=True))
        places = (
            (bisect_left(self.stream, self._stream_starts[x]), bisect_right(self.stream, last))
            for x, last in lasts.items()
        )
        return tuple(sample for start, stop in places for sample in self.stream[start:stop])

    @property
    def preprocessing(self) -> str:
        """For images and sentences, how they become tensors, in words."""
        return self.source.preprocessing

    @property
    def sample_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.source.inputs)

    def fingerprint(self, lasting: bool = False) -> dict[str, str]:
        """What decides the samples' values, part by part. With `lasting`, also for a later job."""
        selection = hashlib.sha256(np.asarray(self.samples, np.int64).data).hexdigest()
        return {
            "data": self.source.lasting_fingerprint() if lasting else self.source.fingerprint(),
            "choice of samples": selection,
            "preprocessing": repr(getattr(self.source, "decoder", ""))
            if self.preprocessing
            else "",
        }

    def check_typed(self) -> None:
        if self.raw and self.model_inputs is None:
            raise CalispanError(
                f"{self.source.label}: holds raw bytes, whose type and shape only the model "
                "knows. Give it with --model."
            )

    def check_scaling(self, output: object) -> None:
        """Images that are stored as floats pass for prepared ones from then on."""
        if isinstance(decoder := getattr(self.source, "decoder", None), ImageDecoder):
            decoder.check_scaling(output)

    def in_order(self) -> Iterator[tuple[int, Sample, bool]]:
        """What a model must run, each with its index and whether it is one of `samples`."""
        every = self._leading_to(self.samples) or self.samples
        own = set(self.samples) if self.stream else None
        firsts = (
            set(np.asarray(every)[np.diff(self.streams_of(every), prepend=-1) > 0]) if own else ()
        )
        for index, sample in zip(every, replace(self, samples=every).load(), strict=True):
            sample = sample._replace(starts=True) if index in firsts else sample
            yield index, sample, own is None or index in own

    def load(self) -> Iterator[Sample]:
        """Yield every sample, typed and checked."""
        self.check_typed()
        for index, sample in zip(self.samples, self.source.read(self.samples), strict=True):
            yield self._conform(index, sample)

    def batches(self, raw: bool = False) -> Iterator[Batch]:
        """Yield every sample, packed with its neighbours of the same shapes.

        With `raw`, samples stay as they are stored.
        """
        waiting: list[Sample] = []
        shapes: list[tuple[int, ...]] = []
        room = 0
        for sample in self.source.read(self.samples) if raw else self.without_state.load():
            if waiting and shapes != [tensor.shape for tensor in sample.tensors]:
                yield _pack_batch(waiting)
                waiting = []
            if not waiting:
                shapes = [tensor.shape for tensor in sample.tensors]
                room = _BATCH_BYTES // (1 + sum(tensor.nbytes for tensor in sample.tensors))
            waiting.append(sample)
            if len(waiting) >= room:
                yield _pack_batch(waiting)
                waiting = []
        if waiting:
            yield _pack_batch(waiting)

    def check_index(self, noun: str, index: int, count: int) -> None:
        if not 0 <= index < count:
            raise CalispanError(
                f"{self.source.label}: has no {noun} {index}. Choose from 0 to {count - 1}."
            )

    def _conform(self, index: int, sample: Sample) -> Sample:
        tensors = []
        for position, (tensor, spec) in enumerate(zip(sample.tensors, self.inputs, strict=True)):
            try:
                if self.model_inputs:
                    tensor = (decode_raw if self.raw else check_typed)(tensor, spec)
                elif tensor.dtype != spec.dtype:
                    raise MismatchError(f"type {tensor.dtype}", spec.dtype.name, "Use one type.")
            except MismatchError as error:
                file = f" ({sample.file})" if sample.file else ""
                judge = f"{self.model_label} expects" if self.model_inputs else "sample 0 has"
                raise BadSampleError(
                    f"{self.source.label}: sample {index}{file}, input {position} has "
                    f"{error.found}, but {judge} {error.wanted}. {error.remedy}"
                ) from None
            tensors.append(tensor)
        for place, spec in self.fed_back:
            tensors.insert(place, np.zeros(spec.unit_shape, spec.dtype))
        return Sample(tensors, sample.file)


@contextmanager
def unchanged(*datasets: Dataset) -> Iterator[None]:
    """Fail if a file changes while it is being read. That is then the cause of any other error."""

    def stamps() -> list[str]:
        return [dataset.source.stamp() for dataset in datasets]

    def check() -> None:
        for dataset, old, new in zip(datasets, before, stamps(), strict=True):
            if old != new:
                raise CalispanError(
                    f"{dataset.source.label}: changed while the job was reading it, so nothing is "
                    "written. Run the job again once the data is complete."
                )

    before = stamps()
    try:
        yield
    except CalispanError:
        with suppress(ResourceError):
            check()
        raise
    check()


def _pack_batch(samples: list[Sample]) -> Batch:
    files = [sample.file for sample in samples]
    if len(samples) == 1:
        return Batch([tensor[np.newaxis] for tensor in samples[0].tensors], files)  # No copy.
    inputs = zip(*(sample.tensors for sample in samples), strict=True)
    return Batch([pack(tensors) for tensors in inputs], files)
