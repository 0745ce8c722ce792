"""A diagnosis as one HTML file that needs no network."""

import base64
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from calispan.pipeline.report.diagnosis import Diagnosis
from calispan.tasks.core.errors import plural, printable
from calispan.tasks.core.text_table import cell_text, filled_columns

# These keep the file small enough to mail. The tensor table is always whole.
_MOST_HISTOGRAMS, _MOST_OUTLIERS, _MOST_DRIFTED = 3, 100, 25


def render(found: Diagnosis, subject: str) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calispan.pipeline.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "plural": plural, "cell": cell_text}
    environment.filters |= {"columns": filled_columns, "image": _image}
    return environment.get_template("page.html").render(
        found=found,
        subject=subject,
        datasets=_distinct(found.runs.arrays["dataset"]),
        worst=[row["key"] for row in found.tensors[:_MOST_HISTOGRAMS]],
        outliers=found.outliers[:_MOST_OUTLIERS],
        drifted=[row for row in found.drift or () if row["drifted"]][:_MOST_DRIFTED],
        version=version("calispan"),
    )


def _distinct(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name]


def _image(plot: Any) -> str:
    """In an <img>, an SVG can run nothing and its ids cannot clash with another's."""
    return f"data:image/svg+xml;base64,{base64.b64encode(plot.svg()).decode()}"
