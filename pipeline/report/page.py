"""Fill a template in `web/`, as one HTML file that needs no network."""

import base64
import gzip
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from calispan.pipeline.publishing.outputs import PathArg, require_suffix
from calispan.pipeline.report.chart import Chart
from calispan.tasks.support.errors import plural, printable
from calispan.tasks.support.text_table import Rows, cell_text, filled_columns


def check_page_name(path: PathArg) -> None:
    require_suffix(path, (".html", ".htm"), "a report is a web page")


def render(template: str, charts: Mapping[str, Sequence[Chart]], **values: Any) -> bytes:
    """The page draws each list of charts into the element whose `data-charts` names it."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calispan.pipeline.report", "web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "plural": plural, "cell": cell_text}
    environment.filters |= {"columns": _columns, "words": _words}
    plain = {name: [chart.to_dict() for chart in own] for name, own in charts.items()}
    data = _packed(json.dumps(plain, separators=(",", ":")))
    shared = {"chart_data": data, "plotly": _plotly(), "version": version("calispan")}
    return environment.get_template(template).render(**shared, **values).encode()


def _columns(rows: Rows) -> dict[str, bool]:
    """A narrow screen shows only the first ones, and findings speak of tensors by name."""
    columns = filled_columns(rows)
    return dict(sorted(columns.items(), key=lambda column: column[0] != "name"))


def _words(command: str) -> list[str]:
    """The pieces that a line may end after. A number or a span of samples is never cut."""
    return re.findall(r"[^\s,/]+[,/]?|[\s,/]", command)


@cache
def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return _packed(get_plotlyjs())


def _packed(text: str) -> str:
    """A third of the size, and with no character that could end its element."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
