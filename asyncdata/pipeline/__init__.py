"""The stage contract, and how a tree of stages runs as one lane."""
