"""Parsers without I/O: they are fed bytes, and return records with cursors to resume from."""

from asyncdata.formats.arrow import Arrow
from asyncdata.formats.base import Format, Records, Source
from asyncdata.formats.choice import check_format, format_for
from asyncdata.formats.gzipped import Gzipped
from asyncdata.formats.jsonl import Jsonl
from asyncdata.formats.lines import Lines
from asyncdata.formats.parquet import Parquet
from asyncdata.formats.tar import Tar

__all__ = [
    "Arrow",
    "Format",
    "Gzipped",
    "Jsonl",
    "Lines",
    "Parquet",
    "Records",
    "Source",
    "Tar",
    "check_format",
    "format_for",
]
