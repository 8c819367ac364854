"""Decoders for media files."""
