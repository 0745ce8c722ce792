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

    def dense(self, x, name, width=16, gain=1.0, bias=0.0):
        """`gain` may have an entry for each output."""
        weights = self.random.normal(0, self.widths[x] ** -0.5, (width, self.widths[x]))
        given = [
            self.constant(weights * np.reshape(gain, (-1, 1))),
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
