"""Parsers without I/O: they are fed bytes, and return records with cursors to resume from."""

from asyncdata.formats.arrow import Arrow
from asyncdata.formats.base import Format, RecordChunk, Source
from asyncdata.formats.choice import check_format, format_for
from asyncdata.formats.compression import Bz2, Gzipped, Lz4, Xz, Zstd
from asyncdata.formats.csv import Csv
from asyncdata.formats.custom import Parser
from asyncdata.formats.json import Json, Jsonl
from asyncdata.formats.mds import Mds
from asyncdata.formats.npy import Npy
from asyncdata.formats.parquet import Parquet
from asyncdata.formats.tar import Tar
from asyncdata.formats.text import Lines
from asyncdata.formats.tfrecord import TFRecord
from asyncdata.formats.tokens import Tokens
from asyncdata.formats.zip import Zip
from asyncdata.formats.zipped import Zipped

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
    "Mds",
    "Npy",
    "Parquet",
    "Parser",
    "RecordChunk",
    "Source",
    "TFRecord",
    "Tar",
    "Tokens",
    "Xz",
    "Zip",
    "Zipped",
    "Zstd",
    "check_format",
    "format_for",
]
