"""The commands. Each returns its exit status."""

import json
import logging
import os
import pkgutil
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from asyncdata.cli.output import Output
from asyncdata.errors import Error, FormatError, StateError, brief, printable, redact
from asyncdata.loader import Loader
from asyncdata.loader.state import KEY, MOST_TEXT, decode
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.pipeline.skip import Skip
from asyncdata.sources.files import files
from asyncdata.sources.read import read
from asyncdata.stages.batch import batch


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
    for _ in _read(given, interleave=4, on_error=Skip(1, FormatError, report)):
        records += 1
        if not records % 256:
            output.progress(f"{records:,} records read, {problems:,} damaged places so far")
    output.show(
        {"records": records, "damaged": problems}, f"{records:,} sound records, {problems:,} damaged places"
    )
    return int(problems > 0)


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
    place = found.place
    facts = {
        "pipeline": _code(found.pipeline),
        "seed": found.seed,
        "epoch": found.epoch,
        "step": found.step,
        "scope": "the whole job" if place.rank is None else f"rank {place.rank} alone",
        "world size": place.world_size,
        "lanes": place.lanes,
        "files": [f"{data['count']:,} of {data['bytes']:,} bytes" for data in place.data or ()],
        "batches by lane": "none yet"
        if place.at is None
        else {lane: at[0] if at else "ended" for lane, at in place.at.items()},
    }
    output.show(facts, "\n".join(f"{name:16} {printable(str(value))}" for name, value in facts.items()))
    return 0


def _read(given: Namespace, **options: Any) -> Pipeline[Any]:
    return read(given.urls, given.format, storage_options=given.options, **options)


def _pipeline(given: Namespace) -> Pipeline[Any]:
    [name, *others] = given.urls
    parts = name.replace(":", ".", 1).split(".")
    if others or ":" not in name or os.path.exists(name) or not all(part.isidentifier() for part in parts):
        return _read(given, shuffle_files=True) | batch(256)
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
