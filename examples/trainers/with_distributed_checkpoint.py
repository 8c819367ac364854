"""Train, then again from a `torch.distributed.checkpoint` in the middle of the second epoch."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp

import asyncdata as ad
from points import PIPELINE, Line, compare


def train(folder: str, resume: bool) -> Line:
    line, loader = Line(), ad.Loader(PIPELINE)
    optimizer, parts = torch.optim.SGD(line.parameters(), lr=0.3), {"model": line, "loader": loader}
    if resume:
        dcp.load(parts, checkpoint_id=folder)
    while loader.epoch < 4:
        for batch in loader:
            line(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == 11:
                dcp.save(parts, checkpoint_id=folder)
    return line


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder, resume=False)
    compare(train(folder, resume=True), unbroken)
