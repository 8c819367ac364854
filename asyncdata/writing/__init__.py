"""Saving samples as shards."""

from asyncdata.writing.write import write

__all__ = ["write"]
