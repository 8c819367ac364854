"""Tensor columns, which are stored flat, with their shape in the type or beside the values.

Hugging Face's `Array2D` and its kin are stored as nested lists, which keep their shape as they are.
"""

import json
import pickletools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncdata.formats.arrow_sizes import pyarrow

Convert = Callable[[Any], Any]

_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARYING = ("arrow.variable_shape_tensor", "ray.data.arrow_variable_shaped_tensor")
_NUMBERS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_PICKLED_INTEGERS = {"BININT", "BININT1", "BININT2", "LONG1"}
_PICKLED_STRUCTURE = re.compile(r"PROTO|FRAME|MARK|MEMOIZE|BINPUT|STOP|(EMPTY_)?(TUPLE\d?|LIST)|APPENDS?")


def reshaper(field: Any) -> Convert | None:
    """What gives the tensors in a value from `to_pylist` their shapes, if the field has any."""
    convert = _reshaper(field)
    return convert and (lambda value: None if value is None else convert(value))


def _reshaper(field: Any) -> Convert | None:
    pa, kind, notes = pyarrow(), field.type, field.metadata or {}
    # pyarrow leaves an extension that it does not know in the field's metadata.
    name = notes.get(b"ARROW:extension:name", b"").decode(errors="replace")
    details = notes.get(b"ARROW:extension:metadata", b"")
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(kind.value_type, kind.shape, kind.permutation)
    if isinstance(kind, pa.BaseExtensionType):
        name = kind.extension_name
        if isinstance(kind, pa.ExtensionType):
            details = kind.__arrow_ext_serialize__()
        elif found := re.search(r"permutation=(\[[\d, ]*\])", str(kind)):  # It has no attribute for this.
            details = f'{{"permutation": {found[1]}}}'.encode()
        kind = kind.storage_type
    if name in _RAY_FIXED:
        return _tensors(kind.value_type, _ray_shape(details), None)
    if name in _VARYING:
        order = json.loads(details or "{}").get("permutation") if name == _VARYING[0] else None
        return _tensors(kind.field("data").type.value_type, None, order)

    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return reshaper(pa.field("", kind.value_type))
    parts = {kind.field(i).name: part for i in range(kind.num_fields) if (part := reshaper(kind.field(i)))}
    if not parts:
        return None
    if isinstance(kind, pa.StructType):
        return lambda value: {key: parts[key](each) if key in parts else each for key, each in value.items()}
    if isinstance(kind, pa.MapType) and (item := reshaper(kind.item_field)):
        return lambda pairs: [(key, item(each)) for key, each in pairs]
    if isinstance(kind, pa.MapType | pa.UnionType):
        raise ValueError("a tensor in a union or a map's key would lose its shape")
    (element,) = parts.values()
    return lambda values: [element(each) for each in values]


def _tensors(kind: Any, fixed: Sequence[int] | None, order: Sequence[int] | None) -> Convert:
    types = pyarrow().types
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    dtype = np.dtype(_NUMBERS.get(str(kind), str(kind)) if numeric else object)

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray):  # The extension's own library is loaded, and has made it.
            return value
        flat, shape = (value["data"], value["shape"]) if fixed is None else (value, fixed)
        array = np.fromiter(flat, object if None in flat else dtype, len(flat))
        # Ray fills up the shape of a tensor that has fewer axes than others with -1.
        array = array.reshape([size for size in shape if size >= 0])
        return array.transpose(order).copy() if order else array

    return convert


def _ray_shape(details: bytes) -> list[int]:
    """Ray writes it as JSON or as a pickle. Of a pickle the opcodes are read, and none is run."""
    if not details.startswith(b"\x80"):
        return [int(size) for size in json.loads(details)]
    shape: list[Any] = []
    for opcode, argument, _ in pickletools.genops(details):
        if opcode.name in _PICKLED_INTEGERS:
            shape.append(argument)
        elif not _PICKLED_STRUCTURE.fullmatch(opcode.name):
            raise ValueError("the shape of its tensors is a pickle of more than numbers, which is never run")
    return shape
