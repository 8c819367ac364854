"""Which rank this is, and how ranks keep in step."""
