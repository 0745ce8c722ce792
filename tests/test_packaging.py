import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import calispan
from tests.helpers import ROOT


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


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    for name in calispan.__all__:
        assert getattr(calispan, name).__doc__
        assert f"`{name}" in manual
