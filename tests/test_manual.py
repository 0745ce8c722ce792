"""Run each page's examples, in order, as a reader would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calispan
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNERS = {"sh": ["bash", "-euc"], "python": [sys.executable, "-c"]}


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    """The demo's files, and its first images as `photos/`."""
    folder = tmp_path_factory.mktemp("demo")
    calispan.demo(folder)
    (folder / "photos").mkdir()
    for number, image in enumerate(calispan.lazy_array(folder / "calib.h5")[:60].compute()):
        pixels = np.round(image.squeeze() * 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"photos/{number}.png")
    return folder


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, demo_folder, monkeypatch):
    given = "photos" if page.name == "README.md" else "."  # The README makes its own demo.
    shutil.copytree(demo_folder / given, given, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for language, code in examples(page):
        done = subprocess.run([*RUNNERS[language], code], capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"
        assert not re.search("(^warning|CalispanWarning): (?!On this processor)", done.stderr, re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
