"""Find the samples that cannot be read, so that a job can go on without them."""

from dataclasses import replace

import numpy as np

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.support.errors import CalispanError, listing, plural, warn
from calispan.tasks.work.score import concatenated
from calispan.tasks.work.screen import screen_chunk


def without_bad_samples(dataset: Dataset, where: Scheduler, progress: bool = False) -> Dataset:
    """Only if it allows some. The data is then read twice, but every job knows its rows at once."""
    if not dataset.skip_bad:
        return dataset
    dataset.check_typed()
    size = default_chunk_size(dataset, where.workers, runs_model=False)
    job = Job("screen", "Checking", dataset, size, screen_chunk, concatenated, concatenated)
    found = execute(job, where, progress)
    bad, reasons = found["samples"].tolist(), found["reasons"].tolist()
    if len(bad) > dataset.skip_bad or len(bad) == len(dataset):
        allowed = (
            f"more than the {dataset.skip_bad:,} of --skip-bad"
            if len(bad) < len(dataset)
            else "and no other is left"
        )
        raise CalispanError(
            f"Samples {listing(bad)} cannot be read, {allowed}. The first: {reasons[0]}"
        )
    if not bad:
        return replace(dataset, skip_bad=0)
    warn(f"{dataset.source.label}: skipping {plural(len(bad), 'bad sample')}: {listing(bad, 20)}.")
    skipped = ({"sample": x, "reason": why} for x, why in zip(bad, reasons, strict=True))
    kept = tuple(np.setdiff1d(dataset.samples, bad).tolist())
    dataset = replace(dataset, samples=kept, stream=dataset.stream and kept)
    return replace(dataset, skip_bad=0, skipped=(*dataset.skipped, *skipped))
