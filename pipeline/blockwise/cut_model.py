"""CutModel: a float model as blocks, from which each task gets only the part that it runs."""

from collections.abc import Collection, Mapping, Sequence

from calispan.pipeline.blockwise.packing import Packing, float_weights
from calispan.tasks.backends import packer_for
from calispan.tasks.backends.protocol import Part
from calispan.tasks.graph import Kind
from calispan.tasks.graph.blocks import Block, find_blocks, worth_rounding
from calispan.tasks.graph.dataflow import Dataflow
from calispan.tasks.graph.matrices import Matrix, find_matrices
from calispan.tasks.graph.parts import output_parts
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.roles import MASK, Language, roles_of
from calispan.tasks.schemes.blocks import BlockFormat
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.work.blocks import Runnable, StandIn

_LEAST_SHARE = 0.5
# A tensor's name and shape, and the nodes that read it.
_BYTES_BESIDE, _PAGE_BYTES, _APART_FROM_BYTES = 600, 4096, 2**30


class CutModel:
    def __init__(self, files: ModelFiles, packing: Packing, language: Language | None) -> None:
        self.files, self.packing, model = files, packing, files.model
        self.packer = packer_for(model.format)
        self._cutter = self.packer.open_cutter(files)
        self.graph, prompts = self._cutter.graph, self._cutter.for_prompts
        self._flow = Dataflow(prompts, model.entry)
        self.inputs, self._outputs = self._flow.inputs, prompts.scopes[model.entry].outputs
        self.logits = self._outputs[language.logits] if language else ""
        roles = zip(roles_of(model.inputs), self.inputs, strict=True)
        self.mask = next((name for role, name in roles if role == MASK), "")
        self.matrices = worth_rounding(self._flow, find_matrices(self.graph))
        self.blocks: list[Block] = []

    def cut(self, in_float: Collection[str]) -> None:
        """A matrix stays in float if any operator that reads it is to."""
        convolutions = (x for x in self.graph.operators if x.kind is Kind.CONVOLUTION)
        others = {y for x in convolutions for y in x.inputs if y in self.graph.constants}
        packed = sum(x.size for x in self.matrices)
        share = packed / max(1, packed + sum(self.graph.constants[name].size for name in others))
        self.matrices = [x for x in self.matrices if not any(y.name in in_float for y in x.readers)]
        prompts = self._flow.graph
        scored = prompts.floats(x.output for x in output_parts(prompts, self.files.model.entry))
        judged = [self.logits] if self.logits else scored or self._outputs
        self.blocks = find_blocks(self._flow, self.matrices, judged)
        if not self.blocks or share < _LEAST_SHARE:
            found = f"those are {share:.0%} of all" if self.blocks else "it has none"
            raise CalispanError(
                f"{self.files.model.label}: only the weights of matrix products and lookups can be "
                f"packed in blocks, and {found}. Leave --weight-bits and --block-size out."
            )

    def formats(self, raised: Collection[str]) -> dict[str, BlockFormat]:
        bits, block = self.packing.bits, self.packing.block
        return {
            x.name: self.packer.block_format(x, 8 if x.name in raised else bits, block)
            for x in self.matrices
        }

    def size(self, formats: Mapping[str, BlockFormat]) -> int:
        """Of the quantized file, a little too high."""
        constants = self.graph.constants
        rest = self.files.size - sum(constants[y].nbytes for x in self.matrices for y in x.stored)
        size = rest + sum(formats[x.name].size(*x.shape) for x in self.matrices)
        beside = _BYTES_BESIDE + 3 * _PAGE_BYTES * (size > _APART_FROM_BYTES)
        return size + sum((beside + 8 * len(x.name)) * len(x.readers) for x in self.matrices)

    @property
    def packed_share(self) -> float:
        """Of the weights."""
        return sum(x.size * len(x.stored) for x in self.matrices) / float_weights(self.graph)

    def is_end(self, matrix: Matrix) -> bool:
        """Whether it is an embedding, or a language model's head."""
        return matrix.is_table or bool(self.logits and self.blocks[-1].applied[-1] is matrix)

    def runnable(
        self, block: Block, wanted: Sequence[str], stand_ins: Mapping[str, StandIn]
    ) -> Runnable:
        model, constants = self.files.model, self._flow.graph.constants
        operators = self._flow.leading_to(wanted, block.entering)
        made = {name for operator in operators for name in operator.outputs}
        outputs = [name for name in dict.fromkeys(wanted) if name in made]
        part = Part(b"", (), (), ())
        if operators:
            part = self._cutter.part(operators, self._flow.ends_of(operators), outputs)
        weights = {name: constants[name] for name in part.weights}
        own = {name: stand_ins[name] for name in part.weights if name in stand_ins}
        return Runnable(model.label, model.format, part, weights, own)
