"""Files whose reading has changed. As a program, it records their states with the release that it imports."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import asyncdata as ad

FILES = Path(__file__).parent / "saved_states" / "binary-1"
SAVED = FILES / "states.json"


def tar(*names, zeros=0):
    members = []
    for name in names:
        (info := tarfile.TarInfo(name)).size = 1
        members.append(info.tobuf() + b"x".ljust(512, b"\0"))
    return b"".join(members) + bytes(1024 + zeros)


def write(folder):
    """Those from pyarrow are stored, since their bytes differ between its versions."""
    contents = {
        "scattered.tar": tar("0.jpg", "1.jpg", "0.cls", "1.cls"),
        "bare.tar": tar("a.txt", "IM0001", "b.txt", "IM0002", "c.txt"),
        "padded.tar": tar("a.txt", "b.txt", "c.txt", zeros=20_480),
        **{path.name: path.read_bytes() for path in FILES.glob("rows.*")},
    }
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return list(contents)


def pipeline(path, format=None):
    return ad.read(path, format) | ad.map(lambda row: row.get("id", list(row)[-1] + row.get("__key__", "")))


if __name__ == "__main__":
    FILES.mkdir()
    table = pa.table({"id": range(5), "text": ["x" * 50] * 5})
    pq.write_table(table, FILES / "rows.parquet", row_group_size=3)
    with pa.ipc.new_file(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    (FILES / "rows.arrow").write_bytes(file.getvalue())
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in write(Path(folder)):
            with ad.Loader(pipeline(Path(folder) / name)) as loader:
                steps = [(item, loader.state_dict()) for item in loader]
            recorded[name] = {
                "items": [item for item, _ in steps],
                "states": [state for _, state in steps[:-1]],
            }
    SAVED.write_text(json.dumps(recorded) + "\n")
