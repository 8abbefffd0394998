"""The classic Transformer's parts, with its tutorial's signatures, on the fused ops."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.attention import attend_heads, project_separately
from ..nn.masks import Masks
from ..nn.sublayers import Branch, feed_forward, project_out
from ..ops.attention import Visibility
from ..ops.host import upload


def classic_masks(mask: Tensor | Masks | None, query: Tensor, key: Tensor) -> Masks:
    """From the tutorial's form, where nonzero keeps. It broadcasts to (batch, queries, keys)."""
    if isinstance(mask, Masks):
        return mask
    if mask is None:
        return Masks(Visibility())
    batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
    shape = tuple(mask.shape)
    if (
        len(shape) != 3
        or shape[0] not in (1, batch)
        or shape[1:] not in ((1, keys), (queries, keys))
    ):
        raise ValueError(
            f"mask has shape {shape}, expected ({batch}, 1, {keys}) or ({batch}, {queries}, {keys})"
        )
    keep = upload(mask.bool(), query.device)
    if shape[1] == 1:
        return Masks(Visibility(padding=~keep[:, 0].expand(batch, keys)))
    return Masks(Visibility(mask=keep[:, None]))


class MultiHeadedAttention(nn.Module):
    """`attn(query, key, value, mask)` on (batch, length, d_model). In `mask`, True keeps."""

    def __init__(self, h: int, d_model: int, dropout: float = 0.1) -> None:
        super().__init__()
        if h < 1 or d_model % h:
            raise ValueError(f"d_model={d_model} must be a multiple of the h={h} heads")
        self.h, self.d_k = h, d_model // h
        self.linears = nn.ModuleList(nn.Linear(d_model, d_model) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def _heads(
        self, query: Tensor, key: Tensor, value: Tensor, masks: Masks, seed: Tensor | None = None
    ) -> Tensor:
        projections = project_separately([*self.linears][:3], query, key, value)
        p = self.dropout.p if self.dropout.training else 0.0
        return attend_heads(projections, masks, self.h, 0, p, seed)

    def _branch(
        self, memory: Tensor | None, masks: Masks, x: Tensor, seed: Tensor | None
    ) -> Branch:
        source = x if memory is None else memory
        return project_out(self.linears[3], self._heads(x, source, source, masks, seed))

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        shapes = [tuple(x.shape) for x in (query, key, value)]
        if len(shapes[0]) != 3 or shapes[1] != shapes[2] or shapes[0][::2] != shapes[1][::2]:
            raise ValueError(f"query, key and value must be (batch, length, d_model), got {shapes}")
        return self.linears[3](self._heads(query, key, value, classic_masks(mask, query, key)))


class PositionwiseFeedForward(nn.Module):
    """`w_2(dropout(relu(w_1(x))))`."""

    def __init__(self, d_model: int, d_ff: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.w_1 = nn.Linear(d_model, d_ff)
        self.w_2 = nn.Linear(d_ff, d_model)
        self.dropout = nn.Dropout(dropout)

    def _branch(self, x: Tensor, seed: Tensor | None = None) -> Branch:
        return feed_forward(self.w_1, F.relu, self.dropout, self.w_2, x, seed)

    def forward(self, x: Tensor) -> Tensor:
        return self._branch(x).total()


class Embeddings(nn.Module):
    """Token embeddings, scaled by the square root of `d_model`."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        self.lut = nn.Embedding(vocab, d_model)
        self.d_model = d_model

    def forward(self, x: Tensor) -> Tensor:
        return self.lut(x) * math.sqrt(self.d_model)


class PositionalEncoding(nn.Module):
    """Adds sinusoidal positions to (batch, length, d_model), and applies dropout."""

    pe: Tensor

    def __init__(self, d_model: int, dropout: float = 0.1, max_len: int = 5000) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        column = torch.arange(d_model)
        angles = torch.arange(max_len)[:, None] * torch.exp(
            column // 2 * (-2 * math.log(1e4) / d_model)
        )
        table = torch.where(column % 2 == 0, angles.sin(), angles.cos())
        self.register_buffer("pe", table[None])

    def check_length(self, length: int) -> None:
        if length > self.pe.shape[1]:
            raise ValueError(f"the length is {length}, but there are {self.pe.shape[1]} positions")

    def forward(self, x: Tensor) -> Tensor:
        self.check_length(x.shape[1])
        return self.dropout(x + self.pe[:, : x.shape[1]])


class Generator(nn.Module):
    """Turns hidden states into log-probabilities over the vocabulary."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        self.proj = nn.Linear(d_model, vocab)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x).log_softmax(-1)
