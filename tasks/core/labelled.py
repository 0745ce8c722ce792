"""Runs as an xarray Dataset, with the run store's names for everything."""

from typing import Any

import numpy as np

from calispan.tasks.core.errors import require
from calispan.tasks.core.runs import ORIGINS, TABLES, Runs
from calispan.tasks.formats.zarr_store import LazyArrays
from calispan.tasks.statistics.histograms import bin_edges


def runs_to_xarray(runs: Runs) -> Any:
    xarray = require("xarray", "notebook")
    if isinstance(runs.arrays, LazyArrays):
        runs.arrays.check_whole()
        stored = xarray.open_zarr(runs.arrays.path, consolidated=False, mask_and_scale=False)
        tables = {name: stored[name].data for name in TABLES}
    else:
        tables = {name: runs.arrays[name] for name in TABLES}
    tables["observed"] = ~np.isnan(tables["min"])
    variables = {name: (("run", "tensor"), table) for name, table in tables.items()}
    coordinates = {
        "run": runs.indices,
        "tensor": [tensor.label for tensor in runs.tensors],
        **{name: ("run", runs.arrays[name]) for name in ORIGINS},
        **{
            name: ("tensor", [tensor.row()[name] for tensor in runs.tensors])
            for name in ("key", "name", "op_type")
        },
    }
    if runs.histograms:
        bins = runs.histograms.used_bins()
        counts = runs.histograms.table(range(len(runs.tensors)), bins)
        variables["histogram"] = (("tensor", "bin"), counts)
        lower, upper = bin_edges(bins)
        coordinates |= {"bin": bins, "bin_lower": ("bin", lower), "bin_upper": ("bin", upper)}
    return xarray.Dataset(variables, coordinates)
