import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from PIL import Image

import calispan
from calispan.tasks.diagnostics import spans
from tests.helpers import any_runs, make_runs, random_samples, refused

PLANTED = [7, 123, 321]


def symmetric(reach):
    return make_runs(-np.asarray(reach), reach)


def bounded(count, tensors=6, seed=0):
    return np.random.default_rng(seed).uniform(0.8, 1, (count, tensors))


def problems(found):
    return [finding.headline for finding in found.findings if finding.level == "problem"]


@pytest.mark.parametrize("scale", [255, 10, 1 / 255])
def test_planted_samples_are_exactly_the_outliers(cnn, scale):
    samples = random_samples(500, (1, 8, 8, 3))
    samples[PLANTED] *= scale
    calispan.record(samples, cnn, "minmax.bin")
    assert sorted(row["sample"] for row in calispan.diagnose("minmax.bin").outliers) == PLANTED


def test_clean_data_raises_no_alarm(cnn):
    found = calispan.diagnose(calispan.record(random_samples(500, (1, 8, 8, 3)), cnn))
    assert found.outliers == []
    assert problems(found) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_long_natural_tail_raises_no_alarm(seed):
    reach = np.random.default_rng(seed).lognormal(0, 0.5, (500, 1)) * bounded(500)
    assert calispan.diagnose(symmetric(reach)).outliers == []


def test_the_advice_can_be_pasted_and_gains_what_it_promises(cnn, cli):
    samples = random_samples(200, (1, 8, 8, 3))
    samples[[20, 150]] *= 50
    calispan.record(calispan.open_dataset(samples, exclude="0-9"), cnn, "runs.zarr")
    assert "--exclude 20,150 " in cli("diagnose", "runs.zarr", status=1).out
    cli("ranges", "runs.zarr", "--exclude", "20,150", "-o", "clean.json")
    clean, whole = calispan.read_ranges("clean.json"), calispan.estimate_ranges("runs.zarr")
    kept = calispan.record(np.delete(samples, [*range(10), 20, 150], axis=0), cnn)
    np.testing.assert_array_equal(clean.maxima, kept.maxima.max(axis=0))
    before, after = (r.maxima.clip(0) - r.minima.clip(None, 0) for r in (whole, clean))
    outliers = json.loads(cli("diagnose", "runs.zarr", "--json", status=1).out)["outliers"]
    assert outliers[-1]["bits_gained"] == pytest.approx(np.log2(before / after).mean(), abs=1e-5)


def test_an_outlier_is_traced_to_its_file(cnn):
    Path("photos").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 20, (30, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels * (12 if i == 11 else 1)).save(f"photos/{i}.png")
    photos = calispan.open_dataset("photos", preprocessing=calispan.Preprocessing(std=1))
    calispan.record(photos, cnn, "runs.zarr")
    (outlier,) = calispan.diagnose("runs.zarr").outliers
    assert (outlier["sample"], Path(outlier["file"]).name) == (11, "11.png")


@pytest.mark.parametrize("method", ["mse", "entropy", "value-percentile"])
def test_histogram_methods_refuse_to_exclude(cnn, calib, cli, method):
    calispan.record(calib, cnn, "runs.zarr", histograms=True)
    outcome = cli("ranges", "runs.zarr", "--method", method, "--exclude", 3, status=1)
    assert "record --exclude" in outcome.err


def test_tensors_are_ranked_by_bits_lost_and_odd_ones_are_named():
    reach = np.ones((200, 6))
    reach[5, 1], reach[9, 2], reach[:, 3], reach[17, 5] = 4, 16, 0, np.inf
    runs = symmetric(reach)
    runs.minima[:, 4] = 1
    found = calispan.diagnose(runs)
    ranked = [(row["name"], row["bits_lost"], row["worst_sample"]) for row in found.tensors]
    assert ranked[:2] == [("layer/2", 4, 9), ("layer/1", 2, 5)]
    flags = [row["flag"] for row in sorted(found.tensors, key=lambda row: row["name"])]
    assert flags == ["", "at risk", "at risk", "dead", "constant", "non-finite"]
    assert "layer/5 (first at sample 17)" in str(found)


def test_rare_values_in_every_sample_cost_bits_too():
    samples = np.random.default_rng(0).uniform(-1, 1, (20, 1, 50_000)).astype(np.float32)
    samples[:, 0, 0] = 63
    (row,) = calispan.diagnose(calispan.record(samples, histograms=True)).tensors
    assert row["to_samples"] < 0.01
    assert row["to_values"] == pytest.approx(5, abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_convergence_tells_heavy_tails_from_bounded_data(seed):
    heavy = np.random.default_rng(seed).pareto(1.5, (150, 6)) + 1
    assert calispan.diagnose(symmetric(heavy[:40])).convergence.verdict == "more data"
    assert calispan.diagnose(symmetric(heavy)).convergence.verdict == "more data"
    assert calispan.diagnose(symmetric(bounded(2000, seed=seed))).convergence.verdict == "enough"


def test_held_out_runs_clip_as_often_as_theory_says():
    found = calispan.diagnose(symmetric(bounded(250, tensors=20))).convergence
    assert found.clipped == pytest.approx(1 - (200 / 201) ** 20, abs=0.03)


def test_sorted_data_converges_like_shuffled_data():
    assert calispan.diagnose(symmetric(np.sort(bounded(1000), 0))).convergence.verdict == "enough"


def test_drift_names_the_tensors_that_moved():
    field = bounded(400, seed=1)
    assert problems(calispan.diagnose(symmetric(bounded(400)), against=symmetric(field))) == []
    field[:, 2] *= 1.5
    field[::20, 4] *= 3  # Too rare to move a quartile.
    drift = calispan.diagnose(symmetric(bounded(400)), against=symmetric(field)).drift
    moved = {row["name"]: row["clipped"] for row in drift if row["drifted"]}
    assert moved == {"layer/2": pytest.approx(1, abs=0.02), "layer/4": 0.05}


def test_drift_refuses_another_model(cnn, calib, cli):
    calispan.record(calib, cnn, "a.zarr")
    calispan.record(calib, None, "b.zarr")
    outcome = cli("diagnose", "a.zarr", "--against", "b.zarr", status=1)
    assert "not of the same model" in outcome.err
    with refused("against="):
        calispan.diagnose("a.zarr").plot_drift()


def test_a_plain_ommd_file_gains_names_from_the_model(cnn, calib):
    named = calispan.diagnose(calispan.record(calib, cnn, "minmax.bin"))
    assert calispan.diagnose("minmax.bin", cnn).tensors == named.tensors
    assert {row["name"] for row in calispan.diagnose("minmax.bin").tensors} == {""}


def test_block_size_changes_nothing(monkeypatch):
    reach = bounded(100, tensors=9)
    reach[3, 4:] *= 30
    whole = calispan.diagnose(symmetric(reach), against=symmetric(reach * 2)).to_dict()
    monkeypatch.setattr(spans, "_BLOCK_CELLS", 200)
    assert calispan.diagnose(symmetric(reach), against=symmetric(reach * 2)).to_dict() == whole


@pytest.mark.filterwarnings("error")
@given(any_runs())
def test_any_runs_get_a_diagnosis_and_never_drift_from_themselves(runs):
    found = calispan.diagnose(runs, against=runs)
    assert len(found.tensors) == len(runs.tensors)
    assert not any(row["drifted"] for row in found.drift)
    assert "NaN," not in json.dumps(found.to_dict())


@pytest.mark.filterwarnings("error")
@settings(max_examples=8)
@given(any_runs())
def test_any_runs_get_a_report(runs):
    calispan.report(runs, None, "report.html", against=runs, overwrite=True)
    assert Path("report.html").read_text().count('data-charts="') == 5


def test_a_mask_is_no_problem():
    runs = symmetric(bounded(200))
    runs.minima[:, 2] = runs.maxima[:, 2] = np.nan
    runs.arrays["masked"][:, 2] = 1
    found = calispan.diagnose(runs)
    assert problems(found) == []
    assert "1 mask tensor" in str(found)


@pytest.mark.parametrize("count", [1, 3, 5, 19])
def test_few_runs_show_gross_drift_and_never_rule_it_out(count):
    many, few = symmetric(bounded(300)), bounded(count, seed=1)
    for pair in ((many, symmetric(few * 255)), (symmetric(few * 255), many)):
        assert "Drift in 6 of 6" in str(calispan.diagnose(pair[0], against=pair[1]))
    assert "Too few runs to rule out drift" in str(calispan.diagnose(many, against=symmetric(few)))


def test_data_in_place_of_runs_points_to_record(cli):
    Path("photos").mkdir()
    assert "calispan record" in cli("diagnose", "photos", status=1).err
