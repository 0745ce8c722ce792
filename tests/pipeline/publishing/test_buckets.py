"""Data, models and outputs in a real S3 server."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import zarr
from distributed import Client
from PIL import Image

import calispan
from calispan.pipeline.cli import cli as program
from calispan.tasks.storage import lease
from calispan.tasks.storage.paths import files_under, for_zarr
from tests.control_flow import V, onnx_model
from tests.helpers import SECRET, die, entries, random_samples, refused, snapshot

OUTPUTS = ("runs.zarr", "runs.bin", "runs.h5")


def upload(bucket, *paths):
    for path in map(Path, paths):
        files = snapshot(path) if path.is_dir() else {"": path.read_bytes()}
        for name, content in files.items():
            (bucket / path.name / name).write_bytes(content)


def test_every_source_gives_the_runs_that_it_does_on_a_disk(bucket, cnn, calib):
    samples = random_samples(5, (1, 8, 8, 3))
    np.save("x.npy", samples)
    np.savez("x.npz", samples)
    np.savez_compressed("small.npz", samples)
    zarr.create_array("x.zarr", data=samples, chunks=(2, 1, 8, 8, 3))
    Path("photos").mkdir()
    for number, sample in enumerate(samples):
        Image.fromarray(np.uint8(abs(sample[0]) * 60)).save(f"photos/{number} a.png")
    Path("list.txt").write_text("photos/3 a.png\nphotos/1 a.png\n")
    names = ["calib.h5", "x.npy", "x.npz", "small.npz", "x.zarr", "photos", "list.txt"]
    upload(bucket, cnn, *names)
    for name in names:
        scaling = calispan.Preprocessing(std=60) if name in names[-2:] else None
        there, here = (
            calispan.open_dataset(x, preprocessing=scaling) for x in (str(bucket / name), name)
        )
        found = calispan.record(there, str(bucket / cnn.name), chunk_size=19)
        assert entries(found) == entries(calispan.record(here, cnn)), name


@pytest.mark.thorough
def test_every_command_writes_to_a_bucket(bucket, calib, cli):
    text = "main (float[1, 8, 8, 3] x) => (float[1, 8, 8, 8] y) { y = MatMul(x, w) }"
    proto = onnx.load(onnx_model("m.onnx", text, w=V[:3]))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    upload(bucket, calib, "m.onnx", "m.data")
    said = ""
    for line in [
        "record {0}calib.h5 --model {0}m.onnx -o {0}r.zarr --histograms",
        "record {0}calib.h5 --model {0}m.onnx -o {0}r.zarr --histograms --append --force --limit 5",
        "merge {0}r.zarr -o {0}r.bin -o {0}r.h5",
        "merge {0}r.h5 -o {0}r.bin --append --force",
        "ranges {0}r.zarr --method mse -o {0}r.json",
        "dataset {0}calib.h5 --limit 12 -o {0}few.h5",
        "pack {0}few.h5 -o {0}few.zarr",
        "quantize {0}few.zarr --model {0}m.onnx --method minmax --runs {0}k.zarr -o {0}q.onnx",
        "merge {0}k.zarr -o {0}r.zarr --overwrite",
        "inspect {0}r.zarr",
    ]:
        cli(*line.format("").split())
        said += "".join(cli(*line.format(str(bucket).rstrip("/") + "/").split())[1:])
    for name in ("r.bin", "r.h5", "r.json", "few.h5", "q.onnx"):
        assert (bucket / name).read_bytes() == Path(name).read_bytes(), name
    assert entries(calispan.read_runs(bucket / "r.zarr")) == entries(calispan.read_runs("r.zarr"))
    names = list(files_under(bucket))
    assert not [name for name in names if name.startswith(".") or "pending" in name]
    assert SECRET not in said and not any(
        SECRET.encode() in (bucket / x).read_bytes() for x in names
    )


@pytest.mark.thorough
def test_the_demo_goes_to_a_bucket_and_not_to_a_folder_named_s3(bucket, cli):
    cli("demo", str(bucket / "demo"))
    assert len(calispan.read_runs(bucket / "demo" / "minmax.bin")) == 400
    assert not Path("s3:").exists()


@pytest.mark.thorough
def test_a_killed_cluster_job_resumes_to_a_local_jobs_results(bucket, cnn, calib, monkeypatch):
    """Each process has a working folder of its own, and the job names no file on any disk."""
    upload(bucket, cnn, calib)
    options = {"histograms": True, "chunk_size": 2}
    local = calispan.record(calib, cnn, OUTPUTS, **options)
    line = ["record", bucket / "calib.h5", "--model", bucket / "cnn.tflite", "--histograms"]
    line = [*map(str, line), "--chunk-size", "2", *(f"--output={bucket / x}" for x in OUTPUTS)]
    with Client(
        n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as client:
        for number, worker in enumerate(client.nthreads()):
            Path(f"worker-{number}").mkdir()
            client.run(os.chdir, str(Path(f"worker-{number}").absolute()), workers=[worker])
        line += ["--scheduler", client.scheduler.address]
        die("calispan.pipeline.execution.executor.check_not_interrupted", 8, line)
        assert not (bucket / "runs.bin").exists()
        monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
        program.main(line, standalone_mode=False)
    for name in OUTPUTS[1:]:
        assert (bucket / name).read_bytes() == Path(name).read_bytes()
    ours, theirs = (
        zarr.open(for_zarr(bucket / "runs.zarr"), mode="r"),
        zarr.open("runs.zarr", mode="r"),
    )
    for name in ("min", "max", "sample", "histogram"):
        np.testing.assert_array_equal(ours[name][...], theirs[name][...])
    assert len(calispan.read_runs(bucket / "runs.zarr").to_xarray()["min"].values) == len(local)


def test_writers_that_append_at_once_lose_no_run(quick_bucket):
    def append(job):
        outputs = [quick_bucket / name for name in OUTPUTS[:2][:: (-1) ** job]]
        calispan.record(np.full((2, 1), float(job)), None, outputs, append=True, workers=1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, range(3)))
    for name in OUTPUTS[:2]:
        assert sorted(calispan.read_runs(quick_bucket / name).minima[:, 0]) == [0, 0, 1, 1, 2, 2]


def test_errors_name_the_url_and_show_no_secret(bucket):
    with refused(r"s3://test-\w+/gone.h5: cannot read it: No such file.*credentials"):
        calispan.record(str(bucket / "gone.h5"))
    with refused("has a password") as error:
        calispan.record(f"s3://me:{SECRET}@bucket/x.h5")
    assert SECRET not in str(error.value)
