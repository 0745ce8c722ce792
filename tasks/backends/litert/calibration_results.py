"""The file that ai-edge-quantizer's `load_calibration_results` loads."""

import json
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, listing
from calispan.tasks.core.ranges import Ranges


def encode(ranges: Ranges) -> bytes:
    repeated = [name for name, n in Counter(t.name for t in ranges.tensors).items() if n > 1]
    if repeated:
        raise CalispanError(
            f"ai-edge-quantizer knows tensors by name, but several are named "
            f"{listing(map(repr, repeated))}. Export the model with unique names."
        )
    metadata = {"num_samples_calibrated": ranges.runs, "calispan_method": ranges.method}
    document = {"model_qsvs": quantization_values(ranges), "metadata": metadata}
    return json.dumps(document, allow_nan=False, default=np.ndarray.tolist).encode()


def quantization_values(ranges: Ranges) -> dict[str, dict[str, NDArray[np.float32]]]:
    """Each usable range, nested to its tensor's rank."""
    ends = {"min": ranges.minima, "max": ranges.maxima}
    return {
        tensor.name: {end: np.full((1,) * tensor.rank, ends[end][column]) for end in ends}
        for column, (tensor, usable) in enumerate(zip(ranges.tensors, ranges.usable, strict=True))
        if usable
    }
