"""The classic Transformer's parts, with its tutorial's signatures, on the fused ops."""

import math

import torch
from torch import Tensor, nn

from ..engine import fusable
from ..engine.backends.torch_ops import attend_heads
from ..engine.context import Context
from ..engine.layout import Batch, Layout, padded
from ..engine.lower import attend_op
from ..engine.spec import Attention, Called, FeedForward
from ..nn.attention import project_inputs
from ..ops import routing
from ..ops.activation import activate
from . import limits


def classic_layout(mask: Tensor | None, query: Tensor, key: Tensor) -> Layout:
    """From the tutorial's mask, where nonzero keeps. It broadcasts to (batch, queries, keys)."""
    shapes = [tuple(x.shape) for x in (query, key)]
    if query.dim() != 3 or key.dim() != 3 or query.shape[0] != key.shape[0]:
        raise ValueError(f"queries and keys must be (batch, length, d_model), got {shapes}")
    batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
    if mask is None:
        return Layout(batch, keys)
    shape = tuple(mask.shape)
    if (
        len(shape) != 3
        or shape[0] not in (1, batch)
        or shape[1:] not in ((1, keys), (queries, keys))
    ):
        raise ValueError(
            f"mask has shape {shape}, expected ({batch}, 1, {keys}) or ({batch}, {queries}, {keys})"
        )
    hidden = mask == 0
    if shape[1] == 1:
        described = Batch(batch, keys, padding=hidden[:, 0].expand(batch, keys), read=True)
    else:
        described = Batch(batch, keys, mask=hidden[:, None])
    return padded(described, query.device)


class MultiHeadedAttention(nn.Module):
    """`attn(query, key, value, mask)` on (batch, length, d_model). In `mask`, True keeps."""

    def __init__(self, h: int, d_model: int, dropout: float = 0.1) -> None:
        super().__init__()
        if h < 1 or d_model % h:
            raise ValueError(f"d_model={d_model} must be a multiple of the h={h} heads")
        self.h, self.d_k = h, d_model // h
        self.linears = nn.ModuleList(nn.Linear(d_model, d_model) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def _describe(self, cross: bool = False) -> Attention:
        *inputs, out = [fusable.linear(linear) for linear in self.linears]
        head_dim = fusable.out_features(self.linears[0], self.h * self.d_k) // self.h
        rate = self.dropout.p if self.dropout.training else 0.0
        return Attention(self, tuple(inputs), out, self.h, self.h, head_dim, rate, cross=cross)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        shapes = [tuple(x.shape) for x in (query, key, value)]
        if len(shapes[0]) != 3 or shapes[1] != shapes[2] or shapes[0][::2] != shapes[1][::2]:
            raise ValueError(f"query, key and value must be (batch, length, d_model), got {shapes}")
        attention, layout = self._describe(), classic_layout(mask, query, key)
        with routing.inside(self):
            projected = project_inputs(attention, query, key, value)
            attended = attend_heads(attend_op(attention), projected, layout.keys, Context(layout))
        return self.linears[3](attended)


class PositionwiseFeedForward(nn.Module):
    """`w_2(dropout(relu(w_1(x))))`."""

    def __init__(self, d_model: int, d_ff: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.w_1 = nn.Linear(d_model, d_ff)
        self.w_2 = nn.Linear(d_ff, d_model)
        self.dropout = nn.Dropout(dropout)

    def _describe(self) -> FeedForward:
        up, down = fusable.linear(self.w_1), fusable.linear(self.w_2)
        return FeedForward(up, "relu", down, fusable.dropout(self.dropout))

    def forward(self, x: Tensor) -> Tensor:
        hidden, rate = self.w_1(x), fusable.dropout(self.dropout)
        if isinstance(rate, Called):
            return self.w_2(self.dropout(hidden.relu()))
        with routing.inside(self):
            down = fusable.matrix(self.w_2)
            if down is None or not routing.is_ordinary(down.weight):
                return self.w_2(activate(hidden, None, "relu", dropout_p=rate))
            out = activate(hidden, None, "relu", dropout_p=rate, weight=down.weight)
        return out if down.bias is None else out + down.bias.to(out.dtype)


class Embeddings(nn.Module):
    """Token embeddings, scaled by the square root of `d_model`."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        limits.check_size("d_model", d_model, limits.MAX_WIDTH)
        limits.check_size("vocab", vocab, limits.MAX_ROWS)
        limits.check_total({"d_model": d_model, "vocab": vocab}, int(d_model) * int(vocab))
        self.lut = nn.Embedding(vocab, d_model)
        self.d_model = d_model

    def forward(self, x: Tensor) -> Tensor:
        return self.lut(x) * math.sqrt(self.d_model)


def sinusoids(length: int, d_model: int, device: str | None = None) -> Tensor:
    """(1, length, d_model)."""
    if torch.empty(0, device=device).is_meta:  # where arithmetic first imports for seconds
        return torch.empty(1, length, d_model, device=device)
    column = torch.arange(d_model, device=device)
    rates = torch.exp(column // 2 * (-2 * math.log(1e4) / d_model))
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())[None]


class PositionalEncoding(nn.Module):
    """Adds sinusoidal positions to (batch, length, d_model), and applies dropout."""

    pe: Tensor

    def __init__(self, d_model: int, dropout: float = 0.1, max_len: int = 5000) -> None:
        super().__init__()
        if isinstance(max_len, float) and max_len % 1 == 0:  # as in max_len=1e4
            max_len = int(max_len)
        limits.check_size("d_model", d_model, limits.MAX_WIDTH)
        limits.check_size("max_len", max_len, limits.MAX_ROWS)
        sizes = {"d_model": d_model, "max_len": max_len}
        limits.check_total(sizes, int(d_model) * int(max_len), limits.MAX_SINUSOIDS)
        limits.check_number("dropout", dropout, 1)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("pe", sinusoids(max_len, d_model))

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
        return fusable.logits(self.proj, x).log_softmax(-1)
