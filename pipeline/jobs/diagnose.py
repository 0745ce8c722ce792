"""Diagnose recorded runs: which tensors are in trouble, which samples did it, and what to do."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.publishing.results import RunsLike, load_runs
from calispan.pipeline.report.diagnosis import Diagnosis
from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.channels import find_wide_channels
from calispan.tasks.diagnostics.commands import Commands
from calispan.tasks.diagnostics.convergence import measure_convergence
from calispan.tasks.diagnostics.drift import measure_drift
from calispan.tasks.diagnostics.findings import Finding
from calispan.tasks.diagnostics.outliers import find_outliers
from calispan.tasks.diagnostics.risk import assess_risk
from calispan.tasks.diagnostics.sample_findings import (
    about_convergence,
    about_drift,
    about_outliers,
    about_sameness,
    group_row,
)
from calispan.tasks.diagnostics.signals import find_signals
from calispan.tasks.diagnostics.tensor_findings import about_channels, about_flags, about_risk
from calispan.tasks.formats.matching import align
from calispan.tasks.frontends import ModelLike, load_model
from calispan.tasks.storage.paths import as_path, is_path
from calispan.tasks.storage.sharing import relative, relative_column
from calispan.tasks.support.errors import printable
from calispan.tasks.support.python_terms import public

_LEVELS = ("problem", "note", "fine")


@public
def diagnose(
    runs: RunsLike, model: ModelLike | None = None, *, against: RunsLike | None = None
) -> Diagnosis:
    """Find tensors at risk and outlier samples, and say whether there is enough data.

    Args:
        runs: A recording, or its file.
        model: The recorded model, which names the tensors of ONE's formats.
        against: Another recording of the same model, to check for drift and for bad samples.
    """
    return diagnosed(runs, model, against, None)


def diagnosed(
    runs: RunsLike, model: ModelLike | None, against: RunsLike | None, home: Path | None
) -> Diagnosis:
    """With `home`, the folder of a page, no path starts from the root."""
    model = None if model is None else load_model(model)
    loaded, other = load_runs(runs, model), None
    names = [_name(runs, "the first recording"), _name(against, "the other recording")]
    if against is not None:
        loaded, other = align([loaded, load_runs(against, model)], names)
    if home is not None:
        names = [relative(name, home) for name in names]
        loaded, other = _seen_from(loaded, home), other and _seen_from(other, home)
    signals = find_signals(loaded, read_graph(with_content(model)) if model else None)
    outliers = find_outliers(loaded, signals)
    risk = assess_risk(loaded, signals, outliers.mask)
    convergence = measure_convergence(loaded, np.flatnonzero(~outliers.mask))
    groups = [group_row(group, loaded) for group in outliers.groups]
    channels = find_wide_channels(loaded, risk)
    drift = None if other is None else measure_drift(loaded, other)

    commands = Commands(loaded, _path(runs), model.argument if model else "", _path(against), home)
    first = about_outliers(outliers, groups, loaded, commands)
    found = [first, *about_risk(risk, outliers, first.level == "problem", commands)]
    found += [*about_flags(risk, loaded, commands), *about_sameness(loaded, commands)]
    if "per_channel" in loaded.statistics:
        found.append(about_channels(channels, commands))
    found.append(about_convergence(convergence, len(outliers.rows)))
    if other and drift:
        found.insert(0, about_drift(drift, names, min(len(loaded), len(other)), commands))
        found += _problems_of(
            names[1], signals, Commands(other, _path(against), commands.model, "", home)
        )
    found.sort(key=lambda finding: _LEVELS.index(finding.level))
    return Diagnosis(loaded, found, convergence, drift, groups, channels, risk, outliers, other)


def _problems_of(name: str, signals: NDArray[np.bool_], commands: Commands) -> list[Finding]:
    """A few bad samples in the other recording are no drift, but would spoil a merge."""
    runs = commands.runs
    outliers = find_outliers(runs, signals)
    groups = [group_row(group, runs) for group in outliers.groups]
    found = [
        about_outliers(outliers, groups, runs, commands),
        *about_flags(assess_risk(runs, signals, outliers.mask), runs, commands),
        *about_sameness(runs, commands),
    ]
    return [
        each._replace(topic="drift", headline=f"In {printable(name)}: {each.headline}")
        for each in found
        if each.level == "problem"
    ]


def _seen_from(runs: Runs, home: Path) -> Runs:
    paths = {x: relative_column(runs.origins[x], home) for x in ("dataset", "file")}
    return replace(runs, origins={**runs.origins, **paths})


def _name(given: RunsLike | None, default: str) -> str:
    return str(given) if is_path(given) else default


def _path(given: object) -> str:
    return str(as_path(given).absolute()) if is_path(given) else ""
