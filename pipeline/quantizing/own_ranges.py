"""The ranges that were chosen, for the tensors of the user's own file."""

from collections.abc import Sequence
from dataclasses import replace

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.plan import plan
from calispan.pipeline.quantizing.feeds import Feed
from calispan.pipeline.quantizing.request import prepared_names
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import concatenate
from calispan.tasks.methods import MinMax
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.models.model import Model


def own_ranges(chosen: Ranges, model: Model, feeds: Sequence[Feed]) -> Ranges:
    """Those that simplifying has removed are recorded now, and get their extremes."""
    with open_scheduler("sync", 1) as where:
        jobs = (plan(x.dataset, model.entered_by(x.signature), workers=1).job for x in feeds)
        found = estimate(concatenate([execute(job, where) for job in jobs]), MinMax())
    names, minima, maxima = prepared_names(model), found.minima.copy(), found.maxima.copy()
    columns, corrected = {t.name: column for column, t in enumerate(chosen.tensors)}, set()
    for column, tensor in enumerate(found.tensors):
        if (source := columns.get(names[tensor.key])) is not None:
            minima[column], maxima[column] = chosen.minima[source], chosen.maxima[source]
            corrected.update([column] * (source in chosen.corrected))
    own = replace(found, minima=minima, maxima=maxima, corrected=frozenset(corrected))
    return replace(own, method=chosen.method, options=chosen.options)
