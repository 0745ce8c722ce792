"""Memory at ten times the samples, and planning a million: python -m benchmarks.scale"""

import h5py
import numpy as np

from benchmarks import harness, workloads


def million(path):
    """ONE's layout, with every sample a link to the first so that it is quick to make."""
    with h5py.File(path, "w") as file:
        file["value/0/0"] = np.zeros((1, 32, 32, 3), np.float32)
        group = file["value"].id
        for sample in range(1, 1_000_000):
            group.links.create_hard(b"%d" % sample, group, b"0")


def main():
    model = workloads.cached("mobilenet.tflite", workloads.mobilenet)
    data = workloads.noise((1, 224, 224, 3), 7200)
    outputs = [workloads.CACHE / "scale.zarr", workloads.CACHE / "scale.bin"]
    small, large = (
        harness.run("record", data=data, count=count, model=model, outputs=outputs)
        for count in (720, 7200)
    )
    print(
        f"MobileNet, 720 and 7,200 samples of a {data.stat().st_size / 1e9:.1f} GB file: "
        f"{small.peak_mb:.0f} and {large.peak_mb:.0f} MB "
        f"({large.peak_mb / small.peak_mb:.2f} times), "
        f"{small.median:.1f} and {large.median:.1f} s ({large.median / small.median:.1f} times)"
    )
    planning = harness.run("plan", data=workloads.cached("million.h5", million))
    print(f"Planning 1,000,000 samples: {planning.median:.1f} s, {planning.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
