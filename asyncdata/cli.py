"""The `asyncdata` command. Each subcommand's function returns the exit status."""

import argparse
import json
import logging
import os
import pkgutil
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from asyncdata.errors import Error, FormatError, StateError, brief, printable, redact
from asyncdata.formats.base import Unreadable
from asyncdata.loader import Loader
from asyncdata.loader.loader import engine_of
from asyncdata.loader.state_format import KEY, MOST_TEXT, decode
from asyncdata.loader.stats import findings
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.shared_snapshots import SharedSnapshots
from asyncdata.pipeline.skip import Skip
from asyncdata.sources.dataset.source import dataset
from asyncdata.sources.files import check_access, files
from asyncdata.sources.read import Read, read
from asyncdata.sources.records import Records, catalog_of
from asyncdata.stages.batch import batch
from asyncdata.stages.map import map as map_stage
from asyncdata.stages.shuffle import shuffle
from asyncdata.storage import check_urls
from asyncdata.writing.manifest import save_manifest

_STATUSES = (
    "Exit status: 0 if all is well, 1 if `check` finds damage, 2 for any other error, 130 after Ctrl-C."
)


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        status: int = given.command(given, Output(given.json))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        kind = "" if isinstance(error, Error | OSError) else f"{type(error).__name__}: "
        text = redact(" ".join([f"{kind}{error}", *getattr(error, "__notes__", ())]))
        print(json.dumps({"error": text}) if given.json else f"asyncdata: {printable(text)}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="asyncdata", description="Look at training data.", epilog=_STATUSES)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Any, text: str, urls: str | None = "a path, URL, folder, glob or brace range") -> Any:
        one = choices.add_parser(command.__name__, help=text, description=text, epilog=_STATUSES)
        one.set_defaults(command=command)
        one.add_argument("--json", action="store_true", help="print a line of JSON for each result")
        if urls:
            one.add_argument("urls", nargs="+", metavar="URL", help=urls)
            one.add_argument(
                "--options", type=_options, metavar="JSON", help='storage options, such as {"anon": true}'
            )
        if urls and command is not ls:
            one.add_argument("--format", help="a name such as jsonl, where the extension does not tell")
            one.add_argument("--config", help="read URL as a published data set, with this config")
            one.add_argument("--split", help="read URL as a published data set, with this split")
        if urls and command not in (ls, index):
            one.add_argument("--dataset", action="store_true", help="read URL as a published data set")
        return one

    add(ls, "list the files")
    add(peek, "show the first records").add_argument("-n", "--count", type=int, default=3)
    checking = add(check, "read every record, list the damage, and try how well the files shuffle")
    checking.add_argument(
        "--ranks", type=_positive, action="append", metavar="N", help="try so many ranks (default: 1 and 512)"
    )
    checking.add_argument(
        "--buffer", type=_positive, default=1000, metavar="N", help="try this shuffle buffer (default: 1000)"
    )
    indexing = add(index, "make the indexes that Records needs, or save a manifest")
    indexing.add_argument(
        "--manifest", metavar="PATH", help="save the listing in this file or URL, and scan only with --index"
    )
    indexing.add_argument(
        "--index", metavar="FOLDER", help="a folder or URL for them (default: the user's cache folder)"
    )
    timing = add(bench, "measure a pipeline, stage by stage", "files to read, or module:pipeline")
    timing.add_argument("--seconds", type=float, default=10, help="stop after so long (default: 10)")
    timing.add_argument("--workers", type=int, default=0)
    add(state, "explain a saved state", None).add_argument("file", help="a JSON file of state_dict()")
    return parser


def _options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")  # Not quoted, as it may hold a secret.
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


class Output:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._reported = time.monotonic()

    def show(self, data: Any, text: str) -> None:
        """One result: a line of JSON, or lines for people."""
        print(_json(data) if self._as_json else "\n".join(map(printable, text.split("\n"))))

    def progress(self, text: str) -> None:
        if time.monotonic() - self._reported > (2 if sys.stderr.isatty() else 15):
            self._reported = time.monotonic()
            print(text, file=sys.stderr)


def _json(data: Any) -> str:
    """What JSON lacks, such as bytes and NaN, becomes text."""
    return json.dumps(json.loads(json.dumps(data, default=brief), parse_constant=str))


def ls(given: Namespace, output: Output) -> int:
    for file in files(given.urls, storage_options=given.options):
        url, size = redact(file.url), "?" if file.size is None else f"{file.size:,}"
        output.show({"url": url, "size": file.size}, f"{size:>15}  {printable(url)}")
    return 0


def peek(given: Namespace, output: Output) -> int:
    for record in _read(given).peek(given.count):
        if isinstance(record, dict):
            if "__url__" in record:
                record["__url__"] = redact(record["__url__"])
            text = "{" + ", ".join(f"{name!r}: {brief(value)}" for name, value in record.items()) + "}"
        else:
            text = brief(record)
        output.show(record, text)
    return 0


def check(given: Namespace, output: Output) -> int:
    problems = records = 0

    def report(error: Exception) -> None:
        nonlocal problems
        problems += 1
        output.show({"damage": str(error)}, printable(str(error)))

    logging.getLogger("asyncdata").addFilter(lambda record: "skipped" not in record.msg)
    try:
        for _ in _read(given, interleave=4, on_error=Skip(1, FormatError, report)):
            records += 1
            if not records % 256:
                output.progress(f"{records:,} records read, {problems:,} damaged places so far")
    except Unreadable as error:  # It cannot be skipped.
        report(FormatError(f"{error} The check stops here."))
    else:
        for ranks in given.ranks or (1, 512):
            _try_on(ranks, records, given, output)
    output.show(
        {"records": records, "damaged": problems}, f"{records:,} sound records, {problems:,} damaged places"
    )
    return int(problems > 0)


def _try_on(ranks: int, records: int, given: Namespace, output: Output) -> None:
    """Run the first batches of one rank, with shuffled files and a window, and say what its stats find."""
    source = _read(given, shuffle_files=True, on_error=Skip(1, FormatError))
    pipeline = source | map_stage(lambda record: None) | shuffle(given.buffer) | batch(256)
    with warnings.catch_warnings(action="ignore"), Loader(pipeline, rank=0, world_size=ranks) as loader:
        engine_of(loader).infos.shared = SharedSnapshots()  # No other rank exists to take another version.
        list(islice(loader, 8))
    stats = loader.stats()
    if not stats.places or (records <= given.buffer and not (given.ranks or stats.read_advice)):
        return  # So few records can be shuffled in memory.
    facts = stats.to_dict()
    names = ("samples", "places", "shuffle_advice", "read_factor", "read_advice")
    title = f"With shuffle_files=True and shuffle({given.buffer}), on {ranks:,} rank{'s' * (ranks > 1)}:"
    output.show(
        {"ranks": ranks, **{name: facts[name] for name in names}}, "\n  ".join([title, *findings(stats)])
    )


def index(given: Namespace, output: Output) -> int:
    urls, part = given.urls, {"config": given.config, "split": given.split}
    if given.manifest is not None:
        if any(part.values()):
            raise Error("--manifest saves a listing of files, so it takes no --config or --split.")
        [url] = check_urls(given.manifest)
        options = check_access("index", given.options, None, [*urls, url])
        count = len(save_manifest(Read(check_urls(urls), options), url))
        output.show({"manifest": redact(url), "files": count}, f"{count:,} files in {redact(url)}")
        if given.index is None:
            return 0
        urls = [url]
    catalog = catalog_of(
        Records(_one(urls), given.format, index=given.index, storage_options=given.options, **part)
    )
    records, count = len(catalog), len(catalog.listing)
    if catalog.is_temporary:
        raise Error("The store tells no versions of these files, so their indexes cannot be kept.")
    output.show({"records": records, "files": count}, f"{records:,} records in {count:,} files")
    return 0


def bench(given: Namespace, output: Output) -> int:
    with Loader(_pipeline(given), workers=given.workers, world_size=1) as loader:
        deadline = time.monotonic() + given.seconds
        for _ in loader:
            if time.monotonic() > deadline:
                break
            output.progress(f"{loader.step:,} batches so far")
    stats = loader.stats()
    output.show(stats.to_dict(), repr(stats))
    return 0


def state(given: Namespace, output: Output) -> int:
    path = Path(given.file)
    if path.stat().st_size > 2 * MOST_TEXT:
        raise StateError(f"{path} is too large to be a loader's state.")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StateError(
            f"{path} is not JSON ({error}). Write one with json.dump(loader.state_dict(), file)."
        ) from None
    found = decode({KEY: json.dumps(saved)} if isinstance(saved, dict) and "checksum" in saved else saved)
    position, size = found.position, found.position.global_batch
    facts = {
        "pipeline": _code(found.pipeline),
        "seed": found.seed,
        "epoch": found.epoch,
        "step": found.step,
        **({"global batch": size, "global step": found.global_step} if size else {}),
        "scope": "the whole job" if position.rank is None else f"rank {position.rank} alone",
        "world size": position.world_size,
        "lanes": position.lanes,
        "files": [f"{data['count']:,} of {data['bytes']:,} bytes" for data in position.data or ()],
        f"{'samples' if size else 'batches'} by lane": "none yet"
        if position.at is None
        else {lane: at[0] if at else "ended" for lane, at in position.at.items()},
    }
    output.show(facts, "\n".join(f"{name:16} {printable(str(value))}" for name, value in facts.items()))
    return 0


def _one(urls: list[str]) -> Any:
    """Several stay a list, which a data set refuses."""
    return urls[0] if len(urls) == 1 else urls


def _read(given: Namespace, **options: Any) -> Pipeline[Any]:
    if given.dataset or given.config or given.split:
        options |= {"config": given.config, "split": given.split, "storage_options": given.options}
        return dataset(_one(given.urls), format=given.format, **options)
    return read(given.urls, given.format, storage_options=given.options, **options)


def _pipeline(given: Namespace) -> Pipeline[Any]:
    [name, *others] = given.urls
    parts = name.replace(":", ".", 1).split(".")
    if others or ":" not in name or os.path.exists(name) or not all(part.isidentifier() for part in parts):
        return _read(given, shuffle=True) | batch(256)
    sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise Error(f"Cannot find {name}: {error}.") from None
    found = found() if callable(found) else found
    if not isinstance(found, Pipeline):
        raise Error(f"{name} must be a pipeline, or a function that returns one, not {brief(found)}.")
    return found


def _code(fingerprint: Json) -> str:
    name, arguments, *inputs = fingerprint
    branched = isinstance(arguments.get("branches"), list)
    ours = {"branches"} if branched else set() if inputs else {"listed"}
    shown = [f"{key}={value!r}" for key, value in arguments.items() if key not in ours]
    if branched:
        return f"{name}({', '.join([*map(_code, inputs), *shown])})"
    state = [] if name in ("prepare", "deal") else [f"{name}({', '.join(shown)})"]
    return " | ".join([*map(_code, inputs), *state])
