"""What the trainer examples share: points on a line, and a model that fits them."""

import torch

import asyncdata as ad


def point(n: int) -> dict[str, torch.Tensor]:
    return {"x": torch.tensor([n / 64]), "y": torch.tensor([3 * n / 64 + 1])}


PIPELINE = ad.items(range(64), shuffle=True) | ad.map(point) | ad.batch(8) | ad.collate()


class Line(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.slope, self.height = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.slope * x + self.height - y).square().mean()}


def compare(resumed: Line, unbroken: Line) -> None:
    found = [(line.slope.item(), line.height.item()) for line in (resumed, unbroken)]
    if found[0] != found[1]:
        raise SystemExit(f"The weights differ: {found}")
    print("Resumed to the same weights: y = {:.3f} x + {:.3f}".format(*found[0]))
