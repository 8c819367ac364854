"""A GPT that is small enough to train on one core."""

import torch
from torch import nn

WIDTH = 32


class TinyGPT(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.places = nn.Embedding(length, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        # Scoring every token at every place would take most of a step. GPT-2's common tokens have low ids,
        # so this scores the higher ones only where one of them is the answer.
        self.head = nn.AdaptiveLogSoftmaxWithLoss(
            WIDTH, vocabulary, cutoffs=[1000, 5000, 20_000], div_value=2
        )

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each next token. `labels` are unshifted, and -100 at padding."""
        length = input_ids.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.tokens(input_ids) + self.places.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        real = labels[:, 1:] != -100
        return self.head(self.norm(hidden)[:, :-1][real], labels[:, 1:][real]).loss
