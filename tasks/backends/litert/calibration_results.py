"""The file that ai-edge-quantizer's `load_calibration_results` loads."""

import json
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.ranges import Ranges, by_name
from calispan.tasks.support.errors import CalispanError, listing


def encode(ranges: Ranges) -> bytes:
    counts = Counter((tensor.key.subgraph, tensor.name) for tensor in ranges.tensors)
    repeated = [name for (subgraph, name), count in counts.items() if count > 1 and not subgraph]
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
    return {
        tensor.name: {
            key: np.full((1,) * tensor.rank, end, np.float32)
            for key, end in zip(("min", "max"), ends, strict=True)
        }
        for tensor, *ends in by_name(ranges)
    }
