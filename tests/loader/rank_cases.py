"""The jobs of `saved_states/ranks-2/`: states of format version 2 on several ranks, with the epoch's rest.

Never change a case. `python tests/loader/rank_cases.py` records those that are missing.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

from saved_epochs import as_json, drawn, write_files

import asyncdata as ad

RANKS = Path(__file__).with_name("saved_states") / "ranks-2"


def cases(folder):
    """By name: the pipeline, the loader's options, the world size, and how many batches each rank took."""
    tars = ad.items(ad.Records(folder / "*.tar", index=folder / "indexes"), shuffle=True)
    records = tars | ad.map(lambda sample: int(sample["cls"]))
    lines = ad.read(folder / "*.jsonl", shuffle=True, block_size=90, interleave=3)
    blocks = lines | ad.map(lambda row: row["n"]) | ad.shuffle(5)
    weights = ad.Schedule({0: [3, 1], 30: [1, 2], 90: [1, 1]})
    schedule = ad.mix([blocks, ad.items(range(200, 260), shuffle=True)], weights, until="each_once")
    work = ad.random_map(drawn) | ad.batch(3)
    steps = {"global_batch": 12, "uneven": "allow"}
    return {
        "records": (records | work, {}, 3, 4),
        "blocks-3-lanes-on-2": (blocks | work, {"lanes": 3}, 2, 7),
        "schedule-2-lanes-on-3": (schedule | work, {"lanes": 2}, 3, 5),
        "records-between-steps": (records | work, steps, 2, 6),
        "records-within-a-step": (records | work, steps, 2, 5),
        "blocks-between-steps": (blocks | work, {**steps, "lanes": 3}, 2, 6),
        "schedule-within-a-step": (schedule | work, {**steps, "lanes": 4}, 2, 7),
    }


def record(pipeline, options, size, taken):
    """The rest comes from the iterators that the states were saved on, and so owes nothing to them."""
    local, rest = [], []
    for rank in range(size):
        with ad.Loader(pipeline, seed=7, rank=rank, world_size=size, **options) as loader:
            loader.set_epoch(1)
            batches = iter(loader)
            assert len(list(islice(batches, taken))) == taken
            local.append(loader.state_dict())
            rest.append(as_json(batches))
    assert json.loads(local[0]["asyncdata"])["version"] == 2
    return {"whole": ad.merge_states(local), "local": local, "rest": rest}


if __name__ == "__main__":
    RANKS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases(write_files(Path(scratch))).items():
            if not (path := RANKS / f"{name}.json").exists():
                path.write_text(json.dumps(record(*case), separators=(",", ":")) + "\n")
