"""What the reference pages name exists."""

import dataclasses
import inspect
import re

import pytest

import calispan
from tests.helpers import ROOT
from tests.manual.pages import PAGES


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
