"""The other tools, each as a whole job: python peers.py NAME DATA COUNT [MODEL]

Each imports only what it needs, uses every core, and writes its result to the working folder.
"""

import json
import os
import sys
from pathlib import Path

import h5py
import numpy as np

CORES = len(os.sched_getaffinity(0))


def samples(data, numbers):
    """h5py's low-level calls, so that reading holds no peer back."""
    with h5py.File(data) as file:
        types = [dataset.dtype for dataset in file["value/0"].values()]
        for number in numbers:
            tensors = []
            for position, dtype in enumerate(types):
                dataset = h5py.h5d.open(file.id, b"value/%d/%d" % (number, position))
                tensors.append(np.empty(dataset.shape, dtype))
                dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, tensors[-1])
            yield tensors


def save(ranges):
    found = {name: [float(np.ravel(end)[0]) for end in ends] for name, ends in ranges.items()}
    Path("ranges.json").write_text(json.dumps(found))


def onert(data, count, model):
    """A process per core, each with its own minmax.bin, which beats NUM_THREADS."""
    from multiprocessing import Pool

    parts = np.array_split(np.arange(count), CORES)
    with Pool(CORES) as pool:
        pool.starmap(_onert_part, [(data, part, model, str(i)) for i, part in enumerate(parts)], 1)


def _onert_part(data, numbers, model, folder):
    Path(folder).mkdir()
    os.environ.update(MINMAX_DUMP="1", WORKSPACE_DIR=folder, NUM_THREADS="1")
    import onert

    session = onert.infer.session(model, "cpu")
    for tensors in samples(data, numbers):
        session.infer(tensors)


def ai_edge(data, count, model, mode="CALIBRATION_PRESERVE_ALL_TENSORS"):
    from ai_edge_quantizer import calibrator, quantizer, recipe

    feeds = [{"t0": tensor} for (tensor,) in samples(data, range(count))]  # It needs a list.
    found = quantizer.Quantizer(model, recipe.static_wi8_ai8()).calibrate(
        {"serving_default": feeds}, num_threads=CORES, mode=calibrator.CalibrationMode[mode]
    )
    save({name: (ends["min"], ends["max"]) for name, ends in found.items() if ends})


def ai_edge_profiler(data, count, model):
    ai_edge(data, count, model, "CALIBRATION_PROFILER_BASED")


def ort_minmax(data, count, model, method="MinMax"):
    from onnxruntime.quantization import calibrate

    options = {"symmetric": False, "percentile": 99.98}  # 0.01% off each end.
    tool = calibrate.create_calibrator(
        model, None, "augmented.onnx", calibrate.CalibrationMethod[method], extra_options=options
    )
    names = [given.name for given in tool.infer_session.get_inputs()]
    feeds = (dict(zip(names, tensors, strict=True)) for tensors in samples(data, range(count)))
    tool.collect_data(type("Reader", (), {"get_next": lambda _: next(feeds, None)})())
    save({name: found.range_value for name, found in tool.compute_data().items()})


def ort_percentile(data, count, model):
    ort_minmax(data, count, model, "Percentile")


def h5py_minmax(data, count):
    with h5py.File(data) as file:
        tensors = (file[f"value/{number}/0"][()] for number in range(count))
        np.save("pairs.npy", [[(tensor.min(), tensor.max())] for tensor in tensors])


def h5py_write(data, count):
    """From an OMMD file of one input and a chain of operators."""
    words = np.fromfile(data, "<f4", offset=12).reshape(count, -1)[:, 2:].reshape(count, -1, 5)
    names = [*(f"op_{k}" for k in range(words.shape[1] - 1)), "input_0"]
    with h5py.File("runs.h5", "w") as file:
        for run, entries in enumerate(words):
            group = file.create_group(f"value/run_{run}/model_0/subg_0")
            for name, entry in zip(names, entries, strict=True):
                group.create_dataset(name, data=entry[3:], dtype=">f4")


def h5py_read(data, count):
    with h5py.File(data) as file:
        groups = (file[f"value/run_{run}/model_0/subg_0"] for run in range(count))
        names = [
            "input_0",
            *(f"op_{k}" for k in range(len(file["value/run_0/model_0/subg_0"]) - 1)),
        ]
        np.save("pairs.npy", [[group[name][()] for name in names] for group in groups])


if __name__ == "__main__":
    name, data, count, *model = sys.argv[1:]
    globals()[name](data, int(count), *model)
