"""Train the demo's classifier on Fashion-MNIST, and write it and its samples into the package.

apt-get install dataset-fashion-mnist && pip install torch
python -m scripts.train_demo_model /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from tests.model_builder import ModelBuilder

DEMO = Path(__file__).parent.parent / "pipeline" / "demo"
# Output channels, stride and whether the convolution is depthwise.
LAYERS = [(16, 2, False), (32, 1, False), (32, 2, True), (48, 1, False), (48, 1, True)]
EPOCHS, BATCH, SAMPLES = 3, 128, 400


def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8),
    )


def network() -> nn.Sequential:
    blocks, channels = [], 1
    for width, stride, depthwise in LAYERS:
        # TFLite's SAME padding is one-sided at stride 2.
        padding = nn.ZeroPad2d((0, 1, 0, 1) if stride == 2 else 1)
        convolution = nn.Conv2d(channels, width, 3, stride, groups=channels if depthwise else 1)
        blocks.append(nn.Sequential(padding, convolution, nn.BatchNorm2d(width), nn.ReLU()))
        channels = width
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(channels * 7 * 7, 10))


def train(images: np.ndarray, labels: np.ndarray) -> nn.Sequential:
    torch.manual_seed(0)
    net = network()
    x, y = torch.tensor(images)[:, None] / 255, torch.tensor(labels).long()
    optimiser = torch.optim.Adam(net.parameters())
    steps = EPOCHS * (len(x) // BATCH + 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimiser.step()
            schedule.step()
    return net.eval().requires_grad_(False)


def export(net: nn.Sequential) -> bytes:
    model = ModelBuilder()
    x = model.input((1, 28, 28, 1), name="image")
    for number, (_, stride, depthwise) in enumerate(LAYERS):
        fused = nn.utils.fuse_conv_bn_eval(net[number][1], net[number][2])
        weights = fused.weight.permute((1, 2, 3, 0) if depthwise else (0, 2, 3, 1))
        name = f"{'depthwise' if depthwise else 'conv'}{number + 1}"
        x = model.conv(x, weights.numpy(), fused.bias.numpy(), stride, depthwise, "RELU", name)
    weights = net[-1].weight.reshape(10, -1, 7, 7).permute(0, 2, 3, 1).reshape(10, -1)
    logits = model.dense(x, weights.numpy(), net[-1].bias.numpy(), "logits")
    return model.build([model.softmax(logits, "probabilities")])


def accuracy(model: bytes, images: np.ndarray, labels: np.ndarray) -> float:
    run = Interpreter(model_content=model).get_signature_runner()
    outputs = [run(image=x[None, :, :, None] / np.float32(255))["probabilities"] for x in images]
    return float(np.mean(np.concatenate(outputs).argmax(axis=1) == labels))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    content = export(train(*load(folder, "train")))
    images, labels = load(folder, "t10k")
    (DEMO / "fashion.tflite").write_bytes(content)
    np.savez_compressed(
        DEMO / "fashion_samples.npz", images=images[:SAMPLES], labels=labels[:SAMPLES]
    )
    print(f"Test accuracy of the exported model: {accuracy(content, images, labels):.1%}")
