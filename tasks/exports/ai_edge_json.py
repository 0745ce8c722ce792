"""The file that ai-edge-quantizer's `load_calibration_results` loads."""

import json
from collections import Counter

import numpy as np

from calispan.tasks.errors import CalispanError, listing
from calispan.tasks.ranges import Ranges


def encode(ranges: Ranges) -> bytes:
    repeated = [name for name, n in Counter(t.name for t in ranges.tensors).items() if n > 1]
    if repeated:
        raise CalispanError(
            f"ai-edge-quantizer knows tensors by name, but several are named "
            f"{listing(map(repr, repeated))}. Export the model with unique names."
        )
    values = {
        tensor.name: {
            "min": np.full((1,) * tensor.rank, low).tolist(),
            "max": np.full((1,) * tensor.rank, high).tolist(),
        }
        for tensor, low, high in zip(ranges.tensors, ranges.minima, ranges.maxima, strict=True)
    }
    metadata = {"num_samples_calibrated": ranges.runs, "calispan_method": ranges.method}
    return json.dumps({"model_qsvs": values, "metadata": metadata}, allow_nan=False).encode()
