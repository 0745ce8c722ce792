"""Add tensors and operators to a model's tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from calispan.tasks.backends.litert.flatbuffer import DTYPES, Type

_TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class GraphEditor:
    """Appends to one subgraph. Tensors are named by their index in it."""

    def __init__(self, tree: Any, subgraph: int = 0) -> None:
        self.tree = tree
        self.graph = tree.subgraphs[subgraph]
        self._opcodes: dict[int, int] = {}

    def take_operators(self) -> list[Any]:
        """Empty the graph of operators, so that they can be put back with others in between."""
        operators, self.graph.operators = self.graph.operators, []
        return list(operators)

    def tensor(self, shape: Sequence[int] = (), type_code: int = Type.FLOAT32) -> int:
        self.graph.tensors.append(schema.TensorT(shape=list(shape), type=type_code))
        return len(self.graph.tensors) - 1

    def constant(self, values: ArrayLike, dtype: Any = np.float32) -> int:
        array = np.asarray(values, dtype)
        index = self.tensor(array.shape, _TYPE_CODES[array.dtype])
        self.fill(index, array)
        return index

    def fill(self, index: int, values: ArrayLike) -> None:
        """Make a tensor a constant."""
        data = np.frombuffer(np.asarray(values).tobytes(), np.uint8)
        self.tree.buffers.append(schema.BufferT(data=data))
        self.graph.tensors[index].buffer = len(self.tree.buffers) - 1

    def operator(
        self, code: int, inputs: Sequence[int], outputs: Sequence[int], options: Any = None
    ) -> None:
        if code not in self._opcodes:
            self._opcodes[code] = len(self.tree.operatorCodes)
            self.tree.operatorCodes.append(schema.OperatorCodeT(builtinCode=code))
        operator = schema.OperatorT(self._opcodes[code], list(inputs), list(outputs))
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__.removesuffix("T")
            )
        self.graph.operators.append(operator)

    def apply(
        self, code: int, inputs: Sequence[int], shape: Sequence[int], options: Any = None
    ) -> int:
        """Add an operator with one new float32 output."""
        output = self.tensor(shape)
        self.operator(code, inputs, [output], options)
        return output
