"""Train from torchdata's StatefulDataLoader, then again from its state in the middle of an epoch."""

import copy

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import asyncdata as ad
from points import PIPELINE, Line, compare


def train(checkpoint: dict) -> Line:
    line, step = copy.deepcopy(checkpoint.get("model", Line())), checkpoint.get("step", 0)
    optimizer = torch.optim.SGD(line.parameters(), lr=0.3)
    batches = StatefulDataLoader(ad.as_dataset(PIPELINE), batch_size=None, num_workers=2)
    if checkpoint:
        batches.load_state_dict(checkpoint["data"])
    while step < 32:
        for batch in batches:
            line(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) == 11:
                checkpoint.update(model=copy.deepcopy(line), step=step, data=batches.state_dict())
    return line


if __name__ == "__main__":
    unbroken = train(checkpoint := {})
    compare(train(checkpoint), unbroken)
