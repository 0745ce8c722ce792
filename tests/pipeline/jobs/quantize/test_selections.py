"""Outputs whose rows are picked by value."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

import calispan
from calispan.tasks.core.selected_rows import matched_share
from calispan.tasks.graph.selections import Selection
from tests import models
from tests.deployed import weight_types
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder, schema

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.normal(0, 0.25, (16, 4)), "v": RANDOM.normal(0, 0.25, (16, 1))}
DATA = random_samples(40, (200, 16))


def whole(name, values):
    return "Constant", [], name, {"value": numpy_helper.from_array(np.int64(values))}


def onnx_detector(*ending, outputs):
    nodes = [
        ("MatMul", ["x", "w"], "all_boxes"),
        ("MatMul", ["x", "v"], "logits"),
        whole("flat", [-1]),
        ("Reshape", ["logits", "flat"], "all_scores"),
        whole("k", [50]),
        *ending,
    ]
    weights = WEIGHTS | {"half": 0.5, "one": 1, "after": np.eye(4)[::-1] + 0.2}
    return models.onnx_model(Path("m.onnx"), nodes, {"x": (200, 16)}, weights, outputs=outputs)


TOP_K = [("TopK", ["all_scores", "k"], "scores best"), ("Gather", ["all_boxes", "best"], "boxes")]


def top_k():
    return onnx_detector(
        *TOP_K, ("Neg", ["best"], "best_ids"), outputs=["boxes", "scores", "best_ids"]
    )


def suppression():
    return onnx_detector(
        *(whole(x, y) for x, y in {"a": [1, 200, 4], "b": [1, 1, 200], "two": 2}.items()),
        ("Reshape", ["all_boxes", "a"], "batch"),
        ("Reshape", ["all_scores", "b"], "ranks"),
        ("NonMaxSuppression", ["batch", "ranks", "k", "half", "one"], "kept"),
        ("Gather", ["kept", "two"], "best", {"axis": 1}),
        ("Gather", ["all_boxes", "best"], "boxes"),
        outputs=["boxes"],
    )


def threshold():
    return onnx_detector(
        ("Greater", ["all_scores", "one"], "kept"),
        ("Compress", ["all_boxes", "kept"], "boxes", {"axis": 0}),
        outputs=["boxes"],
    )


def top_k_in_a_branch():
    def branch(name):
        nodes = [
            helper.make_node("TopK", ["all_scores", "k"], [f"{name}/scores", f"{name}/best"]),
            helper.make_node("Gather", ["all_boxes", f"{name}/best"], [name]),
        ]
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, 1, None)])

    return onnx_detector(
        ("ReduceSum", ["x"], "sum"),
        ("Less", ["sum", "one"], "which"),
        ("If", ["which"], "boxes", {x: branch(x) for x in ("then_branch", "else_branch")}),
        outputs=["boxes"],
    )


def tflite_top_k():
    flat = ModelBuilder()
    x, options = flat.input((200, 16), name="x"), schema.FullyConnectedOptionsT()
    boxes, logits = (
        flat.op(
            "FULLY_CONNECTED", [x, flat.constant(w.T), -1], (200, w.shape[1]), options, name=name
        )
        for name, w in zip(("all_boxes", "logits"), WEIGHTS.values(), strict=True)
    )
    ranks = flat.op("RESHAPE", [logits, flat.constant([200], "int32")], (200,), name="all_scores")
    scores, best = flat.tensor((50,), name="scores"), flat.tensor((50,), "int32", "best")
    flat.node("TOPK_V2", [ranks, flat.constant(50, "int32")], [scores, best])
    chosen = flat.op("GATHER", [boxes, best], (50, 4), schema.GatherOptionsT(), name="boxes")
    return flat.save(Path("m.tflite"), [chosen, scores])


@pytest.mark.parametrize("build", [top_k, suppression, threshold, top_k_in_a_branch, tflite_top_k])
def test_rows_that_change_places_are_no_error(build):
    model = build()
    result = calispan.quantize(DATA, model, output := model.with_stem("q"), method="minmax")
    assert weight_types(output)[0] == "int8" and result.integer_multiply_adds == 1
    assert not any("noise" in row["why"] or "alone" in row["why"] for row in result.exceptions)
    unseen = calispan.compare(random_samples(20, (200, 16), seed=1), model, output)
    assert not unseen.shortfalls and 0.85 < unseen.scores.rows_match < 1
    assert "all_boxes" in {row["output"] for row in unseen.scores.outputs if row["sqnr_db"]}
    assert unseen.scores.sqnr_db > 30 and "selected rows match" in str(unseen.scores)


def test_a_fault_before_the_selection_is_still_found():
    model, wide = top_k(), {"all_boxes": (-500, 500)}
    with pytest.warns(calispan.CalispanWarning, match="ruined.*all_boxes"):
        calispan.quantize(DATA, model, "q.onnx", method="minmax", corrections=wide, repair=False)
    assert "all_boxes" in str(calispan.compare(DATA, model, "q.onnx").shortfalls)


def test_an_argmax_is_judged_by_its_scores_and_a_metric_gets_only_the_outputs():
    model, seen = (
        onnx_detector(("ArgMax", ["all_boxes"], "ids", {"axis": 1}), outputs=["ids"]),
        set(),
    )
    result = calispan.quantize(
        DATA,
        model,
        "q.onnx",
        min_sqnr=30,
        scheduler="sync",
        metric=lambda _, x: seen.add(len(x)) or 0,
    )
    assert result.scores.sqnr_db > 30 and 0.95 < result.scores.top1 < 1
    assert seen == {1} and result.scores.rows_match is None


def test_a_layer_after_the_selection_is_judged_by_the_output_itself():
    model = onnx_detector(*TOP_K, ("MatMul", ["boxes", "after"], "y"), outputs=["y"])
    with pytest.warns(calispan.CalispanWarning, match="written as it is"):
        result = calispan.quantize(DATA, model, "q.onnx", method="minmax", repair=False)
    assert [row["output"] for row in result.scores.outputs] == ["y"]


def test_matching_counts_lost_rows_and_looks_at_every_column():
    rows = np.column_stack([np.geomspace(1, 5, 4) * 100, np.full(4, 0.9)])[None]
    selection = Selection(("x",), True, (), (1, None, 2))
    assert matched_share(rows, rows[:, ::-1] * 1.01, selection) == 1
    assert matched_share(rows, rows[:, 1:], selection) == 0.75
    assert matched_share(rows, rows * [1, 0], selection) == 0
    assert matched_share(rows, rows[:, :0], selection) == 0
    assert np.isnan(matched_share(rows[:, :0], rows[:, :0], selection))
    columns = selection._replace(shape=(2, None))
    assert matched_share(rows[0].T, rows[0, ::-1].T, columns) == 1
