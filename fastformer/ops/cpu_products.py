"""A Linear whose weight is laid out once for the CPU. `F.linear` lays it out on every call.

Each takes (..., width) rows, and gives `residual + activation(x @ weight.T + bias)` in their dtype.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from ..reference.activation import FUNCTIONS

# oneDNN's function and variant for the activations that it may apply.
_EPILOGUES = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}
_ZERO = 128  # the uint8 that stands for an activation of 0


class Product:
    """Torch's ordinary product, for a machine without oneDNN."""

    library = "torch"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.dtype = weight, bias, weight.dtype

    def _multiply(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        return _finish(F.linear(x.to(self.dtype), self.weight, self.bias), activation, residual)

    def __call__(
        self, x: Tensor, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = self._multiply(x, activation, residual)
        return y if y.dtype is x.dtype else y.to(x.dtype)


def _finish(y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    y = y if activation is None else FUNCTIONS[activation](y)
    if residual is None:
        return y
    return y.add_(residual) if y.dtype is residual.dtype else residual + y


class PackedProduct(Product):
    """The bias, and the activation or the residual, are applied while a tile is in registers."""

    library = "oneDNN"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.weight = _compat.onednn_pack(weight)

    def _multiply(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        x = x if x.dtype is self.dtype else x.to(self.dtype)
        if residual is not None and activation is None and residual.dtype is self.dtype:
            return _compat.onednn_linear_plus(x, self.weight, self.bias, residual.contiguous())
        # Its ReLU turns NaN into 0, which would hide a model that has diverged.
        inside, after = (None, activation) if activation == "relu" else (activation, None)
        y = _compat.onednn_linear(x, self.weight, self.bias, *_EPILOGUES[inside])
        return _finish(y, after, residual)


@cache
def largest_weight() -> int:
    """Without VNNI, a CPU adds pairs of products in 16 bits, so weights must keep to 7.

    That is tried and not looked up, since oneDNN may be told to use less than the CPU has.
    """
    weight = _compat.onednn_pack(torch.full((64, 64), 127, dtype=torch.int8, device="cpu"))
    x, ones = (
        torch.full((64, 64), 255, dtype=torch.uint8, device="cpu"),
        torch.ones(64, dtype=torch.float32, device="cpu"),
    )
    sums = _compat.onednn_int8_linear(x, weight, ones, torch.zeros_like(ones).long(), None)
    return 127 if (sums == 64 * 255 * 127).all() else 63


class Int8Product(Product):
    """Each output channel's weights have a scale of their own, and so has each token.

    With one scale for all tokens, as in torch's dynamic quantisation, an outlier in one would
    coarsen all the others, and a sentence's result would depend on its batch.
    """

    library = "oneDNN int8"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        weight = weight.float()
        scales = _largest_of_each_row(weight) / largest_weight()
        integers = (weight / scales).round_().to(torch.int8)
        super().__init__(weight, weight.new_zeros(len(weight)) if bias is None else bias.float())
        self.weight, self.scales = _compat.onednn_pack(integers), scales[:, 0] / 127
        self.zeros = torch.zeros_like(self.scales, dtype=torch.int64)
        self.offsets = -_ZERO * integers.sum(1) * self.scales  # takes `_ZERO` out again
        self.rounding = weight.new_tensor(_ZERO + 0.5)  # a cast rounds down

    def _multiply(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        largest = _largest_of_each_row(x := x.float())
        # By way of int32, since torch's direct cast is not vectorised.
        integers = torch.addcdiv(self.rounding, x, largest, value=127).int().byte()
        y = _compat.onednn_int8_linear(integers, self.weight, self.scales, self.zeros, self.offsets)
        # oneDNN knows no scale per token, so the rest cannot be its epilogue.
        assert self.bias is not None
        return _finish(torch.addcmul(self.bias, y, largest, out=y), activation, residual)


def _largest_of_each_row(x: Tensor) -> Tensor:
    """Never 0. It keeps a NaN or an infinity, and through it the row's results do."""
    return x.abs().amax(-1, keepdim=True).clamp_min_(1e-30)


def lay_out(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Product:
    """To be computed in `dtype`, or without one in the weight's own."""
    if dtype == torch.int8:
        if _compat.onednn_takes(dtype):
            return Int8Product(weight, bias)
        dtype = None  # `freeze` has warned of this
    dtype = dtype or weight.dtype
    kind = PackedProduct if _compat.onednn_takes(dtype) else Product
    return kind(
        weight.to(dtype).contiguous(), None if bias is None else bias.to(dtype).contiguous()
    )
