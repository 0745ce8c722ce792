"""Sample sources, one module each, behind one Dataset value."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike

from calispan.tasks.backends import overriding
from calispan.tasks.core.selection import Indices, select
from calispan.tasks.datasets.arrays import ArraySource
from calispan.tasks.datasets.audio import Listening
from calispan.tasks.datasets.batches import holds_batches
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.detect import check_no_group, is_array, open_source
from calispan.tasks.datasets.examples import exported_with
from calispan.tasks.datasets.files import FileSource
from calispan.tasks.datasets.groups import fixed_batch
from calispan.tasks.datasets.images import Preprocessing
from calispan.tasks.datasets.media import Media
from calispan.tasks.datasets.one_hdf5 import OneHdf5Source
from calispan.tasks.datasets.opening import Reading
from calispan.tasks.datasets.python_data import open_python_data
from calispan.tasks.datasets.source import DEFAULT_GROUP
from calispan.tasks.datasets.tables import Columns
from calispan.tasks.datasets.tables.columns import NumberColumns
from calispan.tasks.frontends import ModelLike, is_module, load_model
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import as_path, is_path
from calispan.tasks.support.errors import CalispanError, at_least
from calispan.tasks.support.python_terms import public

DataLike = Dataset | str | PathLike[str] | ArrayLike | Mapping[str, Any] | Iterable[Any]


@public
def open_dataset(
    data: DataLike,
    model: ModelLike | None = None,
    *,
    group: str = DEFAULT_GROUP,
    limit: int | None = None,
    exclude: Indices = (),
    preprocessing: Preprocessing | None = None,
    tokenizer: str | PathLike[str] | None = None,
    processor: str | PathLike[str] | None = None,
    max_length: int | None = None,
    column: str | Iterable[str] = (),
    label_column: str | None = None,
    sample_rate: int | None = None,
    frame_length: int | None = None,
    hop_length: int | None = None,
    transform: Callable[[Any], Any] | None = None,
    fingerprint: str | None = None,
    skip_bad: int = 0,
    sparse: bool = False,
) -> Dataset:
    """Describe a dataset without loading it.

    Args:
        data: A file or folder of samples, or its URL; a NumPy or Dask array with samples along
            its first axis; a tuple or dictionary with one such array per input; anything else
            with a length and an index, or that can be iterated; or a Dataset.
        model: A model to check the samples against. It also gives raw data its type and shape.
        group: The group or array that holds the samples.
        limit: Keep only this many samples, from the start.
        exclude: Then drop these, by their original index, such as [3, 17] or "40-45".
        preprocessing: How images become tensors.
        tokenizer: A tokenizer.json, a folder or a name on the Hugging Face hub. The data is then
            a table, or a text file with one sentence on each line.
        processor: The folder or hub name of a tokenizer, image processor or feature extractor. A
            Hugging Face model brings its own.
        max_length: How many tokens of each sentence to keep.
        column: In a table, that of the text or of the paths; two for pairs; or those of numbers.
        label_column: In a table, that of the labels: numbers, or the names of the model's classes.
        sample_rate: What recordings are resampled to, in Hz.
        frame_length: Cut each recording into samples of this many values.
        hop_length: How far apart those frames start. By default they do not overlap.
        transform: For Python data, a function from each item to the sample.
        fingerprint: For Python data, a name that you change whenever the data or the transform
            does. Only with one can a job resume.
        skip_bad: How many unreadable samples a job may leave out, with a warning.
        sparse: Read what an HDF5 or Zarr file never stored as its fill value, and do not refuse it.
    """
    module = model if is_module(model) else None
    loaded = None if model is None or module is not None else load_model(model)
    at_least(0, skip_bad=skip_bad)
    at_least(1, limit=limit)
    columns = Columns((column,) if isinstance(column, str) else tuple(column), label_column)
    listening = Listening(sample_rate, frame_length, hop_length)
    reading = Reading(
        group, preprocessing, tokenizer, processor, max_length, columns, listening, sparse
    )
    if isinstance(data, Dataset):
        if reading != Reading() or transform or fingerprint:
            raise CalispanError(
                "Give group and preprocessing when the dataset is first opened, and likewise every "
                "other option but limit, exclude and skip_bad."
            )
        dataset = _chosen(replace(data, skip_bad=skip_bad or data.skip_bad), limit, exclude)
        loaded = loaded if module is None else exported_with(dataset, module, "onnx")
        return _fitted(dataset, loaded) if loaded else dataset

    if loaded:
        loaded.check_calibratable()
    dataset = _unfitted(data, loaded, reading, transform, fingerprint, limit)
    dataset = replace(dataset, skip_bad=skip_bad)
    if module is not None:
        loaded = exported_with(_chosen(dataset.for_model(None), limit, ()), module, "onnx")
    if isinstance(source := dataset.source, ArraySource):
        loaded = loaded and overriding(loaded, source.fed(loaded))
        source = source.for_model(loaded and loaded.for_data)
        dataset = replace(dataset, source=source, samples=range(source.count))
    # Files and rows wait for the choice, since the first may be left out. Batches cannot.
    if isinstance(source, FileSource | NumberColumns) and not (
        fixed_batch(loaded) or holds_batches(source, loaded and loaded.for_data)
    ):
        return _chosen(dataset, limit, exclude).for_model(loaded)
    dataset = _chosen(dataset.for_model(loaded), limit, exclude)
    if not skip_bad:
        dataset.source.check_complete(dataset.samples)
    return dataset


def _fitted(dataset: Dataset, model: Model) -> Dataset:
    model.check_calibratable()
    return replace(dataset.for_model(model), home=dataset.home or model.home)


def _unfitted(
    data: Any,
    model: Model | None,
    reading: Reading,
    transform: Callable[[Any], Any] | None,
    fingerprint: str | None,
    limit: int | None,
) -> Dataset:
    is_arrays = isinstance(data, tuple | Mapping) or (is_array(data) and not transform)
    if (is_path(data) or is_arrays) and (transform or fingerprint):
        raise CalispanError(
            "transform and fingerprint are for a Python dataset, not for files or arrays."
        )
    if reading.tokenizer is not None and not is_path(data):
        raise CalispanError("A tokenizer needs a text file. In Python, use transform= instead.")
    labels, arguments = None, tuple[str, ...]()
    if is_path(data):
        # With a fixed batch, the limit counts batches, and the last one is filled from the start.
        rows = None if fixed_batch(model) else limit
        source, labels = reading.opened(path := as_path(data), model and model.for_data, rows)
        arguments = (str(path.absolute()), *reading.flags())
    elif is_arrays:
        source = open_source(data, reading.group, Media(), reading.sparse)
    else:
        source = open_python_data(data, transform, fingerprint, limit)
    reading.check_used(source)
    if not isinstance(source, ArraySource | OneHdf5Source):
        check_no_group(source.label, reading.group)
    home = reading.home(model)
    return Dataset(source, range(source.count), arguments=arguments, labels=labels, home=home)


def _chosen(dataset: Dataset, limit: int | None, exclude: Indices) -> Dataset:
    source = dataset.source
    samples = select(dataset.samples, limit, exclude, source.count, source.label)
    stream = dataset.stream if samples == dataset.samples else ()
    return replace(dataset, samples=samples, stream=stream)
