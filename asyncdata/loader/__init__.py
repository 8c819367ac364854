"""Epochs, ranks and saved states, on top of pipelines."""

from asyncdata.loader.loader import Loader
from asyncdata.loader.merge import merge_states

__all__ = ["Loader", "merge_states"]
