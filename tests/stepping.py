"""Apply chosen steps to a hand-built model, with no search."""

from dataclasses import replace
from pathlib import Path

import calispan
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.local import Local
from calispan.pipeline.quantizing.builder import Builder
from calispan.tasks.backends import prepare, read_graph, with_content, writer_for
from calispan.tasks.search.draft import drafted, with_ranges
from calispan.tasks.search.orders import Orders
from calispan.tasks.steps import STEPS, in_order, selection, statistics_for_steps
from calispan.tasks.steps.protocol import Evidence
from calispan.tasks.targets import choose_target
from tests.deployed import infer, sqnr

BY_NAME = {step.NAME: step for step in STEPS}


class Steps:
    def __init__(self, model, samples, io=None, pinned=(), **overrides):
        described, here = calispan.load_model(model), Local("sync", 1)
        target = choose_target(described, **overrides)
        files = prepare(with_content(described), target.scheme)
        plan = replace(calispan.plan(samples, files.model), optional=statistics_for_steps())
        runs, graph = execute(replace(plan.job, models=[files]), here), read_graph(files)
        self.model, self.samples, self.wanted = model, samples, infer(model, samples)
        self.evidence = Evidence(graph, target, runs, pinned)
        self.builder = Builder(files, self.evidence, here)
        self.plain = drafted(
            graph, runs, target, Orders(io=io), writer_for(described.format).quantizes
        )
        draft = selection.propose(self.evidence, self.plain)
        self.recipe = with_ranges(draft, calispan.estimate_ranges(runs), graph, ())

    def stepped(self, *steps):
        recipe = self.recipe
        for step in steps:
            recipe = recipe and BY_NAME[step].propose(self.evidence, recipe)
        return recipe and in_order(recipe)

    def float_edits(self, *steps):
        return self.builder.float_edits(self.stepped(*steps))

    def _outputs(self, files):
        (path := Path(f"made{self.model.suffix}")).write_bytes(files.content)
        return infer(path, self.samples)

    def float_outputs(self, *steps):
        return self._outputs(self.builder.tuned_float(self.stepped(*steps)))

    def outputs(self, *steps):
        return self._outputs(self.builder.build([self.stepped(*steps)])[0].files)

    def sqnr(self, *steps):
        """Of what varies, since a large mean would hide the error."""
        mean = self.wanted.mean(axis=0)
        return sqnr(self.wanted - mean, self.outputs(*steps) - mean)
