"""The Hugging Face guide's commands, with tiny models in place of the hub's."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import soundfile
from PIL import Image

import calispan
from tests import pretrained
from tests.deployed import sqnr
from tests.helpers import ROOT, refused

GUIDE = (ROOT / "docs/guides/hugging-face.md").read_text().replace("\\\n", "")
COMMANDS = [shlex.split(x) for x in re.findall(r"^    calispan (quantize .*hf:.*)", GUIDE, re.M)]
KINDS = {"distilbert": "bert", "MiniLM": "cross-encoder"} | {
    x: x for x in ("resnet", "wav2vec2", "whisper")
}
SAMPLES = 32


@pytest.fixture
def hub(monkeypatch):
    def download(name, **options):
        assert not any(x.endswith("py") for x in options["allow_patterns"])
        kind = next(kind for word, kind in KINDS.items() if word in name)
        folder = Path("hub", kind).absolute()
        return folder if folder.exists() else pretrained.saved(kind, folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)


def with_data(kind, library):
    """Writes the guide's data. Gives the processor's tensors for one sample, and for a batch."""
    texts, others = pretrained.sentences(SAMPLES), pretrained.sentences(SAMPLES, 1)
    if kind in ("bert", "cross-encoder"):
        labels = ["positive", "Negative"] * (SAMPLES // 2)
        pd.DataFrame({"text": texts, "label": labels}).to_csv("reviews.csv", index=False)
        pairs = {
            "query": texts[:2] * (SAMPLES // 2),
            "passage": others,
            "relevant": np.arange(SAMPLES) % 3,
        }
        pd.DataFrame(pairs).to_json("pairs.jsonl", orient="records", lines=True)
        tokenizer, given = (
            library.AutoTokenizer.from_pretrained(f"hub/{kind}"),
            [texts, others][: 1 + (kind != "bert")],
        )
        batch = [[f"{x} {y}" for x, y in zip(own[:5], own[5:], strict=False)] for own in given]
        return tokenizer(*(x[:1] for x in given)), tokenizer(*batch, padding=True)
    if kind == "resnet":
        random = np.random.default_rng(0)
        for number in range(SAMPLES):
            Path(folder := f"photos/{['ant', 'tabby'][number % 2]}").mkdir(
                parents=True, exist_ok=True
            )
            image = Image.fromarray(random.integers(0, 256, (4, 5, 3), "u1")).resize(
                (40 + number, 30)
            )
            image.save(f"{folder}/{number}.png")
        processor = library.AutoImageProcessor.from_pretrained(f"hub/{kind}")
        return processor(Image.open("photos/ant/0.png")), processor(
            [image.rotate(x) for x in (5, 9)]
        )
    Path("recordings").mkdir()
    for number in range(SAMPLES):
        values = pretrained.sound(0.3 + number / 100, 16000, number)
        soundfile.write(f"recordings/{number}.wav", values, 16000, "FLOAT")
    files = [f"recordings/{number}.wav" for number in range(SAMPLES)]
    pd.DataFrame({"file": files, "words": "a, b"}).to_csv("transcripts.csv", index=False)
    processor = library.AutoFeatureExtractor.from_pretrained(f"hub/{kind}")
    sounds = [
        np.float32(pretrained.sound(*x)) for x in ((0.3, 16000), (1, 16000, 50), (1, 16000, 51))
    ]
    return processor(sounds[0], sampling_rate=16000), processor(sounds[1:], sampling_rate=16000)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[-1])
@pytest.mark.thorough(but="sentiment")
def test_a_command_of_the_guide(command, hub, cli):
    import torch
    import transformers

    name, output = command[command.index("--model") + 1], Path(command[-1])
    model = calispan.load_model(name)
    first, batch = with_data(kind := model.home.name, transformers)
    result = json.loads(cli(*command, "--json").out)
    assert result["integer_weights"] > 0.4 and bool(result["metric"]) == (
        command[1] != "recordings"
    )

    columns = [command[i + 1] for i, x in enumerate(command) if x == "--column"]
    dataset = calispan.open_dataset(command[1], name, column=columns)
    for place, spec in enumerate(model.inputs):
        assert np.array_equal(dataset.read(0, place), np.array(first[spec.name]))

    (architecture,) = transformers.AutoConfig.from_pretrained(output).architectures
    exact = getattr(transformers, architecture).from_pretrained(f"hub/{kind}")
    exact = exact.get_encoder() if kind == "whisper" else exact
    given = {spec.name: np.array(batch[spec.name]) for spec in model.inputs}
    wanted = exact(**{x: torch.tensor(y) for x, y in given.items()})[0].detach().numpy()
    (file,) = output.glob("*model.onnx")
    assert sqnr(wanted, onnxruntime.InferenceSession(file).run(None, given)[0]) > 15
    assert {x.name for x in output.iterdir()} - {file.name} == {
        x.name for x in model.home.iterdir() if x.suffix != ".safetensors"
    }
    if kind == "wav2vec2":
        line = re.search(r"calispan (compare .*wer.*)", GUIDE)[1]
        assert json.loads(cli(*shlex.split(line), "--json").out)["metric"]["name"] == "wer"
        named = calispan.open_dataset("recordings", model.path, processor="facebook/wav2vec2")
        assert np.array_equal(named.read(0), dataset.read(0))


def test_a_repositorys_own_code_never_runs():
    folder = pretrained.saved("bert", "saved")
    (folder / "own.py").write_text("open('ran', 'w')")
    config = json.loads((folder / "config.json").read_text())
    own = {"model_type": "own", "architectures": ["Own"]}
    own["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config | own))
    with refused("saved: needs the repository's own code"):
        calispan.load_model(folder)
    assert not Path("ran").exists()


def test_a_folder_that_is_no_model():
    Path("empty").mkdir()
    with refused("empty: is no saved model"):
        calispan.load_model("empty")


@pytest.mark.thorough
def test_a_checkpoint_takes_a_tokenizer_from_elsewhere(cli):
    pretrained.saved("bert", "checkpoint")
    Path("words").mkdir()
    for file in Path("checkpoint").glob("token*"):
        file.rename(f"words/{file.name}")
    Path("s.txt").write_text("\n".join(pretrained.sentences(SAMPLES)))
    cli("quantize", "s.txt", "--model", "checkpoint", "--tokenizer", "words", "-o", "out")
    assert {"config.json", "tokenizer.json", "model.onnx"} <= {
        x.name for x in Path("out").iterdir()
    }
