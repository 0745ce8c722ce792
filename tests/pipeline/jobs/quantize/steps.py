from pathlib import Path

import pytest

import calispan
from calispan.pipeline.jobs.quantize import stages
from calispan.pipeline.jobs.quantize.recipes import selective, with_ranges
from calispan.tasks.backends import backend_for
from tests.deployed import infer, sqnr


class Steps:
    """Applies chosen steps to a model, with no search."""

    def __init__(self, model, samples, **options):
        def stop(tuning, mender, check, plain, tunes):
            self._trials = trials = tuning.trials
            draft = selective(plain, trials.tuner.selected)
            self.recipe = with_ranges(draft, tuning.candidates[0], trials.graph, ())
            raise InterruptedError

        self.model, self.samples = model, samples
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(stages, "_chosen", stop)
            calispan.quantize(samples, model, f"unused{model.suffix}", scheduler="sync", **options)
        self.tuner, self.wanted = self._trials.tuner, infer(model, samples)

    def stepped(self, *steps):
        recipe = self.recipe
        for step in steps:
            recipe = recipe and self.tuner.with_step(recipe, step, {})
        return recipe

    def _outputs(self, content):
        (path := Path(f"made{self.model.suffix}")).write_bytes(content)
        return infer(path, self.samples)

    def float_outputs(self, *steps):
        return self._outputs(self._trials.tuned_float(self.stepped(*steps)).content)

    def outputs(self, *steps):
        recipe, backend = self.stepped(*steps), backend_for(self.model.suffix[1:])
        built = backend.quantize(self._trials.prepared, self.tuner.edits(recipe), recipe)
        return self._outputs(built.content)

    def sqnr(self, *steps):
        """Of what varies, since a large mean would hide the error."""
        mean = self.wanted.mean(axis=0)
        return sqnr(self.wanted - mean, self.outputs(*steps) - mean)
