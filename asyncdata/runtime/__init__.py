"""Loops, threads, processes and buffers. Nothing here knows what a pipeline is."""
