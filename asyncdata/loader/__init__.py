"""Epochs, ranks and saved states, on top of pipelines."""

from asyncdata.loader.loader import Loader
from asyncdata.loader.state_merging import merge_states
from asyncdata.loader.stats import Stats

__all__ = ["Loader", "Stats", "merge_states"]
