"""A diagnosis as one HTML file that needs no network."""

import base64
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from calispan.pipeline.diagnosing import Diagnosis, diagnose
from calispan.pipeline.outputs import PathArg, checked_output, job_inputs, require_suffix
from calispan.pipeline.publish import publish_one
from calispan.pipeline.results import RunsLike
from calispan.tasks.errors import plural, printable
from calispan.tasks.runs import Runs
from calispan.tasks.runtimes import ModelLike, load_model
from calispan.tasks.text_table import cell_text, filled_columns

# These keep the file small enough to mail. The tensor table is always whole.
_MOST_HISTOGRAMS, _MOST_OUTLIERS, _MOST_DRIFTED = 3, 100, 25


def report(
    runs: RunsLike,
    model: ModelLike | None,
    output: PathArg,
    *,
    against: RunsLike | None = None,
    overwrite: bool = False,
) -> Diagnosis:
    """Write the findings of `diagnose`, with plots and a table of tensors, as one web page."""
    require_suffix(output, (".html", ".htm"), "a report is a web page")
    model = None if model is None else load_model(model)
    files = [Path(given) for given in (runs, against) if not isinstance(given, Runs | None)]
    target = checked_output(output, overwrite, [*files, *job_inputs(None, model)])
    found = diagnose(runs, model, against=against)
    subject = model.path.name if model else "" if isinstance(runs, Runs) else files[0].name
    page = _render(found, subject)
    publish_one(target, lambda path: path.write_text(page, encoding="utf-8"))
    return found


def _render(found: Diagnosis, subject: str) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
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
