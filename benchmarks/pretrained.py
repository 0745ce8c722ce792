"""Real pretrained models, and real photographs and sentences to run through them."""

import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import skimage.data
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from safetensors.numpy import load_file

from benchmarks.workloads import cached, write_samples
from calispan.tasks.datasets.tokenizing import compiled

MINILM = "Xenova/all-MiniLM-L6-v2"
# The colour photographs that come inside scikit-image's wheel.
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina")
_BLOCKS = [f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)]


def tokenizer_of(repository, length=None):
    definition = Path(hf_hub_download(repository, "tokenizer.json")).read_text()
    return compiled(definition, length, "right")[0]


def minilm():
    return cached(
        "minilm.onnx", lambda path: shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), path)
    )


def resnet18_layers():
    """timm's ResNet-18 as {layer: (weights, bias)}, with batch norm folded as exporters do."""
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    layers = {"fc": (stored["fc.weight"], stored["fc.bias"])}
    for key, weights in stored.items():
        if weights.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
            bias = stored[f"{norm}.bias"] - stored[f"{norm}.running_mean"] * gain
            layers[name] = weights * gain[:, None, None, None], bias
    return layers


def resnet18():
    return cached("resnet18.onnx", _build_resnet18)


def _build_resnet18(path):
    layers, nodes, constants = resnet18_layers(), [], []

    def node(op, inputs, name, **attributes):
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weighted(op, x, name, **attributes):
        names = [f"{name}.weight", f"{name}.bias"]
        constants.extend(map(numpy_helper.from_array, layers[name], names))
        return node(op, [x, *names], name, **attributes)

    def conv(x, name, stride=1):
        padding = layers[name][0].shape[-1] // 2
        return weighted("Conv", x, name, strides=[stride] * 2, pads=[padding] * 4)

    x = node("Relu", [conv("image", "conv1", 2)], "relu")
    x = node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in _BLOCKS:
        stride = 2 if f"{block}.downsample.0" in layers else 1
        y = node("Relu", [conv(x, f"{block}.conv1", stride)], f"{block}.relu1")
        y = conv(y, f"{block}.conv2")
        x = conv(x, f"{block}.downsample.0", 2) if stride == 2 else x
        x = node("Relu", [node("Add", [x, y], f"{block}.add")], f"{block}.relu2")
    x = node("Flatten", [node("GlobalAveragePool", [x], "pool")], "flat")
    weighted("Gemm", x, "fc", transB=1)
    image, logits = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("image", (1, 3, 224, 224)), ("fc", (1, 1000)))
    )
    graph = helper.make_graph(nodes, "resnet18", image, logits, constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def crops(size, count, seed, sources=()):
    """Seeded square crops of the photographs, as RGB values from 0 to 255."""
    random = np.random.default_rng(seed)
    sources = sources or [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    photographs = list(map(Image.fromarray, sources))
    for _ in range(count):
        photograph = photographs[random.integers(len(photographs))]
        side = int(min(photograph.size) * random.uniform(0.25, 1))
        left, top = (int(random.integers(length - side + 1)) for length in photograph.size)
        box = (left, top, left + side, top + side)
        yield np.asarray(photograph.resize((size, size), Image.BILINEAR, box), np.float32)


def imagenet(pixels):
    mean, std = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
    return ((pixels - mean) / std).transpose(2, 0, 1)


def photos(prepare, size, count, seed=0):
    samples = ([prepare(pixels)[None]] for pixels in crops(size, count, seed))
    name = f"photos-{prepare.__name__}-{size}-{count}-{seed}.h5"
    return cached(name, lambda path: write_samples(path, samples))


def sentences(start, stop, length=None):
    """MiniLM's inputs for a slice of the shuffled sentences of Python's help.

    With `length`, they are padded or cut to it. Otherwise each keeps its own, up to 64 tokens.
    """

    def fitted(values):
        kept = np.array([values[: length or 64]], np.int64)
        return np.pad(kept, [(0, 0), (0, length - kept.size if length else 0)])

    def build(path):
        text = " ".join(" ".join(topics.values()).split())
        found = sorted({s for s in re.split(r"(?<=[.?!]) (?=[A-Z])", text) if len(s) > 20})
        np.random.default_rng(0).shuffle(found)
        assert len(found) >= stop
        encoded = tokenizer_of(MINILM, length=128).encode_batch(found[start:stop])
        parts = ((e.ids, e.attention_mask, e.type_ids) for e in encoded)
        write_samples(path, (map(fitted, each) for each in parts))

    return cached(f"sentences-{start}-{stop}-{length}.h5", build)
