"""What resuming, read-ahead and importing cost. README.md gives the method."""
