from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pytest
from dask.callbacks import Callback

import calispan
from tests.helpers import die, entries, random_samples, refused, write_dataset


def test_record_runs_the_plans_graph(cnn, calib):
    ran = []
    with Callback(posttask=lambda key, *_: ran.append(key)):
        calispan.record(calib, cnn, chunk_size=2)
    assert sorted(map(str, ran)) == sorted(
        map(str, calispan.plan(calib, cnn, chunk_size=2).graph.dask)
    )


def test_a_function_or_an_executor_in_dasks_configuration_is_used(cnn, calib):
    expected, calls = entries(calispan.record(calib, cnn)), []
    with dask.config.set(scheduler=lambda *a, **k: calls.append(1) or dask.get(*a, **k)):
        assert entries(calispan.record(calib, cnn)) == expected
    assert calls == [1]
    with ThreadPoolExecutor(2) as pool, dask.config.set(scheduler=pool):
        assert entries(calispan.record(calib, cnn)) == expected
        assert pool._threads


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
@pytest.mark.parametrize("first", [1, 40, 77])
def test_the_first_bad_sample_is_the_one_named(scheduler, first):
    samples = [np.zeros(2, "i4" if i >= first and i % 3 != 0 else "f4") for i in range(90)]
    with refused(f"sample {first}, input 0"):
        calispan.record(write_dataset("x.h5", samples), chunk_size=1, scheduler=scheduler)


def test_work_that_vanishes_is_done_again(cnn, calib, tmp_path):
    expected, pending = entries(calispan.record(calib, cnn)), [1]

    def remove_a_part(*_):
        if pending and (found := list(tmp_path.rglob("[0-9]*.npz"))):
            found[0].unlink(pending.pop())

    with Callback(posttask=remove_a_part):
        assert entries(calispan.record(calib, cnn, "runs.zarr", scheduler="sync")) == expected
    assert not pending


@pytest.mark.parametrize("command", ["pack -o out.zarr", "dataset -o out.h5"])
def test_a_draft_of_other_data_is_not_resumed(command, calib, cli):
    verb, *flags = command.split()
    die("calispan.pipeline.execution.graph._work", 4, [verb, "calib.h5", *flags])
    samples = random_samples(37, (1, 8, 8, 3), seed=1)
    write_dataset(calib, samples)
    assert "Resuming" not in cli(verb, "calib.h5", *flags).err
    np.testing.assert_array_equal(calispan.lazy_array(flags[1]), samples)
    assert {path.name for path in Path().iterdir()} == {"calib.h5", flags[1]}


@pytest.mark.parametrize("command", ["pack -o out.zarr", "dataset -o out.h5"])
def test_a_kill_after_the_rename_leaves_only_tidying(command, calib, cli):
    verb, *flags = command.split()
    die("calispan.pipeline.execution.drafts.discard", 2, [verb, "calib.h5", *flags])
    assert "already written" in cli(verb, "calib.h5", *flags).err
    assert {path.name for path in Path().iterdir()} == {"calib.h5", flags[1]}
    assert "exists" in cli(verb, "calib.h5", *flags, status=1).err
