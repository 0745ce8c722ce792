"""Storage that fails, stalls or allows little. No stored run may be lost, and no job may hang."""

import errno
import io
import os
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import s3fs

import calispan
from calispan.pipeline.publishing import publication
from calispan.tasks.storage import lease
from calispan.tasks.storage.paths import files_under, read_range
from tests.helpers import random_samples, refused, snapshot
from tests.memory_bucket import MemoryBucket, answer_with

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")
FIRST, SECOND, OTHER = np.split(random_samples(9, (2,)), 3)
# With EVERY_FAULT=1, no call is passed over. That takes some minutes.
EVERY = bool(os.environ.get("EVERY_FAULT"))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(publication, "_SECONDS_TO_FINISH", 0)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)


@contextmanager
def requests(before=lambda *_: None, after=lambda *_: None):
    """Each function is given the name and the key of every request to the bucket."""
    original = s3fs.S3FileSystem._call_s3

    async def watched(self, method, *arguments, **keywords):
        about = method, keywords.get("Key", keywords.get("Prefix", ""))
        before(*about)
        answer = await original(self, method, *arguments, **keywords)
        after(*about)
        return answer

    with pytest.MonkeyPatch.context() as patch:
        answer_with(watched, patch)
        yield


class Fault:
    """Fails the call with that number, counted from 1."""

    def __init__(self, number=0):
        self.number, self.calls, self._lock = number, 0, threading.Lock()

    def __call__(self, *_):
        with self._lock:
            self.calls += 1
            if self.calls == self.number:
                raise OSError(errno.EIO, "Injected fault")


@contextmanager
def disk_calls(fault):
    def watching(original):
        def call(path, *arguments, **keywords):
            if isinstance(path, int) or "/out-" in str(path):
                fault()
            return original(path, *arguments, **keywords)

        return call

    names = ("stat", "lstat", "open", "replace", "unlink", "rmdir", "mkdir", "scandir", "listdir")
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(io, "open"), *((os, name) for name in names)]:
            patch.setattr(owner, name, watching(getattr(owner, name)))
        patch.setattr(os, "fsync", lambda _: fault())
        yield


def lows(path):
    return calispan.read_runs(path).minima[:, 0].tolist()


def check_each_fault(place, name, injecting, tries):
    """After a failure, the same command must finish the append."""
    before, both = (x.min(axis=1).tolist() for x in (FIRST, np.vstack([FIRST, SECOND])))
    calispan.record(FIRST, None, name)

    def append(fault):
        output = place(fault.number) / name
        for key, content in (snapshot(name) or {"": Path(name).read_bytes()}).items():
            if isinstance(output, Path):
                (output / key).parent.mkdir(parents=True, exist_ok=True)
            (output / key).write_bytes(content)
        try:
            with injecting(fault):
                calispan.record(SECOND, None, output, append=True, workers=1)
        except calispan.CalispanError:
            assert lows(output) in (before, both), fault.number
            try:
                calispan.record(SECOND, None, output, append=True, workers=1)
            except calispan.CalispanError as error:
                assert "already holds the same samples" in str(error), fault.number
        assert lows(output) == both, fault.number

    append(counting := Fault())
    assert counting.calls > 10
    for number in range(1, counting.calls + 1, 1 if EVERY else -(-counting.calls // tries)):
        append(Fault(number))


@pytest.mark.timeout(7200 if EVERY else 60)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["r.zarr", "r.bin", "r.h5"])
@pytest.mark.thorough(but="bin|h5")
def test_each_request_of_an_append_fails_in_turn(bucket, name, when, monkeypatch):
    """A request that fails after it has arrived is one whose answer is lost."""

    def place(_):
        server = MemoryBucket()
        answer_with(lambda _, *x, **y: server(*x, **y), monkeypatch)
        return bucket / "out"

    check_each_fault(place, name, lambda fault: requests(**{when: fault}), 4)


@pytest.mark.timeout(7200 if EVERY else 60)
@pytest.mark.parametrize("name", ["r.zarr", "r.bin", "r.h5"])
def test_each_disk_call_of_an_append_fails_in_turn(tmp_path, name):
    check_each_fault(lambda x: tmp_path / f"out-{x}", name, disk_calls, 6)


def test_a_failed_look_up_is_not_taken_for_an_absent_output(quick_bucket):
    calispan.record(FIRST, None, "r.bin")

    def append(fault):
        (quick_bucket / "r.bin").write_bytes(Path("r.bin").read_bytes())
        with (
            requests(lambda *about: about == ("head_object", "r.bin") and fault()),
            suppress(calispan.CalispanError),
        ):
            calispan.record(SECOND + fault.number, None, quick_bucket / "r.bin", append=True)
        assert lows(quick_bucket / "r.bin")[:3] == FIRST.min(axis=1).tolist()

    append(counting := Fault())
    for number in range(1, counting.calls + 1):
        append(Fault(number))


@pytest.mark.timeout(15)
def test_a_bucket_that_refuses_deletes_is_named(bucket):
    def denying(method, _):
        if method.startswith("delete"):
            raise PermissionError("Access Denied")

    with requests(denying), refused("delete"):
        calispan.record(FIRST, None, bucket / "r.bin")


@pytest.mark.timeout(15)
def test_a_server_that_lists_nothing_is_named(bucket, monkeypatch):
    monkeypatch.setattr(lease, "files_under", lambda _: [])
    monkeypatch.setattr(lease, "_LONGEST_PAUSE_SECONDS", 0)
    with refused("does not list what was just written"):
        calispan.record(FIRST, None, bucket / "r.bin")


@pytest.mark.timeout(30)
@pytest.mark.parametrize("name", ["r[1].bin", "a*/r.bin"])
def test_a_key_may_look_like_a_wildcard(bucket, name):
    (bucket / "ab/r.bin").write_bytes(b"a neighbour")
    for samples in (FIRST, SECOND):
        calispan.record(samples, None, bucket / name, append=True)
    assert len(lows(bucket / name)) == 6
    assert (bucket / "ab/r.bin").read_bytes() == b"a neighbour"
    assert not [key for key in files_under(bucket) if "lease" in key]


def test_a_job_that_stalls_past_its_lease_publishes_nothing(bucket, monkeypatch):
    """Its last request hangs, and another job appends meanwhile."""
    output, stalled = bucket / "r.bin", []
    calispan.record(FIRST, None, output)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(lease.Lease, "_renew", lambda _: None)

    def stalling(original):
        def call(system, source, target, *arguments, **keywords):
            if target.endswith("/r.bin") and not stalled:
                stalled.append(time.sleep(lease.LEASE_SECONDS))
                calispan.record(OTHER, None, output, append=True)
            return original(source, target, *arguments, **keywords)

        return lambda *arguments, **keywords: call(None, *arguments, **keywords)

    for name in ("cp_file", "put_file"):
        monkeypatch.setattr(output.fs, name, stalling(getattr(output.fs, name)))
    with pytest.raises(calispan.CalispanError):
        calispan.record(SECOND, None, output, append=True)
    assert lows(output) == np.vstack([FIRST, OTHER]).min(axis=1).tolist()


def test_reading_one_object_needs_no_listing(bucket, cnn, calib):
    def denying(method, _):
        if method.startswith("list"):
            raise PermissionError("Access Denied")

    for path in (cnn, calib):
        (bucket / path.name).write_bytes(path.read_bytes())
    with requests(denying):
        assert len(calispan.record(bucket / calib.name, bucket / cnn.name)) == 37


def test_a_lock_lists_only_its_own_keys(bucket):
    listed = Counter()
    with requests(lambda method, key: listed.update([key] * method.startswith("list"))):
        calispan.record(FIRST, None, bucket / "busy/r.bin")
    assert listed and "busy/" not in listed


def test_a_range_past_the_end_is_empty(bucket):
    def as_s3_does(method, _):
        if method == "get_object":
            raise OSError(errno.EINVAL, "The requested range is not satisfiable")

    (bucket / "short").write_bytes(b"12345")
    with requests(as_s3_does):
        assert read_range(bucket / "short", 5, 3) == b""


def test_a_reader_notices_a_store_that_was_written_anew(quick_bucket):
    """The tensors' names are the same in both, and so is their ETag."""
    output = quick_bucket / "r.zarr"
    calispan.merge(calispan.record(FIRST), output)
    opened = calispan.read_runs(output)
    calispan.merge(calispan.record(SECOND), output, overwrite=True)
    with refused("changed"):
        opened.minima.sum()


def test_a_file_url_is_decoded(tmp_path):
    Path("my data").mkdir()
    np.save("my data/x.npy", FIRST)
    assert len(calispan.record((tmp_path / "my data/x.npy").as_uri())) == 3
