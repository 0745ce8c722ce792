"""Check a quantized model for its target, and hold the target's own outputs to our score."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calispan.tasks import checkers
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.checkers.verdict import Fault, Verdict
from calispan.tasks.core.differences import difference
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.graph.parts import Parts
from calispan.tasks.inference.runner import Runner
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.targets.target import Target

_SAMPLES = 8
# Two runtimes round differently, and a few samples show that.
_MOST_LOSS_DB, _EXACT_ENOUGH_DB = 3, 40


def checked(
    target: Target,
    reference: ModelFiles,
    quantized: ModelFiles,
    dataset: Dataset,
    parts: Sequence[Parts],
) -> Verdict:
    few = dataset.chunk(dataset.samples[:_SAMPLES])
    loaded = [sample._replace(starts=True) for sample in few.load()]
    samples = [sample.tensors for sample in loaded]
    verdict = checkers.check(target, quantized, samples)
    if not verdict.outputs or reference.model.stateful:
        return verdict
    bench, found = Workbench({x.model.file_digest: x.content for x in (reference, quantized)}), []
    for files in (reference, quantized):
        runner = Runner(
            bench, files.model, reference.model, (), Probes(plain_kernels=target.plain_kernels)
        )
        found.append(
            [runner.run(few, *each).outputs() for each in zip(few.samples, loaded, strict=True)]
        )
    order = list(map(runner.place_of, range(len(reference.model.outputs))))
    theirs = [[outputs[place] for place in order] for outputs in verdict.outputs]
    ours, own = (_worst_db(found[0], outputs, parts) for outputs in (found[1], theirs))
    if np.isnan(ours):
        return verdict
    scores = f"{own:.1f} dB on {len(samples)} samples, where calispan measures {ours:.1f}"
    if own >= min(ours - _MOST_LOSS_DB, _EXACT_ENOUGH_DB):
        return verdict._replace(figures=f"It gives {scores}. {verdict.figures}".strip())
    faults = checkers.suspects(target, quantized) or [Fault("", "", f"it gives only {scores}")]
    return verdict._replace(faults=faults)


def _worst_db(wanted: Sequence[Any], found: Sequence[Any], parts: Sequence[Parts]) -> float:
    """Of the float outputs whose rows keep their places. NaN if there is none."""
    errors = np.array(
        [[x[:2] for x in map(difference, *pair)] for pair in zip(wanted, found, strict=True)]
    )
    signal, noise = errors.sum(axis=0)[[not x.selection for x in parts[: errors.shape[1]]]].T
    with np.errstate(all="ignore"):
        return float(
            np.fmin.reduce(10 * np.log10(signal[signal > 0] / noise[signal > 0]), initial=np.nan)
        )
