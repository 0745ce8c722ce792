import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import calispan
from calispan.tasks.core.minmax import exact_extremes
from tests.helpers import FLT_MAX, entries, write_dataset
from tests.references import one_minmax

VALUES = st.floats(width=32) | st.sampled_from([np.nan, np.inf, -np.inf, -FLT_MAX, FLT_MAX, -0.0])


@given(arrays("f4", st.integers(0, 70), elements=VALUES))
def test_follows_ones_rule(values):
    found = exact_extremes(values)
    np.testing.assert_array_equal(found[:2], one_minmax(values) or (np.nan, np.nan))
    assert found.nonfinite == sum(not np.isfinite(x) for x in values)
    assert found.masked == values.tolist().count(-FLT_MAX)


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
@given(arrays("f4", st.tuples(st.integers(1, 5), st.integers(0, 40)), elements=VALUES))
def test_a_dataset_is_recorded_by_the_same_rule(samples):
    runs = calispan.record(write_dataset("x.h5", samples), chunk_size=3, scheduler="sync")
    assert [run.get("input_0") for run in entries(runs)] == [one_minmax(x) for x in samples]
