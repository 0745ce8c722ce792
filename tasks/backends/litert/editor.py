"""Add tensors and operators to a model's tree."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from calispan.tasks.backends.litert.flatbuffer import DTYPES, Type, blocks_of, ints, is_constant
from calispan.tasks.backends.litert.subgraphs import called
from calispan.tasks.schemes.format import Grid

_TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class GraphEditor:
    """Appends to one subgraph. Tensors are named by their index in it."""

    def __init__(self, tree: Any, subgraph: int = 0) -> None:
        self.tree = tree
        self.graph = tree.subgraphs[subgraph]
        self._opcodes: dict[int, int] = {}

    @classmethod
    def of_all(cls, tree: Any) -> list["GraphEditor"]:
        return [cls(tree, number) for number in range(len(tree.subgraphs))]

    def take_operators(self) -> list[Any]:
        """Empty the graph of operators, so that they can be put back with others in between."""
        operators, self.graph.operators = self.graph.operators, []
        return list(operators)

    def drop_unread_operators(self, needed: Collection[int] = ()) -> None:
        """Those that can have an effect without an output, as assignments and calls can, stay."""
        read, kept = {*self.graph.outputs, *needed}, []
        for operator in reversed(self.graph.operators):
            if not operator.outputs or read.intersection(operator.outputs) or called(operator):
                read.update(operator.inputs)
                kept.append(operator)
        self.graph.operators = kept[::-1]

    def drop_unused(self) -> None:
        """Remove the tensors that nothing uses, and then the buffers. Indices change."""
        tree = self.tree
        for subgraph, graph in enumerate(tree.subgraphs):
            signatures = (x for x in tree.signatureDefs or () if x.subgraphIndex == subgraph)
            entries = [
                entry for x in signatures for entry in (*(x.inputs or ()), *(x.outputs or ()))
            ]
            lists = [
                (node, side) for node in (graph, *graph.operators) for side in ("inputs", "outputs")
            ]
            lists += [
                (op, "intermediates") for op in graph.operators if op.intermediates is not None
            ]
            used = {index for node, side in lists for index in ints(getattr(node, side))}
            used = used.union(entry.tensorIndex for entry in entries) - {-1}
            blocks = list(filter(None, (blocks_of(graph.tensors[index]) for index in used)))
            used.update(x for each in blocks for x in (each.scales, each.zeroPoints) if x >= 0)
            places = {old: new for new, old in enumerate(sorted(used))}
            graph.tensors = [graph.tensors[old] for old in places]
            for node, side in lists:
                setattr(node, side, [places.get(index, -1) for index in ints(getattr(node, side))])
            for each in blocks:
                each.scales, each.zeroPoints = places[each.scales], places.get(each.zeroPoints, -1)
            for entry in entries:
                entry.tensorIndex = places[entry.tensorIndex]
        self.drop_unused_buffers()

    def drop_unused_buffers(self) -> None:
        tree = self.tree
        owners = [*(t for graph in tree.subgraphs for t in graph.tensors), *(tree.metadata or ())]
        kept = {0, *(owner.buffer for owner in owners), *ints(tree.metadataBuffer)}
        places = {old: new for new, old in enumerate(sorted(kept))}
        tree.buffers = [tree.buffers[old] for old in places]
        for owner in owners:
            owner.buffer = places[owner.buffer]
        if tree.metadataBuffer is not None:
            tree.metadataBuffer = [places[old] for old in ints(tree.metadataBuffer)]

    def share_equal_buffers(self) -> None:
        """Subgraphs that shared float weights then share the integer ones too."""
        first: dict[bytes, int] = {}
        for tensor in (tensor for graph in self.tree.subgraphs for tensor in graph.tensors):
            if is_constant(self.tree, tensor) and not tensor.isVariable:
                digest = hashlib.sha256(self.tree.buffers[tensor.buffer].data).digest()
                tensor.buffer = first.setdefault(digest, tensor.buffer)

    def twin(self, index: int, dtype: str, grid: Grid | None = None) -> int:
        """A new activation in the shape of another."""
        original = self.graph.tensors[index]
        twin = self.tensor(original.shape, _TYPE_CODES[np.dtype(dtype)])
        self.graph.tensors[twin].shapeSignature = original.shapeSignature
        if grid:
            self.set_scales(twin, [grid.scale], grid.zero_point)
        return twin

    def set_scales(self, index: int, scales: ArrayLike, zero_point: int = 0, axis: int = 0) -> None:
        scales = np.ravel(scales).astype(np.float32)
        self.graph.tensors[index].quantization = schema.QuantizationParametersT(
            scale=scales,
            zeroPoint=np.full(len(scales), zero_point, np.int64),
            quantizedDimension=axis,
        )

    def tensor(self, shape: Sequence[int] = (), type_code: int = Type.FLOAT32) -> int:
        self.graph.tensors.append(schema.TensorT(shape=ints(shape), type=type_code))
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
            self.set_options(operator, options)
        self.graph.operators.append(operator)

    def set_options(self, operator: Any, options: Any) -> None:
        name = type(options).__name__.removesuffix("T")
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)

    def apply(
        self, code: int, inputs: Sequence[int], shape: Sequence[int], options: Any = None
    ) -> int:
        """Add an operator with one new float32 output."""
        output = self.tensor(shape)
        self.operator(code, inputs, [output], options)
        return output
