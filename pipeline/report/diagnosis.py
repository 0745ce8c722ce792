"""Diagnosis: findings in words, with their figures and plots."""

from dataclasses import asdict, dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

from calispan.pipeline.report import overview_charts
from calispan.pipeline.report.notebook import figure
from calispan.pipeline.report.tensor_charts import TensorCharts
from calispan.tasks.core.runs import Runs, take_columns
from calispan.tasks.core.selection import find_tensor
from calispan.tasks.diagnostics.convergence import Convergence
from calispan.tasks.diagnostics.findings import Finding
from calispan.tasks.diagnostics.outliers import Outliers
from calispan.tasks.diagnostics.risk import Risk
from calispan.tasks.diagnostics.sample_names import datasets_of
from calispan.tasks.support.errors import CalispanError, listing, plural
from calispan.tasks.support.text_table import Row, notebook_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Findings in words, and the figures behind them. Each list has its worst entry first."""

    runs: Runs
    findings: list[Finding]
    convergence: Convergence
    drift: list[Row] | None
    groups: list[Row]
    channels: list[Row]
    _risk: Risk
    _outliers: Outliers
    _other: Runs | None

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
            "findings": [{**each._asdict(), "detail": each.detail} for each in self.findings],
            "tensors": self.tensors,
            "outliers": self.outliers,
            "groups": self.groups,
            "channels": self.channels,
            "convergence": asdict(self.convergence),
            "drift": self.drift,
        }

    def plot_depth(self) -> "Figure":
        """Ranges along the network."""
        return figure(overview_charts.depth(self._risk))

    def plot_tensors(self) -> "Figure":
        """The tensors that lose most bits."""
        return figure(overview_charts.tensors(self._risk))

    def plot_outliers(self) -> "Figure":
        """How far each sample stretches a range."""
        return figure(overview_charts.outliers(self._outliers, self.runs))

    def plot_convergence(self) -> "Figure":
        """Ranges and clipping as samples are added."""
        return figure(*overview_charts.convergence(self.convergence))

    def plot_drift(self) -> "Figure":
        """The other recording's differences along the network."""
        if self.drift is None or self._other is None:
            raise CalispanError("Drift needs a second recording. Give it as against=.")
        return figure(*overview_charts.drift(self.drift, self.runs, self._other))

    def plot_histogram(self, tensor: str) -> "Figure":
        """One tensor's values, with each method's clip points.

        Args:
            tensor: Its name or key.
        """
        return figure(self._charts_of(tensor).histogram(0))

    def plot_extremes(self, tensor: str) -> "Figure":
        """One tensor's minimum and maximum in each sample.

        Args:
            tensor: Its name or key.
        """
        return figure(self._charts_of(tensor).extremes(0))

    def plot_channels(self, tensor: str) -> "Figure":
        """The range of each of one tensor's channels.

        Args:
            tensor: Its name or key.
        """
        return figure(self._charts_of(tensor).channels(0))

    def _charts_of(self, tensor: str) -> TensorCharts:
        column = find_tensor(self.runs.tensors, tensor)
        alone = take_columns(self.runs, [column], [self.runs.tensors[column]])
        other = self._other and take_columns(self._other, [column], alone.tensors)
        return TensorCharts(alone, self._outliers.mask, other=other)

    def __repr__(self) -> str:
        problems = sum(finding.level == "problem" for finding in self.findings)
        return f"<Diagnosis of {plural(len(self.runs), 'run')}: {plural(problems, 'problem')}>"

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))

    def _repr_html_(self) -> str:
        items = (
            f"<p><b>{each.headline}</b> {escape(each.explanation)}</p>"
            + (f"<pre>{escape(each.command)}</pre>" if each.command else "")
            for each in self.findings
        )
        return notebook_html("".join(items))


def shown_rows(found: Diagnosis) -> dict[str, list[Row]]:
    """The tables for a reader, without the columns that would say nothing."""
    idle = {"drifted", "offset", "move"}
    if not datasets_of(found.runs)[1:]:
        idle |= {"dataset", "worst_file"}
    if all(row["run"] == row["sample"] for row in found.outliers):
        idle.add("run")
    tables = {
        "outliers": found.outliers,
        "tensors": found.tensors,
        "channels": [
            {**x, "wide_channels": listing(x["wide_channels"], 20)} for x in found.channels
        ],
        "drift": [row for row in found.drift or () if row["drifted"]],
    }
    return {
        name: [{key: value for key, value in row.items() if key not in idle} for row in rows]
        for name, rows in tables.items()
    }
