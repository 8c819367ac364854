"""Every `python` block of the README and the docs runs. A block marked `py` is a fragment, and does not."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)\s]*\)")
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)


def script(page):
    """The page's blocks in order, each on its own line numbers, so that a traceback points into the page."""
    code = ""
    for block in BLOCK.finditer(page):
        code += "\n" * (page.count("\n", 0, block.start(1)) - code.count("\n")) + textwrap.dedent(block[1])
    return code


def execute(page, folder):
    """Run a page in a process and an empty folder of its own."""
    path, empty = folder / "page.py", folder / "empty"
    path.write_text(script(page), encoding="utf-8")
    empty.mkdir()
    return subprocess.run([sys.executable, path], cwd=empty, capture_output=True, text=True)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_code_runs(path, tmp_path):
    done = execute(path.read_text(encoding="utf-8"), tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_links_lead_to_files(path):
    targets = LINK.findall(CODE.sub("", path.read_text(encoding="utf-8")))
    assert [target for target in targets if not (path.parent / target).exists()] == []
