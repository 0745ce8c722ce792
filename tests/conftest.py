import re
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from calispan.pipeline.cli import main
from calispan.tasks.frontends import exports
from calispan.tasks.inference import crash_isolation
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.memory import collect_less_often
from tests import models
from tests.helpers import SECRET, missing, random_samples, write_dataset
from tests.memory_bucket import MemoryBucket, answer_with
from tests.networks import Net

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
collect_less_often()
crash_isolation._IDLE_SECONDS = 600  # All tests share one process for trying models.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave the thorough cases out.")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if not (config.getoption("quick") and (mark := item.get_closest_marker("thorough"))):
            return False
        return not (mark.kwargs and re.search(mark.kwargs["but"], item.callspec.id))

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exports, "user_cache_path", lambda _: tmp_path_factory.getbasetemp())


@pytest.fixture
def cnn(tmp_path):
    return models.small_cnn(tmp_path / "cnn.tflite")


@pytest.fixture
def calib(tmp_path):
    """37 samples for `cnn`."""
    return write_dataset(tmp_path / "calib.h5", random_samples(37, (1, 8, 8, 3)))


@pytest.fixture(params=[".tflite", ".onnx"])
def net(request):
    return Net(request.param)


@pytest.fixture
def samples():
    """For a `Net`."""
    return random_samples(200, (1, 16))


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


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A real S3 server on loopback."""
    if not shutil.which("rclone"):
        missing("No S3 server was started. Install rclone 1.65 or later to test object storage.")
    folder = tmp_path_factory.mktemp("s3")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    flags = ["--addr", "{}:{}".format(*address), "--auth-key", f"tester,{SECRET}", "--config", ""]
    with subprocess.Popen(["rclone", "serve", "s3", folder, "-q", *flags]) as server:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(address):
                break
            time.sleep(0.05)
        yield "http://{}:{}".format(*address)
        server.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket, as a UPath. This process and its children find it through the environment."""
    settings = {"ENDPOINT_URL": s3_server, "ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": SECRET}
    for name, value in {**settings, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    path = as_path(f"s3://test-{uuid.uuid4().hex}")
    path.fs.mkdir(path.path.rstrip("/"))
    return path


@pytest.fixture
def quick_bucket(bucket, monkeypatch):
    """The same, but its objects are in this process."""
    server = MemoryBucket()
    answer_with(lambda _, *x, **y: server(*x, **y), monkeypatch)
    return bucket
