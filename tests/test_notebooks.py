import re

import nbformat
import pytest
from huggingface_hub import hf_hub_download
from nbclient import NotebookClient

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
DOWNLOAD = r'hf_hub_download\("([^"]+)", "([^"]+)"\)'


@pytest.mark.timeout(300)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_as_it_is(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear outputs to commit."
    for repository, file in re.findall(DOWNLOAD, "".join(cell.source for cell in notebook.cells)):
        try:
            hf_hub_download(repository, file)
        except Exception as error:  # Its kind depends on the HTTP library, and on what is cached.
            pytest.skip(
                f"{path.name} did not run, since {repository} cannot be downloaded: {error}"
            )
    NotebookClient(notebook).execute()
    assert any(cell.get("outputs") for cell in notebook.cells)
