"""A job's model and data, fitted to each other."""

from collections.abc import Mapping

from calispan.tasks.backends import overriding
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.examples import exported_with
from calispan.tasks.frontends import ModelLike, is_module, load_model
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError


def as_file(data: DataLike, model: ModelLike, to: str = "onnx") -> tuple[DataLike, Model]:
    """A module is exported with the data. That is given back open, as it may be read only once."""
    if not is_module(model):
        return data, load_model(model, export_to=to)
    dataset = open_dataset(data)
    return dataset, exported_with(dataset, model, to)


def open_inputs(
    data: DataLike,
    model: ModelLike,
    signature: str | None = None,
    state: str | None = None,
    feed_back: Mapping[str, str] | None = None,
) -> tuple[Dataset, Model]:
    """For a job that runs the model. Its optional inputs are fed where the data has them."""
    data, model = as_file(data, model)
    model = load_model(model, signature=signature, state=state, feed_back=feed_back)
    dataset = open_dataset(data, model)
    model.check_state()
    return dataset, overriding(model, [spec.name for spec in dataset.inputs])


def open_inputs_if_any(
    data: DataLike,
    model: ModelLike | None,
    signature: str | None,
    state: str | None,
    feed_back: Mapping[str, str] | None,
) -> tuple[Dataset, Model | None]:
    if model is not None:
        return open_inputs(data, model, signature, state, feed_back)
    if signature or state or feed_back:
        raise CalispanError("A signature and a state are a model's. Give the model too.")
    return open_dataset(data), None
