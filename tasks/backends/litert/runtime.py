"""The Runtime for .tflite and .circle, which is LiteRT."""

from calispan.tasks.backends.litert.dequantized import float_view as float_view
from calispan.tasks.backends.litert.session import LiteRtSession
from calispan.tasks.backends.litert.single_operators import operator_times as operator_times
from calispan.tasks.backends.protocol import Probes, Session
from calispan.tasks.models.files import ModelFiles

MAY_ABORT = True


def open_session(files: ModelFiles, probes: Probes) -> Session:
    return LiteRtSession(files, probes)
