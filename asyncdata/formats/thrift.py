"""Thrift's compact protocol, enough to find the columns in a Parquet footer.

pyarrow can tell that too, but its accessors abort the process on some corrupt footers.
"""

from typing import Any

_MOST_DEPTH = 32
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


def read_struct(data: bytes) -> dict[int, Any]:
    """Fields by number. Only integers, lists and structs are kept. Bad data raises a builtin error."""
    fields: dict[int, Any] = _Reader(data).value(_STRUCT, 0)
    return fields


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            return ((number := self._number()) >> 1) ^ -(number & 1)
        if depth > _MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        if kind == _STRUCT:
            fields, field = {}, 0
            while head := self._byte():
                field = field + (head >> 4) if head >> 4 else self.value(_I16, depth)
                if head & 15 > _FALSE:  # A flag has no bytes of its own.
                    fields[field] = self.value(head & 15, depth + 1)
            return fields
        if kind in (_LIST, _SET):
            head = self._byte()
            count = self._number() if head >> 4 == 15 else head >> 4
            return [self.value(head & 15, depth + 1) for _ in range(count)]
        if not _TRUE <= kind <= _BINARY:
            raise ValueError(f"it has a field of the unknown type {kind}")
        size = self._number() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it ends within a field")
        return None

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            number |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return number
        raise ValueError("it has a number without an end")
