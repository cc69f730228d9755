"""The self-attention that all clips share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mil_lightning.layers import Dropout


class ClipTransformer(nn.Module):
    """Adds a token per class to each clip, and mixes them by one multi-head self-attention. Order means nothing."""

    def __init__(self, width: int, heads: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(classes, width))
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.dropout = Dropout(dropout)
        self.out_norm = nn.LayerNorm(width)

    def forward(self, clips: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
        """K × T × D patches in; K × classes × D clip tokens and K × T × D contextual features out."""
        classes = len(self.tokens)
        sequence = torch.cat([self.tokens.expand(len(clips), -1, -1), clips], 1)
        normed = self.norm(sequence)
        empty = F.pad(~filled, (classes, 0))
        mixed, _ = self.attention(normed, normed, normed, key_padding_mask=empty, need_weights=False)
        sequence = self.out_norm(sequence + self.dropout(mixed))
        return sequence[:, :classes], sequence[:, classes:]
