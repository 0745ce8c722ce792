"""Recording beside plain LiteRT inference on the same cores: python -m benchmarks.speed"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from ai_edge_litert.interpreter import Interpreter
from dask.system import cpu_count

import calispan
from benchmarks import workloads


def plain_inference(model, data):
    dataset = calispan.open_dataset(data)

    def work(worker):
        interpreter = Interpreter(str(model), num_threads=1)
        interpreter.allocate_tensors()
        sample = dataset.read(worker)
        for _ in range(len(dataset) // cpu_count()):
            interpreter.set_tensor(0, sample)
            interpreter.invoke()

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(work, range(cpu_count())))


def record(model, data):
    outputs = [workloads.CACHE / "minmax.bin", workloads.CACHE / "minmax.h5"]
    calispan.record(data, model, outputs, overwrite=True)


def main():
    model = workloads.cached("mobilenet.tflite", workloads.mobilenet)
    data = workloads.noise((1, 224, 224, 3), 600)
    seconds = {plain_inference: [], record: []}
    for _ in range(3):
        for job, times in seconds.items():
            start = time.perf_counter()
            job(model, data)
            times.append(time.perf_counter() - start)
    plain, ours = map(statistics.median, seconds.values())
    print(f"MobileNet 224: plain {plain:.2f} s, recording {ours:.2f} s, ratio {plain / ours:.2f}")


if __name__ == "__main__":
    main()
