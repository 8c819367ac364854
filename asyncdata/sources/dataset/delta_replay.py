"""A script that has deltalake replay the log in a local folder, and leaves what it finds there.

It runs in a process of its own. deltalake starts a tokio runtime, whose threads would stay in the training
process, and which panics in any process that is forked after it, such as a worker of torch's `DataLoader`.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

FACTS, FILES, SCHEMA = "facts.json", "files.arrow", "schema.arrow"


def main(folder: Path, version: int) -> None:
    pa = import_module("pyarrow")
    table = import_module("deltalake").DeltaTable(folder, version)
    protocol, metadata = table.protocol(), table.metadata()
    facts = {
        "id": metadata.id,
        "reader_version": protocol.min_reader_version,
        "features": (features := protocol.reader_features or []),
        "configuration": metadata.configuration,
        "partition_columns": metadata.partition_columns,
        "schema": json.loads(table.schema().to_json()),
        "has_vectors": False,
    }
    (folder / FACTS).write_text(json.dumps(facts))
    (folder / SCHEMA).write_bytes(pa.schema(table.schema().to_arrow()).serialize())
    # Some releases panic if there are no files.
    files = pa.table(table.get_add_actions() if table.file_uris() else {"path": [], "size_bytes": []})
    if "deletionVectors" in features:
        live = map(unquote, files["path"].to_pylist())
        facts["has_vectors"] = not _with_vectors(folder / "_delta_log").isdisjoint(live)
        (folder / FACTS).write_text(json.dumps(facts))
    files = files.select([name for name in ("path", "size_bytes", "partition") if name in files.column_names])
    with pa.ipc.new_stream(str(folder / FILES), files.schema) as writer:
        writer.write(files)


def _with_vectors(log: Path) -> set[str]:
    """The paths that were last added with a deletion vector, which deltalake's list does not tell."""
    last: dict[str, bool] = {}
    for file in sorted(log.iterdir()):
        actions: list[Any]
        if file.suffix == ".json":
            actions = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
        else:
            checkpoint = import_module("pyarrow.parquet").ParquetFile(file)
            actions = checkpoint.read(["add.path", "add.deletionVector"]).to_pylist()
        for add in filter(None, (action.get("add") for action in actions)):
            last[add["path"]] = bool((add.get("deletionVector") or {}).get("storageType"))
    return {unquote(path) for path, has_vector in last.items() if has_vector}


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), int(sys.argv[2]))
    except BaseException as error:  # A panic is no Exception.
        print(error)
        sys.exit(1)
