"""Sample sources, one module each, behind one Dataset value."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike

from calispan.tasks.backends import ModelLike, load_model, overriding
from calispan.tasks.core.selection import Indices, select
from calispan.tasks.datasets.arrays import ArraySource
from calispan.tasks.datasets.batches import holds_batches
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.detect import check_no_group, is_array, open_source
from calispan.tasks.datasets.files import FileSource
from calispan.tasks.datasets.groups import fixed_batch
from calispan.tasks.datasets.images import Preprocessing
from calispan.tasks.datasets.one_hdf5 import OneHdf5Source
from calispan.tasks.datasets.python_data import open_python_data
from calispan.tasks.datasets.sentences import open_sentences
from calispan.tasks.datasets.source import DEFAULT_GROUP, Source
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
    max_length: int | None = None,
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
        tokenizer: A tokenizer.json. The data is then a text file, with one sentence on each line.
        max_length: How many tokens of each sentence to keep.
        transform: For Python data, a function from each item to the sample.
        fingerprint: For Python data, a name that you change whenever the data or the transform
            does. Only with one can a job resume.
        skip_bad: How many unreadable samples a job may leave out, with a warning.
        sparse: Read what an HDF5 or Zarr file never stored as its fill value, and do not refuse it.
    """
    loaded = None if model is None else load_model(model)
    if loaded:
        loaded.check_calibratable()
    at_least(0, skip_bad=skip_bad)
    if max_length is not None and tokenizer is None:
        raise CalispanError("--max-length is for sentences. Give --tokenizer too.")
    if isinstance(data, Dataset):
        if (
            preprocessing
            or group != DEFAULT_GROUP
            or tokenizer
            or transform
            or fingerprint
            or sparse
        ):
            raise CalispanError(
                "Give group and preprocessing when the dataset is first opened, and likewise "
                "tokenizer, transform, fingerprint and sparse."
            )
        dataset = replace(data, skip_bad=skip_bad or data.skip_bad)
        dataset = _chosen(dataset, limit, exclude)
        return dataset.for_model(loaded) if loaded else dataset

    is_arrays = isinstance(data, tuple | Mapping) or (is_array(data) and not transform)
    is_stored = is_path(data) or is_arrays
    if is_stored and (transform or fingerprint):
        raise CalispanError(
            "transform and fingerprint are for a Python dataset, not for files or arrays."
        )
    if tokenizer is not None and not is_path(data):
        raise CalispanError("A tokenizer needs a text file. In Python, use transform= instead.")
    if tokenizer is not None:
        source: Source = open_sentences(as_path(data), as_path(tokenizer), max_length)
    elif is_stored:
        source = open_source(data, group, preprocessing, sparse)
    else:
        at_least(1, limit=limit)
        source = open_python_data(data, transform, fingerprint, limit)
    if preprocessing and (tokenizer or not source.preprocessing):
        raise CalispanError(
            f"{source.label}: is not made of images, so --resize, --mean, --std, --channels and "
            "--layout would do nothing. Leave them out."
        )
    if not isinstance(source, ArraySource | OneHdf5Source):
        check_no_group(source.label, group)
    if isinstance(source, ArraySource):
        loaded = loaded and overriding(loaded, source.fed(loaded))
        source = source.for_model(loaded)
    arguments = _arguments(data, group, preprocessing, tokenizer, max_length)
    arguments += ("--sparse",) * (sparse and bool(arguments))
    dataset = Dataset(source, range(source.count), skip_bad=skip_bad, arguments=arguments)
    # Files wait for the choice, since the first may be left out. Batches are split before it.
    if isinstance(source, FileSource) and not (
        fixed_batch(loaded) or holds_batches(source, loaded)
    ):
        return _chosen(dataset, limit, exclude).for_model(loaded)
    dataset = _chosen(dataset.for_model(loaded), limit, exclude)
    if not skip_bad:
        dataset.source.check_complete(dataset.samples)
    return dataset


def _arguments(
    data: object, group: str, steps: Preprocessing | None, tokenizer: object, max_length: int | None
) -> tuple[str, ...]:
    if not is_path(data):
        return ()
    flags: dict[str, Any] = {
        "group": None if group == DEFAULT_GROUP else group,
        **{
            x: y
            for x, y in asdict(steps or Preprocessing()).items()
            if y != getattr(Preprocessing(), x)
        },
        "tokenizer": tokenizer and as_path(tokenizer).absolute(),
        "max_length": max_length,
    }
    words = [str(as_path(data).absolute())]
    for name, value in flags.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", text]
    return tuple(words)


def _chosen(dataset: Dataset, limit: int | None, exclude: Indices) -> Dataset:
    source = dataset.source
    samples = select(dataset.samples, limit, exclude, source.count, source.label)
    stream = dataset.stream if samples == dataset.samples else ()
    return replace(dataset, samples=samples, stream=stream)
