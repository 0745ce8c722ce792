"""Whole commands that act on a finding, with the paths that are known, quoted for a shell."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.core.selection import index_spans
from calispan.tasks.statistics import OPTIONAL, flag_for
from calispan.tasks.storage.sharing import relative

# Linux refuses a single argument of over 128 kB.
_SPANS_IN_AN_ARGUMENT = 5000


@dataclass(frozen=True)
class Commands:
    """Paths are absolute, or "" if unknown. Outputs get new names in the working directory."""

    runs: Runs
    path: str
    model: str
    other_path: str
    home: Path | None = None
    """The folder of the page that shows them. Their paths then start from there."""

    def without(self, places: NDArray[np.intp]) -> str:
        """Record again if it is known how, since only that also cleans the histograms."""
        if self._source:
            flags = [flag_for(name) for name in OPTIONAL if name in self.runs.statistics]
            return self._line("record", *self._data(places), *flags, *self._output("clean.zarr"))
        model = ["--model", self.model] if self.model else []
        flag = "--exclude-runs" if self.runs.repeats_samples else "--exclude"
        left_out = excluding(self.runs.indices[places], flag)
        runs = _or(self.path, "RUNS")
        return self._line("ranges", runs, *model, *left_out, *self._output("clean-ranges.json"))

    def quantize(self) -> str:
        suffix = PurePosixPath(self._model).suffix
        is_known = self._model and not self._model.startswith("<")
        name = f"int8{suffix if suffix in ('.tflite', '.circle') else '.onnx'}" if is_known else ""
        return self._line(
            "quantize", *self._data(), *(self._output(name) if name else ["-o", "<OUTPUT>"])
        )

    def dump(self, place: int) -> str:
        sample = str(self.runs.samples[place])
        output = self._output(f"sample-{sample}.h5")
        if not self._has_model:
            return self._line("inspect", *self._data(chosen=False))
        return self._line("dump", *self._data(chosen=False), "--sample", sample, *output)

    def merge(self) -> str:
        both = _or(self.path, "RUNS"), _or(self.other_path, "OTHER_RUNS")
        return self._line("merge", *both, *self._output("and-other.zarr"))

    def _line(self, *words: str) -> str:
        return command_line(*words, home=self.home)

    @property
    def _source(self) -> Mapping[str, Any]:
        """How to read the data again, if one job made all of the runs and noted that."""
        (made, *others) = self.runs.recordings or ({},)
        return {} if others or not made.get("arguments") else made

    @property
    def _model(self) -> str:
        return self.model or next((x.get("model_path", "") for x in self.runs.recordings), "")

    @property
    def _has_model(self) -> bool:
        """False for a recording of the data's own tensors."""
        return any(tensor.key.kind != "input" for tensor in self.runs.tensors)

    def _data(self, without: NDArray[np.intp] | None = None, chosen: bool = True) -> Iterator[str]:
        source, samples = self._source, self.runs.samples
        yield from source.get("arguments", ["<DATA>"])
        if self._has_model or self._model:
            yield from ("--model", _or(self._model, "MODEL"))
        if source.get("signature"):
            yield from ("--signature", source["signature"])
        if source.get("state"):
            yield from ("--state", source["state"])
        yield from source.get("feed_back", ())
        if source and chosen:
            kept = samples if without is None else np.delete(samples, without)
            yield from choosing(kept, source["available"], int(samples.max()) + 1)

    def _output(self, ending: str) -> list[str]:
        return ["-o", new_name(PurePosixPath(self.path).stem or "runs", ending, self.home)]


def choosing(
    samples: Sequence[int] | NDArray[np.int64], available: int, end: int = 0
) -> Iterator[str]:
    """The flags that keep only these of a dataset's samples. All from `end` on go by --limit."""
    end = end or int(np.max(samples)) + 1
    yield from ("--limit", str(end)) if end < available else ()
    yield from excluding(np.setdiff1d(np.arange(end), samples))


def new_name(stem: str, ending: str, home: Path | None = None) -> str:
    """One that no file in that folder, or else in the working directory, has."""
    folder = home if isinstance(home, Path) else Path()
    names = (f"{stem.lstrip('-')}-{f'{n}-' * (n > 1)}{ending}" for n in count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def excluding(indices: Sequence[int] | NDArray[np.int64], flag: str = "--exclude") -> Iterator[str]:
    spans = index_spans(indices)
    for start in range(0, len(spans), _SPANS_IN_AN_ARGUMENT):
        yield from (flag, ",".join(spans[start : start + _SPANS_IN_AN_ARGUMENT]))


def _or(path: str, placeholder: str) -> str:
    return path or f"<{placeholder}>"


def command_line(*words: str, home: Path | None = None) -> str:
    """A path with a control character in it could be neither shown nor copied."""
    if home is not None:
        words = tuple(
            word if before == "--group" else relative(word, home, f"<{PurePosixPath(word).name}>")
            for before, word in pairwise(("", *words))
        )
    return shlex.join(["calispan", *(x if x.isprintable() else "<PATH>" for x in words)])
