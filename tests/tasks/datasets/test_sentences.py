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
    with refused("If these are sentences, give --tokenizer"):
        calispan.open_dataset("s.txt")
    with refused("s.txt: not a tokenizer"):
        calispan.open_dataset("s.txt", tokenizer="s.txt")
    Path("s.txt").write_text(TEXT, "utf-16")
    with refused("not UTF-8"):
        opened(3)
