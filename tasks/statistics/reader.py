"""Read a steady column, such as weights that a model unpacks, only once for each chunk."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.statistic import Observation


class Reader:
    def __init__(self, tensors: int) -> None:
        self._tensors, self._seen = tensors, Counter[frozenset[int]]()

    def columns(self, observation: Observation) -> list[int]:
        steady = observation.repeats.steady
        self._seen[steady] += 1
        read = steady if self._seen[steady] > 1 else ()
        own = range(self._tensors) if observation.columns is None else observation.columns
        return [column for column in own if column not in read]

    def drain(self) -> NDArray[np.int64]:
        """What each column's counts must be multiplied by."""
        times = np.ones(self._tensors, np.int64)
        for steady, count in self._seen.items():
            times[list(steady)] = count
        self._seen.clear()
        return times
