"""Stock torch beside fastformer on this machine: kernel by kernel, in training and in serving."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from ..api import accelerate, freeze
from ..reference import tolerance
from .clock import Clock, forward_backward
from .compare import compare
from .memory import saved_bytes

RATE = 0.1
_VOCAB_SIZE = 64


class Sizes(NamedTuple):
    batch: int
    length: int
    width: int
    layers: int

    @property
    def heads(self) -> int:
        return max(self.width // 64, 2)


class _Reverser(nn.Module):
    """A stock Transformer that learns to reverse sequences. Id 0 is padding."""

    def __init__(self, sizes: Sizes, dropout: float) -> None:
        super().__init__()
        _, length, width, layers = sizes
        self.tokens, self.positions = nn.Embedding(_VOCAB_SIZE, width), nn.Embedding(length, width)
        self.transformer = nn.Transformer(
            width, sizes.heads, layers, layers, 4 * width, dropout, "gelu", batch_first=True
        )
        self.head = nn.Linear(width, _VOCAB_SIZE)

    def forward(self, src: Tensor, tgt: Tensor) -> Tensor:
        hidden = self.transformer(
            self.tokens(src) + self.positions.weight,
            self.tokens(tgt.roll(1, 1)) + self.positions.weight,
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(
                src.shape[1], src.device
            ).isinf(),
            src_key_padding_mask=src == 0,
            tgt_key_padding_mask=tgt == 0,
            memory_key_padding_mask=src == 0,
            tgt_is_causal=True,
        )
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tgt.flatten(), ignore_index=0)


def _batch(sizes: Sizes, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(2, sizes.length, (sizes.batch, 1), generator=generator)
    position = torch.arange(sizes.length)
    src = torch.randint(1, _VOCAB_SIZE, (sizes.batch, sizes.length), generator=generator)
    tgt = src.gather(1, (lengths - 1 - position).clamp(min=0))
    return (src * (position < lengths)).to(device), (tgt * (position < lengths)).to(device)


def _stepper(
    model: nn.Module, batches: list[tuple[Tensor, Tensor]], low: bool
) -> Callable[[], Tensor]:
    optimizer, stream = torch.optim.SGD(model.parameters(), 0.05), itertools.cycle(batches)

    def step() -> Tensor:
        src, tgt = next(stream)
        with torch.autocast(src.device.type, torch.bfloat16, enabled=low):
            loss = model(src, tgt)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def check_training(device: torch.device, steps: int) -> tolerance.Verdict:
    """The losses of a small accelerated model without dropout, against the stock one's."""
    sizes = Sizes(16, 24, 64, 2)
    stock, batches = (
        _Reverser(sizes, 0.0).to(device),
        [_batch(sizes, i, device) for i in range(steps)],
    )

    def losses(model: nn.Module) -> dict[str, Tensor]:
        step = _stepper(copy.deepcopy(model), batches, low=False)
        return {"losses": torch.stack([step() for _ in batches]).cpu()}

    ours = losses(accelerate(copy.deepcopy(stock)))
    return tolerance.judge(ours, losses, {"model": stock}, tolerance.MODEL)[0]


class StepCost(NamedTuple):
    name: str
    ms: float
    kept_mib: float | None  # for backward. A graph holds its own, which autograd does not see.


def whole_steps(clock: Clock, sizes: Sizes) -> Iterator[StepCost]:
    """Of an `nn.Transformer` on padded batches with dropout, on a GPU under bfloat16 autocast."""
    device, gpu = clock.device, clock.device.type == "cuda"
    stock, batches = _Reverser(sizes, RATE).to(device), [_batch(sizes, i, device) for i in range(3)]
    forms: dict[str, Callable[[nn.Module], nn.Module]] = {
        "stock": lambda model: model,
        "accelerated": accelerate,
        "skipping padding": partial(accelerate, skip_padding=True),
    }
    if gpu:
        forms["with graphs too"] = partial(accelerate, skip_padding=True, graphs=True)
    for name, convert in forms.items():
        model, kept = convert(copy.deepcopy(stock)), None
        if "graphs" not in name:
            with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
                kept = saved_bytes(model, partial(model, *batches[0])) / 2**20
        step = _stepper(model, batches, low=gpu)
        for _ in range(2 * len(batches) * gpu):  # compiles and captures
            step()
        yield StepCost(name, 1000 * clock.wall_seconds(step), kept)


class ServingCost(NamedTuple):
    batch: str
    dtype: str
    stock_ms: float
    ms: float
    least_cosine: float

    @property
    def ok(self) -> bool:
        return self.least_cosine > (0.99 if self.dtype == "int8" else 0.99999)


def serving(sizes: Sizes) -> Iterator[ServingCost]:
    """Of a frozen `nn.TransformerEncoder` on the CPU.

    Stock takes torch's own fast path for inference, which skips the padding too.
    """
    batch, length, width, layers = sizes
    layer = nn.TransformerEncoderLayer(
        width, sizes.heads, 4 * width, RATE, "gelu", batch_first=True
    )
    encoder, x = nn.TransformerEncoder(layer, layers), torch.randn(batch, length, width)
    padding = _batch(sizes, 0, x.device)[0] == 0
    batches = {
        f"a query of {min(length, 8)} tokens": (x[:1, :8], None),
        f"{batch} padded sentences": (x, padding),
    }
    for dtype in (None, torch.int8):
        freeze(encoder, dtype)
        for name, (states, mask) in batches.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
                report = compare(encoder, states, src_key_padding_mask=mask)
            times = 1000 * report.stock.seconds, 1000 * report.ours.seconds
            yield ServingCost(
                name, "int8" if dtype else "float32", *times, report.least_cosine or 0.0
            )


class KernelCost(NamedTuple):
    name: str
    stock_ms: float
    ms: float


def kernels(clock: Clock, sizes: Sizes) -> Iterator[KernelCost]:
    """Each op forward and backward in bfloat16, beside the torch ops that it replaces."""
    batch, length, width, _ = sizes
    heads, tokens, vocab_size = sizes.heads, batch * length, 32 * width
    padding = _batch(sizes, 0, clock.device)[0] == 0
    target = torch.randint(vocab_size, (tokens,), device=clock.device)
    cases: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor], list[tuple[int, ...]]]] = {
        "attention, padded": (
            partial(
                F.scaled_dot_product_attention, attn_mask=~padding[:, None, None], dropout_p=RATE
            ),
            partial(
                functional.scaled_dot_product_attention, key_padding_mask=padding, dropout_p=RATE
            ),
            [(batch, heads, length, width // heads)] * 3,
        ),
        "add + LayerNorm": (
            lambda x, skip, *rest: F.layer_norm(skip + F.dropout(x, RATE), (width,), *rest),
            partial(functional.dropout_add_layer_norm, dropout_p=RATE),  # type: ignore[dict-item]
            [(tokens, width), (tokens, width), (width,), (width,)],
        ),
        # Torch adds the bias inside the matmul before, so neither side has one here.
        "GELU": (
            lambda x: F.dropout(F.gelu(x), RATE),
            partial(
                functional.bias_activation_dropout, bias=None, activation="gelu", dropout_p=RATE
            ),
            [(tokens, 4 * width)],
        ),
        "linear + cross entropy": (
            lambda x, weight: F.cross_entropy(F.linear(x, weight), target),
            partial(functional.linear_cross_entropy, target=target),
            [(tokens, width), (vocab_size, width)],
        ),
    }
    for name, (stock, ours, shapes) in cases.items():
        leaves = [
            torch.randn(shape, dtype=torch.bfloat16, device=clock.device, requires_grad=True)
            for shape in shapes
        ]
        yield KernelCost(
            name,
            *(
                1000 * clock.wall_seconds(forward_backward(partial(f, *leaves), leaves))
                for f in (stock, ours)
            ),
        )
