"""Walk: take some samples through the blocks in turn, and save each block's result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from calispan.pipeline.blockwise.cut_model import CutModel
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job, Result
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.blockwise.grams import summed
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats.activations import Activations
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.formats.zarr_io import write_group
from calispan.tasks.support.errors import file_errors, log
from calispan.tasks.support.memory import release_memory
from calispan.tasks.work.blocks import Boundaries, store_inputs

Step = Callable[[int, Boundaries, Arrays | None], Arrays]
"""Does one block. Given its earlier result, it need only write the activations again."""
_TIDY_FROM_WEIGHTS = 2**23


@dataclass(frozen=True)
class Walk:
    model: CutModel
    dataset: Dataset
    chunk_size: int
    """It decides the order of float sums, so it must not depend on the workers."""
    tokens: float
    """About how many all samples have."""
    folder: Path
    label: str
    where: Scheduler
    progress: bool

    @property
    def chunks(self) -> range:
        return range(-(-len(self.dataset) // self.chunk_size))

    @property
    def saved(self) -> SavedParts:
        return SavedParts(self.folder, self.label)

    def result(self, block: int) -> Arrays:
        return self.saved.load(range(block, block + 1))

    def through(self, activity: str, streams: Callable[[int], Iterable[str]], step: Step) -> None:
        """`streams` gives those that enter a block."""
        blocks, inputs = self.model.blocks, self._activations("inputs")
        with file_errors(self.label, "write"):
            write_group(self.folder, {})
        done = {rows.start for rows in self.saved.settle(len(blocks))}
        start = min(set(range(len(blocks) + 1)) - done)
        if done:
            log.info(f"Resuming: {len(done):,} of {len(blocks):,} blocks are saved.")
        if start < len(blocks):
            names = (f"{stream}-{chunk}" for stream in streams(start) for chunk in self.chunks)
            start = start if start and self._activations(start).holds(names) else 0
            if not inputs.holds(map(str, self.chunks)):
                self._store(inputs)
        with show_progress(self.progress, activity, len(blocks), start, "blocks") as advance:
            for number, block in list(enumerate(blocks))[start:]:
                before = self._activations(number) if number else None
                after = self._activations(number + 1) if blocks[number + 1 :] else None
                halfway = self._activations(f"{number}-halfway")
                for group in filter(None, (after, halfway)):
                    group.create()
                ends = Boundaries(inputs, before, after, block.leaving, halfway)
                found = step(number, ends, self.result(number) if number in done else None)
                self.saved.save(range(number, number + 1), found)
                for group in filter(None, (before, halfway)):
                    group.drop()
                if sum(matrix.size for matrix in block.applied) > _TIDY_FROM_WEIGHTS:
                    release_memory()
                advance(1)
        Activations(self.folder / "activations", self.label).drop()

    def over_chunks(
        self, work: Any, finish: Callable[[Iterable[Arrays]], Result], step: int = 1
    ) -> Result:
        """The parts are added in pairs, since each may be a large matrix."""
        job = Job(
            "block",
            "",
            list(self.chunks[::step]),
            1,
            work,
            summed,
            finish,
            merge_width=2,
            stores=[self.folder],
        )
        return execute(job, self.where)

    def over(self, pieces: Sequence[Any], work: Any) -> list[Any]:
        return execute(Job("round", "", pieces, 1, work, None, list), self.where)

    def _activations(self, name: object) -> Activations:
        return Activations(self.folder / "activations" / str(name), self.label)

    def _store(self, inputs: Activations) -> None:
        for group in (Activations(inputs.folder.parent, self.label), inputs):
            group.create()
        work = partial(store_inputs, inputs, self.model.inputs, self.chunk_size)
        job = Job(
            "inputs", "", self.dataset, self.chunk_size, work, None, list, stores=[self.folder]
        )
        execute(job, self.where)
