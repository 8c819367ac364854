"""Epochs, ranks and saved states, on top of pipelines."""

from asyncdata.loader.loader import Loader

__all__ = ["Loader"]
