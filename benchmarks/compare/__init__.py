"""asyncdata beside its peers, and beside the limit of the machine, on eight workloads."""
