"""The folders of `datasets`' `save_to_disk`: one data set, or a folder for each split."""

import posixpath
from functools import partial

from asyncdata.errors import FormatError
from asyncdata.formats import Arrow, format_for
from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset.layout import Data, Request, fingerprint
from asyncdata.sources.dataset.splits import choose, refuse

STATE, SPLITS = "state.json", "dataset_dict.json"


async def find(request: Request) -> Data | None:
    root, folder = request.root, ""
    state, whole = await gather(map(root.json, (STATE, SPLITS)))
    if whole is not None:
        splits = whole.get("splits") if isinstance(whole, dict) else None
        if not isinstance(splits, list) or {type(name) for name in splits} != {str}:
            raise FormatError(f"{root.shown}{SPLITS} has no list of splits.")
        folder = choose(root.shown, "split", request.split, splits)
        state = await root.json(posixpath.join(folder, STATE))
    elif not (isinstance(state, dict) and "_data_files" in state):
        return None
    elif request.split != state.get("_split"):
        refuse(root.shown, "split", request.split)
    refuse(root.shown, "config", request.config)

    place = root.shown + posixpath.join(folder, STATE)
    try:
        names = [posixpath.join(folder, entry["filename"]) for entry in state["_data_files"]]
        columns = None if state.get("_output_all_columns") else state.get("_format_columns")
        format = request.format or Arrow(columns=columns)
    except (TypeError, KeyError, ValueError):
        raise FormatError(f"{place} is missing or damaged, so the save may be unfinished.") from None
    if state.get("_indices_data_files"):
        raise FormatError(f"{place} selects rows by a file of indices. Save it again with a later datasets.")
    saved = fingerprint([names, columns, state.get("_fingerprint")])
    identity = {"layout": "save_to_disk", "saved": saved}
    return Data(await root.named(names), identity, partial(format_for, format=format))
