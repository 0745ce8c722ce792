from pathlib import Path

import numpy as np
import pytest
import zarr

import calispan
from tests.helpers import f32, random_samples, refused, snapshot, write_dataset


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_lazy_array_has_one_task_per_chunk(axis):
    samples = random_samples(11, (2, 3))
    path = write_dataset("x.h5", [(np.arange(2), x) for x in samples])
    array = calispan.lazy_array(path, input=1, axis=axis, chunk_size=4)
    assert len(array.dask) == 3
    np.testing.assert_array_equal(array.compute(), np.stack(samples, axis), strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("size", [2, 4])
def test_every_row_of_the_store_reads_back(size, shape, cli):
    samples = (random_samples(37, shape) * 9).astype("i4")
    write_dataset("x.h5", samples)
    cli("pack", "x.h5", "--axis", -1, "--chunk-size", size, "-o", "x.zarr")
    np.testing.assert_array_equal(zarr.open("x.zarr")[...], np.stack(samples, -1), strict=True)


def test_a_failed_pack_leaves_the_old_store(calib, cli, tmp_path):
    cli("pack", calib, "-o", "x.zarr")
    write_dataset("ragged.h5", f32([1], [1], [1, 2]))
    before = snapshot(tmp_path)
    assert "exists" in cli("pack", calib, "-o", "x.zarr", status=1).err
    outcome = cli("pack", "ragged.h5", "-o", "x.zarr", "--overwrite", status=1)
    assert "sample 2, input 0 has shape (2,)" in outcome.err
    assert snapshot(tmp_path) == before


def test_overwrite_spares_a_folder_that_is_no_store(calib):
    Path("mine.zarr").mkdir()
    Path("mine.zarr/thesis.txt").write_text("precious")
    with refused("folder of other files"):
        calispan.write_array(calib, None, "mine.zarr", overwrite=True)
