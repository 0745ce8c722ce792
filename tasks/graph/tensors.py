"""Descriptions of tensors: those that a model takes, and those that are observed."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

_KEY = re.compile(r"(?:model_(\d+)/subg_(\d+)/)?(input|op)_(\d+)(?::(\d+))?")


class TensorKey(NamedTuple):
    """Where a tensor sits in a model file. Keys sort inputs first, then operators in order."""

    model: int
    subgraph: int
    kind: Literal["input", "op"]
    position: int
    output: int = 0

    def __str__(self) -> str:
        place = f"model_{self.model}/subg_{self.subgraph}/" if self.model or self.subgraph else ""
        return f"{place}{self.kind}_{self.position}" + (f":{self.output}" if self.output else "")

    @classmethod
    def parse(cls, text: str) -> "TensorKey":
        match = _KEY.fullmatch(text)
        if not match:
            raise ValueError(f"'{text}' is not a tensor's key")
        model, subgraph, kind, position, output = match.groups("0")
        kind_name: Literal["input", "op"] = "op" if kind == "op" else "input"
        return cls(int(model), int(subgraph), kind_name, int(position), int(output))

    @property
    def entry(self) -> "TensorKey":
        """The key in ONE's formats, which have one entry for all outputs of an operator."""
        return self._replace(output=0)


class Tensor(NamedTuple):
    """An observed tensor. ONE's formats store only the key, which leaves the rest blank."""

    key: TensorKey
    name: str = ""
    op_type: str = ""
    dtype: str = ""
    rank: int = -1

    @property
    def label(self) -> str:
        return self.name or str(self.key)

    def row(self) -> dict[str, Any]:
        """The columns that start a table of tensors."""
        return {"key": str(self.key), "op_type": self.op_type, "name": self.name}

    def __str__(self) -> str:
        return f"{self.key} ({self.name})" if self.name else str(self.key)


@dataclass(frozen=True)
class InputSpec:
    """One input's name, type and shape. None marks an axis of any length."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (None, length) for wanted, length in zip(self.shape, shape, strict=True)
        )

    @property
    def unit_shape(self) -> tuple[int, ...]:
        """The shape with every dynamic axis at length 1."""
        return tuple(1 if length is None else length for length in self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.unit_shape) * self.dtype.itemsize

    @property
    def shape_text(self) -> str:
        return str(self.shape).replace("None", "any")

    def __str__(self) -> str:
        return f"{self.dtype.name} {self.shape_text}"


def input_tensor(position: int, spec: InputSpec) -> Tensor:
    key = TensorKey(0, 0, "input", position)
    return Tensor(key, spec.name, "INPUT", spec.dtype.name, len(spec.shape))
