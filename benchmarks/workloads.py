"""The models and datasets that the benchmarks share. They are built once, in a cache folder."""

import os
import tempfile
from pathlib import Path

import h5py
import numpy as np

import calispan
from tests.helpers import make_runs
from tests.model_builder import ModelBuilder

CACHE = Path(os.environ.get("CALISPAN_BENCH_CACHE", Path(tempfile.gettempdir(), "calispan-bench")))


def cached(name, build):
    """The file of this name in the cache, made by `build(path)` if it is not there."""
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        partial = path.with_stem(f"partial-{path.stem}")
        build(partial)
        partial.rename(path)
    return path


def _conv(model, random, x, width, size=3, stride=1, depthwise=False, activation="RELU6"):
    """He-scaled weights keep activations at a steady size through the network."""
    channels = 1 if depthwise else model.shape(x)[-1]
    shape = (1, size, size, width) if depthwise else (width, size, size, channels)
    weights = random.normal(0, (2 / (size * size * channels)) ** 0.5, shape)
    return model.conv(x, weights, random.normal(0, 0.05, width), stride, depthwise, activation)


def _classify(model, random, x, classes):
    channels = model.shape(x)[-1]
    weights = random.normal(0, channels**-0.5, (classes, channels))
    return model.softmax(model.dense(model.mean(x, [1, 2]), weights, np.zeros(classes)))


def mobilenet(path):
    """MobileNet v1 at full width and 224 pixels, with seeded weights."""
    model, random = ModelBuilder(), np.random.default_rng(0)
    x = _conv(model, random, model.input((1, 224, 224, 3)), 32, stride=2)
    blocks = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]
    for width, stride in [*blocks, (1024, 2), (1024, 1)]:
        x = _conv(model, random, x, model.shape(x)[-1], stride=stride, depthwise=True)
        x = _conv(model, random, x, width, size=1)
    model.save(path, [_classify(model, random, x, 1000)])


def resnet8(path):
    """The layers of MLPerf Tiny's ResNet-8 at 32 pixels, with seeded weights."""
    model, random = ModelBuilder(), np.random.default_rng(0)
    x = _conv(model, random, model.input((1, 32, 32, 3)), 16, activation="RELU")
    for width, stride in [(16, 1), (32, 2), (64, 2)]:
        y = _conv(model, random, x, width, stride=stride, activation="RELU")
        y = _conv(model, random, y, width, activation="NONE")
        if stride > 1:
            x = _conv(model, random, x, width, size=1, stride=stride, activation="NONE")
        x = model.op("ADD", [x, y])
        model.graph.operators[-1].builtinOptions.fusedActivationFunction = 1  # RELU
    model.save(path, [_classify(model, random, x, 10)])


def chain(operators, path, shape=(1, 32, 32, 3)):
    model = ModelBuilder()
    x = model.input(shape)
    for _ in range(operators):
        x = model.op("MUL", [x, model.constant([-1])])
    model.save(path, [x])


def write_samples(path, samples):
    """ONE's calibration HDF5, from one list of tensors per sample."""
    with h5py.File(path, "w") as file:
        for number, tensors in enumerate(samples):
            for position, tensor in enumerate(tensors):
                file[f"value/{number}/{position}"] = tensor
    return path


def noise(shape, count):
    """A dataset of seeded uniform values."""
    random = np.random.default_rng(0)
    samples = ([random.random(shape, np.float32) * 2 - 1] for _ in range(count))
    name = f"noise-{'x'.join(map(str, shape))}-{count}.h5"
    return cached(name, lambda path: write_samples(path, samples))


def result(count, operators, suffix):
    """A result file of seeded ranges that vary from run to run as real ones do."""

    def build(path):
        random = np.random.default_rng(0)
        reach = np.exp(0.15 * random.standard_normal((count, operators + 1), np.float32))
        reach *= random.lognormal(1, 1, operators + 1)
        calispan.merge(make_runs(-reach, reach), path)

    return cached(f"result-{count}-{operators}{suffix}", build)


def repeated(shape, count):
    """A dataset in which every sample is a link to the first, so that it is quick to make."""

    def build(path):
        with h5py.File(path, "w") as file:
            file["value/0/0"] = np.zeros(shape, np.float32)
            group = file["value"].id
            for sample in range(1, count):
                group.links.create_hard(b"%d" % sample, group, b"0")

    return cached(f"repeated-{'x'.join(map(str, shape))}-{count}.h5", build)
