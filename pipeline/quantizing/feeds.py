"""Feeds: the data for each of a model's entry points."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Fingerprint, entry_fingerprint, job_token
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.measuring.inputs import open_inputs
from calispan.pipeline.measuring.scoring import ranking_job
from calispan.tasks.backends import overriding, read_graph
from calispan.tasks.core.tensor_ranking import rank_tensors
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.inference.sampling import sample_tensors
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.support.text_table import Row


class Feed(NamedTuple):
    signature: str
    """"" stands for the model's first subgraph."""
    dataset: Dataset

    def into(self, loaded: ModelFiles) -> ModelFiles:
        return loaded._replace(model=loaded.model.entered_by(self.signature))

    def only(self, samples: Iterable[int]) -> "Feed":
        return self._replace(dataset=replace(self.dataset, samples=tuple(sorted(samples))))

    def some(self, count: int) -> "Feed":
        """Spread over them all."""
        return self.only(self.dataset.samples[:: -(-len(self.dataset) // count)])


def open_feeds(data: DataLike, model: Model) -> tuple[list[Feed], Model]:
    """A dictionary has data for each signature, unless its keys are the names of the inputs."""
    given = {model.signature: data}
    if isinstance(data, Mapping) and not set(data) >= {spec.name for spec in model.inputs}:
        names = {"", *(each.name for each in model.signatures)}
        if names.intersection(data) or any(isinstance(x, Dataset) for x in data.values()):
            given = dict(data)
    entered = {name: model.entered_by(name) for name in given}
    if len({each.entry for each in entered.values()}) < len(given):
        raise CalispanError(f"{model.label}: one entry point is given data twice. Give it once.")
    opened = {name: open_inputs(given[name], each) for name, each in entered.items()}
    fed = next(iter(opened.values()))[1].overridden
    return [Feed(name, dataset) for name, (dataset, _) in opened.items()], overriding(model, fed)


def fingerprint_of(feeds: Sequence[Feed], model: Model, lasting: bool = False) -> Fingerprint:
    first, *others = (
        {**feed.dataset.fingerprint(lasting), **entry_fingerprint(model.entered_by(feed.signature))}
        for feed in feeds
    )
    more = {"data for other signatures": " ".join(map(job_token, others))} if others else {}
    return {**first, "model": model.digest, **more}


def sampled(
    loaded: ModelFiles, feeds: Sequence[Feed], names: Collection[str]
) -> dict[str, NDArray[Any]]:
    """The values of these tensors, as far as some sample reaches them."""
    found: dict[str, NDArray[Any]] = {}
    for feed in feeds:
        found |= sample_tensors(feed.into(loaded), feed.dataset, set(names) - found.keys())
    return found


def ranked_tensors(
    exact: ModelFiles, quantized: ModelFiles, feeds: Sequence[Feed], where: Scheduler
) -> list[Row]:
    """By how much noise each adds, over every feed."""
    errors = []
    for feed in feeds:
        job = ranking_job(feed.dataset, feed.into(exact), feed.into(quantized), where)
        errors.append(execute(replace(job, chunk_size=len(feed.dataset)), where)["errors"])
    return rank_tensors(np.concatenate(errors), exact.model, read_graph(exact))
