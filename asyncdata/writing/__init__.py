"""Saving samples as shards."""

from asyncdata.writing.shards import write

__all__ = ["write"]
