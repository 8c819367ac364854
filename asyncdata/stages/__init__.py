"""The stages, one idea to a module."""
