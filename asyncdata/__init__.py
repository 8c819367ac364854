"""Stream training data from cloud buckets into torch, and resume on the exact next batch."""

from asyncdata.errors import Error, FormatError, StateError, StorageError, WorkerError
from asyncdata.formats import Arrow, Csv, Json, Jsonl, Lines, Npy, Parquet, Parser, Tar, TFRecord, Tokens, Zip
from asyncdata.integrations import as_dataset
from asyncdata.loader import Loader, Stats, merge_states
from asyncdata.loader.journal_pruning import prune_journal
from asyncdata.loader.progress_bar import progress
from asyncdata.media.audio import Audio
from asyncdata.media.images import Image
from asyncdata.media.video import Video
from asyncdata.pipeline.context import Context
from asyncdata.pipeline.pipeline import Pipeline, Stage
from asyncdata.pipeline.skip import Skip
from asyncdata.sources.dataset.source import dataset
from asyncdata.sources.files import files
from asyncdata.sources.items import items
from asyncdata.sources.read import read
from asyncdata.sources.records import Records
from asyncdata.sources.stream import stream
from asyncdata.stages.batch import batch, unbatch
from asyncdata.stages.bucket import bucket
from asyncdata.stages.cache import cache
from asyncdata.stages.collate import collate
from asyncdata.stages.concat_zip import concat, zip
from asyncdata.stages.custom import Input, stage
from asyncdata.stages.decode import decode
from asyncdata.stages.fetch import fetch
from asyncdata.stages.flat_map import flat_map
from asyncdata.stages.group import group
from asyncdata.stages.map import filter, map, random_map
from asyncdata.stages.mix import mix
from asyncdata.stages.pack import pack
from asyncdata.stages.padding import pad_collate
from asyncdata.stages.prefetch import prefetch
from asyncdata.stages.repeat import repeat
from asyncdata.stages.schedule import Schedule
from asyncdata.stages.shuffle import shuffle
from asyncdata.stages.split import split
from asyncdata.stages.take import enumerate, skip, take
from asyncdata.stages.tokenize import tokenize
from asyncdata.stages.varlen import varlen_collate
from asyncdata.storage import Blob, File, Transfer
from asyncdata.writing import write

__all__ = [
    "Arrow",
    "Audio",
    "Blob",
    "Context",
    "Csv",
    "Error",
    "File",
    "FormatError",
    "Image",
    "Input",
    "Json",
    "Jsonl",
    "Lines",
    "Loader",
    "Npy",
    "Parquet",
    "Parser",
    "Pipeline",
    "Records",
    "Schedule",
    "Skip",
    "Stage",
    "StateError",
    "Stats",
    "StorageError",
    "TFRecord",
    "Tar",
    "Tokens",
    "Transfer",
    "Video",
    "WorkerError",
    "Zip",
    "as_dataset",
    "batch",
    "bucket",
    "cache",
    "collate",
    "concat",
    "dataset",
    "decode",
    "enumerate",
    "fetch",
    "files",
    "filter",
    "flat_map",
    "group",
    "items",
    "map",
    "merge_states",
    "mix",
    "pack",
    "pad_collate",
    "prefetch",
    "progress",
    "prune_journal",
    "random_map",
    "read",
    "repeat",
    "shuffle",
    "skip",
    "split",
    "stage",
    "stream",
    "take",
    "tokenize",
    "unbatch",
    "varlen_collate",
    "write",
    "zip",
]
