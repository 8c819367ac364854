"""Where pipelines begin."""
