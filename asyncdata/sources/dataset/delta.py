"""Delta tables. deltalake tells which files count at one version, and `Parquet` reads them.

The log is fetched like any other files, and deltalake opens a local copy. So it works on every store, and
deltalake sees no credentials and makes no request.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from asyncdata.errors import FormatError, StorageError, brief, printable, redact, require
from asyncdata.formats import Format, Parquet
from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.choice import with_partitioning
from asyncdata.formats.table_schema import TableSchema
from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset import delta_replay
from asyncdata.sources.dataset.layout import Data, Request, Root, fingerprint
from asyncdata.storage import File, Listing, public_url

_LOG = "_delta_log"
_ENTRY = re.compile(
    r"(?P<version>\d{20})\.(?:json|(?P<checkpoint>checkpoint)\."
    r"(?:(?:\d{10}\.(?P<parts>\d{10})\.)?parquet|(?P<v2>[\da-f-]{36})\.(?:json|parquet)))"
)
_ABSOLUTE = re.compile(r"/|[A-Za-z][\w+.-]*:/")
_AT_ONCE = 32
_HARMLESS = {"timestampNtz", "vacuumProtocolCheck"}
_HARMLESS_UNLESS_USED = {"columnMapping", "deletionVectors", "variantType", "variantType-preview"}


async def find(request: Request) -> Data | None:
    root, run = request.root, request.root.threads.run
    if not await root.has_folder(_LOG):
        return None
    if request.config is not None or request.split is not None:
        raise FormatError(f"{root.shown} is a Delta table, which has no configs or splits.")
    if not isinstance(format := request.format or Parquet(), Parquet):
        raise FormatError(f"{root.shown} is a Delta table, so its format must be Parquet(...) or None.")
    await run(require, "deltalake", "delta", "Reading a Delta table")
    wanted = request.version
    if wanted is None and isinstance(request.pinned, dict) and request.pinned.get("layout") == "delta":
        wanted = request.pinned.get("version")
    version, log = await run(_segment, root, await root.files(_LOG), wanted)
    facts, schema, adds = await _replay(root, version, log)
    sizes, table = await run(_live_files, root, schema, adds, format)
    try:
        files = await root.named(list(sizes))
    except StorageError as error:
        raise StorageError(f"{error} Version {version} needs it. Has the table been vacuumed?") from None
    await run(_check_sizes, root, files, sizes.values())
    identity = {"layout": "delta", "table": fingerprint(facts["id"]), "version": version}
    return Data(files, identity, partial(_same, with_partitioning(format, table)))


def _same(format: Format, url: str) -> Format:
    return format


def _segment(root: Root, log: Listing, version: Any) -> tuple[int, list[File]]:
    """The version, by default the latest, with its last complete checkpoint and the commits after that."""
    commits: dict[int, File] = {}
    checkpoints: defaultdict[tuple[int, int], list[File]] = defaultdict(list)
    v2: list[int] = []
    for name, file in zip(root.names(log), log, strict=True):
        if not (entry := _ENTRY.fullmatch(name.removeprefix(f"{_LOG}/"))):
            continue
        if entry["v2"]:
            v2.append(int(entry["version"]))
        elif not entry["checkpoint"]:
            commits[int(entry["version"])] = file
        elif file.size != 0:
            checkpoints[int(entry["version"]), int(entry["parts"] or 1)].append(file)
    complete = {at: files for (at, parts), files in checkpoints.items() if len(files) == parts}
    if (latest := max([*commits, *complete, *v2], default=None)) is None:
        raise FormatError(f"{root.shown}{_LOG}/ has no commits.")
    if version is None:
        version = latest
    if type(version) is not int or not 0 <= version <= latest:
        raise FormatError(f"{root.shown} has no version {brief(version)}. Its latest is {latest}.")
    base = max((at for at in complete if at <= version), default=-1)
    if any(base < at <= version for at in v2):
        _refuse(root, version, "the reader feature v2Checkpoint")
    for at in range(base + 1, version + 1):
        if at not in commits or commits[at].size == 0:
            raise FormatError(
                f"Version {version} of {root.shown} cannot be read: commit {at} is missing from its log, or "
                "empty. Has the log been cleaned up, or copied in part?"
            )
    return version, [*complete.get(base, ()), *(commits[at] for at in range(base + 1, version + 1))]


async def _replay(root: Root, version: int, log: list[File]) -> tuple[dict[str, Any], Any, Any]:
    """What the script `delta_replay` makes of these files: facts, the schema, and a table of the files."""
    run, waiting = root.threads.run, iter(log)

    async def fetch(folder: Path) -> None:
        for file in waiting:
            await run((folder / file.url.rpartition("/")[2]).write_bytes, await root.storage.get(file))

    with tempfile.TemporaryDirectory(prefix="asyncdata-", ignore_cleanup_errors=True) as folder:
        (copy := Path(folder, _LOG)).mkdir()
        await gather(fetch(copy) for _ in range(_AT_ONCE))
        return await run(_run_script, root, version, Path(folder))


def _run_script(root: Root, version: int, folder: Path) -> tuple[dict[str, Any], Any, Any]:
    ipc = pyarrow().ipc
    done = subprocess.run(
        [sys.executable, "-P", delta_replay.__file__, folder, str(version)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if (found := folder / delta_replay.FACTS).exists():  # A refusal by name says more than a later failure.
        _check_features(root, version, facts := json.loads(found.read_bytes()))
    if done.returncode:
        said = (done.stdout or done.stderr or f"exit code {done.returncode}").replace(f"{folder}/", "")
        said = printable(redact(" ".join(said.split())))[:500]
        raise FormatError(f"deltalake cannot read the log of {root.shown} at version {version}: {said}")
    schema, adds = (
        ipc.open_stream((folder / name).read_bytes()) for name in (delta_replay.SCHEMA, delta_replay.FILES)
    )
    return facts, schema.schema, adds.read_all()


def _check_features(root: Root, version: int, facts: dict[str, Any]) -> None:
    refuse, columns = partial(_refuse, root, version), facts["schema"]["fields"]
    if facts["reader_version"] not in (1, 2, 3):
        refuse(f"reader version {facts['reader_version']} of the protocol")
    if unknown := {*facts["features"]} - _HARMLESS - _HARMLESS_UNLESS_USED:
        refuse(f"the reader feature {' and '.join(sorted(unknown))}")
    if facts["configuration"].get("delta.columnMapping.mode", "none").lower() != "none":
        refuse("column mapping")
    if facts["has_vectors"]:
        refuse("deletion vectors", "Rewrite its files first, as `REORG TABLE ... APPLY (PURGE)` does.")
    for column in columns:
        if "variant" in _primitives(column["type"]):
            refuse(f"the type variant, in column {column['name']!r}")
        if column["type"] == "binary" and column["name"] in facts["partition_columns"]:
            refuse(f"a binary partition column, {column['name']!r}")  # deltalake leaves its values escaped.


def _primitives(kind: Any) -> Iterator[str]:
    if isinstance(kind, str):
        yield kind
        return
    inner = [kind[name] for name in ("elementType", "keyType", "valueType") if name in kind]
    for each in [*inner, *(field["type"] for field in kind.get("fields", ()))]:
        yield from _primitives(each)


def _refuse(
    root: Root, version: int, what: str, advice: str = "Write a copy of it without that."
) -> NoReturn:
    raise FormatError(f"Version {version} of {root.shown} has {what}, which is not supported. {advice}")


def _live_files(root: Root, schema: Any, adds: Any, format: Parquet) -> tuple[dict[str, int], TableSchema]:
    """The sizes by name, in order, of the files whose partitions the format's filter does not rule out."""
    pa, paths = pyarrow(), adds["path"].to_pylist()
    if outside := next(filter(_ABSOLUTE.match, paths), None):
        raise FormatError(
            f"{root.shown} names a file by an absolute path, {brief(redact(outside))}, as a shallow clone "
            "does. That is not supported. Read the table that has the files, or make a deep clone."
        )
    names = [root.inside(unquote(path)) for path in paths]
    partitions = pa.table({})
    if "partition" in adds.column_names:
        partitions = pa.Table.from_struct_array(adds["partition"])
        partitions = partitions.cast(pa.schema((n, schema.field(n).type) for n in partitions.column_names))
    urls = [public_url(root.url + name) for name in names]
    table, kept = TableSchema(schema, partitions, urls), [True] * len(names)
    if format.filters and partitions.num_columns:
        kept = format.filters.kept_folders(list(map(table.values, urls)))
    found = sorted(zip(names, adds["size_bytes"].to_pylist(), kept, strict=True))
    return {name: size for name, size, keep in found if keep}, table


def _check_sizes(root: Root, files: Listing, sizes: Iterable[int]) -> None:
    for file, size in zip(files, sizes, strict=True):
        if file.size not in (size, None):
            raise FormatError(
                f"{redact(file.url)} has {file.size:,} bytes, and the log of {root.shown} says {size:,}. "
                "It has been replaced, or is cut short."
            )
