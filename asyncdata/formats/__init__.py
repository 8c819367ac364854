"""Parsers without I/O: they are fed bytes, and return records with cursors to resume from."""

from asyncdata.formats.arrow import Arrow
from asyncdata.formats.base import Format, Records, Source
from asyncdata.formats.choice import check_format, format_for
from asyncdata.formats.codecs import Bz2, Lz4, Xz, Zstd
from asyncdata.formats.csv import Csv
from asyncdata.formats.gzipped import Gzipped
from asyncdata.formats.json_array import Json
from asyncdata.formats.jsonl import Jsonl
from asyncdata.formats.lines import Lines
from asyncdata.formats.npy import Npy
from asyncdata.formats.parquet import Parquet
from asyncdata.formats.parser import Parser
from asyncdata.formats.tar import Tar
from asyncdata.formats.tfrecord import TFRecord
from asyncdata.formats.tokens import Tokens
from asyncdata.formats.zip import Zip

__all__ = [
    "Arrow",
    "Bz2",
    "Csv",
    "Format",
    "Gzipped",
    "Json",
    "Jsonl",
    "Lines",
    "Lz4",
    "Npy",
    "Parquet",
    "Parser",
    "Records",
    "Source",
    "TFRecord",
    "Tar",
    "Tokens",
    "Xz",
    "Zip",
    "Zstd",
    "check_format",
    "format_for",
]
