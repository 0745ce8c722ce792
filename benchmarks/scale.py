"""How time and memory grow: python -m benchmarks.scale"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks import harness, workloads

ROUNDS = 3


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
    models = (
        workloads.cached(f"chain-{n}.tflite", partial(workloads.chain, n)) for n in (300, 3000)
    )
    jobs = (record(data, model, 3000) for model in models)
    tenfold("A chain, 300 and 3,000 operators", *jobs, scratch)


def single_jobs(scratch):
    script = "import calispan, sys; calispan.plan(sys.argv[1]).graph"
    runs = workloads.result(100_000, 999, ".zarr")
    jobs = {
        "--help": ["-m", "calispan", "--help"],
        "Planning 1,000,000 samples": ["-c", script, workloads.repeated((1, 32, 32, 3), 10**6)],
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


def main():
    for measure in (growth, single_jobs):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))


if __name__ == "__main__":
    main()
