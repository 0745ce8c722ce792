"""The task that reads a chunk's samples only to see which of them cannot be read."""

import numpy as np

from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.support.errors import BadSampleError, printable
from calispan.tasks.support.stopping import check_not_stopped


def screen_chunk(bench: Workbench, rows: range, chunk: Dataset) -> Arrays:
    """It stops once there are too many."""
    bad: dict[int, str] = {}
    done = 0
    while done < len(chunk) and len(bad) <= chunk.skip_bad:
        try:
            for _ in chunk.chunk(chunk.samples[done:]).load():
                check_not_stopped()
                done += 1
        except BadSampleError as error:
            bad[chunk.samples[done]] = printable(error.args[0])
            done += 1
    return {"samples": np.array(list(bad), np.int64), "reasons": np.array(list(bad.values()), str)}
