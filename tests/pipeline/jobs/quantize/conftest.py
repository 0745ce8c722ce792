from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def run(cli, samples):
    """Quantize by the command line. Gives the output's path, and what was printed."""

    def quantize(model, *flags, data=samples, status=0, method="minmax"):
        np.save("data.npy", data)
        output = Path(f"q{model.suffix}")
        output.unlink(missing_ok=True)
        command = ["quantize", "data.npy", "--model", model, "-o", output, "--method", method]
        outcome = cli(*command, *flags, status=status)
        assert output.exists() == (status == 0)
        return output, outcome

    return quantize


@pytest.fixture
def detector(net):
    """Its one output joins box corners, up to 640, with scores from 0 to 1."""
    boxes = net.dense("x", "boxes", 4, gain=40, bias=[160, 160, 480, 480])
    scores = net.op("Sigmoid", [net.dense("x", "logits", 4)], "scores")
    return net.save(net.concat([boxes, scores], "y"))


@pytest.fixture
def uneven(net):
    """Three layers, of 128, 64 and 256 weights. The second adds an offset that the third undoes."""
    net.op("Relu", [net.dense("x", "first", 8)], "relu")
    net.dense("relu", "second", 8, bias=np.eye(8)[0] * 60)
    return net.save(net.dense(net.op("Add", ["second", np.eye(8)[0] * -60], "back"), "y", 32))
