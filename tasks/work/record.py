"""Record one chunk: load, pack, run the model and observe."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from calispan.tasks.backends import read_graph
from calispan.tasks.core.minmax import quick_extremes, untrusted
from calispan.tasks.core.statistic import Arrays, Collector, Observation
from calispan.tasks.datasets.dataset import Batch, Dataset
from calispan.tasks.graph.tensors import Tensor, input_tensor
from calispan.tasks.inference.probe import Probe
from calispan.tasks.inference.sampling import running
from calispan.tasks.inference.streams import Carrier
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.model import Model
from calispan.tasks.statistics import statistic_named
from calispan.tasks.support.stopping import check_not_stopped
from calispan.tasks.work.recorded import flattened


class _Tools(NamedTuple):
    probe: Probe | None
    collectors: dict[str, Collector]


def observed_tensors(dataset: Dataset, model: Model | None) -> tuple[Tensor, ...]:
    if model:
        return model.tensors
    return tuple(input_tensor(i, s) for i, s in enumerate(dataset.inputs) if s.dtype.kind == "f")


def record_chunk(
    model: Model | None, statistics: Sequence[str], bench: Workbench, rows: range, chunk: Dataset
) -> Arrays:
    tensors = observed_tensors(chunk, model)
    files: list[str] = []
    build = partial(_build, model, tensors, statistics, bench)
    with bench.borrowed("record", build, fresh=bool(model and model.streams_inside)) as tools:

        def collect(observation: Observation) -> None:
            check_not_stopped()
            for collector in tools.collectors.values():
                collector.add(observation)

        if model and tools.probe:
            carrier = Carrier(model)
            for index, sample, counts in chunk.in_order():
                with running(model, chunk, index):
                    tools.probe.observe(
                        carrier.inputs(sample, tools.probe), collect if counts else lambda _: None
                    )
                files += [sample.file] * counts
        else:
            for batch in chunk.batches():
                collect(_in_data(tensors, batch))
                files += batch.files
        found = {name: collector.drain() for name, collector in tools.collectors.items()}
    return {"files": np.array(files, str), **flattened(found)}


def _build(
    model: Model | None, tensors: Sequence[Tensor], statistics: Sequence[str], bench: Workbench
) -> _Tools:
    kinds = {name: statistic_named(name) for name in statistics}
    loaded, probe = bench.loaded(model) if model else None, None
    graph = cache(lambda: read_graph(loaded) if loaded else None)
    collectors = {name: kind.collector(tensors, graph) for name, kind in kinds.items()}
    if loaded:
        reads = frozenset(column for each in collectors.values() for column in each.reads)
        probe = Probe(loaded, reads, derived=any(kind.reads_derived for kind in kinds.values()))
    return _Tools(probe, collectors)


def _in_data(tensors: Sequence[Tensor], batch: Batch) -> Observation:
    blocks = [batch.blocks[tensor.key.position] for tensor in tensors]
    plain = np.empty((2, len(batch.files), len(blocks)), np.float32)
    doubtful = []
    for column, block in enumerate(blocks):
        plain[..., column] = ends = quick_extremes(block)
        doubtful += [(sample, column) for sample in untrusted(ends)]
    return Observation(
        len(batch.files), plain[0], plain[1], doubtful, lambda row, at: blocks[at][row, ...]
    )
