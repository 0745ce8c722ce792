"""How time and memory grow, and what bounds a large cluster: python -m benchmarks.scale"""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from dask.distributed import Client
from playwright.sync_api import sync_playwright

import calispan
from benchmarks import harness, workloads
from tests.model_builder import ModelBuilder

ROUNDS = 3


def million(path):
    """ONE's layout, with every sample a link to the first so that it is quick to make."""
    with h5py.File(path, "w") as file:
        file["value/0/0"] = np.zeros((1, 32, 32, 3), np.float32)
        group = file["value"].id
        for sample in range(1, 1_000_000):
            group.links.create_hard(b"%d" % sample, group, b"0")


def chain(operators, path):
    model = ModelBuilder()
    x = model.input((1, 32, 32, 3))
    for _ in range(operators):
        x = model.op("MUL", [x, model.constant([-1])])
    model.save(path, [x])


def record(data, model, count):
    outputs = ["-o", "runs.zarr", "-o", "runs.bin"]
    return ["-m", "calispan", "record", data, "--model", model, "--limit", count, *outputs]


def tenfold(title, base, large, scratch):
    jobs = {scratch / "base": base, scratch / "large": large}
    a, b = harness.interleave(jobs, ROUNDS).values()
    print(
        f"{title}: {a.median:.1f} and {b.median:.1f} s ({b.median / a.median:.1f} times), "
        f"{a.peak_mb:.0f} and {b.peak_mb:.0f} MB ({b.peak_mb / a.peak_mb:.2f} times)"
    )


def growth(scratch):
    model = workloads.cached("mobilenet.tflite", workloads.mobilenet)
    data = workloads.noise((1, 224, 224, 3), 10_000)
    jobs = (record(data, model, count) for count in (700, 7000))
    tenfold("MobileNet, 700 and 7,000 samples", *jobs, scratch)
    data = workloads.noise((1, 32, 32, 3), 20_000)
    models = (workloads.cached(f"chain-{n}.tflite", partial(chain, n)) for n in (300, 3000))
    jobs = (record(data, model, 3000) for model in models)
    tenfold("A chain, 300 and 3,000 operators", *jobs, scratch)


def single_jobs(scratch):
    script = "import calispan, sys; calispan.plan(sys.argv[1]).graph"
    runs = workloads.result(100_000, 999, ".zarr")
    jobs = {
        "--help": ["-m", "calispan", "--help"],
        "Planning 1,000,000 samples": ["-c", script, workloads.cached("million.h5", million)],
        "Report, 1,000 by 100,000": ["-m", "calispan", "report", str(runs), "-o", "report.html"],
    }
    timings = harness.interleave({scratch / title: job for title, job in jobs.items()}, ROUNDS)
    for folder, found in timings.items():
        sizes = (
            f", {x.stat().st_size / 1e6:.1f} MB, responding in {_slowest_response(x):.0f} ms"
            for x in folder.glob("*.html")
        )
        memory = f", {found.peak_mb:.0f} MB" if found.peak_mb else ""  # Too brief to sample.
        print(f"{folder.name}: {found.median:.2f} s{memory}{''.join(sizes)}")


def _slowest_response(report):
    """Milliseconds from a search or a sort until the browser has drawn the result."""
    script = """async () => {
        const search = document.getElementById("search");
        const type = (text) => { search.value = text; search.dispatchEvent(new Event("input")); };
        const headings = [...document.querySelectorAll("#tensor-table th")];
        const steps = [...["layer/1", "", "relu 9", ""].map((x) => () => type(x)),
            ...headings.map((heading) => () => heading.click())];
        search.scrollIntoView();
        let slowest = 0;
        for (const step of steps) {
            const start = performance.now();
            step();
            await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
            slowest = Math.max(slowest, performance.now() - start);
        }
        return slowest;
    }"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page.evaluate(script)


def cost_per_task(scratch):
    """The scheduler runs in this process, so its processor time is the job's serial part."""
    model = workloads.cached("mobilenet.tflite", workloads.mobilenet)
    data, seconds = workloads.noise((1, 224, 224, 3), 2000), []
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        for chunk_size in (100, 100, 1):  # The first only warms the workers.
            start = time.process_time()
            calispan.record(data, model, scratch / "a.zarr", chunk_size=chunk_size, overwrite=True)
            seconds.append(time.process_time() - start)
    print(f"Scheduler and client: {1000 * (seconds[2] - seconds[1]) / (2000 - 20):.1f} ms per task")


def cost_per_run(scratch):
    runs = calispan.read_runs(workloads.result(200_000, 100, ".bin"))
    for suffix, count in ((".bin", 200_000), (".zarr", 200_000), (".h5", 5000)):
        part, seconds = runs.select(runs=slice(count)), []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            calispan.merge(part, scratch / f"merged{suffix}", overwrite=True)
            seconds.append(time.perf_counter() - start)
        print(f"Final merge to {suffix}: {1e6 * np.median(seconds) / count:.1f} us per run of 101")


def main():
    for measure in (growth, single_jobs, cost_per_task, cost_per_run):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))


if __name__ == "__main__":
    main()
