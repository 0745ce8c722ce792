"""The task that builds quantized models."""

from collections.abc import Sequence
from typing import NamedTuple

from calispan.tasks.backends import derived, writer_for
from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.graph.edits import Edits
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, ResourceError, one_line
from calispan.tasks.support.stopping import check_not_stopped
from calispan.tasks.targets.recipe import Recipe


class Built(NamedTuple):
    files: ModelFiles
    outcome: Outcome


def build_chunk(
    model: Model, bench: Workbench, _: range, chunk: Sequence[tuple[Recipe, Edits]]
) -> list[Built | str]:
    """For each recipe, its model or why there is none."""
    found: list[Built | str] = []
    for recipe, edits in chunk:
        check_not_stopped()
        try:
            content, outcome = writer_for(model.format).quantize(bench.loaded(model), edits, recipe)
            found.append(Built(derived(model, content, "the quantized model"), outcome))
        except (MemoryError, ResourceError):
            raise
        except CalispanError as error:
            found.append(str(error))
        except Exception as error:  # Quantizers raise all kinds, and other recipes may succeed.
            found.append(f"the quantizer failed ({type(error).__name__}: {one_line(error)}).")
    return found
