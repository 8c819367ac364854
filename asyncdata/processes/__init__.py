"""Fresh interpreters that work for this one, and the messages between them."""
