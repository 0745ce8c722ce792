import json
from pathlib import Path

import pytest

import calispan

JOB = """data = "calib.h5"
model = "cnn.tflite"

[record]
output = ["a.zarr", "a.bin"]
Chunk_Size = 9
limit = 10
exclude = [1, "3-4"]
overwrite = true

[ranges]
method = "percentile"
"""


@pytest.mark.parametrize("saved", [JOB, "\ufeff\n\n" + JOB.replace("\n", "\r\n")])
def test_it_gives_the_flags_and_the_command_line_wins(saved, cnn, calib, cli):
    Path("job.toml").write_bytes(saved.encode())
    cli("record", "--config", "job.toml")
    assert calispan.read_runs("a.zarr").samples.tolist() == [0, 2, 5, 6, 7, 8, 9]
    done = cli("record", "--limit", 6, "--config", "job.toml", "--append", "--force", "--json")
    assert json.loads(done.out)["runs"] == 3 and len(calispan.read_runs("a.bin")) == 10


def test_a_table_of_corrections(cnn, calib, cli):
    calispan.record(calib, cnn, "r.zarr")
    Path("job.toml").write_text('runs = "r.zarr"\noutput = "r.json"\n[set]\nop_0 = [-1, 2.5]\n')
    cli("ranges", "--config", "job.toml")
    assert calispan.read_ranges("r.json")["op_0"] == (-1, 2.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"worker = 2", "has no key 'worker'. Did you mean 'workers'?"),
        (b"[recrod]\nlimit = 2", "no command [recrod]. Did you mean 'record'?"),
        (b"limit = 0", "'limit': 0 is not in the range"),
        (b"limit = 2.5", "'limit': '2.5' is not a valid integer"),
        (b"append = 'no'", "must be true or false"),
        (b"model = m.tflite", "not TOML: Invalid value (at line 1"),
        ("limit = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(content, message, cli):
    Path("job.toml").write_bytes(content)
    assert message in cli("record", "--config", "job.toml", status=1).err
