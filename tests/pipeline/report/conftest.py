from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import make_runs

MARKUP, TEX = "</td><script>alert(1)</script>&amp;", r"$\frac{a}{$ {{7*7}} \unknown$"
FILE = '"><img src=x onerror=alert(2)>\udcff.png'


@pytest.fixture
def runs():
    reach = np.random.default_rng(0).uniform(0.8, 1, (200, 5)) * [1, 9, 100, 20, 0.5]
    reach[42] *= [30, 60, 50, 3, 3]
    runs = make_runs(-reach, reach)
    runs.arrays["file"][42] = FILE
    names = ["<b>i</b>", MARKUP, TEX, "卷积/10", "卷积/9"]
    tensors = (t._replace(name=name) for t, name in zip(runs.tensors, names, strict=True))
    return replace(runs, tensors=tuple(tensors))
