"""Print a pin for each lower bound in pyproject.toml, as a constraints file."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
wanted = [project["dependencies"], *project["optional-dependencies"].values()]
for requirement in sorted({each for group in wanted for each in group}):
    if bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
