"""The activations between two blocks, in a Zarr store. They last only until the next is done.

An array holds the bytes of one chunk of samples, and its attributes say which tensors those are.
Thousands are written, each once and by one task, so that is done without zarr's own machinery.
"""

import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.formats.zarr_io import attributes, write_group
from calispan.tasks.storage.paths import delete, is_remote, make_folder, put
from calispan.tasks.support.errors import CalispanError, InterruptedJobError, file_errors
from calispan.tasks.support.mapped import mapped_file

Tensors = Mapping[str, NDArray[Any]]
_ALIGNMENT = 64


@dataclass(frozen=True)
class Activations:
    """One group of arrays."""

    folder: Path
    label: str
    """The store that messages name."""

    def create(self) -> None:
        with file_errors(self.label, "write"):
            write_group(self.folder, {})

    def drop(self) -> None:
        with file_errors(self.label, "write"):
            delete(self.folder)

    def save(self, name: str, samples: Sequence[Tensors]) -> None:
        pieces: list[Any] = []
        for values in (values for sample in samples for values in sample.values()):
            pieces += [np.ravel(values).view(np.uint8).data, bytes(-values.nbytes % _ALIGNMENT)]
        checksum, size = 0, sum(map(len, pieces))
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        listed = [[(x, y.dtype.str, y.shape) for x, y in sample.items()] for sample in samples]
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [size],
            "data_type": "uint8",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(1, size)]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "bytes"}],
            "attributes": {"samples": listed, "crc32": checksum},
        }
        with file_errors(self.label, "write"):
            make_folder(array := self.folder / name)
            put(array / "c.0", lambda file: file.writelines(pieces))
            put(array / "zarr.json", lambda file: file.write(json.dumps(document).encode()))

    def load(self, name: str) -> list[dict[str, NDArray[Any]]]:
        described, content = self._read(name)
        samples, start = list[dict[str, NDArray[Any]]](), 0
        for listed in described["samples"]:
            samples.append({})
            for tensor, dtype, shape in listed:
                values = np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape)
                samples[-1][tensor] = values
                start += values.nbytes + -values.nbytes % _ALIGNMENT
        return samples

    def holds(self, names: Iterable[str]) -> bool:
        """They are never flushed, so after a power cut only their checksums tell."""
        with suppress(CalispanError, ValueError):
            return all(x["crc32"] == zlib.crc32(y) for x, y in map(self._read, names))
        return False

    def _read(self, name: str) -> tuple[dict[str, Any], Any]:
        if not (described := attributes(self.folder / name)):
            raise InterruptedJobError(
                f"{self.label}: part of this job's saved work vanished while it ran. "
                "Make sure that nothing else removes files there."
            )
        with file_errors(self.label):
            path = self.folder / name / "c.0"
            is_mapped = not is_remote(path) and path.stat().st_size
            return described, mapped_file(path) if is_mapped else path.read_bytes()
