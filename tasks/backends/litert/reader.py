"""The Reader for .tflite and .circle."""

from collections.abc import Sequence

from calispan.tasks.backends.litert.describe import describe as describe
from calispan.tasks.backends.litert.graph import read_graph as read_graph


def without_defaults(content: bytes, names: Sequence[str]) -> bytes:
    return content  # No input has one.
