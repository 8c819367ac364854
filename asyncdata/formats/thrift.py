"""Thrift's compact protocol, in which Parquet's footer and page headers are written."""

from typing import Any

_MOST_DEPTH = 32
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, STRUCT = range(1, 13)


class ThriftReader:
    """Enough of Thrift to check a footer, since a corrupt one must raise and never reach pyarrow's accessors.

    A struct is a dict of fields by number. Only integers, lists and structs are kept.
    """

    def __init__(self, data: bytes | memoryview, at: int = 0) -> None:
        self._data, self.at = data, at

    def value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            return self.signed()
        if depth > _MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        if kind == STRUCT:
            fields, field = {}, 0
            while head := self._byte():
                field = field + (head >> 4) if head >> 4 else self.value(_I16, depth)
                if head & 15 > _FALSE:  # A flag has no bytes of its own.
                    fields[field] = self.value(head & 15, depth + 1)
            return fields
        if kind in (_LIST, _SET):
            head = self._byte()
            count = self.number() if head >> 4 == 15 else head >> 4
            return [self.value(head & 15, depth + 1) for _ in range(count)]
        if not _TRUE <= kind <= _BINARY:
            raise ValueError(f"it has a field of the unknown type {kind}")
        size = self.number() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self.at += size
        if self.at > len(self._data):
            raise ValueError("it ends within a field")
        return None

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def signed(self) -> int:
        return ((number := self.number()) >> 1) ^ -(number & 1)

    def number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            number |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return number
        raise ValueError("it has a number without an end")
