"""pyarrow's filters: which columns one needs, and which files, row groups and rows it keeps."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata.formats.arrow_arrays import to_array
from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.parquet_pruning import Path, has_floats, loosened, paths_in

_STEP = re.compile(r"^(\w+): '(.*?)'$", re.MULTILINE | re.DOTALL)
_MOST_GUESSES = 1024


class RowFilter:
    """A filter as an expression. Neither its repr nor its digest shows the values in it.

    Attributes:
        paths: The columns that it refers to, each with the fields below it.
        digest: The same in every process, whatever the order of a set of values. States hold it.
    """

    def __init__(self, filters: Any) -> None:
        pa = pyarrow()
        try:
            self._expression = pyarrow("pyarrow.parquet").filters_to_expression(filters)
            # Arrow's own serial form, which is an IPC file. An expression has no other way to show its parts,
            # since its text cuts long sets of values short.
            [serial] = self._expression.__reduce__()[1]
        except (pa.ArrowException, TypeError, ValueError, LookupError) as error:
            raise ValueError(
                "Parquet(filters=...) must be a list such as [('score', '>', 0.9)], a list of such lists, or "
                f"a pyarrow.compute.Expression that refers to columns by name ({type(error).__name__})."
            ) from None
        constants = pa.ipc.open_file(serial).read_all()
        # The steps are metadata with repeated keys, which only the text has all of.
        text = constants.schema.to_string(truncate_metadata=False)
        steps = _STEP.findall(text.partition("-- schema metadata --")[2])
        self.paths, self._steps, self._constants = list(dict.fromkeys(paths_in(steps))), steps, constants
        values = [(str(each.type), _unordered(each[0].as_py())) for each in constants.columns]
        described = json.dumps([steps, values], default=str)
        self.digest = hashlib.blake2b(described.encode(), digest_size=8).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowFilter) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<a filter on {', '.join(map('.'.join, self.paths))}>"

    def check(self, schema: Any) -> None:
        """Raises pyarrow's error unless it can be applied to such columns."""
        acero = pyarrow("pyarrow.acero")
        _run(pyarrow().Table.from_batches([], schema), "filter", acero.FilterNodeOptions(self._expression))

    def kept_folders(self, folders: Sequence[dict[str, Any]]) -> list[bool]:
        """For the values of each partition, whether its files may have rows to keep."""
        pa, dataset = pyarrow(), pyarrow("pyarrow.dataset")
        known = {name: value.type for name, value in folders[0].items()}
        others = [path for path in self.paths if path[0] not in known]
        files, system = list(map(str, range(len(folders)))), pyarrow("pyarrow.fs").LocalFileSystem()
        # pyarrow wants the other columns' types, which only a footer has. Any that fit give the same answer.
        guesses = product([pa.null(), pa.string(), pa.bool_(), pa.list_(pa.null())], repeat=len(others))
        for types in islice(guesses, _MOST_GUESSES):
            schema = pa.schema([*known.items(), *_nested(zip(others, types, strict=True))])
            with suppress(pa.ArrowException):
                self.check(schema)
                unopened = dataset.FileSystemDataset.from_paths(
                    files, schema, dataset.ParquetFileFormat(), system, list(map(_guarantee, folders))
                )
                kept = {each.path for each in unopened.get_fragments(self._expression)}
                return [file in kept for file in files]
        return [True] * len(folders)

    def kept_groups(self, footer: bytes, schema: Any, partition: dict[str, Any]) -> set[int]:
        """The row groups whose statistics do not rule it out. `footer` is a file that has only that."""
        format = pyarrow("pyarrow.dataset").ParquetFileFormat()
        file = format.make_fragment(pyarrow().BufferReader(footer), None, _guarantee(partition))
        test = self._expression
        if floats := {path for path in self.paths if has_floats(schema, path)}:
            test = loosened(self._steps, self._constants, floats)
        return {group.id for group in file.subset(test, schema).row_groups}

    def kept_rows(self, batch: Any) -> NDArray[np.bool_]:
        """A row for which it is null is left out."""
        options = pyarrow("pyarrow.acero").ProjectNodeOptions([self._expression])
        verdicts = _run(pyarrow().Table.from_batches([batch]), "project", options).column(0).combine_chunks()
        kept: NDArray[np.bool_] = to_array(verdicts.fill_null(False))
        return kept


def _run(table: Any, node: str, options: Any) -> Any:
    acero = pyarrow("pyarrow.acero")
    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
    return acero.Declaration(node, options, [source]).to_table(use_threads=False)


def _unordered(constant: Any) -> Any:
    """Python's sets of strings have another order in each process."""
    if isinstance(constant, dict) and isinstance(constant.get("value_set"), list):
        return constant | {"value_set": sorted(constant["value_set"], key=str)}
    return constant


def _guarantee(partition: dict[str, Any]) -> Any:
    """What holds for every row of a partition."""
    compute = pyarrow("pyarrow.compute")
    truth = compute.scalar(True)
    for name, value in partition.items():
        truth &= compute.field(name) == value if value.is_valid else compute.field(name).is_null()
    return truth


def _nested(leaves: Iterable[tuple[Path, Any]]) -> list[tuple[str, Any]]:
    """The names and types of the columns that have these leaves."""
    below: dict[str, list[tuple[Path, Any]]] = {}
    for path, kind in leaves:
        below.setdefault(path[0], []).append((path[1:], kind))
    fields = []
    for name, found in below.items():
        inner = [(path, kind) for path, kind in found if path]
        fields.append((name, pyarrow().struct(_nested(inner)) if inner else found[0][1]))
    return fields
