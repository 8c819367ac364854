"""The result of one measurement."""

from typing import NamedTuple


class Finding(NamedTuple):
    name: str
    figures: str
    target: str
    holds: bool

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.figures}\n  target: {self.target} ... {'holds' if self.holds else 'MISSED'}"
        )


def mib(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"
