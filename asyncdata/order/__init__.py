"""What decides the order of samples. It is pure, and saved states depend on it."""
