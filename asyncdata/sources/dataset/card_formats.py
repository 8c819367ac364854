"""The format that a config's reader options call for."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import Any

from asyncdata.errors import FormatError, brief, warn
from asyncdata.formats import Csv, Format, Lines, Parquet, Source
from asyncdata.formats.base import Parsed, RecordChunk, damage
from asyncdata.formats.json import load_json
from asyncdata.formats.streams import ByteStream

_MOST_JSON_BYTES, _CHUNK = 256 << 20, 256

_ENCODINGS = ("utf-8", "utf8", "utf-8-sig", "ascii", "utf-16")
_ANY = {"encoding_errors": "strict", "on_bad_files": "error"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "csv": {
        **dict.fromkeys(("sep", "delimiter", "names", "column_names", "index_col", "usecols", "prefix")),
        **dict.fromkeys(("converters", "true_values", "false_values", "skiprows", "nrows", "na_values")),
        **dict.fromkeys(("thousands", "lineterminator", "escapechar", "comment", "dialect", "date_format")),
        **dict.fromkeys(("skip_blank_lines", "doublequote", "error_bad_lines"), True),
        "header": "infer",
        "quotechar": '"',
        "quoting": 0,
        "decimal": ".",
        "skipfooter": 0,
        "skipinitialspace": False,
        "on_bad_lines": "error",
    },
    "json": {"field": None},
    "lines": {"keep_linebreaks": False, "sample_by": "line"},
    "parquet": {"columns": None, "filters": None},
}
"""The options with which `datasets` gives other samples, and the values with which it does not."""


@dataclass(frozen=True, kw_only=True)
class TextRows(Lines):
    """Each line as the column "text"."""

    keep_blank: bool = True

    def describe(self) -> str:
        return "text_rows"

    def parse(self, line: str) -> Any:
        return {"text": line}

    def parse_many(self, data: memoryview, ends: Any) -> tuple[list[Any], Any] | None:
        many = super().parse_many(data, ends)
        return many and ([{"text": line} for line in many[0]], many[1])


@dataclass(frozen=True)
class JsonField(Format):
    """The rows under one key of a JSON object, which is held whole. A cursor counts rows."""

    field: str

    def describe(self) -> str:
        return f"json(field={self.field!r})"

    def first_byte(self, cursor: int) -> int:
        return 0

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with closing(ByteStream(source.pieces())) as stream:
            data = stream.take(_MOST_JSON_BYTES + 1)
        if len(data) > _MOST_JSON_BYTES:
            raise damage(source, 0, f"a file with a `field` may have up to {_MOST_JSON_BYTES:,} bytes.")
        try:
            whole = load_json(data)
        except (ValueError, RecursionError) as error:
            raise damage(source, 0, f"the card's `field` needs one JSON object: {error}") from None
        rows = whole.get(self.field) if isinstance(whole, dict) else None
        columns = list(rows.values()) if isinstance(rows, dict) else []
        if all(isinstance(each, list) for each in columns) and len(set(map(len, columns))) == 1:
            rows = [dict(zip(rows or (), row, strict=True)) for row in zip(*columns, strict=True)]
        if not isinstance(rows, list):
            raise damage(source, 0, f"it has no list of rows under the card's field, {brief(self.field)}.")
        for start in range(cursor, len(rows), _CHUNK):
            some = rows[start : start + _CHUNK]
            yield RecordChunk(some, range(start + 1, start + len(some) + 1))


def card_format(place: str, kind: str, options: Mapping[str, Any], own: Format | None) -> Format | None:
    """For files of one kind. None leaves it to their extensions. The user's `own` options come first."""
    defaults = _ANY | _DEFAULTS.get("csv" if kind == "tsv" else kind, {})
    left = {name: value for name, value in options.items() if value != defaults.get(name, value)}
    left = {name: value for name, value in left.items() if value is not None or name == "header"}
    if str(options.get("encoding") or "utf-8").lower().replace("_", "-") not in _ENCODINGS:
        left["encoding"] = options["encoding"]
    asked, format = dict(left), own
    try:
        if kind in ("csv", "tsv") and left and (own is None or type(own) is Csv):
            format = _with(own or Csv(), {"delimiter": "\t" if kind == "tsv" else ",", **_csv(left)})
        elif kind == "parquet" and left and (own is None or type(own) is Parquet):
            format = _with(own or Parquet(), {name: left.pop(name, None) for name in ("columns", "filters")})
        elif kind == "json" and own is None and isinstance(left.get("field"), str):
            format = JsonField(left.pop("field"))
        elif kind == "lines" and own is None:
            format = TextRows()
    except (TypeError, ValueError, LookupError):
        left = asked
    if left:
        problem = f"{place} has options that asyncdata cannot honour: "
        problem += ", ".join(f"{name}={brief(value)}" for name, value in left.items())
        if own is None:
            raise FormatError(f"{problem}. To read the files in your own way, pass format=.")
        warn(f"{problem}. Your format= is used without them.")
    return format


def _with(format: Any, options: dict[str, Any]) -> Any:
    unset = {each.name for each in fields(format) if getattr(format, each.name) == each.default}
    return replace(format, **{name: value for name, value in options.items() if name in unset})


def _csv(left: dict[str, Any]) -> dict[str, Any]:
    """Takes those of pandas' options that `Csv` has too."""
    sep, names = left.pop("sep", None), left.pop("names", None)
    sep, names = left.pop("delimiter", sep), left.pop("column_names", names)
    header = left.pop("header", None if names else 0)
    skipped, quote, quoting = left.pop("skiprows", 0), left.pop("quotechar", '"'), left.pop("quoting", 0)
    if header not in (0, None) or quoting not in (0, 1, 3):
        raise ValueError
    return {
        **({"delimiter": "\t" if sep == "\\t" else sep} if sep else {}),
        "header": names or header == 0,
        "skip_lines": skipped + bool(names and header == 0),
        "quote": None if quoting == 3 else quote,
    }
