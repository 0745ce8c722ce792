"""Run the commands that need files of the reader's own, with tiny stand-ins for those."""

import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import calispan
from calispan.tasks.storage.paths import as_path
from tests import pretrained
from tests.cluster import open_cluster
from tests.helpers import ROOT, missing, random_samples, write_dataset
from tests.manual.pages import GUIDES, README, commands, shell, sketches
from tests.networks import Net
from tests.toolchains import need

# Those with a hub name run in tests/tasks/frontends, and the nightly job below.
ELSEWHERE = ("hugging-face", "language-model", "nightly-job")


def model_files():
    for suffix in (".onnx", ".tflite", ".circle"):
        net = Net(suffix)
        net.save(net.dense(net.op("Relu", [net.dense("x", "hidden")], "bent"), "y"))
    write_dataset("calib.h5", random_samples(64, (1, 16)))


def program():
    import torch

    torch.manual_seed(0)
    net, inputs = torch.nn.Linear(16, 4), torch.randn(64, 16)
    torch.export.save(torch.export.export(net.eval(), (inputs,)), "net.pt2")
    table = pd.DataFrame(inputs.numpy()).add_prefix("f")
    table.assign(**{"class": net(inputs).argmax(1)}).to_csv("features.csv", index=False)


def encoder():
    folder = pretrained.saved("bert", Path("bert").absolute())
    shutil.copy(calispan.load_model(folder).path, "model.onnx")
    shutil.copy(folder / "tokenizer.json", ".")
    for seed, name in enumerate(("sentences.txt", "other-sentences.txt")):
        Path(name).write_text("\n".join(pretrained.sentences(48, seed)))


STAND_INS = {
    "moving-from-one": model_files,
    "npu": model_files,
    "pytorch": program,
    "transformer": encoder,
}


@pytest.mark.parametrize(
    "page", [x for x in GUIDES if commands(x) and x.stem not in ELSEWHERE], ids=lambda x: x.stem
)
@pytest.mark.thorough(but="moving")
def test_a_guides_commands_run(page, cli):
    STAND_INS[page.stem]()
    for words in commands(page):
        for target in {"qnn", "openvino", "onert"}.intersection(words):
            need(target)
        assert json.loads(cli(*words, "--json").out)["status"] == "ok"


def test_the_readmes_commands_are_those_of_the_guides():
    tested = [words for page in GUIDES for words in commands(page)]
    assert commands(README) and all(words in tested for words in commands(README))


@pytest.mark.thorough
def test_the_nightly_job_adds_a_good_night_and_stops_at_a_bad_one(bucket, cnn):
    settings, first, nightly = sketches(ROOT / "docs/guides/nightly-job.md")
    settings, first, nightly = (
        x.replace("s3://", f"{bucket}".rstrip("/") + "/") for x in (settings, first, nightly)
    )
    Path("job.toml").write_text(settings)

    def upload(name, path):
        as_path(bucket / name).write_bytes(Path(path).read_bytes())

    def night(name, seed, scale=1):
        upload(name, write_dataset("x.h5", scale * random_samples(100, (1, 8, 8, 3), seed)))

    night("data/first.h5", 0)
    calispan.quantize("x.h5", cnn, "q.tflite")
    upload("models/m.tflite", cnn), upload("models/int8.tflite", "q.tflite")
    assert not shell(first).returncode
    for seed, scale, status in ((1, 1, 0), (2, 9, 1)):
        night(f"data/{date.today()}.h5", seed, scale)
        done = shell(nightly)
        assert done.returncode == status, done.stderr
        assert len(calispan.read_runs(bucket / "results/all.zarr")) == 200


@pytest.mark.thorough
def test_a_cluster_with_tls_serves_only_those_who_hold_its_key(calib, cnn, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        missing("openssl is not installed")
    blocks = sketches(ROOT / "docs/batch-jobs.md")
    making, settings = (next(x for x in blocks if word in x) for word in ("openssl", "tls.yaml"))
    for folder in (tmp_path / "own", tmp_path / "other"):
        folder.mkdir()
        assert not shell(f"cd {folder}; {making}").returncode
        (folder / "tls.yaml").write_text(settings.replace("/etc/dask", str(folder)))
    shutil.copy("own/cluster.crt", "public.crt")
    stranger = Path("other/tls.yaml")  # It trusts the cluster, but has a key of its own.
    stranger.write_text(stranger.read_text().replace("other/cluster.crt", "public.crt", 1))
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / "own"))
    with open_cluster() as cluster:
        cluster.add_worker()
        command = f"calispan record {calib} --model {cnn} --scheduler {cluster.address} -o "
        done = shell(command + "own.bin")
        assert cluster.address.startswith("tls://") and not done.returncode, done.stderr
        impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}
        done = shell(command + "other.bin", DASK_CONFIG=str(stranger), **impatient)
        assert "No Dask scheduler answers" in done.stderr and "Traceback" not in done.stderr
    assert np.array_equal(calispan.read_runs("own.bin").maxima, calispan.record(calib, cnn).maxima)
