"""`quantize` on MediaPipe's models, as it is and with repair: python -m benchmarks.mediapipe

The models come from the mediapipe 0.10.14 wheel, which is downloaded but not installed. Scores are
on crops that calibration never saw, half of them of a face.
"""

import logging
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image
from tabulate import tabulate

import calispan
from benchmarks import pretrained
from benchmarks.workloads import cached

SAMPLES = 200
# Each model, with the value that black takes. White is 1.
MODELS = {
    "face_detection_short_range": -1,
    "face_landmark": 0,
    "iris_landmark": 0,
    "pose_landmark_full": 0,
}
_FACE = np.array([225, 125])  # In scikit-image's astronaut.


def model_file(name):
    def download(path):
        with tempfile.TemporaryDirectory() as folder:
            command = ["pip", "download", "-q", "--no-deps", "-d", folder, "mediapipe==0.10.14"]
            subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
            path.write_bytes(next(Path(folder).glob("*.whl")).read_bytes())

    with zipfile.ZipFile(cached("mediapipe.zip", download)) as wheel:
        (member,) = (x for x in wheel.namelist() if x.endswith(f"/{name}.tflite"))
        return cached(f"{name}.tflite", lambda path: path.write_bytes(wheel.read(member)))


def faces(size, count, seed):
    random, photograph = np.random.default_rng(seed), Image.fromarray(skimage.data.astronaut())
    for _ in range(count):
        side = random.uniform(110, 330)
        corner = np.clip(_FACE + random.uniform(-0.2, 0.2, 2) * side - side / 2, 0, 512 - side)
        crop = photograph.resize((size, size), Image.BILINEAR, (*corner, *corner + side))
        pixels = np.asarray(crop, np.float32) * np.float32(random.uniform(0.6, 1))
        yield pixels[:, :: random.choice([-1, 1])]


def crops(model, black, seed, count=SAMPLES):
    """Those of a face come first."""
    size = calispan.load_model(model).inputs[0].shape[1]
    pixels = np.array([*faces(size, count // 2, seed), *pretrained.crops(size, count // 2, seed)])
    return pixels / 255 * (1 - black) + black


def measure(model, black, folder, **options):
    output, start = folder / "int8.tflite", time.perf_counter()
    try:
        result = calispan.quantize(crops(model, black, 0), model, output, overwrite=True, **options)
    except calispan.CalispanError as error:
        return {"worst output": str(error).rpartition("written: ")[2][:100]}
    seconds, unseen = time.perf_counter() - start, crops(model, black, 1)
    whole, *halves = (
        calispan.compare(x, model, output).scores for x in (unseen, *np.split(unseen, 2))
    )
    worst = [min(row["sqnr_db"] for row in scores.outputs) for scores in (whole, *halves)]
    return {
        **dict(zip(("worst output", "with faces", "without"), worst, strict=True)),
        "worst part": min(part.sqnr_db for part in whole.parts),
        "ruined parts": len(whole.ruined),
        "multiply-adds in int8": f"{result.integer_multiply_adds:.0%}",
        "seconds": seconds,
    }


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    settings = {"--no-repair": {"repair": False}, "default": {}, "--min-sqnr 20": {"min_sqnr": 20}}
    rows = []
    for name in sys.argv[1:] or MODELS:
        for flag, options in settings.items():
            if "min_sqnr" not in options or "detection" in name:
                with tempfile.TemporaryDirectory() as folder:
                    found = measure(model_file(name), MODELS[name], Path(folder), **options)
                rows.append({"model": name, "setting": flag, **found})
                print(rows[-1], flush=True)
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
