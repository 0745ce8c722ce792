"""How far a peer's result is from ours, as a share of each tensor's largest magnitude.

Each function takes our runs and the folder that the peer wrote to.
"""

import json

import numpy as np

import calispan

TOLERANCE = 1e-3
# ONNX Runtime's 2,048 bins span each tensor's whole range, and ours are up to 1/128 wide.
BIN_TOLERANCE = 1e-2


def _pairs(runs):
    return np.stack([runs.minima, runs.maxima], axis=-1)


def _distance(ours, theirs, magnitudes=None):
    assert ours.size and ours.shape == theirs.shape
    magnitudes = np.abs(theirs if magnitudes is None else magnitudes).max(axis=-1, keepdims=True)
    return float((np.abs(ours - theirs) / np.maximum(magnitudes, 1e-30)).max())


def same_runs(runs, folder):
    files = sorted(folder.glob("*/minmax.bin")) or sorted(folder.glob("runs.*"))[:1]
    return _distance(_pairs(runs), _pairs(calispan.merge(files)))


def same_pairs(runs, folder):
    return _distance(_pairs(runs), np.load(folder / "pairs.npy"))


def _same_ranges(runs, folder, **method):
    theirs = json.loads((folder / "ranges.json").read_text())
    ranges, whole = (calispan.estimate_ranges(runs, **options) for options in (method, {}))
    # They leave out tensors whose operator they do not quantize; we ignore -FLT_MAX masks.
    names = [t.name for t in runs.tensors if t.name in theirs and theirs[t.name][0] > -1e38]
    assert len(names) > len(runs.tensors) / 2
    return _distance(*(np.array([r[name] for name in names]) for r in (ranges, theirs, whole)))


def same_extremes(runs, folder):
    return _same_ranges(runs, folder)


def same_moving_average(runs, folder):
    """ai-edge-quantizer's rule is ONE's, with batches of one."""
    options = {"moving_avg_batch": 1, "moving_avg_const": 0.05}
    return _same_ranges(runs, folder, method="moving-average", **options)


def same_percentiles(runs, folder):
    return _same_ranges(runs, folder, method="value-percentile")
