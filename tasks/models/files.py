"""ModelFiles: a model's own file in memory, with its large weights by reference."""

from collections.abc import Sequence
from typing import NamedTuple

from calispan.tasks.models.model import Model

ONE_USE = ".once"
"""The suffix of a weight file in a scratch folder that only one model refers to."""
MOST_BYTES = 2**31 - 2**24
"""Of a flatbuffer or a protobuf, less room for what we add."""
Pieces = Sequence[bytes | memoryview]
"""A file's content, of which some may be mapped from other files."""


class ModelFiles(NamedTuple):
    model: Model
    content: bytes
    """The model's own file, which need not be on any disk. `model.weight_files` has the rest."""

    @property
    def size(self) -> int:
        return len(self.content) + sum(x.stat().st_size for x in self.model.weight_files)

    def discard(self, source: "ModelFiles") -> None:
        """Delete what only this model needs, and not the one that it was made from."""
        for file in {*self.model.weight_files} - {*source.model.weight_files}:
            if self.model.scratch and file.suffix == ONE_USE:
                file.unlink(missing_ok=True)
