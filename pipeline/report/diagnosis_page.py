"""A diagnosis as a web page."""

from dataclasses import replace

import numpy as np

from calispan.pipeline.report import overview_charts
from calispan.pipeline.report.chart import Axis, Chart
from calispan.pipeline.report.diagnosis import Diagnosis, shown_rows
from calispan.pipeline.report.page import render
from calispan.pipeline.report.tensor_charts import TensorCharts
from calispan.tasks.diagnostics.privacy import blurred, revealing_columns
from calispan.tasks.diagnostics.sample_names import datasets_of
from calispan.tasks.support.errors import printable

# These keep the file small enough to mail. The tables of tensors are always whole.
_MOST_OUTLIERS, _MARKS_IN_ALL_TENSORS, _FEWEST_MARKS, _MOST_MARKS = 1000, 90_000, 12, 1000


def diagnosis_page(found: Diagnosis, subject: str) -> bytes:
    runs, risk, outliers = found.runs, found._risk, found._outliers
    marks = int(np.clip(_MARKS_IN_ALL_TENSORS // len(runs.tensors), _FEWEST_MARKS, _MOST_MARKS))
    other = found._other
    each, closer = (
        TensorCharts(runs, outliers.mask, marks, other),
        TensorCharts(runs, outliers.mask),
    )
    hidden = revealing_columns(runs) | (revealing_columns(other) if other else set())
    telling = dict.fromkeys(x.column for x in outliers.groups if x.column not in hidden)
    if hidden:  # A stretch is a sample's value in units of the usual one.
        outliers = replace(outliers, stretch=np.exp2(np.log2(outliers.stretch).round()))
    charts = {
        "outliers": [*map(closer.extremes, telling), overview_charts.outliers(outliers, runs)],
        "tensors": [overview_charts.tensors(risk), overview_charts.depth(risk, hidden)],
        "convergence": overview_charts.convergence(found.convergence),
        "drift": overview_charts.drift(found.drift, runs, other) if found.drift and other else (),
        **{
            str(tensor.key): [_withheld(tensor.label)] if column in hidden else each.of(column)
            for column, tensor in enumerate(runs.tensors)
        },
    }
    keys = {str(runs.tensors[column].key) for column in hidden}
    rows = {
        name: [blurred(row) if row.get("key") in keys else row for row in own]
        for name, own in shown_rows(found).items()
    }
    if hidden:
        rows["outliers"] = [row | {"times_wider": None} for row in rows["outliers"]]
    return render(
        "diagnosis.html",
        charts,
        found=found,
        subject=subject,
        datasets=datasets_of(runs),
        rows={**rows, "outliers": rows["outliers"][:_MOST_OUTLIERS]},
    )


def _withheld(name: str) -> Chart:
    caption = "Nothing is drawn, since its extremes are the samples' own values."
    return Chart(
        f"Extremes of {printable(name)}", caption, Axis("Sample"), Axis("Value"), height=120
    )
