"""Scripts that need PyTorch or transformers, which are too large to install beside calispan.

Each script lists its own packages at its top, and uv gives it an environment with those alone.
"""

import subprocess
import sys
from pathlib import Path


def run_isolated(script, *arguments):
    command = [sys.executable, "-m", "uv", "run", "--python", sys.executable, "--script"]
    subprocess.run([*command, Path(__file__).with_name(script), *map(str, arguments)], check=True)
