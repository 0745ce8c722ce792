"""Run each page's examples after the quick start, as a reader would."""

import re
import shlex
import shutil
from collections import Counter

import pytest

import calispan
from tests.manual.pages import PAGES, README, examples, shell

SAMPLES = 80
WARNING = "^warning: (?!On this processor)"


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    """Fewer samples keep it quick."""
    folder = tmp_path_factory.mktemp("demo")
    calispan.demo(folder)
    fewer = calispan.open_dataset(folder / "calib.h5", limit=SAMPLES)
    calispan.write_dataset(fewer, None, folder / "fewer.h5")
    (folder / "fewer.h5").replace(folder / "calib.h5")
    labels = (folder / "labels.txt").read_text().splitlines(keepends=True)
    (folder / "labels.txt").write_text("".join(labels[:SAMPLES]))
    return folder


@pytest.mark.filterwarnings("ignore:On this processor")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.thorough(but="README|api|data|ranges|recording")
def test_the_examples_run(page, demo_folder, cli):
    if page != README:  # It makes its own demo.
        shutil.copytree(demo_folder, ".", dirs_exist_ok=True)
    for language, code in examples(page):
        if language == "python":
            exec(code, {})
        elif all(line.startswith("calispan ") for line in code.splitlines()):
            for line in code.splitlines():  # In this process, which spares each its imports.
                assert not re.search(WARNING, cli(*shlex.split(line)[1:]).err, re.M)
        else:
            done = shell(code)
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            assert not re.search(WARNING, done.stderr, re.M)


def test_no_page_names_a_file_of_another_so_all_run_in_one_folder(demo_folder):
    pattern = r"[\w-]+\.(?:zarr|h5|bin|ommd|tflite|onnx|json|html|png|toml)\b"
    named = (set(re.findall(pattern, " ".join(x for _, x in examples(page)))) for page in PAGES)
    shared = {name for name, pages in Counter(x for own in named for x in own).items() if pages > 1}
    assert shared <= {path.name for path in demo_folder.iterdir()}
