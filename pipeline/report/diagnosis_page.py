"""A diagnosis as a web page."""

import numpy as np

from calispan.pipeline.report import overview_charts
from calispan.pipeline.report.diagnosis import Diagnosis, shown_rows
from calispan.pipeline.report.page import render
from calispan.pipeline.report.tensor_charts import TensorCharts
from calispan.tasks.diagnostics.whereabouts import datasets_of

# These keep the file small enough to mail. The tables of tensors are always whole.
_MOST_OUTLIERS, _MARKS_IN_ALL_TENSORS, _FEWEST_MARKS, _MOST_MARKS = 1000, 90_000, 12, 1000


def diagnosis_page(found: Diagnosis, subject: str) -> bytes:
    runs, risk, outliers = found.runs, found._risk, found._outliers
    marks = int(np.clip(_MARKS_IN_ALL_TENSORS // len(runs.tensors), _FEWEST_MARKS, _MOST_MARKS))
    each, closer = TensorCharts(runs, outliers.mask, marks), TensorCharts(runs, outliers.mask)
    telling = dict.fromkeys(group.column for group in outliers.groups)
    charts = {
        "outliers": [*map(closer.extremes, telling), overview_charts.outliers(outliers, runs)],
        "tensors": [overview_charts.tensors(risk), overview_charts.depth(risk)],
        "convergence": overview_charts.convergence(found.convergence),
        "drift": overview_charts.drift(found.drift, runs) if found.drift else (),
        **{str(tensor.key): each.of(column) for column, tensor in enumerate(runs.tensors)},
    }
    rows = shown_rows(found)
    return render(
        "diagnosis.html",
        charts,
        found=found,
        subject=subject,
        datasets=datasets_of(runs),
        rows={**rows, "outliers": rows["outliers"][:_MOST_OUTLIERS]},
    )
