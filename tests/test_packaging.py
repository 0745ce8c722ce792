import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import pytest

import calispan
from tests.helpers import ROOT


@pytest.mark.thorough
def test_the_wheel_holds_the_whole_tree_and_runs_the_demo(tmp_path):
    caches = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for folder in ("src", "pipeline", "tasks"):
        shutil.copytree(ROOT / folder, Path("tree", folder), symlinks=True, ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "tree")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "tree"]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}

    sources = {
        Path(folder, name).relative_to("tree/src").as_posix()
        for folder, _, names in os.walk("tree/src/calispan", followlinks=True)
        for name in names
    }
    assert shipped == sources
    assert sum(path.stat().st_size for path in Path("tree/pipeline/demo").iterdir()) < 10**6
    script = "import calispan; print(calispan.__file__, len(calispan.demo()))"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.decode().split() == [str(tmp_path / "site/calispan/__init__.py"), "400"]


def own_docstring(value):
    """`__doc__` will not do: a dataclass without a docstring is given its signature as one."""
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])


def test_a_generated_docstring_does_not_count():
    @dataclass
    class Bare:
        field: int

    assert Bare.__doc__ and not own_docstring(Bare)


MANUAL = (ROOT / "docs/api.md").read_text()
METHODS = [
    f"{owner}.{method}"
    for owner, members in re.findall(r"^\| `([A-Z]\w+)` \| (.*)", MANUAL, re.M)
    for method in re.findall(r"`(\w+)\(", members)
    if method != "len"
]


@pytest.mark.parametrize("name", [*calispan.__all__, *METHODS])
def test_every_public_name_and_parameter_is_documented(name):
    value = reduce(getattr, name.split("."), calispan)
    docstring, mention = own_docstring(value), f"`{name.split('.')[-1]}"
    assert docstring and mention in MANUAL
    if inspect.isfunction(value) or name == "Preprocessing":
        parameters = [x for x in inspect.signature(value).parameters if x != "self"]
        assert re.findall(r"^    (\w+): \S", docstring, re.M) == parameters
