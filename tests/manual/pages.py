"""The manual's pages, and the code on them."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.helpers import ROOT

README, GUIDES = ROOT / "README.md", sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    """Fenced blocks run in the demo's folder."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def sketches(page):
    """Indented blocks need files of the reader's own."""
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return list(map(textwrap.dedent, re.findall(r"(?<=\n\n)(?: {4}.*\n|\n(?= {4}))+", text)))


def commands(page):
    """The arguments of each calispan command among the sketches."""
    text = "".join(sketches(page)).replace("\\\n", "")
    return list(map(shlex.split, re.findall(r"^calispan (.*)", text, re.M)))


def shell(code, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {**os.environ, "PATH": path, **variables}
    return subprocess.run(["bash", "-euc", code], capture_output=True, text=True, env=settings)
