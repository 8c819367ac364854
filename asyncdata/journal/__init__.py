"""The answers to a stage's calls, kept in SQLite so that a resume need not ask again."""
