import dask.array
import numpy as np
import pytest

import calispan
from tests.helpers import refused


@pytest.fixture
def runs(cnn, calib):
    dataset = calispan.open_dataset(calib.name, exclude="0-4")
    return calispan.record(dataset, cnn, ["runs.zarr", "minmax.bin"], histograms=True)


def test_a_store_becomes_a_lazy_labelled_dataset(runs):
    stored, name = calispan.read_runs("runs.zarr").to_xarray(), runs.tensors[2].name
    assert isinstance(stored["max"].data, dask.array.Array)
    assert stored["max"].sel(run=9, tensor=name).compute() == runs.maxima[4, 2]
    assert stored["histogram"].isel(tensor=0).sum() == len(runs) * 8 * 8 * 3
    assert stored.compute().equals(runs.to_xarray())


def test_plain_ommd_is_labelled_by_key_or_by_the_model(runs, cnn):
    assert calispan.read_runs("minmax.bin").to_xarray().tensor[1] == "op_0"
    assert calispan.read_runs("minmax.bin", cnn).to_xarray().tensor[1] == runs.tensors[1].name


def test_ranges_become_a_table(runs):
    table = calispan.estimate_ranges(runs).to_pandas()
    assert list(table.index) == [tensor.name for tensor in runs.tensors]
    np.testing.assert_array_equal(table["min"], runs.minima.min(axis=0))


@pytest.mark.parametrize("stored", [False, True])
def test_selection(runs, stored):
    source = calispan.read_runs("runs.zarr") if stored else runs
    convolutions = [i for i, t in enumerate(runs.tensors) if t.op_type == "CONV_2D"]
    chosen = source.select(op_type="conv_2d", runs="7,10-11")
    np.testing.assert_array_equal(chosen.maxima, runs.maxima[[2, 5, 6]][:, convolutions])
    assert list(chosen.samples) == [7, 10, 11] and chosen.histograms is None
    assert list(source.select(runs=slice(2)).samples) == [5, 6]
    name = runs.tensors[3].name
    assert source.select([name, "input_0"]).tensors == (runs.tensors[0], runs.tensors[3])
    assert runs.tensors[3] in source.select(pattern=f"*{name[1:]}").tensors
    part, whole = (calispan.estimate_ranges(r, method="mse") for r in (source.select(name), runs))
    assert part[name] == whole[name] == whole.select(name)[name]


def test_an_empty_selection_says_what_there_is(runs):
    with refused("operators are .*CONV_2D"):
        runs.select(op_type="Conv")
    with refused("has no sample 37"):
        runs.select(runs=[37])
    with refused("The samples are 5, 6"):
        runs.select(runs=[2])


def test_some_ranges_cannot_pass_for_the_models(runs, cnn):
    with refused("needs a finite range"):
        calispan.export_ranges(calispan.estimate_ranges(runs).select("op_0"), "part.tflite", cnn)


def test_values_describe_themselves(runs, calib):
    for value, text in (
        (calispan.open_dataset(calib), "37 samples"),
        (runs, "32 runs"),
        (calispan.estimate_ranges(runs), "by minmax"),
    ):
        assert text in repr(value) and text in value._repr_html_()


def test_indices_are_whole_numbers_and_never_a_mask(runs, calib):
    assert list(runs.select(runs=np.int64(9)).samples) == [9]
    assert calispan.estimate_ranges(runs, exclude=9).runs == 31
    assert calispan.estimate_ranges(runs, exclude=iter([9, 10])).runs == 30
    assert len(calispan.open_dataset(calib, exclude=0)) == 36
    for wrong in (runs.samples > 9, [True, False], ["7"], [7.0]):
        with refused("chosen by index"):
            runs.select(runs=wrong)
        with refused("chosen by index"):
            calispan.estimate_ranges(runs, exclude=wrong)


def test_ranges_behave_as_a_collection_and_take_numpy_options(runs):
    ranges = calispan.estimate_ranges(runs, method="percentile", max_percentile=np.float32(99))
    assert list(ranges) == [tensor.name for tensor in runs.tensors]
    assert "op_0" in ranges and "op_99" not in ranges
    calispan.export_ranges(ranges, "ranges.json")
    assert calispan.read_ranges("ranges.json").options["max_percentile"] == 99
