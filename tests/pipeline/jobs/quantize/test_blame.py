"""The report blames the layers that really cost accuracy, and times the operators."""

import html
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import calispan
from calispan.pipeline.report.model_findings import findings
from tests.deployed import infer, sqnr
from tests.helpers import commands_in, random_samples


@pytest.fixture
def deep(net):
    """Of six layers, the third adds an offset that the fourth undoes. ReLUs cut off much more."""
    far, x = np.eye(16)[0], "x"
    for i in range(6):
        x = net.dense(x, f"l{i}", gain=1.5, bias=90 * far * (i == 2) - 0.3)
        x = net.op("Add", [x, -90 * far], "back") if i == 2 else x
        x = net.op("Relu", [x], f"r{i}")
    return net.save(net.dense(x, "y"))


@pytest.mark.thorough(but="onnx")
def test_the_reports_command_gains_what_it_promises(deep, run, cli, samples):
    output, _ = run(deep, "--report", "q.html", "--no-repair")
    page, unseen = html.unescape(Path("q.html").read_text()), random_samples(200, (1, 16), seed=1)
    promised = float(re.search(r"the model gained ([\d.]+) dB", page)[1])
    words = shlex.split(next(x for x in commands_in("q.html") if "--keep-float" in x))[1:]
    assert "l2" in words and promised > 6
    cli(*words[:-2], "--no-repair", *words[-2:])
    for data, share in ((samples, 0.8), (unseen, 0.5)):
        before, after = (sqnr(infer(deep, data), infer(x, data)) for x in (output, words[-1]))
        assert after - before > share * promised


@pytest.mark.thorough
def test_operators_are_timed_and_every_note_has_a_command(deep, samples):
    np.save("x.npy", samples)
    output = deep.with_stem("q")
    made = calispan.quantize("x.npy", deep, output, method="minmax", report="q.html", min_sqnr=1)
    compared = calispan.compare("x.npy", deep, output, report="c.html")
    assert 1 <= len(made.blame) <= 3 and made.to_dict()["blame"] == made.blame
    for account in (made._account, compared._account):
        assert account.times and all(row["milliseconds"] >= 0 for row in account.times)
        assert any(row["name"].startswith(("l", "r", "y")) for row in account.times)
        vars(account)["speed"] = 0.5
        notes = [x for x in findings(account, Path()) if x.level != "fine"]
        assert {"depth", "cost"} <= {x.topic for x in notes}
        assert all(x.command.startswith("calispan quantize") for x in notes)
    assert "time-table" in Path("c.html").read_text()
