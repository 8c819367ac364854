"""The configs in the YAML at the top of a repository's README."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncdata.errors import FormatError, brief, require
from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset.layout import Root

CARD, _YAML_FILE = "README.md", ".huggingface.yaml"
_MOST_BYTES, _MOST_VALUES, _MOST_DEPTH = 16 << 20, 1_000_000, 100
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*+---[ \t]*+(?=[\r\n])")
_CLOSING = re.compile(rb"[\r\n]---[ \t]*+(?:[\r\n]|\Z)")
_HAS_CONFIGS = re.compile(rb"\bconfigs['\"]?[ \t]*:")
_NAMES = ("config_name", "split", "data_dir", "path")
_OWN_KEYS = ("config_name", "data_files", "data_dir", "default")


class Config(NamedTuple):
    folder: str = ""
    patterns: dict[str, list[str]] | None = None
    """Each split's globs, from the root. Without them, the names in `folder` tell."""
    options: dict[str, Any] = {}  # noqa: RUF012


async def read_configs(root: Root) -> dict[str, dict[str, Any]]:
    """Each config's entry, by its name."""
    readme, own_file = await gather(root.read(name, _MOST_BYTES) for name in (CARD, _YAML_FILE))
    for name, text in (_YAML_FILE, own_file), (CARD, readme and _front_matter(readme, root.shown + CARD)):
        if text and _HAS_CONFIGS.search(text):
            card = await root.threads.run(_load, text, root.shown + name)
            if isinstance(card, dict) and card.get("configs"):
                return _by_name(card["configs"], root.shown + name)
    return {}


def default_config(root: Root, entries: dict[str, dict[str, Any]]) -> str | None:
    defaults = [name for name, entry in entries.items() if name == "default" or entry.get("default")]
    if len(defaults) > 1:
        raise FormatError(f"{root.shown} has several default configs, {brief(defaults)}. Pass config=.")
    return defaults[0] if defaults else None


def config_of(root: Root, entry: dict[str, Any]) -> Config:
    place = f"The config {brief(entry['config_name'])} of {root.shown}"
    if not isinstance(folder := entry.get("data_dir") or "", str):
        raise FormatError(f"{place} has the data_dir {brief(folder)}, which is no path.")
    options = {str(key): value for key, value in entry.items() if key not in _OWN_KEYS}
    if entry.get("data_files") is None:
        return Config(root.inside(folder), None, options)
    patterns: dict[str, list[str]] = {}
    for split, given in _pairs(entry["data_files"]):
        globs = given if isinstance(given, list) else [given]
        if not isinstance(split, str) or split in patterns or {type(each) for each in globs} != {str}:
            raise FormatError(
                f"{place} has the data_files {brief(entry['data_files'])}. They must be a glob, a list of "
                "globs, or a list with a `split` and its `path` for each split, once."
            )
        patterns[split] = [root.inside(posixpath.join(folder, glob)) for glob in globs]
    return Config(root.inside(folder), patterns, options)


def _pairs(files: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(files, dict) and files:
        yield from files.items()
    elif isinstance(files, list) and files and all(isinstance(each, dict) for each in files):
        yield from ((each.get("split"), each.get("path")) for each in files)
    else:
        yield "train", files


def _front_matter(readme: bytes, place: str) -> bytes | None:
    if readme.startswith((b"\xff\xfe", b"\xfe\xff")):
        readme = readme.decode("utf-16", "replace").encode()
    if not (opening := _OPENING.match(readme)):
        return None
    if closing := _CLOSING.search(readme, opening.end()):
        return readme[opening.end() : closing.start()]
    if _HAS_CONFIGS.search(readme):
        raise FormatError(f"{place} begins with YAML that no line of `---` ends.")
    return None


def _load(text: bytes, place: str) -> Any:
    yaml = require("yaml", "hf", "Reading a data set's card")

    class Loader(yaml.CSafeLoader):  # type: ignore[name-defined,misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            for key, value in node.value:  # A config may be named 2020, or "no" for Norwegian.
                if key.value in _NAMES and value.id == "scalar" and not value.tag.endswith(":null"):
                    value.tag = "tag:yaml.org,2002:str"
            return super().construct_mapping(node, deep)

    try:
        _check_size(yaml, text, place)
        return yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        if isinstance(error, FormatError):
            raise
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise FormatError(f"{place} has YAML that is not valid: {problem[:300]}") from None


def _check_size(yaml: Any, text: bytes, place: str) -> None:
    """An alias counts as all that it stands for."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count := count + 1))
            sizes[event.anchor] = _MOST_VALUES  # Within itself, it has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before + 1
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = size = 1 + len(event.value) // 64
            count += size
        if count > _MOST_VALUES or len(opened) > _MOST_DEPTH:
            raise FormatError(
                f"{place} has YAML beyond the limit of {_MOST_VALUES:,} values or {_MOST_DEPTH} levels."
            )


def _by_name(configs: Any, place: str) -> dict[str, dict[str, Any]]:
    if isinstance(configs, list) and all(isinstance(each, str) for each in configs):
        return {}  # Old cards only list the names of a script's configs.
    entries: dict[str, dict[str, Any]] = {}
    for entry in configs if isinstance(configs, list) else [None]:
        if not isinstance(entry, dict) or not isinstance(name := entry.get("config_name"), str):
            raise FormatError(f"The configs in {place} must be a list, each with a config_name.")
        if name in entries:
            raise FormatError(f"{place} has two configs named {brief(name)}.")
        entries[name] = entry
    return entries
