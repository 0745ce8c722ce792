import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import calispan
from tests.helpers import make_runs, missing

MARKUP, TEX = "</td><script>alert(1)</script>&amp;", r"$\frac{a}{$ {{7*7}} \unknown$"
FILE = '"><img src=x onerror=alert(2)>\udcff.png'


@pytest.fixture
def runs():
    reach = np.random.default_rng(0).uniform(0.8, 1, (200, 5)) * [1, 9, 100, 20, 0.5]
    reach[42] *= [30, 60, 50, 3, 3]
    runs = make_runs(-reach, reach)
    runs.arrays["file"][42] = FILE
    names = ["image", MARKUP, TEX, "卷积/10", "卷积/9"]
    tensors = (t._replace(name=name) for t, name in zip(runs.tensors, names, strict=True))
    return replace(runs, tensors=tuple(tensors))


@pytest.fixture
def page():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    with sync_playwright() as playwright:
        program = next(found, playwright.chromium.executable_path)
        if not Path(program).exists():
            missing("The report was not opened in a browser. Install chromium to test it.")
        browser = playwright.chromium.launch(executable_path=program)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def test_the_report_works_in_a_browser_with_no_network(runs, page):
    calispan.report(runs, None, "report.html", against=runs.select(runs=slice(50, None)))
    events, requests = [], []
    for kind in ("console", "pageerror", "dialog", "requestfailed"):
        page.on(kind, lambda event: events.append(str(event)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("report.html").resolve().as_uri())

    def column(selector):
        return page.locator(f"#tensor-table tbody tr:visible {selector}").all_text_contents()

    def sort(heading):
        page.locator("#tensor-table").get_by_role("button", name=heading).first.click()

    assert page.locator(".finding a").first.text_content() == "1 outlier sample."
    assert page.locator("#outlier-table td.file").text_content().startswith(FILE[:-5])
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert column(".name")[:3] == [MARKUP, TEX, "image"]
    sort("max")
    assert column(".name") == ["卷积/9", "image", "卷积/10", MARKUP, TEX]
    sort("max")
    assert column(".name")[0] == TEX
    page.fill("#search", "卷积 relu")
    sort("name")
    assert column(".name") == ["卷积/9", "卷积/10"]
    page.fill("#search", "<SCRIPT>")
    assert column(".name") == [MARKUP]
    assert events == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_names_stay_text_in_plots(runs):
    found = calispan.diagnose(runs)
    for plot, names in ((found.plot_tensors(), {MARKUP, TEX}), (found.plot_histogram(TEX), {TEX})):
        assert names <= set(ElementTree.fromstring(plot.svg()).itertext())
        assert plot._repr_png_().startswith(b"\x89PNG")


def test_names_stay_text_in_a_notebook(runs):
    for value in (runs, calispan.estimate_ranges(runs), calispan.diagnose(runs)):
        assert "<script>" not in value._repr_html_()
        assert "&lt;script&gt;" in value._repr_html_()


def test_the_histogram_marks_each_methods_range(cnn, calib):
    runs = calispan.record(calib, cnn, histograms=True)
    (axes,) = calispan.diagnose(runs).plot_histogram("op_0").axes
    assert len(axes.lines) == 6
    for line in axes.lines:
        expected = calispan.estimate_ranges(runs, method=line.get_label())["op_0"]
        assert tuple(line.get_xdata()[[0, -1]]) == expected


def test_the_command_guards_its_output(cnn, calib, cli):
    calispan.record(calib, cnn, "minmax.bin")
    cli("report", "minmax.bin", "--model", cnn, "-o", "report.html")
    first = Path("report.html").read_text()
    assert "cnn.tflite" in first and str(Path.cwd()) not in first
    assert "--overwrite" in cli("report", "minmax.bin", "-o", "report.html", status=1).err
    assert ".html" in cli("report", "minmax.bin", "-o", "minmax.bin", "--overwrite", status=1).err
    cli("report", "minmax.bin", "--model", cnn, "-o", "report.html", "--overwrite")
    assert Path("report.html").read_text() == first
