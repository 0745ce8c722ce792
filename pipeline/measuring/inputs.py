"""A job's model and data, fitted to each other."""

from calispan.tasks.backends import ModelLike, load_model, overriding
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError


def open_inputs(
    data: DataLike, model: ModelLike, signature: str | None = None, state: str | None = None
) -> tuple[Dataset, Model]:
    """For a job that runs the model. Its optional inputs are fed where the data has them."""
    model = load_model(model, signature=signature, state=state)
    dataset = open_dataset(data, model)
    model.check_state()
    return dataset, overriding(model, [spec.name for spec in dataset.inputs])


def open_inputs_if_any(
    data: DataLike, model: ModelLike | None, signature: str | None, state: str | None
) -> tuple[Dataset, Model | None]:
    if model is not None:
        return open_inputs(data, model, signature, state)
    if signature or state:
        raise CalispanError("A signature and a state are a model's. Give the model too.")
    return open_dataset(data), None
