import base64
import gzip
import json
import pickle
import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import calispan
from tests.deployed import infer
from tests.helpers import commands_in, make_runs, random_samples, refused, write_dataset
from tests.pipeline.report.conftest import MARKUP, TEX


def test_names_stay_text_in_plots(runs):
    found = calispan.diagnose(runs)
    for plot, names in ((found.plot_tensors(), {MARKUP, TEX}), (found.plot_histogram(TEX), {TEX})):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            plot.savefig("plot.svg")
        shown = "".join(ElementTree.parse("plot.svg").getroot().itertext())
        assert all(name[-4:] in shown for name in names)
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


def charts_in(path):
    packed = re.search(r'id="chart-data"[^>]*>([^<]*)', Path(path).read_text())[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def test_thinning_keeps_the_outliers_and_says_so():
    reach = np.random.default_rng(0).uniform(0.8, 1, (20_000, 3))
    reach[[5, 6, 7, 12_345]] *= 30
    calispan.report(make_runs(-reach, reach), None, "report.html")
    for chart in (*charts_in("report.html")["outliers"], charts_in("report.html")["op_1"][0]):
        usual, odd = chart["series"]
        assert set(odd["x"]) == {5, 6, 7, 12_345}
        assert len(usual["x"]) <= 2000 and "are drawn" in chart["caption"]


def test_a_comparison_names_the_samples_that_suffer_most(cnn, cli):
    samples = random_samples(40, (1, 8, 8, 3))
    flags = ["--model", cnn, "--keep-float", "op_0", "--io", "float32", "--save-recipe", "r.json"]
    cli("quantize", write_dataset("x.h5", samples), *flags, "--method", "minmax", "-o", "q.tflite")
    samples[23] *= 40
    command = ["compare", write_dataset("y.h5", samples), "--model", cnn, "--quantized", "q.tflite"]
    command += ["--exclude", "0-4", "--report", "c.html"]
    cli(*command)
    assert "the recipe has the reason" in Path("c.html").read_text()
    assert "--overwrite" in cli(*command, status=1).err
    (why,) = {
        x["why"]
        for x in json.loads(Path("r.json").read_text())["tensors"]
        if x.get("why") and x["op_type"] == "CONV_2D"
    }
    cli(*command, "--overwrite", "--recipe", "r.json")
    assert why in Path("c.html").read_text().split('id="precision-table"')[1]

    wanted, found = (infer(model, samples) for model in (cnn, "q.tflite"))
    decibels = 10 * np.log10(
        (wanted**2).sum(axis=(1, 2)) / ((wanted - found) ** 2).sum(axis=(1, 2))
    )
    (chart,) = charts_in("c.html")["samples"]
    drawn = {
        x: y for series in chart["series"] for x, y in zip(series["x"], series["y"], strict=True)
    }
    assert drawn == pytest.approx({i: min(decibels[i], 80) for i in range(5, 40)}, abs=0.02)
    first = re.search(r'id="sample-table".*?data-value="(\d+)"', Path("c.html").read_text(), re.S)[
        1
    ]
    assert int(first) == 5 + decibels[5:].argmin()


@pytest.mark.filterwarnings("ignore:The model is")
def test_a_poor_models_command_keeps_the_flags_for_its_hardware(cnn, calib, cli):
    flags = ["--integer-only", "--io", "uint8"]
    spoilt = ["--method", "minmax", "--set", "input_0=0,0.001", "--no-repair"]
    cli("quantize", calib, "--model", cnn, *flags, *spoilt, "-o", "q.tflite", "--report", "q.html")
    assert f"{' '.join(flags)} --min-sqnr" in commands_in("q.html")[0]


@pytest.mark.thorough
def test_both_results_have_the_reports_plots_even_when_pickled(cnn, calib):
    made = calispan.quantize(calib, cnn, "q.tflite", report="q.html")
    compared = calispan.compare(calib, cnn, "q.tflite")
    for result in (made, compared):
        copy = pickle.loads(pickle.dumps(result))
        for plot in (copy.plot_depth, copy.plot_samples, copy.plot_cost):
            assert plot()._repr_png_().startswith(b"\x89PNG")
    bars = [bar.get_width() for bar in made.plot_steps().axes[0].patches if bar.get_width()]
    assert sorted(bars) == sorted(row["gain_db"] for row in made.steps if row["gain_db"])
    (depth,) = charts_in("q.html")["depth"]
    assert depth["series"][0]["y"][-1] == pytest.approx(made.scores.sqnr_db, abs=0.5)
    with refused("recipe="):
        compared.plot_steps()
    with refused("web page"):
        calispan.quantize(calib, cnn, "other.tflite", report="q.txt")


@pytest.mark.filterwarnings("error")
def test_every_plot_of_a_diagnosis_is_a_figure(runs):
    found = calispan.diagnose(runs, against=runs.select(runs=slice(50, None)))
    plots = found.plot_outliers(), found.plot_depth(), found.plot_convergence(), found.plot_drift()
    assert all(plot._repr_png_().startswith(b"\x89PNG") for plot in plots)
    _, odd, other = found.plot_extremes("op_0").axes[0].collections
    assert other.get_offsets()[:, 0].min() == 50
    assert odd.get_offsets().tolist() == [[42, runs.minima[42, 1]], [42, runs.maxima[42, 1]]]
