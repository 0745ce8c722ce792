"""Diagnosis: findings in words, with their figures and plots."""

from dataclasses import asdict, dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import lazy_loader

from calispan.tasks.core.errors import CalispanError, plural, printable
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.selection import find_tensor
from calispan.tasks.core.text_table import Row, notebook_html
from calispan.tasks.diagnostics.convergence import Convergence
from calispan.tasks.diagnostics.findings import Finding
from calispan.tasks.diagnostics.outliers import Outliers
from calispan.tasks.diagnostics.risk import Risk

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from calispan.pipeline.report import plots
else:  # matplotlib takes longer to import than most diagnoses take to run.
    plots = lazy_loader.load("calispan.pipeline.report.plots", suppress_warning=True)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Findings in words, and the figures behind them. Each list has its worst entry first."""

    runs: Runs
    findings: list[Finding]
    convergence: Convergence
    drift: list[Row] | None
    _risk: Risk
    _outliers: Outliers

    @cached_property
    def tensors(self) -> list[Row]:
        return self._risk.rows()

    @property
    def outliers(self) -> list[Row]:
        return self._outliers.rows

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, as `diagnose --json` prints it."""
        return {
            "runs": len(self.runs),
            "findings": [finding._asdict() for finding in self.findings],
            "tensors": self.tensors,
            "outliers": self.outliers,
            "convergence": asdict(self.convergence),
            "drift": self.drift,
        }

    def plot_depth(self) -> "Figure":
        """Ranges along the network."""
        return plots.depth(self._risk)

    def plot_tensors(self) -> "Figure":
        """The tensors that lose most bits."""
        return plots.tensors(self._risk)

    def plot_outliers(self) -> "Figure":
        """How far each sample stretches a range."""
        return plots.outliers(self._outliers, self.runs)

    def plot_convergence(self) -> "Figure":
        """Ranges and clipping as samples are added."""
        return plots.convergence(self.convergence)

    def plot_drift(self) -> "Figure":
        """The other recording's differences along the network."""
        if self.drift is None:
            raise CalispanError("Drift needs a second recording. Give it as against=.")
        return plots.drift(self.drift, self.runs)

    def plot_histogram(self, tensor: str) -> "Figure":
        """One tensor's values, with each method's clip points.

        Args:
            tensor: Its name or key.
        """
        return plots.histogram(self.runs, find_tensor(self.runs.tensors, tensor))

    def __repr__(self) -> str:
        problems = sum(finding.level == "problem" for finding in self.findings)
        return f"<Diagnosis of {plural(len(self.runs), 'run')}: {plural(problems, 'problem')}>"

    def __str__(self) -> str:
        return "\n".join(printable(f"{f.level}: {f.headline} {f.detail}") for f in self.findings)

    def _repr_html_(self) -> str:
        items = (f"<p><b>{f.headline}</b> {escape(printable(f.detail))}</p>" for f in self.findings)
        return notebook_html("".join(items))
