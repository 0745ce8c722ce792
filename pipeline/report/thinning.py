"""Choose the marks to draw where there are too many. Those that stand out are kept."""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.diagnostics.spans import Floats


def thinned(values: Floats, places: NDArray[np.intp], most: int) -> NDArray[np.intp]:
    """Some of `places`: of each stretch of neighbours, the highest, the lowest and the first."""
    places = places[np.isfinite(values[places])]
    if len(places) <= most:
        return places
    length = -(-len(places) // max(1, most // 3))
    stretches = np.pad(places, (0, -len(places) % length), "edge").reshape(-1, length)
    own = values[stretches]
    picks = np.column_stack([own.argmax(axis=1), own.argmin(axis=1), np.zeros(len(own), int)])
    return np.unique(np.take_along_axis(stretches, picks, axis=1))


def thinning_note(shown: int, total: int) -> str:
    if shown >= total:
        return ""
    return f" Only {shown:,} of {total:,} are drawn. Those that stand out are among them."
