import json
from pathlib import Path

import pytest

import calispan
from tests.control_flow import onnx_model
from tests.helpers import refused

WORDS = ["[UNK]", "<pad>", "one", "two", "three"]
TEXT = "one two\nthree four one two three\n"


@pytest.fixture(autouse=True)
def tokenizer():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "<pad>", "special": True, **flags}],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "vocab": {x: i for i, x in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    Path("tokenizer.json").write_text(json.dumps(document))
    Path("s.txt").write_text(TEXT)


def opened(length, **options):
    inputs = f"int32[1, {length}] attention_mask, int64[1, {length}] input_ids"
    model = onnx_model(
        "m.onnx", f"main ({inputs}) => (float[1, N] y) {{ y = Cast <to = 1> (input_ids) }}"
    )
    dataset = calispan.open_dataset("s.txt", model, tokenizer="tokenizer.json", **options)
    return [[dataset.read(i, position)[0].tolist() for position in (1, 0)] for i in dataset.samples]


@pytest.mark.parametrize(
    "saved", [TEXT, "\ufeff\n" + TEXT.replace("\n", " \r\n\r\n"), TEXT.replace("\n", "\r")]
)
def test_a_fixed_length_is_padded_however_the_file_is_saved(saved):
    Path("s.txt").write_bytes(saved.encode())
    assert opened(3) == [[[2, 3, 1], [1, 1, 0]], [[4, 0, 2], [1, 1, 1]]]


def test_a_free_length_is_only_cut(cli):
    assert opened("N", max_length=4) == [[[2, 3], [1, 1]], [[4, 0, 2, 3], [1] * 4]]
    cli(
        "record",
        "s.txt",
        "--model",
        "m.onnx",
        "--tokenizer",
        ".",
        "--max-length",
        2,
        "-o",
        "r.zarr",
    )
    assert calispan.read_runs("r.zarr").maxima.tolist() == [[3], [4]]


def test_mistakes_are_named():
    with refused("takes 3 tokens, not 5"):
        opened(3, max_length=5)
    with refused("If these are sentences, give tokenizer="):
        calispan.open_dataset("s.txt")
    with refused("s.txt: not a tokenizer"):
        calispan.open_dataset("s.txt", tokenizer="s.txt")
    Path("s.txt").write_text(TEXT, "utf-16")
    with refused("not UTF-8"):
        opened(3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.jsonl", '{"question": "one", "passage": "two"}\n'),
        ("pairs.txt", '{"question": "one", "passage": "two"}\n' * 3),
        ("pairs.CSV", "question,passage\none,two\n"),
        ("pairs.txt", "Pairs\nquestion;passage\none;two\ntwo one;three\n"),
        ("pairs.txt", "one\ttwo\ntwo one\tthree\n"),
    ],
)
def test_a_table_is_not_taken_for_sentences(name, text):
    Path(name).write_text(text)
    with refused("is a table"):
        calispan.open_dataset(name, tokenizer="tokenizer.json")


def fed(names, length=4, settings=None, model_type=None, **stored):
    """The first sentence, as each of those inputs."""
    document = json.loads(Path("tokenizer.json").read_text())
    Path("tokenizer.json").write_text(json.dumps(document | stored))
    Path("tokenizer_config.json").write_text(json.dumps(settings or {}))
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    inputs = ", ".join(f"int64[1, {length}] {name}" for name in names.split())
    body = f"y = Cast <to = 1> ({names.split()[0]})"
    model = onnx_model("m.onnx", f"main ({inputs}) => (float[1, N] y) {{ {body} }}")
    dataset = calispan.open_dataset("s.txt", model, tokenizer="tokenizer.json")
    return [dataset.read(0, place)[0].tolist() for place in range(dataset.num_inputs)]


def test_an_input_is_known_by_its_whole_name():
    with refused("'hidden' could be token ids or other values"):
        fed("hidden attention_mask")
    assert fed("input_ids special_tokens_mask") == [[2, 3, 1, 1], [0, 0, 1, 1]]


def test_no_pad_id_is_made_up():
    words = {"type": "WordLevel", "vocab": {"[UNK]": 0, "one": 1, "end": 2}, "unk_token": "[UNK]"}
    with refused("no pad token.*id 0, or with the token that ends"):
        fed("input_ids", added_tokens=[], model=words)
    assert fed("input_ids", settings={"pad_token": "end"}) == [[1, 0, 2, 2]]


def test_positions_follow_the_model_and_the_padding():
    assert fed("input_ids position_ids")[1] == [0, 1, 2, 3]
    assert fed("input_ids position_ids", model_type="xlm-roberta")[1] == [2, 3, 1, 1]
    found = fed("input_ids position_ids", settings={"padding_side": "left"})
    assert found == [[1, 1, 2, 3], [0, 0, 0, 1]]


def test_the_tokenizers_own_truncation_holds():
    Path("s.txt").write_text("one two three one\n")
    cutting = {"direction": "Left", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    assert fed("input_ids", "N", truncation=cutting) == [[3, 4, 2]]
    assert fed("input_ids", 2) == [[4, 2]]


def test_indentation_is_kept():
    Path("s.txt").write_text("  one\n")
    spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": False}
    assert fed("input_ids", "N", pre_tokenizer=spaces) == [[0, 0, 2]]
