"""Generated files."""

import io
import json
import struct
import tarfile


def tar_of(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def jsonl_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def checked(data):
    import google_crc32c

    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_of(records):
    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)
