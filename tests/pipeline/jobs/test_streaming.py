"""The command line works a block at a time, and gives what the whole table in memory does."""

import ast
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import calispan
from calispan.pipeline.execution import graph
from calispan.pipeline.measuring import plan
from calispan.tasks.core import stream
from calispan.tasks.methods import METHODS, streaming
from tests.helpers import random_samples, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")


@pytest.fixture(autouse=True)
def samples(monkeypatch):
    monkeypatch.setattr(stream, "_MOST_ROWS", 32)
    monkeypatch.setattr(plan, "_MOST_CELLS_IN_A_PART", 60)
    monkeypatch.setattr(streaming, "_CELLS_AT_ONCE", 200)
    arrays = random_samples(3, (90, 4))
    arrays[1, 5::7] = np.nan
    np.savez("x.npz", *arrays)


def test_record_and_merge(cli):
    names = ["r.zarr", "r.bin", "r.h5"]
    for folder in ("whole", "blocks"):
        Path(folder).mkdir()
    calispan.record("x.npz", None, [f"whole/{x}" for x in names], histograms=True)
    flags = ["--histograms", "--chunk-size", 1, *(f"--output=blocks/{x}" for x in names)]
    done = cli("record", "x.npz", *flags, "--json")
    assert snapshot("blocks") == snapshot("whole")
    assert "first at sample 5 (1 tensor and 13 samples in all)" in done.err
    summary = json.loads(done.out)
    assert (summary["runs"], summary["tensors"], summary["options"]) == (90, 3, ["histograms"])
    cli("record", "x.npz", "-o", "alone.bin")
    assert Path("alone.bin").read_bytes() == Path("whole/r.bin").read_bytes()
    sources = ["whole/r.bin", "whole/r.zarr"]
    calispan.merge(sources, "a.zarr")
    assert json.loads(cli("merge", *sources, "-o", "b.zarr", "--json").out)["runs"] == 180
    assert snapshot("a.zarr") == snapshot("b.zarr")


def test_every_method():
    runs = calispan.record("x.npz", None, "r.zarr", histograms=True)
    for method in METHODS:
        exclude = "3,30-40" if method in ("minmax", "percentile", "moving-average") else ()
        ours, wanted = (
            calispan.estimate_ranges(x, method=method, exclude=exclude) for x in ("r.zarr", runs)
        )
        assert (ours.rows(), ours.runs) == (wanted.rows(), wanted.runs)


def test_a_header_that_python_fails_to_parse_once_is_read_again(monkeypatch):
    samples = np.arange(24, dtype=np.float32).reshape(6, 4)
    Path("data").mkdir()
    for number, sample in enumerate(samples):
        np.save(f"data/{number}.npy", sample)
    calls, parse = itertools.count(), ast.literal_eval

    def flaky(text):
        if next(calls) % 7 == 0:
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(text)

    monkeypatch.setattr(ast, "literal_eval", flaky)
    runs = calispan.record("data", None, "runs.zarr", chunk_size=1, scheduler="sync")
    assert runs.maxima[:, 0].tolist() == samples.max(axis=1).tolist()
    assert next(calls) > 21


def test_progress_counts_every_chunk_when_only_merges_are_watched(monkeypatch):
    monkeypatch.setattr(graph, "_MOST_WATCHED", 10)
    made = graph.JobGraph(calispan.plan(np.ones((100, 2), np.float32), chunk_size=1).job, True)
    watched = made.milestones(made.chunks)
    assert len(watched) == 7 and set(watched) <= set(made.tasks)
    assert sorted(key for keys in watched.values() for key in keys) == sorted(made.chunks)
