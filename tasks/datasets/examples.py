"""Export a PyTorch module, with items from all over the data as its examples."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.files import FileSource
from calispan.tasks.datasets.images import ImageDecoder
from calispan.tasks.datasets.python_data import IndexedSource, SpooledSource
from calispan.tasks.datasets.source import Source
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import BadSampleError, CalispanError

_MOST_EXAMPLES, _MOST_BYTES = 64, 2**28


def exported_with(dataset: Dataset, module: Any, to: str) -> Model:
    from calispan.tasks.frontends.modules import from_module

    source = dataset.source
    if source.raw:
        raise CalispanError(f"{source.label}: holds raw bytes, which a module cannot take.")
    if isinstance(source, FileSource) and isinstance(decoder := source.decoder, ImageDecoder):
        decoder.check_scaling(f"the {type(module).__name__}")
        source = replace(source, decoder=replace(decoder, layout=decoder.options.layout or "nchw"))
    specs = dataset.inputs
    count = max(2, min(_MOST_EXAMPLES, _MOST_BYTES // (1 + dataset.sample_bytes)))
    items = []
    for sample in (*dataset.samples[:: -(-len(dataset) // count)], dataset.samples[-1]):
        with suppress(BadSampleError):  # The job names it.
            (found,) = source.read([sample])
            items.append({x.name or str(i): found.tensors[i] for i, x in enumerate(specs)})
    return from_module(module, items, _are_batches(source, items[0]), to)


def _are_batches(source: Source, first: dict[str, Any]) -> bool | None:
    """None where people give either."""
    if isinstance(source, SpooledSource):
        return source.label.endswith("Loader") or None
    if isinstance(source, IndexedSource):
        return None if isinstance(source.items, list) else False
    return all(x.shape[:1] == (1,) and x.ndim > 1 for x in first.values())
