"""The stage contract, and the plumbing that stages share."""
