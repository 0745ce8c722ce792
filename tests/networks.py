"""Build one network in either format."""

from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests import models
from tests.model_builder import ModelBuilder

_TFLITE = {"Sigmoid": "LOGISTIC", "Max": "MAXIMUM", "Min": "MINIMUM"}


class Net:
    """Tensors go by name, and have the shape (1, width). The input is x."""

    def __init__(self, suffix, width=16, seed=0):
        self.suffix, self.random = suffix, np.random.default_rng(seed)
        self.widths, self._nodes, self._weights = {"x": width}, [], {}
        self._flat = ModelBuilder()
        self._indices = {"x": self._flat.input((1, width), name="x")}

    def constant(self, values):
        name = f"c{len(self._weights)}"
        self._weights[name] = values = np.asarray(values, "f4")
        self._indices[name] = self._flat.constant(values)
        return name

    def dense(self, x, name, width=16, gain=1.0, bias=0.0, input_gain=1.0, weights=None):
        """`gain` may have an entry for each output, and `input_gain` one for each input."""
        if weights is None:
            weights = self.random.normal(0, self.widths[x] ** -0.5, (width, self.widths[x]))
        given = [
            self.constant(weights * np.reshape(gain, (-1, 1)) * input_gain),
            self.constant(np.zeros(width) + bias),
        ]
        self._nodes.append(("Gemm", [x, *given], name, {"transB": 1}))
        return self._flat_op(
            "FULLY_CONNECTED", [x, *given], name, width, schema.FullyConnectedOptionsT()
        )

    def op(self, kind, inputs, name):
        """An operator that keeps the first input's shape, by its name in ONNX."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self._nodes.append((kind, inputs, name))
        options = schema.SoftmaxOptionsT(beta=1.0) if kind == "Softmax" else None
        return self._flat_op(
            _TFLITE.get(kind, kind.upper()), inputs, name, self.widths[inputs[0]], options
        )

    def attention(self, x, name):
        """A product of two activations, which gives one value."""
        self._nodes.append(("Gemm", [x, x], name, {"transB": 1}))
        return self._flat_op("BATCH_MATMUL", [x, x], name, 1, schema.BatchMatMulOptionsT(adjY=True))

    def concat(self, inputs, name):
        self._nodes.append(("Concat", inputs, name, {"axis": 1}))
        width, options = sum(map(self.widths.get, inputs)), schema.ConcatenationOptionsT(axis=1)
        return self._flat_op("CONCATENATION", inputs, name, width, options)

    def save(self, *outputs):
        path = Path(f"m{self.suffix}")
        if self.suffix == ".onnx":
            shape = {"x": (1, self.widths["x"])}
            return models.onnx_model(path, self._nodes, shape, self._weights, outputs=outputs)
        return self._flat.save(path, [self._indices[name] for name in outputs])

    def _flat_op(self, code, inputs, name, width, options):
        indices = [self._indices[x] for x in inputs]
        self._indices[name] = self._flat.op(code, indices, (1, width), options, name=name)
        self.widths[name] = width
        return name


class ConvNet:
    """Tensors are images of 6 by 6, in the format's own layout. The input is x."""

    def __init__(self, suffix, channels=4, seed=0):
        self.suffix, self.random = suffix, np.random.default_rng(seed)
        self.channels, self._nodes, self._weights = {"x": channels}, [], {}
        self._flat = ModelBuilder()
        self._indices = {"x": self._flat.input((1, 6, 6, channels), name="x")}

    def laid_out(self, samples):
        """From samples with their channels last."""
        return np.moveaxis(samples, -1, 2) if self.suffix == ".onnx" else samples

    def conv(self, x, name, channels=4, gain=1.0, depthwise=False, input_gain=1.0):
        """A kernel of 3 by 3, which keeps the size."""
        reads = 1 if depthwise else self.channels[x]
        weights = self.random.normal(0, (9 * reads) ** -0.5, (channels, 3, 3, reads))
        weights = weights * np.reshape(gain, (-1, 1, 1, 1)) * input_gain
        bias = self.random.normal(0, 0.1, channels) * gain
        self._weights |= {f"{name}.w": weights.transpose(0, 3, 1, 2), f"{name}.b": bias}
        attributes = {"pads": [1] * 4, "group": channels if depthwise else 1}
        self._nodes.append(("Conv", [x, f"{name}.w", f"{name}.b"], name, attributes))
        stored = weights.transpose(3, 1, 2, 0) if depthwise else weights
        made = self._flat.conv(self._indices[x], stored, bias, depthwise=depthwise, name=name)
        self._indices[name], self.channels[name] = made, channels
        return name

    def op(self, kind, inputs, name):
        """An operator that keeps the shape, by its name in ONNX; or Relu6."""
        self._weights |= {"zero": 0, "six": 6} if kind == "Relu6" else {}
        self._nodes.append(
            ("Clip", [*inputs, "zero", "six"], name) if kind == "Relu6" else (kind, inputs, name)
        )
        code, indices = _TFLITE.get(kind, kind.upper()), [self._indices[x] for x in inputs]
        self._indices[name] = self._flat.op(code, indices, name=name)
        self.channels[name] = self.channels[inputs[0]]
        return name

    def save(self, *outputs):
        path = Path(f"m{self.suffix}")
        if self.suffix == ".onnx":
            shape = {"x": (1, self.channels["x"], 6, 6)}
            return models.onnx_model(path, self._nodes, shape, self._weights, outputs=outputs)
        return self._flat.save(path, [self._indices[name] for name in outputs])


def with_outliers(net):
    """A transformer in miniature. The layer y reads floats, of which two channels are far out."""
    offset = np.eye(16)[0] * 50
    net.op("Add", [net.op("Mul", ["x", np.eye(16)[1] * 20 + 1], "wide"), offset], "far")
    net.dense("far", "y", 8, input_gain=1 / (np.eye(16)[1] * 20 + 1))
    return net.save("y", net.attention("x", "score"))
