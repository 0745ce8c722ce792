"""Write small .tflite and .circle models, straight from the schema and without calispan."""

from contextlib import contextmanager

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from circle_schema.v0_10 import circle


class ModelBuilder:
    def __init__(self):
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[])
        self.model.buffers = [schema.BufferT()]
        self.subgraph()

    def subgraph(self):
        """Start another subgraph; what follows is added to it."""
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        return self.graph

    @contextmanager
    def inside(self):
        """Add a subgraph, and then go on with the present one. Gives the new one's number."""
        outer = self.graph
        self.subgraph()
        yield len(self.model.subgraphs) - 1
        self.graph = outer

    def tensor(self, shape, dtype="float32", name=None):
        """None in the shape marks a dynamic axis."""
        tensor = schema.TensorT(shape=[1 if length is None else length for length in shape])
        if None in shape:
            tensor.shapeSignature = [-1 if length is None else length for length in shape]
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        tensor.name = name or f"t{len(self.graph.tensors)}"
        self.model.buffers.append(schema.BufferT())
        tensor.buffer = len(self.model.buffers) - 1
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def shape(self, index):
        tensor = self.graph.tensors[index]
        return [None if length < 0 else length for length in tensor.shapeSignature or tensor.shape]

    def input(self, shape, dtype="float32", name=None):
        self.graph.inputs.append(self.tensor(shape, dtype, name))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="float32"):
        values = np.asarray(values, dtype)
        index = self.tensor(values.shape, dtype)
        self.model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return index

    def scale(self, index, scales, axis=0):
        self.graph.tensors[index].quantization = schema.QuantizationParametersT(
            scale=list(scales), zeroPoint=[0] * len(scales), quantizedDimension=axis
        )
        return index

    def node(self, code, inputs, outputs, options=None):
        """`code` is an operator's name, or the number of one that only circle has."""
        number = getattr(schema.BuiltinOperator, code) if isinstance(code, str) else code
        codes = self.model.operatorCodes
        if number not in [known.builtinCode for known in codes]:
            codes.append(schema.OperatorCodeT(min(number, 127), builtinCode=number))
        position = [known.builtinCode for known in codes].index(number)
        operator = schema.OperatorT(position, list(inputs), list(outputs))
        if options is not None:
            kind = type(options).__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions2, kind):
                operator.builtinOptions2 = options
                operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
            else:
                tags = (
                    schema.BuiltinOptions if number >= 0 else circle.BuiltinOptions.BuiltinOptions
                )
                operator.builtinOptions, operator.builtinOptionsType = (
                    options,
                    getattr(tags, kind, 0),
                )
        self.graph.operators.append(operator)
        return operator

    def op(self, code, inputs, shape=None, options=None, dtype="float32", name=None):
        """An operator with one output, by default in the shape of its first input."""
        if options is None and code in ("ADD", "SUB", "MUL", "DIV"):
            options = getattr(schema, f"{code.title()}OptionsT")()
        output = self.tensor(self.shape(inputs[0]) if shape is None else shape, dtype, name)
        self.node(code, inputs, [output], options)
        return output

    def conv(self, x, weights, bias, stride=1, depthwise=False, activation="NONE", name=None):
        """Weights are OHWI, or 1HWO if depthwise; or the index of a tensor that holds them."""
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=1)
        options = options if depthwise else schema.Conv2DOptionsT()
        options.strideH = options.strideW = stride
        options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
        batch, height, width, _ = self.shape(x)
        shape = (batch, -(-height // stride), -(-width // stride), len(bias))
        weights = weights if isinstance(weights, int) else self.constant(weights)
        code = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
        return self.op(code, [x, weights, self.constant(bias)], shape, options, name=name)

    def dense(self, x, weights, bias, name=None):
        inputs = [x, self.constant(weights), self.constant(bias)]
        options = schema.FullyConnectedOptionsT()
        return self.op("FULLY_CONNECTED", inputs, (1, len(bias)), options, name=name)

    def mean(self, x, axes):
        shape = [length for axis, length in enumerate(self.shape(x)) if axis not in axes]
        return self.op("MEAN", [x, self.constant(axes, "int32")], shape, schema.ReducerOptionsT())

    def softmax(self, x, name=None):
        return self.op("SOFTMAX", [x], options=schema.SoftmaxOptionsT(beta=1.0), name=name)

    def build(self, outputs, circle=False, signatures=("serving_default",)):
        """The first subgraphs get these signatures."""
        main = self.model.subgraphs[0]
        main.outputs = list(outputs)
        if circle:
            self.model.version = 0
        else:
            self.model.signatureDefs = []
            for number, (name, graph) in enumerate(
                zip(signatures, self.model.subgraphs, strict=False)
            ):
                inputs, outputs = (
                    [schema.TensorMapT(graph.tensors[i].name, i) for i in dict.fromkeys(indices)]
                    for indices in (graph.inputs, graph.outputs)
                )
                self.model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, name, number))
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"CIR0" if circle else b"TFL3")
        return bytes(builder.Output())

    def save(self, path, outputs, **options):
        path.write_bytes(self.build(outputs, circle=path.suffix == ".circle", **options))
        return path
