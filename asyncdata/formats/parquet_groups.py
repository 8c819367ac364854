"""Where a Parquet file's row groups lie. pyarrow's accessors abort the process on a corrupt footer."""

from typing import Any, NamedTuple

from asyncdata.formats.thrift import read_struct

_GAP = 16 << 10
"""Columns this close together are fetched in one range."""
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 4096

# The numbers of the footer's fields: in the file, a row group, a column chunk, and its details.
_GROUPS = 4
_COLUMNS, _ROWS = 1, 3
_DETAILS = 3
_DECODED, _STORED, _DATA_PAGE, _DICTIONARY_PAGE = 6, 7, 9, 11


class Group(NamedTuple):
    number: int
    rows: range
    leaves: list[int]
    spans: list[tuple[int, int]]
    """The ranges that hold the chosen columns."""
    step: int
    """The rows to decode at once."""

    @classmethod
    def of(
        cls, fields: dict[int, Any], number: int, first: int, leaves: list[int], file_size: int
    ) -> "Group":
        if (count := fields[_ROWS]) < 0:
            raise ValueError(f"row group {number} has {count} rows")
        chunks = [fields[_COLUMNS][leaf][_DETAILS] for leaf in leaves] if count else []
        spans: list[tuple[int, int]] = []
        for start, size in sorted((_start(chunk), chunk[_STORED]) for chunk in chunks):
            if not 0 <= start < start + size <= file_size:
                raise ValueError(f"row group {number} lies outside the file")
            stop = min(start + size + 100, file_size)  # pyarrow reads so much more from some old writers.
            if spans and start <= spans[-1][1] + _GAP:
                start, stop = spans[-1][0], max(stop, spans.pop()[1])
            spans.append((start, stop))
        decoded = max(1, sum(chunk[_DECODED] for chunk in chunks))
        step = max(1, min(_BATCH_ROWS, count * _BATCH_BYTES // decoded))
        return cls(number, range(first, first + count), leaves, spans, step)

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)


def _start(chunk: dict[int, Any]) -> int:
    return int(min(chunk.get(_DICTIONARY_PAGE) or chunk[_DATA_PAGE], chunk[_DATA_PAGE]))


def groups_of(footer: bytes, leaves: list[int], file_size: int) -> list[Group]:
    groups: list[Group] = []
    for number, fields in enumerate(read_struct(footer)[_GROUPS]):
        groups.append(Group.of(fields, number, groups[-1].rows.stop if groups else 0, leaves, file_size))
    return groups
