import json
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from tests import models
from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
NO_DOWNLOAD = """import huggingface_hub, os
huggingface_hub.hf_hub_download = lambda _, file: os.path.abspath(os.path.basename(file))"""


def write_tiny_encoder():
    """It stands in for the one that a notebook downloads. One of its channels is far wider."""
    words = ["[UNK]", "[PAD]", "the", "a", "of", "is", "to", "and", "in", "that", "be", "The"]
    vocabulary = {
        "type": "WordLevel",
        "vocab": {x: i for i, x in enumerate(words)},
        "unk_token": "[UNK]",
    }
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    random, wide = np.random.default_rng(0), 1 + 30 * np.eye(16)[0]
    weights = {
        "table": random.normal(size=(len(words), 16)),
        "u": random.normal(size=(16, 16)) * wide,
    }
    weights["v"] = random.normal(size=(16, 16)) / wide[:, None]
    nodes = [
        ("Gather", ["table", "input_ids"], "e"),
        ("MatMul", ["e", "u"], "h"),
        ("MatMul", ["h", "v"], "y"),
    ]
    models.onnx_model(Path("model.onnx"), nodes, {"input_ids": (1, "tokens")}, weights)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.thorough
def test_a_notebook_runs_as_it_is(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear outputs to commit."
    if "hf_hub_download" in path.read_text():
        write_tiny_encoder()
        notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_DOWNLOAD))
    NotebookClient(notebook).execute()
    assert any(cell.get("outputs") for cell in notebook.cells)
