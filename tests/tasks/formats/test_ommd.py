import struct
import tracemalloc
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import calispan
from tests.helpers import entries, make_runs, refused


def ommd(*runs, count=None):
    """Each run is a list of (operator, min, max)."""
    content = struct.pack("<III", 0x4F4D4D44, 1, len(runs) if count is None else count)
    for run in runs:
        content += struct.pack("<II", len(run), 0)
        content += b"".join(struct.pack("<IIIff", 0, 0, *entry) for entry in run)
    return content


def read(content):
    Path("x.bin").write_bytes(content)
    return calispan.read_runs("x.bin")


def test_entries_come_in_any_order_and_the_first_wins():
    runs = read(ommd([(1, 3, 4), (0, 1, 2), (1, 9, 9)], [(0, 5, 6)], []))
    assert entries(runs) == [{"op_0": (1, 2), "op_1": (3, 4)}, {"op_0": (5, 6)}, {}]


def test_a_writer_that_died_mid_run(cli):
    with refused("counts 5 runs, but it is cut off after 4 whole runs"):
        read(ommd(*[[(0, 1, 2)]] * 5)[:-14])
    assert "Recovered 4 runs" in cli("merge", "x.bin", "--recover", "-o", "y.bin").err
    assert Path("y.bin").read_bytes() == ommd(*[[(0, 1, 2)]] * 4)


def test_stray_bytes_and_other_versions():
    with refused("stray bytes after 1 whole run"):
        read(ommd([(0, 1, 2)]) + b"x")
    with refused("version 2"):
        read(b"DMMO" + struct.pack("<II", 2, 0))


def test_a_lying_header_allocates_nothing():
    content = ommd([(0, 1, 2), (1, 1, 2)], count=4_000_000_000)
    assert len(content) == 60
    read(ommd([]))
    tracemalloc.start()
    with refused("4,000,000,000 runs"):
        read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_runs_that_share_no_keys_are_refused():
    with refused("share almost none"):
        read(ommd(*[[(k, 0, 1)] for k in range(5000)]))


def test_appending_keeps_the_earlier_bytes():
    earlier = ommd([(1, 3, 4), (0, 1, 2)])
    Path("x.bin").write_bytes(earlier)
    calispan.merge(make_runs([[np.nan, 5, 6]], [[np.nan, 7, 8]]), "x.bin", append=True)
    assert Path("x.bin").read_bytes() == ommd([(1, 3, 4), (0, 1, 2)], [(0, 5, 7), (1, 6, 8)])


@settings(max_examples=400)
@given(st.data())
def test_mutated_bytes_are_read_or_refused(data):
    content = bytearray(ommd(*[[(0, 1, 2), (1, 3, 4)]] * 3))
    places = st.integers(0, len(content) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=4)):
        content[place] = byte
    content = content[: data.draw(st.none() | places)]
    try:
        runs = read(content)
    except calispan.CalispanError as error:
        assert str(error).startswith("x.bin: ")
    else:
        assert len(runs) == struct.unpack_from("<I", content, 8)[0]
        calispan.merge(runs, "again.bin", overwrite=True)
        assert entries(calispan.read_runs("again.bin")) == entries(runs)
