"""The sources that a table's columns can be."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.files import Record
from calispan.tasks.datasets.sentences import SentenceSource
from calispan.tasks.datasets.source import Sample, Source, stamp_files
from calispan.tasks.datasets.tables.layout import NUMBER, plain
from calispan.tasks.datasets.tables.rows import Rows
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import is_file, is_remote
from calispan.tasks.support.errors import CalispanError, file_errors, listing, plural

_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TRUTHS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True, eq=False)
class TextColumns(SentenceSource):
    """One text, or a pair of them."""

    rows: Rows = field(kw_only=True)
    width: int = field(kw_only=True)

    @property
    def preprocessing(self) -> str:
        names = " and ".join(self.rows.names[: self.width])
        return f"{'pairs of ' * (self.width > 1)}{names}, {super().preprocessing}"

    def texts(self, samples: Sequence[int]) -> Iterator[tuple[str, Sequence[str]]]:
        for sample, (place, cells) in zip(
            samples, self.rows.filled(samples, self.width), strict=True
        ):
            if not all(isinstance(cell, str | int | float) for cell in cells):
                raise self.rows.bad(sample, place, "it holds a list or an object, not text")
            yield place, list(map(str, cells))

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, rows=self.rows.narrow(samples))

    def fingerprint(self) -> str:
        return self.rows.fingerprint(self.width)

    def stamp(self) -> str:
        return stamp_files(self.paths())


@dataclass(frozen=True, eq=False)
class NumberColumns(Source):
    """A column for each of a model's inputs, or all of them side by side for its only one."""

    label: str
    count: int
    rows: Rows
    width: int
    separator: str
    inputs: tuple[InputSpec, ...] = ()
    specs: tuple[InputSpec, ...] = ()

    @property
    def preprocessing(self) -> str:
        return f"the columns {listing(self.rows.names[: self.width], 20)}"

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        for sample, (place, cells) in zip(
            samples, self.rows.filled(samples, self.width), strict=True
        ):
            try:
                values = list(map(self._numbers, self.rows.names, cells))
                if len(self.specs) < 2:
                    values = [np.concatenate([x.ravel() for x in values])]
                plain_row = [values[0].astype(np.float32)[np.newaxis]]
                tensors = list(map(_as_input, values, self.specs)) or plain_row
            except ValueError as error:
                raise self.rows.bad(sample, place, str(error)) from None
            yield Sample(tensors, place)

    def _numbers(self, name: str, cell: Any) -> NDArray[np.float64]:
        if isinstance(cell, str):
            text = cell.strip()
            if self.separator != ";" and _MAY_BE_THOUSANDS.fullmatch(text):
                raise ValueError(f"'{name}' is {text}, whose comma could be a decimal point or not")
            cell = (
                text.replace(",", ".") if NUMBER.fullmatch(text) else _TRUTHS.get(plain(text), text)
            )
        try:
            values = np.array(cell, float)
        except (ValueError, TypeError):
            values = np.array(np.nan)
        if not np.isfinite(values).all():
            raise ValueError(f"'{name}' is '{str(cell)[:40]}', which is no finite number")
        return values

    def fed(self, model: Model) -> Collection[str]:
        return ()

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        if model and len(model.inputs) not in (1, self.width):
            raise CalispanError(
                f"{self.label}: gives {plural(self.width, 'column')}, but {model.label} takes "
                f"{listing((x.name for x in model.inputs), 30)}. Give --column for each, in order."
            )
        source = replace(self, specs=model.inputs) if model else self
        (sample,) = source.read([first])
        return replace(
            source, inputs=tuple(InputSpec("", x.dtype, x.shape) for x in sample.tensors)
        )

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, rows=self.rows.narrow(samples))

    def paths(self) -> Iterator[Path]:
        yield self.rows.path

    def shared_paths(self) -> Iterator[Path]:
        return iter(())

    def fingerprint(self) -> str:
        return self.rows.fingerprint(self.width)


def _as_input(values: NDArray[np.float64], spec: InputSpec) -> NDArray[Any]:
    """The last free axis takes what the fixed ones leave. The dataset names a wrong size."""
    if spec.dtype.kind != "f" and (values.astype(spec.dtype) != values).any():
        raise ValueError(f"{spec.name} takes {spec.dtype}, which cannot hold its values")
    shape, fixed = list(spec.unit_shape), math.prod(spec.unit_shape)
    free = [i for i, x in enumerate(spec.shape) if x is None and (i or len(shape) == 1)]
    if free and fixed:
        shape[free[-1]] = values.size // fixed
    fits = math.prod(shape) == values.size
    return values.reshape(shape if fits else (1, -1)).astype(spec.dtype)


def listed_files(rows: Rows, width: int) -> tuple[Path, list[Record]]:
    """The folder that the paths start from, which is the table's or the working directory."""
    samples, homes = (
        range(rows.count),
        [rows.path.parent, *[Path.cwd()] * (not is_remote(rows.path))],
    )
    records: list[Record] = []
    for sample, (number, cells) in zip(samples, rows.read(samples), strict=True):
        place = f"{rows.label}: {rows.unit} {number}"
        records.append(tuple(str(cell or "").strip().replace("\\", "/") for cell in cells[:width]))
        for column, name in zip(rows.names, records[sample], strict=False):
            with file_errors(place):
                homes = [home for home in homes if name and is_file(home / name)]
            if not homes:
                problem = f"there is no file '{name[:200]}'" if name else f"'{column}' is empty"
                raise CalispanError(
                    f"{place}: {problem}. Give each path from the table's folder, or in full."
                )
            if len({os.path.realpath(home / name) for home in homes}) > 1:
                raise CalispanError(
                    f"{place}: '{name}' is both beside the table and in the working directory. "
                    "Write absolute paths, or run this in the table's folder."
                )
    return homes[0], records
