import json
import shutil
from pathlib import Path

import pytest

import calispan
from tests.deployed import infer, sqnr, weight_types
from tests.helpers import ROOT


def edit(change):
    document = json.loads(Path("r.json").read_text())
    change(document, {row["name"]: row for row in document["tensors"]})
    Path("r.json").write_text(json.dumps(document))


@pytest.mark.parametrize("flags", [[], ["--min-sqnr", 28], ["--keep-int16", "second"]])
@pytest.mark.thorough(but="flags0")
def test_a_recipe_builds_the_same_model_with_no_search(flags, uneven, run):
    made = run(uneven, *flags, "--save-recipe", "r.json", method="auto")[0].read_bytes()
    output, outcome = run(
        uneven, "--recipe", "r.json", "--save-recipe", "again.json", method="auto"
    )
    assert output.read_bytes() == made
    assert Path("again.json").read_text() == Path("r.json").read_text()
    assert "Looking" not in outcome.err and "1 of 1 candidates" in outcome.err


def test_a_repair_is_in_the_recipe_and_undoing_it_is_refused(detector, run):
    made = run(detector, "--save-recipe", "r.json")[0].read_bytes()
    assert run(detector, "--recipe", "r.json")[0].read_bytes() == made
    edit(lambda _, rows: rows["y"].update(precision="int8"))
    assert "piece scores of y" in run(detector, "--recipe", "r.json", status=1)[1].err


def test_edits_take_effect_however_the_file_was_saved(uneven, run, samples):
    run(uneven, "--save-recipe", "r.json")
    edit(
        lambda _, rows: (
            rows["second"].update(precision="Float32"),
            rows["y"].update(min=-1, max=1),
        )
    )
    Path("r.json").write_text(Path("r.json").read_text().replace(", ", ",\r\n"), "utf-8-sig")
    output, _ = run(uneven, "--recipe", "r.json", "--no-repair")
    assert weight_types(output) == ["float32", "int8", "int8"]
    assert abs(infer(output, samples)).max() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, rows: rows["y"].update(precision="int4"), '\'y\' has "int4" as "precision"'),
        (
            lambda _, rows: rows["y"].update(precison="int8"),
            "unknown field `precison` - at `$.tensors[5]`, which is 'y'",
        ),
        (lambda _, rows: rows["y"].update(min=9e9), "min <= max"),
        (lambda _, rows: rows["y"].update(max="1"), "Expected `float | null`, got `str`"),
        (lambda _, rows: rows["first"].update(name="frist"), "Did you mean first"),
        (lambda _, rows: [rows["y"].pop(end) for end in ("min", "max")], "no finite range for y"),
        (lambda all, rows: all["tensors"].append(rows["y"]), "twice"),
        (lambda all, _: all.update(version=3), "version 3"),
        (lambda all, _: all.update(model_digest="0"), "another model"),
        (lambda all, _: all.update(weight_bits=4), "bits, not 4"),
        (lambda all, _: all.clear(), "not a recipe"),
    ],
)
@pytest.mark.parametrize("net", [".onnx"], indirect=True)
def test_mistakes_are_named(change, message, uneven, run):
    run(uneven, "--save-recipe", "r.json")
    edit(change)
    assert message in run(uneven, "--recipe", "r.json", status=1)[1].err


def test_broken_json_is_placed(uneven, run):
    Path("r.json").write_text('{\n "format": ,')
    assert "r.json: line 2, column 12" in run(uneven, "--recipe", "r.json", status=1)[1].err


@pytest.mark.parametrize("name", ["recipe.json", "recipe-v2.json"])
def test_a_released_recipe_builds_and_becomes_the_current_version(samples, name):
    shutil.copytree(ROOT / "tests/released/recipe-v1", ".", dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/released/recipe-v2.json", ".")
    calispan.quantize(samples, "m.onnx", "q.onnx", recipe=name, save_recipe="new.json")
    assert Path("new.json").read_text() == Path("recipe-v2.json").read_text()
    assert weight_types("q.onnx") == ["float32", "int8", "int8"]
    assert sqnr(infer("m.onnx", samples), infer("q.onnx", samples)) > 27
