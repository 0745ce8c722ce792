"""The reports in Chromium, with no network."""

import io
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright
from pypdf import PdfReader

import calispan
from calispan.pipeline.report.model_page import model_page
from tests import models
from tests.helpers import make_runs, missing, random_samples, write_dataset
from tests.pipeline.report.conftest import FILE, MARKUP, TEX

LONG_NAME = ";".join(f"model/block_{n}/convolution" for n in range(12))
CUT = """[...document.querySelectorAll("main :is(.scroll, td, code)")]
    .filter((x) => x.scrollWidth > x.clientWidth + 1 || x.scrollHeight > x.clientHeight + 1)
    .filter((x) => x.clientWidth).length"""
PHONE = {"viewport": {"width": 390, "height": 740}}
PLOTS = "(x) => [...document.querySelectorAll(`${x} .plot`)].map((plot) => plot.data)"
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    with sync_playwright() as playwright:
        program = next(found, playwright.chromium.executable_path)
        if not Path(program).exists():
            missing("The report was not opened in a browser. Install chromium to test it.")
        with playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu"]
        ) as launched:
            yield launched


@pytest.fixture
def opened(browser):
    """Opens a report. The test fails if the page logs anything or asks for any other file."""
    events, contexts = [], []

    def open_page(path="report.html", **options):
        contexts.append(
            browser.new_context(
                offline=True, permissions=["clipboard-read", "clipboard-write"], **options
            )
        )
        page, address = contexts[-1].new_page(), Path(path).resolve().as_uri()
        for kind in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(kind, lambda event: events.append(str(event)))
        page.on(
            "request",
            lambda x: x.url == address or x.url.startswith("data:") or events.append(x.url),
        )
        page.goto(address)
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert events == []


def test_tables_sort_and_search_and_names_stay_text(runs, opened):
    calispan.report(runs, None, "report.html", against=runs.select(runs=slice(50, None)))
    page = opened()

    def names():
        return page.locator("#tensor-table tbody tr:visible .name").all_text_contents()

    def sort(heading):
        page.locator("#tensor-table").get_by_role("button", name=heading).first.click()

    assert page.locator(".finding a").first.text_content() == "1 outlier sample."
    assert page.locator("#outlier-table td.file").text_content().startswith(FILE[:-5])
    assert {"<b>i</b>", TEX} <= {x.strip() for x in page.locator(".ytick text").all_text_contents()}
    assert names()[:3] == [MARKUP, TEX, "<b>i</b>"]
    sort("max")
    assert names() == ["卷积/9", "<b>i</b>", "卷积/10", MARKUP, TEX]
    sort("max")
    assert names()[0] == TEX
    page.fill("#search", "卷积 relu")
    sort("name")
    assert names() == ["卷积/9", "卷积/10"]
    page.fill("#search", "<SCRIPT>")
    assert names() == [MARKUP]


@pytest.mark.thorough
def test_a_tensor_is_chosen_and_a_command_is_copied_by_keyboard(cnn, opened, monkeypatch):
    samples = random_samples(40, (1, 8, 8, 3))
    samples[[3, 30]] *= 50
    data = write_dataset("it's a $(file).h5", samples)
    runs = calispan.record(data, cnn, "r.zarr", histograms=True, per_channel=True)
    calispan.report("r.zarr", None, "report.html")
    page = opened()
    button = page.locator("#tensor-table").get_by_role("button", name="op_1", exact=True)
    button.press("Enter")
    expect(page.locator("#chosen")).to_be_focused()
    titles = [f"{x} of {runs.tensors[2].name}" for x in ("Extremes", "Histogram", "Channels")]
    assert page.locator("#chosen h3").all_text_contents() == titles
    extremes, histogram, _ = page.evaluate(
        "[...document.querySelectorAll('#chosen .plot')].map((x) => x.data)"
    )
    assert max(extremes[1]["y"]) == pytest.approx(runs.maxima[:, 2].max(), 1e-3)
    assert len(histogram) == 7
    for method in histogram[1:]:
        expected = calispan.estimate_ranges(runs, method=method["name"])["op_1"]
        assert method["x"][::3] == pytest.approx(expected, 1e-3)
    page.keyboard.press("Escape")
    expect(button).to_be_focused()

    page.locator(".copy").first.press("Enter")
    expect(page.locator(".copy").first).to_have_text("Copied")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    subprocess.run(page.evaluate("navigator.clipboard.readText()"), shell=True, check=True)
    cleaned = calispan.diagnose("r-clean.zarr")
    assert (len(cleaned.runs), cleaned.outliers) == (38, [])


@pytest.fixture(params=["diagnosis", "model"])
def either_report(request, cnn, calib):
    if request.param == "model":
        calispan.quantize(calib, cnn, "q.tflite", method="minmax", report="report.html")
        return
    reach = np.random.default_rng(0).uniform(0.8, 1, (100, 60))
    ours, theirs = make_runs(-reach, reach), make_runs(-3 * reach, 3 * reach)
    tensors = tuple(t._replace(name=f"{LONG_NAME}/{t.name}") for t in ours.tensors)
    ours, theirs = (replace(each, tensors=tensors) for each in (ours, theirs))
    calispan.report(ours, None, "report.html", against=theirs)
    assert Path("report.html").read_text().count(f">{LONG_NAME}/") == 120  # In both tables.


@pytest.mark.thorough
def test_it_suits_a_dark_phone_and_then_paper(either_report, opened):
    page = opened(viewport={"width": 360, "height": 740}, color_scheme="dark")
    # Plotly hides a tick's label that would be cut off, and the measured speed moves the ticks.
    texts = "[...document.querySelectorAll('.plot text')].filter((x) => x.style.display != 'none')"
    fills = f"[...new Set({texts}.map((x) => getComputedStyle(x).fill))]"
    assert page.evaluate(OVERFLOW) == 0
    boxes = page.evaluate(f"{texts}.map((x) => x.getBoundingClientRect())")
    assert min(box["height"] for box in boxes) >= 12
    assert page.evaluate(fills) == ["rgb(228, 232, 236)"]

    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    page.wait_for_function(f"() => {fills}.join() == 'rgb(28, 35, 41)'")
    assert page.evaluate(OVERFLOW) == page.evaluate(CUT) == 0
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.thorough
def test_every_row_of_a_long_table_can_be_reached(opened):
    reach = np.random.default_rng(0).uniform(0.8, 1, (10, 250))
    calispan.report(make_runs(-reach, reach), None, "report.html")
    page = opened()
    rows = page.locator("#tensor-table tbody tr:visible")
    for count in (100, 200, 250):
        expect(rows).to_have_count(count)
        rows.last.get_by_role("button").focus()
    page.fill("#search", "relu")
    page.emulate_media(media="print")
    expect(rows).to_have_count(249)


@pytest.fixture
def drifted():
    """120 tensors. One grows 9 times as wide in the usual run, but not in the widest quarter."""
    reach = np.random.default_rng(0).uniform(0.95, 1, (400, 120))
    reach[::3, 7] *= 30
    other = reach * np.where(np.arange(120) < 5, 3, 1)
    other[:, 7] = np.maximum(reach[:, 7], 9)
    reach[101::13] *= 400
    calispan.report(make_runs(-reach, reach), None, "report.html", against=make_runs(-other, other))


def test_a_phone_shows_names_whole_numbers_and_a_sign_of_more_columns(drifted, opened):
    page = opened(**PHONE)
    for cell in page.locator("table:has(.name) tbody tr:first-child :is(.name, .key)").all():
        box = cell.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
    sign = page.locator(".more:has(+ * #tensor-table)")
    expect(sign).to_have_text(re.compile(r"\d+ more columns →"))
    page.locator("#tensor-table th").last.scroll_into_view_if_needed()
    expect(sign).to_have_text("← Earlier columns")
    command = page.locator(".command code", has_text="--exclude").first
    numbers = command.locator("i", has_text=re.compile(r"^\d+,?$")).all()
    assert len(numbers) > 20 and {x.bounding_box()["height"] for x in numbers} == {20}
    assert command.evaluate("(x) => x.clientHeight") % 20 == 0


def test_drift_names_what_moved_most_and_shows_both_recordings(drifted, opened):
    page = opened()
    assert (
        "differs most in layer/7 (9." in page.locator(".finding", has_text="Drift in").inner_text()
    )
    first = page.locator("#drift-table tbody tr").first
    assert first.locator(".key").inner_text() == "op_6"
    widths, clipped = page.evaluate(PLOTS, "[data-charts=drift]")
    assert "layer/7 (op_6)" in widths[1]["hovertext"] and clipped[-1]["y"] == [0.025, 0.025]
    ticks = page.locator("[data-charts=drift] .plot").first.locator(".xtick").all_text_contents()
    assert ticks == ["input_0", "op_23", "op_47", "op_71", "op_95"]
    assert page.evaluate(PLOTS, "[data-charts=convergence]")[1][-1]["y"] == [0.02, 0.02]
    first.get_by_role("button").click()
    expect(page.locator("#chosen")).to_be_focused()
    for plot in page.evaluate(PLOTS, "#chosen"):
        assert "The other recording" in [x["name"] for x in plot]


def test_going_back(drifted, opened):
    page = opened()
    page.locator("#tensor-table").get_by_role("button", name="op_3", exact=True).click()
    expect(page.locator("#chosen")).to_be_focused()
    page.fill("#search", "layer/11")
    page.click("#back")
    expect(page.locator("#search")).to_be_focused()
    page.goto("data:text/html,elsewhere")
    page.go_back()
    expect(page.locator("#search")).to_have_value("layer/11")
    expect(page.locator("#tensor-table tbody tr:visible")).to_have_count(11)


def test_print_has_nine_points_and_headings_on_every_page(drifted, opened):
    page = opened(viewport={"width": 700, "height": 1000})
    page.emulate_media(media="print")
    assert (
        page.locator("#tensor-table td").first.evaluate("(x) => getComputedStyle(x).fontSize")
        == "12px"
    )
    sheets = [x.extract_text() for x in PdfReader(io.BytesIO(page.pdf())).pages]
    long = [text for text in sheets if text.count("RELU") > 10]
    assert len(long) > 1 and all(re.search(r"op\s+type", text) for text in long)


@pytest.mark.thorough
def test_a_step_that_was_kept_at_a_loss_says_why(cnn, calib, opened):
    account = calispan.quantize(calib, cnn, "q.tflite", method="minmax")._account
    steps = [
        {"step": x, "gain_db": y, "kept": True} for x, y in (("selection", -0.6), ("rounding", 3))
    ]
    Path("report.html").write_bytes(model_page(replace(account, steps=steps), Path().absolute()))
    page = opened()
    assert (
        "Selection was kept since later steps" in page.locator("[data-charts=steps]").inner_text()
    )
    ((kept, lost),) = page.evaluate(PLOTS, "[data-charts=steps]")
    assert (kept["x"], lost["x"]) == ([None, 3], [-0.6, None]) and kept["marker"] != lost["marker"]


@pytest.mark.thorough
def test_wide_channels_and_a_refused_model_on_a_phone(opened):
    samples = random_samples(40, (1, 3, 8, 8))
    wide = random_samples(40, (4, 64)) * np.where(np.arange(64) == 5, 99, 1).astype("f4")
    calispan.report(calispan.record(wide, per_channel=True), None, "report.html")
    page = opened(**PHONE)
    page.locator("#channel-table tbody button").first.click()
    expect(page.locator("#chosen h3").last).to_contain_text("Channels of")
    assert page.evaluate(OVERFLOW) == 0

    model = models.onnx_cnn(Path("m.onnx"))
    ruined = onnx.load(model)
    ruined.graph.node[2].op_type = "Neg"
    onnx.save(ruined, "ruined.onnx")
    assert calispan.compare(samples, model, "ruined.onnx", report="refused.html").shortfalls
    page = opened("refused.html", **PHONE)
    assert page.locator(".finding.problem a").first.inner_text() == "The model is ruined."
    assert page.evaluate(OVERFLOW) == 0
