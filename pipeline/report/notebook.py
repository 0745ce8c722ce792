"""Charts as figures. matplotlib takes longer to import than most jobs take to run, so it waits."""

from typing import TYPE_CHECKING

from calispan.pipeline.report.chart import Chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(*charts: Chart) -> "Figure":
    from calispan.pipeline.report.figures import draw

    return draw(*charts)
