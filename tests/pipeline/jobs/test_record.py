import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import calispan
from tests import models
from tests.helpers import entries, f32, random_samples, refused, write_dataset


def test_bytes_do_not_depend_on_how_the_job_ran(cnn):
    samples = random_samples(37, (1, 8, 8, 3))
    samples[11, 0, 0, 0, 0] = np.nan
    path = write_dataset("x.h5", samples)
    ways = [("sync", 1, 37), ("threads", 1, 1), ("threads", 2, 5), ("threads", 5, 2)]
    ways += [("processes", 2, 4), (None, None, None)]
    found = set()
    for scheduler, workers, size in ways:
        with pytest.warns(calispan.CalispanWarning):
            options = {"scheduler": scheduler, "workers": workers, "chunk_size": size}
            runs = calispan.record(path, cnn, "runs.bin", overwrite=True, **options)
        found.add(Path("runs.bin").read_bytes())
        np.testing.assert_array_equal(runs.maxima[:, 0], np.nanmax(samples, axis=(1, 2, 3, 4)))
    assert len(found) == 1


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_chunk_size_drops_a_sample(size, cli):
    write_dataset("x.h5", f32([-99, 99], [0, 1], [0, 2]))
    assert "Recorded 3 samples" in cli("record", "x.h5", "-o", "r.bin", "--chunk-size", size).out
    assert calispan.read_runs("r.bin").maxima[:, 0].tolist() == [99, 1, 2]


def test_memory_does_not_grow_with_the_samples(tmp_path):
    import h5py

    model = models.chain(tmp_path / "m.tflite", shape=(1, 2**18))

    def peak(count):
        with h5py.File("x.h5", "w") as file:
            file["value/0/0"] = random_samples(1, (1, 2**18))[0]
            for sample in range(1, count):
                file[f"value/{sample}"] = file["value/0"]
        tracemalloc.start()
        assert len(calispan.record("x.h5", model, scheduler="sync")) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(2000) < peak(10) + 3 * 2**20


def test_a_plan_runs_nothing_until_its_graph_is_computed(cnn, calib):
    expected = entries(calispan.record(calib, cnn))
    plan = calispan.plan(calib, cnn, chunk_size=2)
    graph = plan.graph
    assert sum(key[0].startswith("record-") for key in graph.dask) == len(plan.chunks) == 19
    assert len(graph.dask) < 25
    assert entries(pickle.loads(pickle.dumps(graph)).compute()) == expected
    write_dataset(calib, random_samples(37, (1, 8, 8, 3), seed=1))
    assert entries(graph.compute()) != expected
    assert calispan.plan(calib, cnn, chunk_size=2).graph.key != graph.key


def test_process_workers_need_no_main_guard_and_report_plain_errors(calib, tmp_path):
    write_dataset("bad.h5", [np.zeros(2, "f4"), np.zeros(2, "i4")])
    Path("job.py").write_text(
        "import calispan\n"
        "print(len(calispan.record('calib.h5', scheduler='processes')))\n"
        "try: calispan.record('bad.h5', scheduler='processes')\n"
        "except calispan.CalispanError as error: print(error)\n"
    )
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, check=True)
    count, error = done.stdout.splitlines()
    assert (count, done.stderr) == ("37", "")
    assert error.startswith("bad.h5: sample 1, input 0 has type int32")


def test_bad_options(calib):
    for options in ({"workers": 0}, {"chunk_size": 0}, {"scheduler": "gpu"}):
        with refused("at least 1|Unknown scheduler"):
            calispan.record(calib, **options)
    with refused("no float input"):
        calispan.record(write_dataset("x.h5", [np.arange(3)]))
