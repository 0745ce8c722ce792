import itertools

import numpy as np
import pytest

import calispan
from calispan.pipeline.measuring import plan as planning
from tests.control_flow import onnx_model
from tests.helpers import entries, random_samples, refused, warned

X, Y = random_samples(2, (7, 3))


@pytest.fixture
def model():
    return onnx_model(
        "m.onnx", "main (float[1, 3] x, float[1, 3] y) => (float[1, 3] z) { z = Sub(x, y) }"
    )


class Indexed:
    def __init__(self, item):
        self.item, self.read = item, []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read.append(index)
        return self.item(index)


class Tensor:
    """As much of PyTorch's as is used."""

    dtype, ndim = "torch.float32", 2

    def __init__(self, values):
        self.numpy = lambda: values
        self.detach = self.cpu = lambda: self


def batches():
    return ([Tensor(X[i : i + 3]), Tensor(Y[i : i + 3]), ["a", "b"]] for i in range(0, 7, 3))


KINDS = {
    "tuples with a label": lambda: [(x, y, 4) for x, y in zip(X, Y, strict=True)],
    "inputs and a label": lambda: Indexed(lambda i: ((X[i], Y[i]), 4)),
    "rows of lists": lambda: Indexed(
        lambda i: {"y": Y[i].tolist(), "text": "a", "x": X[i].tolist(), "label": 1}
    ),
    "a generator": lambda: zip(X, Y, strict=True),
    "a loader": batches,
    "a list of batches": lambda: list(batches()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_runs_of_the_same_arrays(kind, model):
    wanted = entries(calispan.record((X, Y), model))
    assert entries(calispan.record(KINDS[kind](), model, chunk_size=2)) == wanted
    assert entries(calispan.record(calispan.open_dataset(KINDS[kind]()), model)) == wanted


def test_an_indexed_dataset_is_read_lazily_and_an_endless_one_up_to_its_limit(model):
    data = Indexed(int)
    dataset = calispan.open_dataset(data, model, transform=lambda i: (X[i], Y[i]), exclude=[2])
    assert set(data.read) == {0}
    assert (
        calispan.record(dataset, model).samples.tolist()
        == sorted(set(data.read))
        == [0, 1, 3, 4, 5, 6]
    )
    assert len(calispan.open_dataset(itertools.cycle(X), limit=20)) == 20


def test_worker_processes_read_it(model):
    for data in (KINDS["inputs and a label"](), batches()):
        runs = calispan.record(data, model, scheduler="processes", workers=1)
        np.testing.assert_array_equal(runs.maxima[:, 2], (X - Y).max(axis=1))


@pytest.mark.parametrize(("fingerprint", "recorded_again"), [(None, 7), ("v1", 3)])
def test_it_resumes_only_with_a_fingerprint(fingerprint, recorded_again, monkeypatch):
    original, chunks = planning.record_chunk, []

    def job():
        dataset = calispan.open_dataset(list(X), fingerprint=fingerprint)
        return calispan.record(dataset, None, "r.zarr", chunk_size=1, scheduler="sync")

    def stopping(*arguments):
        chunks.append(None)
        if len(chunks) == 5:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(planning, "record_chunk", stopping)
    with pytest.raises(KeyboardInterrupt):
        job()
    assert len(job()) == 7 and len(chunks) == 5 + recorded_again


def test_an_item_that_raises_is_named_or_skipped():
    data = Indexed(lambda i: X[i] * (1 / (i % 4)))
    with refused("reading sample 0 raised ZeroDivisionError.*skip_bad=N"):
        calispan.record(data)
    with refused("Samples 0, 4 cannot be read, more than the 1"):
        calispan.record(calispan.open_dataset(data, skip_bad=1))
    with warned("skipping 2 bad samples: 0, 4"):
        assert len(calispan.record(calispan.open_dataset(data, skip_bad=2))) == 5
