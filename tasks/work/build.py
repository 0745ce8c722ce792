"""The task that builds quantized models. Each result is a model's bytes, or why there is none."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from calispan.tasks.backends import backend_for
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.grid import Grid
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.graph.edits import Edits
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, one_line
from calispan.tasks.support.stopping import check_not_stopped


def build_chunk(
    model: Model, bench: Workbench, rows: range, chunk: Sequence[tuple[Recipe, Edits]]
) -> Arrays:
    """For each recipe, "facts/<row>" and "model/<row>"; or "failure/<row>", which says why not."""
    part, backend, loaded = {}, backend_for(model.format), bench.loaded(model)
    for row, (recipe, edits) in zip(rows, chunk, strict=True):
        check_not_stopped()
        try:
            built = backend.quantize(loaded, edits, recipe)
        except MemoryError:
            raise
        except Exception as error:  # Quantizers raise all kinds, and other recipes may succeed.
            reason = f"{type(error).__name__}: {one_line(error)}"
            part[f"failure/{row}"] = np.array(f"the quantizer failed ({reason}).")
        else:
            part[f"model/{row}"] = np.frombuffer(built.content, np.uint8)
            part[f"facts/{row}"] = np.array(
                json.dumps([built.integer, built.grids, list(built.dynamic), list(built.floats)])
            )
    return part


def built_models(count: int, parts: Iterable[Arrays]) -> list[Built | CalispanError]:
    whole = {name: values for part in parts for name, values in part.items()}

    def built(row: int) -> Built | CalispanError:
        if f"failure/{row}" in whole:
            return CalispanError(whole[f"failure/{row}"].item())
        integer, grids, *listed = json.loads(whole[f"facts/{row}"].item())
        content = whole[f"model/{row}"].tobytes()
        grids = {name: Grid(*grid) for name, grid in grids.items()}
        return Built(content, integer, grids, *listed)

    return list(map(built, range(count)))
