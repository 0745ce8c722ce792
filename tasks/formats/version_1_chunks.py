"""Turn a recording's unfinished work from layout 1 into saved parts.

That layout kept a chunk's tables in `<start>-<stop>.npz`. Its histograms lay beside it in
`<start>-<stop>.counts.npz`, until they were added to one sum in `histograms.npz`.
"""

from pathlib import Path

import numpy as np

from calispan.tasks.formats.saved_parts import SavedParts, read_arrays


def migrate(folder: Path, saved: SavedParts, with_histograms: bool) -> None:
    total = dict(read_arrays(folder / "histograms.npz") or {})
    summed = [range(*ends) for ends in total.pop("chunks").tolist()] if total else []
    if not all(read_arrays(folder / f"{rows.start}-{rows.stop}.npz") for rows in summed):
        summed = []  # A chunk cannot be taken out of the sum, so the sum is of no use.
    if summed:
        saved.tie(row for rows in summed for row in rows)
    names = (path.stem.partition("-") for path in folder.glob("[0-9]*-*[0-9].npz"))
    others = sorted({(int(start), int(stop)) for start, _, stop in names})
    done: set[int] = set()
    for position, rows in enumerate([*summed, *(range(*ends) for ends in others)]):
        stem = f"{rows.start}-{rows.stop}"
        tables = dict(read_arrays(folder / f"{stem}.npz") or {}) if done.isdisjoint(rows) else {}
        if position >= len(summed):
            counts = read_arrays(folder / f"{stem}.counts.npz")
        else:  # The first chunk carries the sum for all.
            counts = {key: np.zeros(0, np.int64) for key in total} if position else total
        if tables and bool(counts) == with_histograms:
            part = {"files": tables.pop("files")}
            part |= {f"extremes/{key}": values for key, values in tables.items()}
            part |= {f"histograms/{key}": values for key, values in (counts or {}).items()}
            saved.save(rows, part)
            done.update(rows)
