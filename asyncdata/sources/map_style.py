"""Map-style datasets: which can be read by index, and their lookups."""

from collections.abc import Iterator
from typing import Any

from asyncdata.sources.copies import IMMUTABLE, Copier
from asyncdata.sources.tables import has_labels, is_a, is_frame

_COPIER = Copier()


def splits_itself(data: Any) -> bool:
    """LitData's and Mosaic's datasets give, and count, only this rank's share."""
    return any(base.__name__.endswith("StreamingDataset") for base in type(data).__mro__)


def check_map_style(data: Any) -> None:
    for part in _wrapped(data):
        if splits_itself(part) or is_a(part, "torch", "IterableDataset"):
            raise TypeError(
                f"items cannot read a {type(part).__name__}: such a dataset may split itself among ranks, "
                "and so does the loader, which would lose samples. Use asyncdata.stream. If its len() and "
                "indexes do cover all the data on every rank, wrap it in a class that has only those two."
            )
        by_label = has_labels(part) or is_frame(part) or is_a(part, "pyarrow", "Array", "ChunkedArray")
        if part is not data and by_label:
            raise TypeError(
                f"A {type(data).__name__} does not give the rows of a {type(part).__name__} by position. Use "
                "items(table, sampler=subset.indices), or choose the rows in the table itself."
            )
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"items needs len() and indexing. For a {type(data).__name__}, use asyncdata.stream.")


def _wrapped(data: Any) -> Iterator[Any]:
    yield data
    if is_a(data, "torch", "Subset"):
        yield from _wrapped(data.dataset)
    elif is_a(data, "torch", "ConcatDataset"):
        for part in data.datasets:
            yield from _wrapped(part)


def looks_up_many(data: Any) -> bool:
    """Whether it has a `__getitems__` that is worth calling, and passes over no subclass's `__getitem__`."""
    for base in type(data).__mro__:
        if "__getitems__" in vars(base):
            only_forwards = base.__name__ == "Subset" and is_a(data, "torch", "Subset")
            return looks_up_many(data.dataset) if only_forwards else callable(data.__getitems__)
        if "__getitem__" in vars(base):
            break
    return False


def look_up(data: Any, index: int | list[int]) -> Any:
    """The sample at an index, or the samples at a batch sampler's list of them."""
    if isinstance(index, list):
        return look_up_many(data, index) if looks_up_many(data) else [look_up(data, each) for each in index]
    found = [data[index]]
    return found[0] if type(found[0]) in IMMUTABLE else _COPIER.unshared(found)[0]


def look_up_many(data: Any, indexes: list[Any]) -> list[Any]:
    if not indexes or isinstance(indexes[0], list):
        return [batch and look_up_many(data, batch) for batch in indexes]
    found = [data.__getitems__(list(indexes))]
    if not isinstance(found[0], list):  # Some give a batch that is already collated.
        return [look_up(data, index) for index in indexes]
    if len(found[0]) != len(indexes):
        raise ValueError(f"__getitems__ gave {len(found[0]):,} samples for {len(indexes):,} indexes.")
    samples: list[Any] = _COPIER.unshared(found)[0]
    return samples


async def await_look_up(data: Any, index: int | list[int]) -> Any:
    """`look_up`, for a `__getitem__` that is async."""
    if isinstance(index, list):
        return [await await_look_up(data, each) for each in index]
    return _COPIER.unshared([await data[index]])[0]
