"""onert, ONE's runtime: run the model on its CPU backend."""

from functools import partial

from calispan.tasks.checkers import programs
from calispan.tasks.checkers.flat_runs import Samples, failing_operators, run_in
from calispan.tasks.checkers.verdict import Verdict
from calispan.tasks.models.files import ModelFiles

suspects = partial(failing_operators, programs.onert)


def check(files: ModelFiles, samples: Samples) -> Verdict:
    return run_in("onert", programs.onert, files, samples)[0]
