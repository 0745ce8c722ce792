"""TFLite Micro: run its kernels, and read the size of its arena."""

import re
from functools import partial

from calispan.tasks.checkers import programs
from calispan.tasks.checkers.flat_runs import Samples, failing_operators, run_in
from calispan.tasks.checkers.verdict import Verdict
from calispan.tasks.models.files import ModelFiles

suspects = partial(failing_operators, programs.micro)


def check(files: ModelFiles, samples: Samples) -> Verdict:
    verdict, printed = run_in("TFLite Micro", programs.micro, files, samples)
    arena = re.search(r"Arena allocation total (\d+) bytes", printed)
    size = f"Its arena takes {int(arena[1]):,} bytes." if arena else ""
    return verdict._replace(figures=f"{verdict.figures} {size}".strip())
