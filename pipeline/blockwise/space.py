"""How much room a job takes on each disk, which is checked before the work."""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calispan.pipeline.blockwise.cut_model import CutModel
from calispan.pipeline.quantizing.feeds import Feed
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.storage.paths import files_under, is_remote
from calispan.tasks.support.errors import ResourceError, file_errors

_SAMPLES_TO_SEE = 16


class SampleSize(NamedTuple):
    """On average."""

    tokens: float
    nbytes: float
    """Of one stream, between the two blocks where it is widest."""


def sample_size(model: CutModel, feed: Feed) -> SampleSize:
    first, few = model.blocks[0], feed.some(_SAMPLES_TO_SEE).dataset
    run = model.runnable(first, first.leaving, {})._replace(runs_often=False).run
    bench, sizes = Workbench({}), []
    widening = max(len(block.signals) for block in model.blocks) / max(1, len(first.signals))
    for sample in few.load():
        (found,) = run(bench, [dict(zip(model.inputs, sample.tensors, strict=True))])
        tokens = max(np.prod(found[name].shape[:-1]) for name in first.signals)
        nbytes = widening * sum(found[name].nbytes for name in first.leaving)
        sizes.append((float(tokens), nbytes + sum(tensor.nbytes for tensor in sample.tensors) / 4))
    return SampleSize(*np.mean(sizes, axis=0).tolist())


def saved_bytes(folder: Path) -> int:
    with file_errors(folder):
        return (
            0
            if is_remote(folder)
            else sum((folder / x).stat().st_size for x in files_under(folder))
        )


def check_room(needs: Iterable[tuple[Path, float]]) -> None:
    """Each is a folder with its bytes. A bucket has room."""
    totals, folders = Counter[int](), dict[int, Path]()
    for folder, count in ((x, y) for x, y in needs if not is_remote(x)):
        with file_errors(folder):
            existing = next(
                x for x in (folder.absolute(), *folder.absolute().parents) if x.exists()
            )
            folders.setdefault(device := existing.stat().st_dev, existing)
        totals[device] += max(0, int(count))
    for device, needed in totals.items():
        if needed > (free := shutil.disk_usage(folders[device]).free):
            raise ResourceError(
                f"{folders[device]}: the job needs about {needed / 1e6:,.1f} MB on its disk, which "
                f"has {free / 1e6:,.1f} MB free. Make room, give fewer samples, or move the work "
                "with --runs and TMPDIR."
            )
