"""Export every observed tensor of one sample."""

from collections.abc import Mapping
from functools import partial

from calispan.pipeline.measuring.inputs import open_inputs
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs, require_suffix
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import with_content
from calispan.tasks.datasets import DataLike
from calispan.tasks.formats import hdf5, nnkit
from calispan.tasks.formats.nnkit import NamedTensor
from calispan.tasks.frontends import ModelLike
from calispan.tasks.inference.sampling import running
from calispan.tasks.inference.streams import Carrier
from calispan.tasks.inference.viewer import Viewer
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.support.python_terms import public


@public
def dump(
    data: DataLike,
    model: ModelLike,
    output: PathArg | None = None,
    *,
    sample: int = 0,
    state: str | None = None,
    feed_back: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> list[NamedTensor]:
    """One sample's float inputs and operator outputs, by name, and in nnkit's HDF5 layout.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: The float model.
        output: An .h5 file to write them to, if any.
        sample: The sample's original index.
        state: For a model that keeps state between calls: "stream" or "reset".
        feed_back: By an output's name, the input that gets it with the next sample.
        overwrite: Replace an existing output.
    """
    dataset, model = open_inputs(data, model, state=state, feed_back=feed_back)
    target = None
    if output is not None:
        require_suffix(output, hdf5.SUFFIXES, "a tensor export is an HDF5 file")
        target = checked_output(output, overwrite, job_inputs(dataset, model))
    if sample not in dataset.samples:
        dataset.check_index("sample", sample, dataset.source.count)
        raise CalispanError(f"Sample {sample} is left out by --limit or --exclude. Choose another.")
    viewer = Viewer(with_content(model), range(len(model.tensors)))
    carrier = Carrier(model)
    for index, loaded, _ in dataset.chunk([sample]).in_order():
        with running(model, dataset, index):
            viewer.run(carrier.inputs(loaded, viewer))
    tensors = [
        (t.label, viewer.tensor(i).copy()) for i, t in enumerate(model.tensors) if viewer.saw(i)
    ]
    if target:
        publish_one(target, partial(nnkit.write, tensors))
    return tensors
