"""`quantize` judges the data first, and writes no model that would be poor on sound data."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import calispan
from calispan.pipeline.quantizing import few_samples
from calispan.tasks.search.evaluator import Trial
from tests.deployed import infer, sqnr
from tests.helpers import random_samples, refused
from tests.networks import Net

SUFFIXES = [".onnx", ".tflite"]
UNSEEN = random_samples(200, (1, 16), seed=99)


def classifier(suffix, seed=0, depth=2):
    net, last = Net(suffix, seed=seed), "x"
    for layer in range(depth):
        last = net.op("Relu", [net.dense(last, f"h{layer}", 24, bias=0.1)], f"r{layer}")
    return net.save(net.dense(last, "y", 8))


def unseen_db(model, quantized, samples=UNSEEN):
    return sqnr(infer(model, samples), infer(quantized, samples))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("count", "bad"), [(24, [5]), (400, range(0, 320, 2))])
def test_samples_that_spoil_the_others_stop_the_job(cli, suffix, count, bad):
    samples, model = random_samples(count, (1, 16)), classifier(suffix)
    samples[bad] *= 255
    np.save("x.npy", samples)
    line = ["quantize", "x.npy", "--model", model, "-o", f"q{suffix}"]
    said = cli(*line, status=1).err
    assert f"{len(bad)} of {count} samples stretch the ranges" in said
    assert not Path(f"q{suffix}").exists()
    cli(*line, "--exclude", re.search(r"--exclude (\S+) added", said)[1])
    assert unseen_db(model, f"q{suffix}") > 22


def test_a_minority_that_is_real_can_be_kept():
    samples, model = random_samples(64, (1, 16)), classifier(".onnx")
    samples[[3, 40]] *= 12
    calispan.quantize(samples, model, "q.onnx", keep_outliers=True)
    assert min(unseen_db(model, "q.onnx", x) for x in (UNSEEN, samples[[3, 40]])) > 15


def test_a_few_huge_samples_do_not_hide_the_ruin_of_the_rest():
    samples, model = random_samples(64, (1, 16)), classifier(".onnx")
    samples[::8] *= 255
    options = {"method": "minmax", "repair": False, "keep_outliers": True}
    with pytest.warns(calispan.CalispanWarning):
        calispan.quantize(samples, model, "q.onnx", **options)
    assert unseen_db(model, "q.onnx", samples) > 25 and unseen_db(model, "q.onnx") < 6
    assert calispan.compare(samples, model, "q.onnx").scores.sqnr_db < 10


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "samples",
    [np.zeros((32, 1, 16), "f4"), UNSEEN[[0] * 32], np.pad(UNSEEN[:8], [(0, 99), (0, 0), (0, 0)])],
)
def test_data_that_says_nothing_is_refused(suffix, samples):
    with refused("blank"):
        calispan.quantize(samples, classifier(suffix), f"q{suffix}")


def labelled(model, count=200):
    samples = random_samples(count, (1, 16))
    return samples, infer(model, samples).argmax(axis=-1).ravel()


def test_labels_inside_shuffled_batches_are_used():
    samples, labels = labelled(model := classifier(".onnx"))
    order = np.random.default_rng(0).permutation(200).reshape(-1, 8)
    found = calispan.quantize(
        ((samples[rows, 0], labels[rows]) for rows in order), model, "q.onnx", max_drop=0.2
    )
    assert found.scores.metric.float_model == 1


def test_a_gate_that_measures_nothing_fails():
    samples, labels = labelled(model := classifier(".onnx"))
    shuffled = np.random.default_rng(0).permutation(labels)
    calispan.quantize(samples, model, "q.onnx", method="minmax")
    for measure, reason in (({"labels": shuffled}, "chance"), ({"metric": lambda *_: 0}, "every")):
        with refused(f"max_drop= measures nothing.*{reason}"):
            calispan.quantize(samples, model, "gated.onnx", max_drop=0.05, **measure)
        found = calispan.compare(samples, model, "q.onnx", max_drop=0.05, **measure)
        assert "measures nothing" in found.shortfalls[0]


def with_a_faint_signal(suffix, offset):
    """The signal rides on an offset, which the last layer takes away."""
    net = Net(suffix)
    net.dense(net.dense("x", "a"), "b", bias=offset)
    return net.save(net.dense("b", "y", weights=np.eye(16), bias=-offset))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_poor_model_is_repaired_unless_the_users_bar_accepts_it(suffix):
    samples, model = random_samples(64, (1, 16)), with_a_faint_signal(suffix, 230)
    options = {"method": "minmax", "overwrite": True}
    calispan.quantize(samples, model, f"q{suffix}", min_sqnr=3, **options)
    assert 6 < unseen_db(model, f"q{suffix}") < 15
    calispan.quantize(samples, model, f"q{suffix}", **options)
    assert unseen_db(model, f"q{suffix}") > 15


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough(but="1")
def test_a_floor_holds_on_samples_that_chose_nothing(seed):
    net = Net(".onnx", seed=seed)
    hidden = net.op("Relu", [net.dense(net.dense("x", "a", bias=30), "b", bias=1)], "r")
    model = net.save(net.dense(hidden, "y", 64), *(net.dense(hidden, x, 1) for x in "uvw"))
    try:
        calispan.quantize(random_samples(128, (1, 16), seed), model, "q.onnx", min_sqnr=33)
    except calispan.CalispanError as error:
        assert "That takes about" in str(error)
    else:
        for output in range(4):
            assert sqnr(*(infer(x, UNSEEN, output) for x in (model, "q.onnx"))) >= 33


def test_only_advice_that_was_tried_is_given():
    samples, model = random_samples(32, (1, 16)), with_a_faint_signal(".tflite", 1e6)
    with refused("no working model") as error:
        calispan.quantize(samples, model, "q.tflite", integer_only=True, dtype="int16")
    assert "keep_int16" not in str(error.value)


def dimmed(samples, random):
    return samples * random.uniform(0.25, 1, (len(samples), 1, 1)).astype("f4")


def scaled(share, factor):
    def spoil(samples, random):
        samples[random.permutation(len(samples))[: max(1, int(share * len(samples)))]] *= factor
        return samples

    return spoil


def with_nan(samples, random):
    samples[random.integers(len(samples)), 0, :3] = np.nan, np.inf, -np.inf
    return samples


SOUND = [lambda samples, _: samples, dimmed, scaled(0.1, 0.1), scaled(0.05, 1.5)]
SPOILED = [
    *(scaled(0, 255), scaled(0, 30), scaled(0.1, 1e4), scaled(0.4, 255), scaled(0.7, 255)),
    *(scaled(1, 0), scaled(0.95, 0), with_nan, lambda x, _: x[[0] * len(x)], lambda x, _: x[:1]),
]


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
@pytest.mark.parametrize("seed", range(len(SOUND + SPOILED)))
def test_whatever_is_written_works_on_sound_unseen_samples(seed):
    check_random_case(seed)


def check_random_case(seed):
    random, change = np.random.default_rng(seed), (SOUND + SPOILED)[seed % len(SOUND + SPOILED)]
    suffix = random.choice(SUFFIXES)
    model, output = classifier(suffix, seed, random.integers(1, 4)), Path(f"q{seed}{suffix}")
    samples = change(random_samples(random.choice([24, 60, 150]), (1, 16), seed), random)
    with suppress(*[calispan.CalispanError] * (change in SPOILED)):
        calispan.quantize(samples, model, output, method=random.choice(["auto", "minmax"]))
        assert output.exists()
    assert not output.exists() or unseen_db(model, output) >= 15
    return output.exists()


@pytest.mark.parametrize("seed", [420, 477])
def test_few_sound_samples_get_wider_ranges(seed):
    with pytest.warns(calispan.CalispanWarning) as said:
        assert check_random_case(seed)
    assert any("times as wide" in str(each.message) for each in said)


def test_an_ordinary_sample_that_grows_inside_the_model_is_no_bad_data():
    samples, net = np.tanh(random_samples(100, (1, 16))), Net(".onnx")
    samples[7] = 0.99
    net.op(
        "Relu", [net.dense("x", "rare", 16, weights=np.full((16, 16), 200), bias=-2600)], "burst"
    )
    model = net.save(net.dense(net.op("Add", [net.dense("x", "h"), "burst"], "sum"), "y"))
    calispan.quantize(samples, model, "q.onnx", method="minmax", keep_float="rare")
    assert unseen_db(model, "q.onnx", np.tanh(UNSEEN)) > 15


@pytest.mark.filterwarnings("ignore:With 3 distinct samples")
@pytest.mark.parametrize("failing", [{0}, {0, 1, 2}])
def test_a_fold_that_cannot_be_built_does_not_excuse_the_others(failing, monkeypatch):
    score_one, calls = few_samples.score_one, iter(range(99))
    monkeypatch.setattr(
        few_samples,
        "score_one",
        lambda own, recipe: Trial(recipe) if next(calls) in failing else score_one(own, recipe),
    )
    net, samples = (
        Net(".onnx"),
        np.eye(16, dtype="f4")[:3, None] * np.float32([[[1]], [[1]], [[-3]]]),
    )
    with refused("3 distinct samples are too few"):
        calispan.quantize(samples, net.save(net.dense("x", "y")), "q.onnx")
