from dataclasses import replace

import numpy as np
import pytest

import calispan
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.local import Local
from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.graph.layers import tunable_layers
from calispan.tasks.statistics.gram import WIDEST_BLOCK, Gram
from tests.deployed import infer
from tests.helpers import random_samples
from tests.networks import ConvNet, Net

pytestmark = pytest.mark.parametrize("suffix", [".tflite", ".onnx"])


def gram_of(model, samples, scheduler="sync", chunk_size=None):
    planned = replace(calispan.plan(samples, model, chunk_size=chunk_size), optional=("gram",))
    return execute(planned.job, Local(scheduler, 2)).statistics["gram"]


def moments_of(model, samples):
    graph = read_graph(with_content(calispan.load_model(model)))
    layer = tunable_layers(graph)["y"]
    return gram_of(model, samples).of(0, layer.patches), layer.matrix(graph), layer.bias


def as_bytes(gram):
    return {name: values.tobytes() for name, values in gram.state().items()}


def test_a_products_input_against_numpy(suffix):
    net, samples = Net(suffix), random_samples(300, (1, 16)) + np.float32(3)
    samples[7, 0, 2] = np.inf
    moments, *_ = moments_of(net.save(net.dense("x", "y")), samples)
    finite = np.delete(samples, 7, axis=0)[:, 0].astype(float)
    np.testing.assert_allclose(moments.means[0, 0], finite.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(moments.covariances(0)[0], np.cov(finite.T, bias=True), atol=1e-4)


@pytest.mark.parametrize("depthwise", [False, True])
def test_a_convolutions_patches_give_the_moments_of_its_output(suffix, depthwise):
    net = ConvNet(suffix)
    model = net.save(net.conv("x", "y", depthwise=depthwise))
    samples = net.laid_out(random_samples(9, (1, 6, 6, 4)).cumsum(axis=2) + np.float32(1))
    moments, matrix, bias = moments_of(model, samples)
    outputs = np.moveaxis(infer(model, samples), 2 if suffix == ".onnx" else -1, 0).reshape(4, -1)
    rows = matrix.reshape(len(moments.means), -1, moments.means.shape[2])
    means = np.einsum("goi,gi->go", rows, moments.means[:, 0]).ravel() + bias
    variances = np.einsum("goi,gij,goj->go", rows, moments.covariances(0), rows).ravel()
    np.testing.assert_allclose([means, variances], [outputs.mean(1), outputs.var(1)], atol=1e-3)


def test_a_wide_layer_keeps_within_the_bound(suffix):
    width = 2 * WIDEST_BLOCK + 2
    net, samples = Net(suffix, width), random_samples(8, (1, width))
    moments, *_ = moments_of(net.save(net.dense("x", "y", 2)), samples)
    assert sum(x.products.nbytes + x.totals.nbytes for x in moments.sums.values()) < 4300 * width
    block = np.split(samples[:, 0], [704, 2 * 704], axis=1)[1].astype(float)
    np.testing.assert_allclose(moments.covariances(1)[0], np.cov(block.T, bias=True), atol=1e-3)


@pytest.mark.thorough
def test_it_is_the_same_on_any_schedule_and_when_stored(suffix):
    net, random = ConvNet(suffix), np.random.default_rng(0)
    model = net.save(net.conv(net.conv("x", "a"), "y"))
    sizes = np.float32(10.0 ** random.integers(-6, 6, (24, 1, 1, 1, 1)))
    samples = net.laid_out(random_samples(24, (1, 6, 6, 4)) * sizes)
    whole = gram_of(model, samples, chunk_size=24)
    stored = {name: variable.values for name, variable in whole.variables(()).items()}
    for other in (
        gram_of(model, samples, "threads", 1),
        gram_of(model, samples, "processes", 5),
        gram_of(model, samples[::-1]),
        Gram.merged([gram_of(model, samples[9:]), gram_of(model, samples[:9])]),
        Gram.from_variables(stored),
    ):
        assert as_bytes(other) == as_bytes(whole)
