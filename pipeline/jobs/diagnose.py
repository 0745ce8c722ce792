"""Diagnose recorded runs: which tensors are in trouble, which samples did it, and what to do."""

import numpy as np

from calispan.pipeline.publishing.results import RunsLike, load_runs
from calispan.pipeline.report.diagnosis import Diagnosis
from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics import findings as words
from calispan.tasks.diagnostics.convergence import measure_convergence
from calispan.tasks.diagnostics.drift import measure_drift
from calispan.tasks.diagnostics.outliers import find_outliers
from calispan.tasks.diagnostics.risk import assess_risk
from calispan.tasks.formats.matching import align

_LEVELS = ("problem", "note", "fine")


def diagnose(
    runs: RunsLike, model: ModelLike | None = None, *, against: RunsLike | None = None
) -> Diagnosis:
    """Find tensors at risk and outlier samples, and say whether there is enough data.

    Args:
        runs: A recording, or its file.
        model: The recorded model, which names the tensors of ONE's formats.
        against: Another recording of the same model, to check for drift.
    """
    model = None if model is None else load_model(model)
    loaded, drift = load_runs(runs, model), None
    found = []
    if against is not None:
        labels = [
            default if isinstance(given, Runs) else str(given)
            for given, default in ((runs, "these runs"), (against, "the other recording"))
        ]
        loaded, other = align([loaded, load_runs(against, model)], labels)
        drift = measure_drift(loaded, other)
        found.append(words.about_drift(drift, labels[1], min(len(loaded), len(other))))
    risk, outliers = assess_risk(loaded), find_outliers(loaded)
    convergence = measure_convergence(loaded, np.delete(np.arange(len(loaded)), outliers.places))
    found += [
        words.about_outliers(outliers, loaded),
        *words.about_tensors(risk),
        words.about_convergence(convergence, len(outliers.rows)),
    ]
    found.sort(key=lambda finding: _LEVELS.index(finding.level))
    return Diagnosis(loaded, found, convergence, drift, risk, outliers)
