"""What every Writer must do."""

from pathlib import Path

import numpy as np

import calispan
from calispan.tasks.backends import (
    derived,
    exported,
    open_session,
    prepare,
    read_graph,
    runtime_for,
    with_content,
    writer_for,
)
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.graph.edits import Edits, LayerEdit
from calispan.tasks.graph.layers import tunable_layers
from calispan.tasks.targets import choose_target
from calispan.tasks.targets.recipe import Decision, Recipe
from tests.helpers import random_samples


def test_a_model_is_prepared_quantized_and_run_without_its_file(network):
    samples = random_samples(9, network.model.inputs[0].shape)
    ranges = calispan.estimate_ranges(calispan.record(samples, network.model))
    network.model.path.unlink()
    target, writer = choose_target(network.model), writer_for(network.model.format)
    prepared = prepare(network, target.scheme)
    graph, integer = read_graph(prepared), Decision(target.scheme)
    operators = {op.name: integer for op in graph.operators}
    io = dict.fromkeys(graph.inputs + graph.outputs if target.integer_io else (), integer)
    recipe = Recipe("minmax", target, {name: ranges[name] for name in ranges}, operators, io)
    content, outcome = writer.quantize(prepared, Edits(), recipe)
    assert outcome.integer == dict.fromkeys(operators, target.scheme.name)
    quantized, runtime = derived(network.model, content), runtime_for(network.model.format)
    assert "already quantized" in quantized.model.refusal
    outputs = []
    for loaded in (network, prepared, runtime.float_view(quantized, [0], ()).loaded):
        session = open_session(loaded, Probes())
        session.run([samples[0]])
        outputs += session.outputs()
    np.testing.assert_array_equal(outputs[1], outputs[0])
    np.testing.assert_allclose(outputs[2], outputs[0], atol=0.05 * abs(outputs[0]).max())


def outputs_of(files):
    session = open_session(files, Probes())
    session.run(random_samples(1, files.model.inputs[0].shape))
    return session.outputs()[0]


def test_preparing_twice_changes_no_operator(network):
    scheme = choose_target(network.model).scheme
    once = prepare(network, scheme)
    assert prepare(once, scheme).model.tensors == once.model.tensors


def test_an_edit_reaches_the_weights_and_the_bias_of_its_own_layer(network):
    prepared = prepare(network, choose_target(network.model).scheme)
    before = read_graph(prepared)
    first, *others = tunable_layers(before).values()
    edits = Edits(layers={first.name: LayerEdit(np.negative, first.bias + 1)})
    after = read_graph(
        derived(prepared.model, writer_for(network.model.format).edit(prepared, edits))
    )
    changed, *same = tunable_layers(after).values()
    np.testing.assert_array_equal(changed.matrix(after), -first.matrix(before))
    np.testing.assert_allclose(changed.bias, first.bias + 1, rtol=1e-6)
    for old, new in zip(others, same, strict=True):
        np.testing.assert_array_equal(new.matrix(after), old.matrix(before))


def test_an_exported_model_gives_the_same_from_its_own_file(network):
    path = Path(f"copy.{network.model.format}")
    for file, pieces in exported(network, network.model, path).items():
        file.write_bytes(b"".join(pieces))
    copy = with_content(calispan.load_model(path))
    np.testing.assert_array_equal(outputs_of(copy), outputs_of(network))
