"""Images and sounds that go through a Hugging Face processor."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.files import UndecodableError
from calispan.tasks.datasets.images import decoded
from calispan.tasks.frontends.processors import load_processor
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing, one_line


@dataclass(frozen=True)
class Processor:
    """Its repr is part of the data's fingerprint."""

    tool: Any = field(repr=False)
    digest: str
    specs: tuple[InputSpec, ...] = field(default=(), repr=False)

    @property
    def description(self) -> str:
        return f"{type(self.tool).__name__} {self.digest[:12]}"

    def __call__(self, given: Any, **options: Any) -> dict[str, NDArray[Any]]:
        """The model's inputs or, without a model, all that the processor gives."""
        if any(spec.name == "attention_mask" for spec in self.specs):
            options["return_attention_mask"] = True
        try:
            found = self.tool(given, return_tensors="np", **options)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UndecodableError(f"the processor fails on it ({one_line(error)})") from error
        arrays = {name: np.asarray(values) for name, values in found.items()}
        if not self.specs:
            return {name: x for name, x in arrays.items() if x.dtype.kind != "O"}
        return {x.name: adapt(self._for(x, arrays), x) for x in self.specs}

    def _for(self, spec: InputSpec, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """A model's only input is the main one, whatever it is called."""
        name = self.tool.model_input_names[0] if len(self.specs) == 1 else spec.name
        if name not in arrays:
            raise CalispanError(
                f"The model takes {listing(x.name for x in self.specs)}, but "
                f"{type(self.tool).__name__} gives {listing(arrays)}. Give its own processor."
            )
        return arrays[name]


def open_processor(folder: Path, kind: str) -> Processor:
    tool = load_processor(folder, kind, "the processor")
    return Processor(tool, hashlib.sha256(tool.to_json_string().encode()).hexdigest())


@dataclass(frozen=True)
class ProcessedImages:
    processor: Processor

    @property
    def description(self) -> str:
        return self.processor.description

    def __call__(self, paths: Sequence[Path]) -> list[NDArray[Any]]:
        return list(self.processor(decoded(paths[0], colours=3)).values())

    def for_model(self, model: Model) -> Self:
        return replace(self, processor=replace(self.processor, specs=model.inputs))
