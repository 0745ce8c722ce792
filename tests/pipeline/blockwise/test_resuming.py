"""The same bytes, on any schedule and after any interruption."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

from calispan.pipeline.blockwise import rounding
from calispan.pipeline.blockwise.cut_model import CutModel
from calispan.tasks.storage.paths import files_under
from tests.cluster import open_cluster
from tests.decoders import onnx_decoder, write_text
from tests.helpers import die

COMMAND = [
    "quantize",
    "text.txt",
    "--tokenizer",
    "tokenizer.json",
    "--model",
    "m.onnx",
    "--weight-bits",
    "4",
]
SAVING = "calispan.tasks.formats.saved_parts.SavedParts.save"
BLOCKS = 6  # The embedding, two halves of two layers, and the head.


@pytest.fixture
def wanted(cli):
    write_text(count=96)
    onnx_decoder(apart=True)
    assert (
        f"Rounding: {BLOCKS} of {BLOCKS} blocks"
        in cli(*COMMAND, "-o", "one.onnx", "--workers", 1).err
    )
    return Path("one.onnx").read_bytes()


@pytest.fixture
def rounded(monkeypatch):
    """The blocks whose stages were rounded."""
    found, original = [], rounding._round_stage

    def counted(walk, formats, block, *others):
        found.append(walk.model.blocks.index(block))
        return original(walk, formats, block, *others)

    monkeypatch.setattr(rounding, "_round_stage", counted)
    return found


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
@pytest.mark.thorough(but="threads")
def test_more_workers(scheduler, wanted, cli):
    cli(*COMMAND, "-o", "q.onnx", "--workers", 3, "--scheduler", scheduler)
    assert Path("q.onnx").read_bytes() == wanted


def test_a_job_that_is_killed_three_times_loses_a_block_each_time(wanted, rounded, cli):
    die(SAVING, 3, [*COMMAND, "-o", "q.onnx"])
    assert "2 of 6 blocks are saved" in die(
        "calispan.tasks.work.blocks.round_rows", 16, [*COMMAND, "-o", "q.onnx"]
    )
    die(SAVING, 4, [*COMMAND, "-o", "q.onnx"])
    (store,) = Path().glob(".q.onnx*.zarr")
    arrays = [x for _, x in zarr.open_group(store).members(None) if isinstance(x, zarr.Array)]
    assert arrays and all(x[:].dtype == np.uint8 for x in arrays)
    cli(*COMMAND, "-o", "q.onnx")
    assert Path("q.onnx").read_bytes() == wanted and not list(Path().glob(".q.onnx*"))
    assert min(rounded) > 0 and len(set(rounded)) <= 3


def test_damaged_activations_are_made_again_from_the_saved_blocks(wanted, rounded, cli):
    die(SAVING, BLOCKS + 5, [*COMMAND, "-o", "q.onnx"])
    for file in Path().glob(".q.onnx*/blocks*/activations/*/*0/c.0"):
        file.write_bytes(bytes(file.stat().st_size))
    cli(*COMMAND, "-o", "q.onnx")
    assert Path("q.onnx").read_bytes() == wanted and set(rounded) == {4, 5}


@pytest.mark.thorough
def test_other_data_does_not_resume(wanted, cli):
    write_text(count=96, seed=5)
    die(SAVING, BLOCKS + 5, [*COMMAND, "-o", "q.onnx"])
    write_text(count=96)
    assert "Resuming" not in cli(*COMMAND, "-o", "q.onnx").err
    assert Path("q.onnx").read_bytes() == wanted


@pytest.mark.thorough
def test_two_workers_that_share_only_a_bucket(wanted, bucket, cli):
    # Any use of this job's folder or of its scratch folder would fail the task.
    apart = f"""
import sys
def refuse(event, given):
    private = {str(Path.cwd())!r}, "calispan-scratch"
    if event == "open" and any(x in str(given[0]) for x in private):
        raise PermissionError(given[0])
sys.addaudithook(refuse)"""
    with open_cluster() as cluster:
        cluster.add_worker(apart), cluster.add_worker(apart), cluster.wait_for(2)
        cli(*COMMAND, "-o", "q.onnx", "--scheduler", cluster.address, "--runs", bucket / "w.zarr")
    assert Path("q.onnx").read_bytes() == wanted


@pytest.mark.thorough
def test_an_output_in_a_bucket(wanted, quick_bucket, cli):
    cli(*COMMAND, "-o", quick_bucket / "q.onnx")
    assert (quick_bucket / "q.onnx").read_bytes() == wanted
    assert list(files_under(quick_bucket)) == ["q.onnx"]


def test_a_task_gets_the_weights_of_one_block(wanted, cli, monkeypatch):
    def watched(*given):
        sent.append(set((found := runnable(*given)).weights) - {"waves"})
        return found

    sent, runnable = [], CutModel.runnable
    monkeypatch.setattr(CutModel, "runnable", watched)
    cli(*COMMAND, "-o", "q.onnx")
    assert {"0.gate.weight", "0.up.weight", "0.down.weight"} in sent and max(map(len, sent)) == 4


def test_too_little_disk_is_refused_before_the_work(wanted, rounded, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    said = cli(*COMMAND, "-o", "q.onnx", status=1).err
    assert "needs about 3." in said and "has 1.0 MB free" in said and not rounded


@pytest.mark.parametrize("flags", [[], ["--runs", "kept.zarr"]], ids=["hidden", "kept"])
def test_a_missed_bar_or_a_wrong_flag_loses_no_block(flags, rounded, cli):
    write_text(count=96), onnx_decoder()
    command = [*COMMAND, *flags, "-o", "q.onnx"]
    said = cli(*command, "--max-size", "1MB", "--max-kl", 1e-9, status=1).err
    assert rounded and ("kept for your next try" in said) != bool(flags)
    cli(*command, "--max-size", "1kB", status=1)
    rounded.clear()
    cli(*command, "--max-size", "1MB", "--max-kl", 0.4)
    assert not rounded and not list(Path().glob(".q.onnx*"))
