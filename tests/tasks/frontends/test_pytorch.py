"""PyTorch modules and programs. PyTorch is imported late, since that takes seconds."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import calispan
from tests import models
from tests.deployed import infer, sqnr
from tests.helpers import entries, random_samples, refused


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module(torch, forward, **parts):
    made = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def test_a_module_with_a_loader_runs_at_other_sizes_and_is_left_as_it_was(torch):
    def forward(self, tokens, scale=1):
        self.calls += 1
        return {"scores": self.head(self.body(self.table(tokens).mT).mean(2)) * scale}

    nn = torch.nn
    body = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout())
    net = module(
        torch, forward, table=nn.Embedding(20, 8), body=body, head=nn.Linear(8, 3), calls=0
    )
    items = [(torch.randint(20, (5 + i // 8,)), i % 3) for i in range(44)]
    before = {name: x.clone() for name, x in net.state_dict().items()}
    loader = torch.utils.data.DataLoader(items, batch_size=8)
    result = calispan.quantize(loader, net, "q.onnx", save_float="f.onnx", labels=1)
    assert net.training and not net.calls and all(x.requires_grad for x in net.parameters())
    assert all(torch.equal(x, before[name]) for name, x in net.state_dict().items())
    assert len(result.scored_samples) == 11 and result.scores.metric.name == "accuracy"
    unseen = torch.randint(20, (5, 14))
    wanted = net.eval()(unseen)["scores"].detach().numpy()
    for file, least in (("f.onnx", 80), ("q.onnx", 25)):
        (found,) = onnxruntime.InferenceSession(file).run(["scores"], {"tokens": unseen.numpy()})
        assert sqnr(wanted, found) > least
        assert os.fsencode(__file__) not in Path(file).read_bytes()


def test_a_dataset_gets_a_batch_axis_and_the_same_export_each_time(torch):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    data = torch.utils.data.TensorDataset(images := torch.randn(6, 1, 4, 4), torch.arange(6))
    first, second = (calispan.record(x, net) for x in (data, images))
    assert first.model_digest == second.model_digest
    assert first.tensors[0].name == "input" and len(first) == 6
    np.testing.assert_allclose(first.maxima[:, -1], net(images).detach().amax(1), 1e-4)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "Net: cannot be exported .*no branch on"),
        (lambda self, x: x * (2 if x.shape[1] > 4 else 3), "does not do what PyTorch does"),
        (lambda self, x: x @ x.new_ones(9, 9), r"fails on the first sample, of float32 \(1, 3\)"),
        (lambda self, x, y: x + y, "takes x, y, but the samples hold 0"),
    ],
)
def test_a_module_that_does_not_export_truly_is_refused(torch, forward, message):
    with refused(message):
        calispan.record([torch.randn(1, x) for x in (3, 6, 4, 7)], module(torch, forward))


@pytest.mark.thorough
def test_a_circle_goes_through_tico(torch):
    net, samples = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()), torch.randn(40, 8)
    calispan.quantize(samples, net, "q.circle", method="minmax", save_float="f.circle")
    assert Path("q.circle").read_bytes()[4:8] == b"CIR0"
    assert calispan.compare(samples, "f.circle", "q.circle").scores.sqnr_db > 30


@pytest.fixture
def program(torch):
    net = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()).eval()
    torch.export.save(torch.export.export(net, (torch.zeros(1, 8),)), "m.pt2")
    return net


def test_a_pt2_file_gets_a_free_batch_axis_and_is_exported_once(torch, program, cli):
    np.save("x.npy", samples := random_samples(40, (8,)))
    assert "Exporting" in cli("quantize", "x.npy", "--model", "m.pt2", "-o", "q.onnx").err
    said = cli("compare", "x.npy", "--model", "m.pt2", "--quantized", "q.onnx").err
    wanted = program(torch.tensor(samples)).detach().numpy()
    assert "Exporting" not in said and sqnr(wanted, infer("q.onnx", [samples])[0]) > 25


def test_a_programs_own_free_axes_stay_free(torch):
    free = ({0: torch.export.Dim("rows"), 1: torch.export.Dim("steps", max=50)},)
    exported = torch.export.export(
        torch.nn.Linear(8, 4), (torch.zeros(2, 3, 8),), dynamic_shapes=free
    )
    torch.export.save(exported, "m.pt2")
    assert calispan.load_model("m.pt2").inputs[0].shape == (None, None, 8)


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("place", ["inputs", "weights", "object", "shape"])
def test_loading_a_pt2_file_runs_no_code(torch, program, place):
    with zipfile.ZipFile("m.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    torch.save(Touch(), saved := io.BytesIO())
    if place == "inputs":
        members["m/data/sample_inputs/model.pt"] = saved.getvalue()
    elif place == "weights":
        config = "m/data/weights/model_weights_config.json"
        members[config] = members[config].replace(b'"use_pickle": false', b'"use_pickle": true')
        members["m/data/weights/weight_0"] = saved.getvalue()
    elif place == "object":
        members["m/data/constants/opaque_obj_0"] = pickle.dumps(Touch())
    else:
        code = json.dumps({"as_expr": {"expr_str": "open('ran', 'w')", "hint": None}}).encode()
        members["m/models/model.json"] = members["m/models/model.json"].replace(
            b'{"as_int": 8}', code
        )
    with zipfile.ZipFile("bad.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with refused("bad.pt2: holds .* which could run as the file is loaded"):
        calispan.load_model("bad.pt2")
    assert not Path("ran").exists()


def test_a_model_proto_is_a_model():
    path = models.onnx_model(Path("m.onnx"), [("Neg", ["x"], "y")], {"x": (1, 4)})
    samples = random_samples(3, (1, 4))
    assert entries(calispan.record(samples, onnx.load(path))) == entries(
        calispan.record(samples, path)
    )


@pytest.mark.parametrize(
    ("name", "message"), [("m.pth", "no graph"), ("m.pt2", "not a .pt2 archive")]
)
def test_other_files_of_pytorchs_are_named(name, message):
    Path(name).write_bytes(b"weights")
    with refused(message):
        calispan.load_model(name)


@pytest.mark.parametrize(
    ("forward", "item", "wanted"),
    [
        (
            lambda self, ids=None, mask=None, labels=None: 0,
            {"0": 2, "1": 2, "2": 1},
            ["ids", "mask"],
        ),
        (lambda self, ids=None, mask=None, labels=None: 0, {"0": 2, "1": 2}, ["ids", "mask"]),
        (lambda self, x, mask=None: 0, {"0": 2, "1": 1}, ["x"]),
        (lambda self, x, targets=None: 0, {"0": 2, "1": 2}, ["x"]),
        (lambda self, x, scale=1: 0, {"0": 2, "1": 1, "2": 1}, ["x"]),
        (lambda self, x: 0, {"image": 2, "label": 1}, ["image"]),
        (lambda self, a, b=None, labels=None: 0, {"b": 2, "labels": 1, "a": 2}, ["a", "b"]),
    ],
)
def test_which_members_of_an_item_are_inputs(torch, forward, item, wanted):
    from calispan.tasks.frontends.modules import _inputs

    arrays = {name: np.zeros((3,) * rank) for name, rank in item.items()}
    assert _inputs(module(torch, forward), arrays, "it")[1] == wanted


@pytest.mark.parametrize("layer", ["Dropout", "BatchNorm1d"])
def test_a_program_in_training_mode_is_refused(torch, layer):
    net = getattr(torch.nn, layer)(0.5 if layer == "Dropout" else 4)
    with refused("training mode"):
        calispan.load_model(torch.export.export(net, (torch.randn(2, 4),)))
