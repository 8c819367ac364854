"""Adapters for trainers. Each module imports its own trainer."""
