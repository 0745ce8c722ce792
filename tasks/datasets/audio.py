"""Recordings, mixed down and resampled: each as one sample, or cut into frames."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.files import FileSource, UndecodableError
from calispan.tasks.datasets.processed import Processor
from calispan.tasks.datasets.source import Sample
from calispan.tasks.datasets.wrapping import Wrapping
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import open_binary
from calispan.tasks.support.errors import (
    BadSampleError,
    CalispanError,
    file_errors,
    listing,
    require,
)

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
# A file is decoded one block at a time. Attention over more than one would take gigabytes.
_BLOCK_SECONDS = 120
_RATE, _MASK = re.compile(r"sr|(sampl(e|ing)_?)?rate"), re.compile(r".*mask")
# libsndfile notes so that a WAV file is shorter than its header says.
_CUT_OFF = re.compile(r"data : (\d+) \(should be (\d+)\)")
_NO_LENGTH = 2**31 - 2**24  # A program that writes to a pipe gives about this or more.


class Listening(NamedTuple):
    """Lengths count values at the `sample_rate`. Its repr is part of the data's fingerprint."""

    sample_rate: int | None = None
    frame_length: int | None = None
    hop_length: int | None = None


@dataclass(frozen=True, eq=False)
class AudioSource(Wrapping):
    label: str
    count: int
    inputs: tuple[InputSpec, ...]
    inner: FileSource
    listening: Listening
    processor: Processor | None
    starts: NDArray[np.int64] | None = None
    """Each file's first frame, if files are cut."""
    specs: tuple[InputSpec, ...] = ()

    @classmethod
    def of(cls, files: FileSource, asked: Listening, processor: Processor | None) -> "AudioSource":
        require("soundfile", "audio"), require("soxr", "audio")
        rate = processor.tool.sampling_rate if processor else asked.sample_rate
        if not rate:
            raise CalispanError(
                f"{files.label}: nothing says which sample rate the model takes, and a wrong guess "
                "would spoil every range. Give it, as in --sample-rate 16000, or give --processor."
            )
        if asked.sample_rate not in (None, rate):
            raise CalispanError(f"The processor takes {rate} Hz. Leave --sample-rate out.")
        return cls(files.label, files.count, (), files, asked._replace(sample_rate=rate), processor)

    @property
    def decoder(self) -> object:
        return self.listening, self.processor

    @property
    def preprocessing(self) -> str:
        rate, frame, hop = self.listening
        frames = f", frames of {frame} every {hop or frame}" if frame else ""
        return f"mono at {rate} Hz{frames}, " + (
            self.processor.description if self.processor else "from -1 to 1"
        )

    @property
    def stream_starts(self) -> Sequence[int]:
        return range(self.count) if self.starts is None else self.starts.tolist()

    def items_of(self, samples: Sequence[int]) -> Sequence[int]:
        if self.starts is None:
            return samples
        return list((np.searchsorted(self.starts, samples, "right") - 1).tolist())

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        rate, frame, hop = self.listening
        assert rate

        def place(item: int, sample: int) -> tuple[int, int, int]:
            """Its file, the block of that file, and its start in the block."""
            number = 0 if self.starts is None else sample - int(self.starts[item])
            return item, *divmod(number * (hop or frame or 0), _BLOCK_SECONDS * rate)

        places = zip(map(place, self.items_of(samples), samples), samples, strict=True)
        for (item, block), own in groupby(places, lambda each: each[0][:2]):
            wanted, (name,) = list(own), self.inner.records[item]
            with self._naming(name, wanted[0][1]):
                sound = self._sound(name, block)
                for (*_, start), _ in wanted:
                    part = sound[start:][:frame]
                    part = np.pad(part, (0, frame - len(part))) if frame else part
                    yield Sample(self._tensors(part), name)

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        source = self
        if model and self.processor:
            source = replace(self, processor=replace(self.processor, specs=model.inputs))
        elif model:
            source = replace(self, specs=model.inputs, listening=self._fitted(model))
        if source.listening.hop_length and not source.listening.frame_length:
            raise CalispanError("--hop-length is for frames. Give --frame-length too.")
        if source.listening.frame_length and source.starts is None:
            ends = np.cumsum([source._frames(item) for item in range(self.inner.count)])
            source = replace(source, starts=np.append(0, ends[:-1]), count=int(ends[-1]))
            first = int(np.append(0, ends)[first])
        (sample,) = source.read([first])
        return replace(
            source, inputs=tuple(InputSpec("", x.dtype, x.shape) for x in sample.tensors)
        )

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, inner=self.inner.narrow(sorted(set(self.items_of(samples)))))

    def _fitted(self, model: Model) -> Listening:
        """An input of a fixed length sets that of the frames."""
        sounds = [spec for spec in model.inputs if not _role(spec)]
        long = [x for x in sounds[0].shape if x not in (None, 1)] if len(sounds) == 1 else []
        if (
            len(sounds) != 1
            or sounds[0].dtype.name not in ("float32", "float16", "int16")
            or long[1:]
        ):
            raise CalispanError(
                f"{model.label}: takes {listing(f'{x.name} ({x})' for x in model.inputs)}, but a "
                "recording gives one row of values. Give --processor if it takes features, or "
                "--feed-back OUTPUT=INPUT for each input that holds state."
            )
        if long and self.listening.frame_length not in (None, *long):
            raise CalispanError(f"{model.label}: takes {long[0]} values. Leave --frame-length out.")
        listening = self.listening._replace(frame_length=long[0]) if long else self.listening
        if model.streams and not listening.frame_length:
            raise CalispanError(
                f"{model.label}: keeps state, but nothing says how much of a recording each call "
                "gets. Give --frame-length N."
            )
        return listening

    def _frames(self, item: int) -> int:
        """Only whole ones, unless the file has none. A bad file is named when it is read."""
        (rate, frame, hop), (name,) = self.listening, self.inner.records[item]
        assert rate and frame
        with suppress(BadSampleError), self._naming(name, item), self._opened(name) as file:
            return max(1, 1 + (file.frames * rate // file.samplerate - frame) // (hop or frame))
        return 1

    def _sound(self, name: str, block: int) -> NDArray[np.float32]:
        """From the block's start, and a frame past its end. The resampler gets a second more."""
        (wanted, frame, _), margin = self.listening, min(1, block)
        assert wanted
        with self._opened(name) as file:
            lengths = [list(map(int, x)) for x in _CUT_OFF.findall(file.extra_info)]
            if any(found + 1 < stated < _NO_LENGTH for stated, found in lengths):
                raise UndecodableError("it is cut off")
            is_cut = self.listening.frame_length or getattr(
                self.processor and self.processor.tool, "n_samples", 0
            )
            if file.frames > _BLOCK_SECONDS * file.samplerate and not is_cut:
                raise UndecodableError(
                    f"it is longer than {_BLOCK_SECONDS} s, and no --frame-length N cuts it up"
                )
            rate, seconds = file.samplerate, margin + _BLOCK_SECONDS + (frame or 0) // wanted + 2
            if block:
                file.seek((block * _BLOCK_SECONDS - margin) * rate)
            values = file.read(seconds * rate, "float32", always_2d=True).mean(axis=1)
        if not len(values) or not np.isfinite(values).all():
            raise UndecodableError("it holds no sound, or values that are not finite")
        found = (
            values if rate == wanted else require("soxr", "audio").resample(values, rate, wanted)
        )
        return np.asarray(found[margin * wanted :])

    def _tensors(self, sound: NDArray[np.float32]) -> list[NDArray[Any]]:
        rate = self.listening.sample_rate
        if self.processor:
            return list(self.processor(sound, sampling_rate=rate).values())
        return [_as_input(sound, x, rate) for x in self.specs] or [sound[np.newaxis]]

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        soundfile, path = require("soundfile", "audio"), self.inner.folder / name
        try:
            with open_binary(path) as stream, soundfile.SoundFile(stream) as file:
                yield file
        except soundfile.SoundFileError as error:
            reason = str(getattr(error, "error_string", error)).rstrip(".")
            raise UndecodableError(f"cannot decode the recording ({reason})") from error

    @contextmanager
    def _naming(self, name: str, sample: int) -> Iterator[None]:
        place = f"{self.label}: sample {sample} ({name})"
        try:
            with file_errors(place):
                yield
        except UndecodableError as error:
            raise BadSampleError(f"{place}: {error}. Replace or remove it.") from error


def _role(spec: InputSpec) -> str:
    """Nothing for the sound itself."""
    if _RATE.fullmatch(spec.name.lower()) and math.prod(spec.unit_shape) == 1:
        return "rate"
    return "mask" if _MASK.fullmatch(spec.name.lower()) else ""


def _as_input(sound: NDArray[np.float32], spec: InputSpec, rate: int | None) -> NDArray[Any]:
    if (role := _role(spec)) == "rate":
        return np.full(spec.unit_shape, rate, spec.dtype)
    axes = [i for i, x in enumerate(spec.shape) if x not in (None, 1)]
    axes = axes or [i for i, x in enumerate(spec.shape) if x is None]
    shape = [-1 if [axis] == axes[-1:] else 1 for axis in range(len(spec.shape))]
    if role:
        sound = np.ones_like(sound)
    elif spec.dtype.kind == "i":
        sound = np.rint(sound * 2**15).clip(-(2**15), 2**15 - 1)
    return sound.reshape(shape if axes else -1).astype(spec.dtype)
