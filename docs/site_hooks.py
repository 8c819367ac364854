"""Gives the docs site a page for each file outside docs/ that the manual links to."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")


def on_files(files, config):
    for name in {
        name for page in ROOT.glob("docs/*.md") for name in OUTSIDE.findall(page.read_text("utf-8"))
    }:
        text = (ROOT / name).read_text("utf-8")
        if name.endswith(".md"):
            content = re.sub(r"\[([^]]*)\]\((?!http)[^)]*\)", r"\1", text)
        else:
            content = f"# {name}\n\n```python\n{text}```\n"
        files.append(
            File.generated(config, f"{name}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown, **context):
    return OUTSIDE.sub(r"](\1.md)", markdown)
