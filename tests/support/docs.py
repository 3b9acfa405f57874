"""Runs a page's examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S))


def run_python_of(page, node):
    """All its blocks, in order, in one process that finds the node as a reader's would."""
    assert (code := python_of(page))
    env = os.environ | {"KVMESH_SOCKET": str(node.socket)}
    ended = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
