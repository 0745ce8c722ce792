"""Findings hold up however much of the data is bad, and their commands run as they stand."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calispan
from calispan.tasks.core.runs import concatenate, take_rows
from tests.helpers import ROOT, make_runs, random_samples, write_dataset
from tests.model_builder import ModelBuilder

DEMO = ROOT / "pipeline/demo"
MODEL = DEMO / "fashion.tflite"
FAULTS = {"too large": lambda x: x * 4, "too small": lambda x: x / 4, "offset": lambda x: x + 1}


@pytest.fixture(scope="module")
def images():
    return np.load(DEMO / "fashion_samples.npz")["images"][..., None] / np.float32(255)


def problems(found):
    return [each for each in found.findings if each.level == "problem"]


def run_command(cli, finding):
    program, *words = shlex.split(finding.command)
    assert program == "calispan" and finding.detail.endswith(finding.command)
    Path("elsewhere").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")
        cli(*words)
    return Path("elsewhere", words[-1])


@pytest.mark.parametrize("exposure", ["even", "varied"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_minority_of_any_size_is_found(images, fault, exposure):
    random = np.random.default_rng(0)
    if exposure == "varied":  # Every demo image spans exactly 0 to 1. Photographs do not.
        images = images * random.uniform(0.8, 1, (400, 1, 1, 1)).astype(np.float32) ** 2
    clean, spoilt = (calispan.record(x, MODEL) for x in (images, FAULTS[fault](images)))
    assert calispan.diagnose(clean).outliers == problems(calispan.diagnose(clean)) == []
    for count in (2, 4, 12, 40, 100, 160):
        bad, good = np.split(random.permutation(400), [count])
        found = calispan.diagnose(concatenate([take_rows(spoilt, bad), take_rows(clean, good)]))
        named = {row["sample"] for row in found.outliers}
        assert len(named & set(bad)) >= 0.95 * count
        assert len(named & set(good)) <= 0.01 * len(good)
        assert found.groups[0]["kind"] == fault


def test_more_damage_never_gives_less_alarm(images):
    at_risk = []
    for count in (3, 12, 39, 48, 160):
        samples = images.copy()
        samples[:count] *= 20
        found = calispan.diagnose(calispan.record(samples, MODEL))
        assert sorted(row["sample"] for row in found.outliers) == list(range(count))
        assert [each.topic for each in problems(found)] == ["outliers", "tensors"]
        assert ("two groups" in found.findings[0].headline) == (count > 20)
        assert f"(samples 0-{count - 1})" in found.findings[0].detail
        at_risk.append(sum(row["flag"] == "at risk" for row in found.tensors))
    assert min(at_risk) >= at_risk[0] == 7


def test_several_faults_at_once(images):
    samples = images.copy()
    samples[:60] *= 255
    samples[100:130] /= 4
    samples[200:220] -= 1
    groups = calispan.diagnose(calispan.record(samples, MODEL)).groups
    assert [(group["kind"], group["where"]) for group in groups] == [
        ("too large", "samples 0-59"),
        ("too small", "samples 100-129"),
        ("offset", "samples 200-219"),
    ]
    assert [groups[0]["factor"], groups[1]["factor"], groups[2]["offset"]] == [255, 0.25, -1]


def test_a_group_that_only_the_network_shows():
    reach = np.random.default_rng(0).uniform(0.8, 1, (300, 20))
    reach[200:, 8:] *= 5
    (group,) = calispan.diagnose(make_runs(-reach, reach)).groups
    assert (group["where"], group["factor"]) == ("samples 200-299", pytest.approx(5, 0.05))


def test_a_rare_strong_reaction_to_a_usual_input_is_no_alarm():
    reach = np.random.default_rng(0).uniform(0.8, 1, (300, 20))
    reach[7, 8:] *= 5
    found = calispan.diagnose(make_runs(-reach, reach))
    assert ([row["sample"] for row in found.outliers], problems(found)) == ([7], [])


@pytest.mark.thorough
def test_folders_tell_the_groups_apart_and_the_command_keeps_the_preprocessing(images, cli):
    for number, image in enumerate(images[:60, :, :, 0]):
        folder = Path("it's $HOME", "night" if number % 3 == 0 else "day", f"camera {number % 2}")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = image * (40 if number % 3 == 0 else 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    flags = ["--mean", "-2", "--std", 255, "--resize", "crop", "--limit", 58, "--exclude", 3]
    cli(
        "record",
        "it's $HOME",
        "--model",
        shutil.copy(MODEL, "."),
        *flags,
        "--histograms",
        "-o",
        "my runs.zarr",
    )
    first = calispan.diagnose("my runs.zarr").findings[0]
    assert "two groups" in first.headline and "night)" in first.detail
    before, after = map(calispan.read_runs, ("my runs.zarr", run_command(cli, first)))
    assert after.samples.tolist() == [0, 1, 2, *range(4, 40)] and after.histograms
    np.testing.assert_array_equal(after.maxima, before.maxima[:39])


def test_merged_recordings_name_the_dataset_and_its_own_sample(cnn, cli):
    samples = random_samples(80, (1, 8, 8, 3))
    samples[47] *= 50
    for name, part in (("a", samples[:40]), ("b", samples[40:])):
        calispan.record(write_dataset(f"{name}.h5", part), cnn, f"{name}.zarr")
    calispan.merge(["a.zarr", "b.zarr"], "both.zarr")
    found = calispan.diagnose("both.zarr")
    assert [(x["dataset"], x["sample"], x["run"]) for x in found.outliers] == [("b.h5", 7, 47)]
    assert (found.tensors[0]["worst_dataset"], found.tensors[0]["worst_sample"]) == ("b.h5", 7)
    assert "sample 7 of b.h5" in found.findings[0].detail
    clean = calispan.read_ranges(run_command(cli, found.findings[0]))
    assert clean.maxima[0] == np.delete(samples, 47, axis=0).max()


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
@pytest.mark.parametrize("fault", ["some NaN", "all NaN", "zeros", "infinite", "scaled"])
@pytest.mark.parametrize("suffix", [".zarr", ".bin"])
@pytest.mark.thorough(but="bin")
def test_every_problem_ends_in_a_command_that_runs(cnn, cli, fault, suffix):
    samples = random_samples(40, (1, 8, 8, 3))
    rows = slice(None) if fault in ("all NaN", "zeros") else [4, 9]
    samples[rows] *= {"zeros": 0, "infinite": np.inf, "scaled": 30}.get(fault, np.nan)
    calispan.record(write_dataset("x.h5", samples), cnn, f"runs{suffix}")
    found = problems(calispan.diagnose(f"runs{suffix}", cnn))
    assert found or (fault, suffix) == ("some NaN", ".bin")  # ONE's formats do not count NaNs.
    for each in found:
        if "<DATA>" in each.command:  # Nor do they say what the data was.
            assert suffix == ".bin" and "angle brackets" in each.explanation
            each = each._replace(
                command=each.command.replace("<DATA>", str(Path("x.h5").resolve()))
            )
        assert run_command(cli, each).exists()
        shutil.rmtree("elsewhere")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * 3, "3 times wider"),
        (lambda x: x / 2, "2 times narrower"),
        (lambda x: x + 0.5, "moved up by 0.5"),
    ],
)
def test_drift_names_both_recordings_the_direction_and_the_factor(cli, change, words):
    reach = np.random.default_rng(0).uniform(0.99, 1, (100, 30))
    calispan.merge(make_runs(-reach, reach), "lab.zarr")
    calispan.merge(make_runs(change(-reach), change(reach)), "field.zarr")
    (drift,) = problems(calispan.diagnose("lab.zarr", against="field.zarr"))
    assert (
        "Compared with lab.zarr, field.zarr is typically" in drift.detail and words in drift.detail
    )
    assert len(calispan.read_runs(run_command(cli, drift))) == 200
    assert (
        "and 20 more"
        in cli("diagnose", "lab.zarr", "--against", "field.zarr", status=1).out.split("Drift:")[1]
    )


@pytest.mark.parametrize(
    ("file", "given"), [("r.zarr", None), ("r.zarr", "m.tflite"), ("r.bin", "m.tflite")]
)
def test_float16_weights_are_not_judged_as_activations(file, given):
    model = ModelBuilder()
    x = model.input((1, 4))
    for weights in ([0] * 4, [2] * 4):
        x = model.op("ADD", [x, model.op("DEQUANTIZE", [model.constant(weights, "float16")])])
    calispan.record(random_samples(120, (1, 4)), model.save(Path("m.tflite"), [x]), file)
    found = calispan.diagnose(file, given)
    assert {(x["op_type"], x["flag"]) for x in found.tensors if x["flag"]} == {
        ("DEQUANTIZE", "weights")
    }
    assert not any("dead" in x.headline or "constant" in x.headline for x in found.findings)


@pytest.mark.thorough
def test_a_few_wide_channels_are_named():
    samples = random_samples(50, (1, 20, 32))
    assert calispan.diagnose(calispan.record(samples, per_channel=True)).channels == []
    samples[..., [5, 17]] *= 30
    found = calispan.diagnose(calispan.record(samples, per_channel=True))
    (row,) = found.channels
    widths = np.ptp(samples.reshape(-1, 32), axis=0)
    assert row["wide_channels"] == [5, 17]
    assert row["times_wider"] == pytest.approx(widths.max() / np.median(widths), 0.02)
    assert "channels 5, 17" in str(found)
    (highest, _, _) = found.plot_channels("input_0").axes[0].collections
    np.testing.assert_array_equal(highest.get_offsets()[:, 1], samples.max(axis=(0, 1, 2)))


@pytest.mark.parametrize(
    ("factor", "words"), [(255, "2 outlier samples"), (np.nan, "1 non-finite tensor")]
)
def test_a_few_bad_samples_in_the_other_recording_are_a_problem(images, cli, factor, words):
    samples = images.copy()
    samples[[7, 200], 14] *= factor
    for name, data in {"all": images, "tonight": samples}.items():
        cli("record", write_dataset(f"{name}.h5", data), "-o", f"{name}.zarr")
    (found,) = problems(calispan.diagnose("all.zarr", against="tonight.zarr"))
    assert found.headline == f"In tonight.zarr: {words}."
    kept = calispan.read_runs(run_command(cli, found)).samples
    assert set(range(400)) - set(kept) == {7, 200}


@pytest.mark.parametrize(("ends", "flagged"), [((0.8, 1), 0), ((0.9, 1.9), 1)])
def test_a_bright_picture_is_no_outlier_unless_it_leaves_the_usual_range(ends, flagged):
    samples = np.random.default_rng(0).uniform([0, 0.8], [0.05, 0.9], (120, 2))
    samples[0], samples[5] = (0, 1), ends
    assert len(calispan.diagnose(calispan.record(samples)).outliers) == flagged
