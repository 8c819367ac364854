"""Thrift's compact protocol, in which Parquet's footer and page headers are written."""

from typing import Any

_MOST_DEPTH = 32
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, STRUCT = range(1, 13)


class ThriftReader:
    """Enough of Thrift to check a footer, since a corrupt one must raise and never reach pyarrow's accessors.

    A struct is a dict of fields by number. Anything but integers, lists and structs stays bytes.
    """

    def __init__(self, data: bytes | memoryview, at: int = 0) -> None:
        self._data, self.at = data, at

    def value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            return self.signed()
        if depth > _MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        if kind == STRUCT:
            return self._struct(depth)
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
        return self._data[self.at - size : self.at]

    def _struct(self, depth: int) -> dict[int, Any]:
        """Most fields are numbers or short strings. Calls for those would double the time of a footer."""
        data, at, field, fields = self._data, self.at, 0, dict[int, Any]()
        while head := data[at]:
            at, kind = at + 1, head & 15
            if head > 15:
                field += head >> 4
            else:
                self.at = at
                field, at = self.signed(), self.at
            if _I16 <= kind <= _I64:
                number, shift = data[at] & 127, 7
                while data[at] > 127:
                    if shift > 63:
                        raise ValueError("it has a number without an end")
                    at += 1
                    number, shift = number | (data[at] & 127) << shift, shift + 7
                fields[field], at = (number >> 1) ^ -(number & 1), at + 1
            elif kind == _BINARY and data[at] < 128:
                fields[field], at = data[at + 1 : (end := at + 1 + data[at])], end
            elif kind > _FALSE:  # A flag has no bytes of its own.
                self.at = at
                fields[field], at = self.value(kind, depth + 1), self.at
        self.at = at + 1
        return fields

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
