"""A Linear whose weight is laid out once for the CPU. `F.linear` lays it out on every call.

Each takes (..., width) rows, and gives `residual + activation(x @ weight.T + bias)` in their dtype.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from ..reference.activation import FUNCTIONS

# oneDNN's function and variant for the activations that it may apply. Its ReLU turns NaN into 0,
# which would hide a model that has diverged.
_EPILOGUES = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}
_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_BLOCK_ROWS = _ROW_COUNTS[-1]
_LEAST_RANGE = 1e-30  # so that a constant row is not divided by 0
# A Python number would be made into a tensor, and cast, by each op that takes it.
_LEAST_STEP = torch.tensor(_LEAST_RANGE / 255, dtype=torch.float32, device="cpu")


class Matmul:
    """Torch's ordinary matmul, for a machine without oneDNN."""

    library = "torch"
    gated = False

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.dtype = weight, bias, weight.dtype

    def _multiply(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        return _finish(F.linear(x.to(self.dtype), self.weight, self.bias), activation, residual)

    def __call__(
        self, x: Tensor, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = self._multiply(x, activation, residual)
        # A float16 T5 carries its residual in float32, which it needs.
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        return y if y.dtype is dtype else y.to(dtype)

    def logits(self, x: Tensor, original: Tensor) -> Tensor:
        return self(x)


def _finish(y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    y = y if activation is None else FUNCTIONS[activation](y)
    if residual is None:
        return y
    return y.add_(residual) if y.dtype is residual.dtype else residual + y


def _in_few_shapes(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """oneDNN keeps memory for every shape that it has seen, so rows go in blocks of a few sizes."""
    results = []
    for block in x.reshape(-1, x.shape[-1]).split(_BLOCK_ROWS):
        count = len(block)
        spare = next(size for size in _ROW_COUNTS if size >= count) - count
        results.append(multiply(F.pad(block, (0, 0, 0, spare)) if spare else block)[:count])
    y = torch.cat(results) if len(results) > 1 else results[0]
    return y.view(*x.shape[:-1], y.shape[-1])


class PackedMatmul(Matmul):
    """The bias and the activation are applied while a tile is in registers.

    The residual is not, since oneDNN takes longer to set that up than a small add takes.
    """

    library = "oneDNN"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.weight = compat.onednn_pack(weight)

    def _multiply(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        x = x if x.dtype is self.dtype else x.to(self.dtype)
        inside, after = (activation, None) if activation in _EPILOGUES else (None, activation)
        epilogue = _EPILOGUES[inside]
        y = _in_few_shapes(lambda x: compat.onednn_linear(x, self.weight, self.bias, *epilogue), x)
        return _finish(y, after, residual)


@cache
def pairs_saturate() -> bool:
    """Without VNNI, a CPU adds each two neighbouring products in 16 bits.

    That is tried and not looked up, since oneDNN may be told to use less than the CPU has.
    """
    weight = compat.onednn_pack(torch.full((64, 64), 127, dtype=torch.int8, device="cpu"))
    x, ones = (
        torch.full((64, 64), 255, dtype=torch.uint8, device="cpu"),
        torch.ones(64, dtype=torch.float32, device="cpu"),
    )
    sums = compat.onednn_int8_linear(x, weight, ones, torch.zeros_like(ones).long())
    return bool((sums != 64 * 255 * 127).any())


def _channel_scales(weight: Tensor) -> Tensor:
    """Where pairs saturate, the sum of two neighbours has to fit into int8 as well.

    Rounded, it is then 128 at most, and 255 * 128 fits into 16 bits. That costs half a bit of
    precision or less on usual weights, where keeping all of them to 7 bits would cost a whole one.
    """
    largest = weight.abs().amax(1)
    if pairs_saturate():
        largest = largest.maximum((weight + weight.roll(1, 1)).abs().amax(1))
    return largest.clamp_min_(_LEAST_RANGE) / 127


class Int8Matmul(Matmul):
    """Each output channel's weights have a scale of their own, and each token its own range.

    With one range for all tokens, as in torch's dynamic quantisation, an outlier in one would
    coarsen all the others. A range that is symmetric around 0 would waste half of its steps on a
    token with one outlier, and takes MiniLM's worst cosine from 0.994 to 0.983.
    """

    library = "oneDNN int8"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        weight = weight.float()
        scales = _channel_scales(weight)
        integers = (weight / scales[:, None]).round_().to(torch.int8)
        super().__init__(weight, torch.zeros_like(scales) if bias is None else bias.float())
        self.weight, self.scales = compat.onednn_pack(integers), scales
        self.zero_points = torch.zeros_like(scales, dtype=torch.int64)
        self.sums = integers.sum(1) * scales

    def _multiply(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        """A NaN or an infinity reaches its token's results through `lowest` or `step`."""
        if not x.numel():  # oneDNN would drop an axis of the result
            return x.new_empty(*x.shape[:-1], len(self.scales))
        lowest = (x := x.float()).amin(-1, keepdim=True)
        x = x - lowest
        step = torch.add(_LEAST_STEP, x.amax(-1, keepdim=True), alpha=1 / 255)
        steps = x.div_(step).round_().int().byte()  # a cast straight to uint8 is not vectorised
        operands = (self.weight, self.scales, self.zero_points)
        y = _in_few_shapes(lambda x: compat.onednn_int8_linear(x, *operands), steps)
        # oneDNN knows no scale per token, so the rest cannot be its epilogue.
        assert self.bias is not None
        torch.addcmul(self.bias, y, step, out=y).addcmul_(lowest, self.sums)
        return _finish(y, activation, residual)


def lay_out(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Matmul:
    """To be computed in `dtype`, or without one in the weight's own."""
    if dtype == torch.int8:
        if compat.onednn_takes(dtype):
            return Int8Matmul(weight, bias)
        dtype = None  # `freeze` has warned of this
    dtype = dtype or weight.dtype
    kind = PackedMatmul if compat.onednn_takes(dtype) else Matmul
    return kind(
        weight.to(dtype).contiguous(), None if bias is None else bias.to(dtype).contiguous()
    )
