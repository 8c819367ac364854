"""The measurements behind README.md and docs/speed.md. They use only public names."""
