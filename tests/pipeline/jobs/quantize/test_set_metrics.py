"""Metrics over the whole set, and the labels that come with the data."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics

import calispan
from calispan.pipeline.quantizing.calibrating import divide
from calispan.pipeline.quantizing.feeds import Feed
from tests import models, pretrained
from tests.deployed import infer
from tests.helpers import random_samples, refused

X, W = random_samples(120, (4,)), random_samples(4, (3,), seed=1)
NOISY = X @ W + random_samples(120, (3,), seed=2) / 2
YES, CLASSES = (NOISY[:, 0] > 0).astype(int), NOISY.argmax(axis=1)


def twins(width, last="Identity"):
    nodes = [("MatMul", ["x", "w"], "z"), (last, ["z"], "y")]
    return [
        models.onnx_model(Path(f"{name}.onnx"), nodes, {"x": ("n", 4)}, {"w": w[:, :width]})
        for name, w in (("m", W), ("q", W + 0.3))
    ]


@pytest.mark.parametrize(
    ("name", "width", "labels", "reference"),
    [
        ("accuracy", 1, YES, lambda y, s: np.mean(y == (s[:, 0] > 0))),
        ("f1", 1, YES, lambda y, s: metrics.f1_score(y, s[:, 0] > 0)),
        ("F1", 3, CLASSES, lambda y, s: metrics.f1_score(y, s.argmax(1), average="macro")),
        ("recall", 2, YES, lambda y, s: metrics.recall_score(y, s.argmax(1))),
        ("mcc", 3, CLASSES, lambda y, s: metrics.matthews_corrcoef(y, s.argmax(1))),
        ("roc-auc", 2, YES, lambda y, s: metrics.roc_auc_score(y, s[:, 1] - s[:, 0])),
        ("spearman", 1, NOISY[:, 0], lambda y, s: stats.spearmanr(y, s[:, 0])[0]),
        ("rmse", 1, NOISY[:, 0], lambda y, s: np.sqrt(np.mean((y - s[:, 0]) ** 2))),
        ("ndcg", 1, CLASSES, lambda y, s: metrics.ndcg_score([y], [s[:, 0]], k=10)),
    ],
)
def test_a_named_metric_is_the_librarys(name, width, labels, reference):
    pair = twins(width)
    found = calispan.compare(X, *pair, labels=labels, metric=name, workers=3).scores.metric
    before, after = (reference(labels, infer(x, X[:, None])[:, 0]) for x in pair)
    assert (found.float_model, found.quantized) == pytest.approx((before, after), 1e-5)
    assert found.drop == pytest.approx((before - after) * (-1 if name == "rmse" else 1), abs=1e-5)


def test_one_probability_means_yes_above_a_half():
    found = calispan.compare(X, *twins(1, "Sigmoid"), labels=YES).scores.metric
    assert found.float_model == np.mean(((X @ W)[:, 0] > 0) == YES)


def test_a_floor_on_the_metric_and_a_ceiling_on_an_error(cli):
    pd.DataFrame(X, columns=list("abcd")).assign(yes=np.where(YES, "Yes", "no")).to_csv("t.csv")
    model, other = twins(1)
    line = ["compare", "t.csv", "--model", model, "--quantized", other, "--label-column", "yes"]
    found = json.loads(cli(*line, "--metric", "f1", "--min-metric", 0.5, "--json").out)["metric"]
    said = cli(*line, "--metric", "f1", "--min-metric", 0.99, status=1).err
    assert f"f1 is {found['quantized']:.4g}, not at least 0.99" in said
    error = calispan.compare(X, model, other, labels=NOISY[:, 0], metric="mae", min_metric=0.1)
    assert "not at most 0.1" in error.shortfalls[0]


def test_quantize_meets_a_floor_or_says_that_the_float_model_cannot():
    model, options = twins(3)[0], {"labels": CLASSES, "metric": "macro-f1", "overwrite": True}
    assert (
        calispan.quantize(X, model, "o.onnx", min_metric=0.5, **options).scores.metric.quantized
        > 0.5
    )
    with refused("misses min_metric=0.999 before any quantizing"):
        calispan.quantize(X, model, "o.onnx", min_metric=0.999, **options)
    with refused("no better than with its outputs shuffled"):
        calispan.quantize(X, model, "o.onnx", max_drop=0.1, **options | {"labels": CLASSES[::-1]})


def test_a_set_metric_gets_the_indices_and_predictions_of_any_kind():
    def median(samples, predictions):
        assert [x["sample"] for x in predictions] == [1] * len(samples)
        return np.median([x["top"] for x in predictions] + samples)

    metric = calispan.SetMetric(median, lambda y: {"sample": len(y[0]), "top": y[0].max()}, "mid")
    data = calispan.open_dataset(X, exclude=[0, 5])
    found = calispan.compare(data, *twins(3), metric=metric).scores.metric
    wanted = np.median(np.delete((X @ W).max(axis=1) + np.arange(120), [0, 5]))
    assert (found.name, found.float_model) == ("mid", pytest.approx(wanted))


def test_pairs_are_ranked_within_their_query():
    Path("tokenizer.json").write_text(pretrained.TOKENIZER)
    nodes = [("Gather", ["w", "input_ids"], "e"), ("ReduceSum", ["e"], "y", {"keepdims": 0})]
    pair = [
        models.onnx_model(
            Path(f"{x}.onnx"), nodes, {"input_ids": (1, "n")}, {"w": np.arange(16) * x}
        )
        for x in (1, 2)
    ]
    rows = [("a", "the", 1), ("a", "film", 0), ("long", "the", 0), ("long", "film", 1)]
    pd.DataFrame(rows, columns=list("qpr")).to_csv("t.csv")
    options = {"tokenizer": "tokenizer.json", "column": ["q", "p"], "label_column": "r"}
    data = calispan.open_dataset("t.csv", pair[0], **options)
    assert calispan.compare(data, *pair, metric="mrr").scores.metric.float_model == (1 / 2 + 1) / 2


def test_a_querys_rows_are_held_out_together():
    Path("tokenizer.json").write_text(pretrained.TOKENIZER)
    pd.DataFrame({"q": list("abcdefgh") * 5, "p": "film", "r": 1}).to_csv("t.csv")
    options = {"tokenizer": "tokenizer.json", "column": ["q", "p"], "label_column": "r"}
    _, held_out = divide(Feed("", calispan.open_dataset("t.csv", **options)))
    assert list(Counter(x % 8 for x in held_out.dataset.samples).values()) == [5, 5]


def test_subfolders_are_no_labels_for_a_model_that_is_no_classifier():
    for name in ("0", "1"):
        Path("d", name).mkdir(parents=True)
        Image.fromarray(np.eye(2, dtype="u1") * (int(name) + 1)).save(f"d/{name}/a.png")
    nodes, shape = [("Mul", ["x", "w"], "y")], {"x": (1, 2, 2, 3)}
    pair = [models.onnx_model(Path(f"{x}.onnx"), nodes, shape, {"w": x}) for x in (1, 2)]
    data = calispan.open_dataset("d", pair[0], preprocessing=calispan.Preprocessing(std=255))
    assert calispan.compare(data, *pair).scores.metric is None


@pytest.mark.parametrize(
    ("folders", "accuracy"),
    [(("ant", "cat", "dog"), 1), (("2", "1", "0"), 1 / 3), (("a", "b"), None)],
)
def test_subfolders_are_classes_where_they_fit_the_model(folders, accuracy):
    for colour, name in enumerate(folders):
        Path("d", name).mkdir(parents=True)
        for shade in (100, 200):
            pixels = np.eye(3)[colour] * shade * np.ones((2, 2, 1)) + np.eye(2)[..., None]
            Image.fromarray(pixels.astype("u1")).save(f"d/{name}/{shade}.png")
    nodes = [("ReduceMean", ["x"], "z", {"axes": [1, 2], "keepdims": 0}), ("Mul", ["z", "w"], "y")]
    pair = [
        models.onnx_model(Path(f"{x}.onnx"), nodes, {"x": (1, 2, 2, 3)}, {"w": x}) for x in (1, 2)
    ]
    data = calispan.open_dataset("d", pair[0], preprocessing=calispan.Preprocessing(std=255))
    found = calispan.compare(data, *pair).scores.metric
    assert (found and found.float_model) == accuracy
    if not accuracy:
        with refused("its subfolders, a, b, are not the model's classes"):
            calispan.compare(data, *pair, max_drop=0.1)


def test_a_label_that_is_no_class_is_named():
    pd.DataFrame(X[:3], columns=list("abcd")).assign(y=["1", "cat", "0"]).to_csv("t.csv")
    pair = twins(3)
    with refused("t.csv: line 3: 'y' is 'cat'. Expected the number of a class"):
        calispan.compare(calispan.open_dataset("t.csv", pair[0], label_column="y"), *pair)
