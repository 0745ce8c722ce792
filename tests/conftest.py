import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from calispan.pipeline.cli import main
from tests import models
from tests.helpers import random_samples, write_dataset

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cnn(tmp_path):
    return models.small_cnn(tmp_path / "cnn.tflite")


@pytest.fixture
def calib(tmp_path):
    """37 samples for `cnn`."""
    return write_dataset(tmp_path / "calib.h5", random_samples(37, (1, 8, 8, 3)))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process. A traceback would fail the test."""

    def run(*arguments, program=main, status=0):
        monkeypatch.setattr(sys, "argv", ["calispan", *map(str, arguments)])
        capsys.readouterr()
        try:
            program()
            code = 0
        except SystemExit as stop:
            code = stop.code
        outcome = Outcome(code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run
