"""What every Reader must do."""

from dataclasses import replace

import pytest

import calispan
from calispan.tasks.backends import (
    read_graph,
    reader_for,
    with_content,
)
from calispan.tasks.graph import Kind


def test_the_graph_shows_the_operators_and_names_every_recorded_tensor(chain):
    model = calispan.load_model(chain(["NEG", "EXP"], (None, 4)))
    graph = read_graph(with_content(model))
    assert (graph.inputs, graph.outputs) == (("t0",), ("t2",))
    assert [(op.inputs, op.outputs) for op in graph.operators] == [
        (("t0",), ("t1",)),
        (("t1",), ("t2",)),
    ]
    assert list(map(graph.name_of, model.tensors)) == ["t0", "t1", "t2"]
    assert graph.type_of("t1") == ("float32", (None, 4))


def test_the_graph_finds_layers_and_their_weights(network):
    graph = read_graph(network)
    layers = [(op, layer) for op in graph.operators if (layer := graph.layer(op))]
    assert (layers[0][0].kind, layers[-1][0].kind) == (Kind.CONVOLUTION, Kind.PRODUCT)
    for operator, layer in layers:
        channels = graph.type_of(operator.outputs[0]).shape[layer.output_axis]
        assert channels in graph.constants[operator.inputs[layer.weights]].shape


def test_a_description_needs_only_the_bytes(network):
    network.model.path.unlink()
    found = reader_for(network.model.format).describe(network.model.path, network.content)
    assert replace(found, label=network.model.label) == network.model


def test_every_operator_reads_only_what_is_made_before_it(network):
    graph = read_graph(network)
    known = {"", *graph.sources, *graph.constants}
    for operator in graph.operators:
        assert known >= set(operator.inputs) and known.isdisjoint(operator.outputs)
        known.update(operator.outputs)
    assert known >= set(graph.outputs)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5])
def test_a_cut_off_file_is_refused_by_name(network, kept):
    path = network.model.path
    path.write_bytes(network.content[: int(len(network.content) * kept)])
    with pytest.raises(calispan.CalispanError, match=path.name):
        calispan.load_model(path)
