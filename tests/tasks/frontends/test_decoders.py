"""The guide to language models, with a tiny model in place of the hub's."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from tests import pretrained
from tests.decoders import divergence, onnx_decoder, predictions, write_text
from tests.helpers import ROOT

GUIDE = (ROOT / "docs/guides/language-model.md").read_text()
HUB, COMPARE, FILE, BUILDER, FOLDER = map(
    shlex.split, re.findall(r"^    ((?:calispan|python) .*)", GUIDE, re.M)
)


@pytest.fixture
def saved(monkeypatch):
    folder = pretrained.saved("llama", Path("hub").absolute())
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    for seed, name in enumerate(("text.txt", "other.txt")):
        Path(name).write_text("\n".join(pretrained.sentences(64, seed)))
    return folder


@pytest.mark.thorough
def test_from_a_hub_name_to_generated_text(saved, cli, capsys):
    import torch
    import transformers

    found = json.loads(cli(*HUB[1:], "--json").out)
    assert found["integer_weights"] > 0.95 and "KL divergence" in cli(*COMPARE[1:]).out
    exec(
        textwrap.dedent(re.search(r"    import numpy.*?decode\(ids\)\)", GUIDE, re.S)[0]),
        names := {},
    )
    ids = names["ids"]
    assert len(capsys.readouterr().out.split()) == len(ids) > 20
    exact = transformers.AutoModelForCausalLM.from_pretrained(saved)(torch.tensor([ids])).logits
    own = predictions("smol/model.onnx", [ids], lambda count: range(3, count + 1))
    assert divergence(exact.log_softmax(-1).detach().numpy(), own) < 0.02


def test_an_exported_file(cli):
    write_text(), onnx_decoder("model.onnx")
    assert "Wrote int4.onnx" in cli(*FILE[1:]).out


@pytest.mark.thorough
def test_genai_loads_what_comes_of_its_builders_model(saved, cli):
    import onnxruntime_genai as genai

    subprocess.run(
        [
            sys.executable,
            *BUILDER[1:3],
            "-i",
            saved,
            *BUILDER[5:],
            "--extra_options",
            "hf_token=false",
        ],
        check=True,
    )
    assert json.loads(cli(*FOLDER[1:], "--json").out)["integer_weights"] > 0.2
    logits = []
    for folder in ("float", "int4"):
        generator = genai.Generator(model := genai.Model(folder), genai.GeneratorParams(model))
        generator.append_tokens([5, 6, 7])
        generator.append_tokens([8])
        logits.append(generator.get_logits().ravel())
    assert np.corrcoef(logits)[0, 1] > 0.98 and not np.array_equal(*logits)
