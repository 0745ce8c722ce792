"""Run each page's examples, in order, as a reader would."""

import dataclasses
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calispan
from tests.helpers import ROOT

SAMPLES = 80
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WARNING = "^warning: (?!On this processor)"


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    """The demo's files, and its first images as `photos/`. Fewer samples keep it quick."""
    folder = tmp_path_factory.mktemp("demo")
    calispan.demo(folder)
    (folder / "photos").mkdir()
    for number, image in enumerate(calispan.lazy_array(folder / "calib.h5")[:60].compute()):
        pixels = np.round(image.squeeze() * 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"photos/{number}.png")
    fewer = calispan.open_dataset(folder / "calib.h5", limit=SAMPLES)
    calispan.write_dataset(fewer, None, folder / "fewer.h5")
    (folder / "fewer.h5").replace(folder / "calib.h5")
    labels = (folder / "labels.txt").read_text().splitlines(keepends=True)
    (folder / "labels.txt").write_text("".join(labels[:SAMPLES]))
    return folder


@pytest.mark.filterwarnings("ignore:On this processor")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.thorough(but="README|api|data|ranges|recording")
def test_the_examples_run(page, demo_folder, cli, monkeypatch):
    if page.name != "README.md":  # It makes its own demo.
        shutil.copytree(demo_folder, ".", dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for language, code in examples(page):
        if language == "python":
            exec(code, {})
        elif all(line.startswith("calispan ") for line in code.splitlines()):
            for line in code.splitlines():  # In this process, which spares each its imports.
                assert not re.search(WARNING, cli(*shlex.split(line)[1:]).err, re.M)
        else:
            done = subprocess.run(["bash", "-euc", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            assert not re.search(WARNING, done.stderr, re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


API = (ROOT / "docs/api.md").read_text()


@pytest.mark.parametrize(
    ("name", "listed"),
    re.findall(r"(?m)(?:^\| |`, )`(\w+)\(([^)]*(?:\(\))?[^)]*)\)`", API.split("| Value |")[0]),
)
def test_the_api_page_lists_arguments_that_exist(name, listed):
    real = inspect.signature(getattr(calispan, name)).parameters
    positional, _, keywords = listed.partition("*,")
    names = [re.findall(r"(?:^|, )\W*(\w+)", part) for part in (positional, keywords)]
    assert list(real)[: len(names[0])] == names[0] and set(names[1]) <= set(real)


@pytest.mark.parametrize(("name", "listed"), re.findall(r"(?m)^\| `([A-Z]\w+)` \| (.*)", API))
def test_the_api_page_lists_members_that_exist(name, listed):
    value = getattr(calispan, name)
    members = set(re.findall(r"`(\w+)[`(]", re.sub(r" \([^)]*\)", "", listed))) - {
        "len",
        "in",
        "Quantization",
    }
    assert members <= {*dir(value), *(field.name for field in dataclasses.fields(value))}
