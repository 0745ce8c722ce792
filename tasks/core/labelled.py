"""Statistics as an xarray Dataset, with the run store's names for everything."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.statistic import Arrays, Statistic
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.support.errors import require


def labelled(
    tensors: Sequence[Tensor],
    runs: NDArray[np.int64],
    origins: Arrays,
    statistics: Iterable[Statistic],
) -> Any:
    xarray = require("xarray", "notebook")
    rows = [tensor.row() for tensor in tensors]
    variables: dict[str, Any] = {}
    coordinates: dict[str, Any] = {
        "run": runs,
        "tensor": [tensor.label for tensor in tensors],
        **{name: ("run", values) for name, values in origins.items()},
        **{name: ("tensor", [row[name] for row in rows]) for name in ("key", "name", "op_type")},
    }
    for statistic in statistics:
        for name, (dimensions, values, is_coordinate) in statistic.variables(tensors).items():
            (coordinates if is_coordinate else variables)[name] = (dimensions, values)
    return xarray.Dataset(variables, coordinates)
