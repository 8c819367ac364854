"""The examples' text: prose and code that come with Python, as JSONL files."""

import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

CREDIT = "Python's language reference and standard library, (c) Python Software Foundation, PSF License"
SHARDS = 4


def reference() -> list[str]:
    """The sections of the language reference that `help()` shows."""
    return [topics[name] for name in sorted(topics)]


def code() -> list[str]:
    """The standard library's top-level modules, cut where two lines are blank."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [part for module in modules for part in module.read_text("utf-8").split("\n\n\n") if part.strip()]


def write(folder: Path) -> None:
    """Write `reference-*.jsonl` and `code-*.jsonl`. A row has one document in `text`."""
    for name, texts in {"reference": reference(), "code": code()}.items():
        for shard in range(SHARDS):
            rows = (json.dumps({"text": text}) + "\n" for text in texts[shard::SHARDS])
            (folder / f"{name}-{shard}.jsonl").write_text("".join(rows))
