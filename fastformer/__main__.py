"""`python -m fastformer`: what is installed, whether it is right here, and what it gains."""

import argparse
import copy
import platform
import sys
import time
from functools import partial
from importlib import metadata
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import __version__, accelerate
from .diagnostics.memory import saved_bytes
from .diagnostics.selfcheck import check_ops
from .kernels import extension
from .ops import routing
from .reference import tolerance

_WORDS = 64


class _Sizes(NamedTuple):
    batch: int
    length: int
    width: int
    layers: int


class _Reverser(nn.Module):
    """A stock Transformer that learns to reverse sentences. Id 0 is padding."""

    def __init__(self, sizes: _Sizes, dropout: float) -> None:
        super().__init__()
        _, length, width, layers = sizes
        self.words, self.positions = nn.Embedding(_WORDS, width), nn.Embedding(length, width)
        self.transformer = nn.Transformer(
            width, max(width // 64, 2), layers, layers, 4 * width, dropout, "gelu", batch_first=True
        )
        self.head = nn.Linear(width, _WORDS)

    def forward(self, src: Tensor, tgt: Tensor) -> Tensor:
        hidden = self.transformer(
            self.words(src) + self.positions.weight,
            self.words(tgt.roll(1, 1)) + self.positions.weight,
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(
                src.shape[1], src.device
            ).isinf(),
            src_key_padding_mask=src == 0,
            tgt_key_padding_mask=tgt == 0,
            memory_key_padding_mask=src == 0,
            tgt_is_causal=True,
        )
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tgt.flatten(), ignore_index=0)


def _batch(sizes: _Sizes, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(2, sizes.length, (sizes.batch, 1), generator=generator)
    position = torch.arange(sizes.length)
    src = torch.randint(1, _WORDS, (sizes.batch, sizes.length), generator=generator)
    tgt = src.gather(1, (lengths - 1 - position).clamp(min=0))
    return (src * (position < lengths)).to(device), (tgt * (position < lengths)).to(device)


def _train(model: nn.Module, sizes: _Sizes, steps: int, low: bool = False) -> tuple[Tensor, float]:
    """The losses, and the median time of a step in milliseconds."""
    device = next(model.parameters()).device
    optimizer, losses, times = torch.optim.SGD(model.parameters(), 0.05), [], []
    for step in range(steps):
        batch, start = _batch(sizes, step, device), time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=low):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach().cpu())  # also waits for the device
        times.append(time.perf_counter() - start)
    return torch.stack(losses), 1000 * median(times)


def _describe(device: torch.device) -> None:
    triton = next((d.version for d in metadata.distributions(name="triton")), "not installed")
    print(f"fastformer {__version__}, Python {platform.python_version()}, ", end="")
    print(f"torch {torch.__version__}, Triton {triton}")
    print("GPU:", torch.cuda.get_device_name(device) if device.type == "cuda" else "none")
    print("CUDA extension:", extension.load_error() or "loaded")
    probe = torch.empty(0, device=device)
    for name, cuda_cpp in (("Triton", False), ("CUDA", True)):
        reason = routing.obstacle(probe, cuda_cpp)
        print(f"{name} kernels:", f"not used, since {reason}" if reason else "in use")


def _check(device: torch.device) -> bool:
    print("\nOutputs and gradients against float64")
    dtypes = [torch.float32, torch.bfloat16] + [torch.float16] * (device.type == "cuda")
    passed = True
    for name, dtype, path, worst in check_ops(device, dtypes):
        verdict = f"allowed {worst.allowed:.1e}  {'ok' if worst.ok else 'WRONG ' + worst.name}"
        print(
            f"  {name:24}{str(dtype)[6:]:10}{path:11}error {worst.error:.1e}  {verdict}", flush=True
        )
        passed &= worst.ok
    return passed


def _compare(device: torch.device) -> bool:
    small, gpu = _Sizes(16, 24, 64, 2), device.type == "cuda"
    print("\nA stock nn.Transformer and its accelerated copy, on padded batches")
    stock = _Reverser(small, 0.0).to(device)

    def losses(model: nn.Module) -> dict[str, Tensor]:
        return {"losses": _train(copy.deepcopy(model), small, 10)[0]}

    ours = losses(accelerate(copy.deepcopy(stock)))
    (verdict,) = tolerance.judge(ours, losses, {"model": stock}, tolerance.MODEL)
    print(f"  Without dropout, 10 losses are within {verdict.error:.1e} of float64: ", end="")
    print("ok" if verdict.ok else "WRONG")

    sizes = _Sizes(64, 256, 512, 3) if gpu else _Sizes(16, 48, 128, 2)
    print(
        f"  With dropout 0.1, batch {sizes.batch}, length {sizes.length}, width {sizes.width}",
        end="",
    )
    print(", bfloat16 autocast:" if gpu else ", float32 on the CPU:")
    stock = _Reverser(sizes, 0.1).to(device)
    copies = [accelerate(copy.deepcopy(stock), skip_padding=skip) for skip in (False, True)]
    for name, model in zip(("stock", "accelerated", "skipping padding"), (stock, *copies)):
        with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
            saved = saved_bytes(model, partial(model, *_batch(sizes, 0, device))) / 2**20
        milliseconds = _train(model, sizes, 15 if gpu else 5, low=gpu)[1]
        print(f"    {name:18}{milliseconds:7.1f} ms per step {saved:8.1f} MiB kept for backward")
    return verdict.ok


def main() -> int:
    argparse.ArgumentParser("python -m fastformer", description=__doc__).parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    _describe(device)
    return 0 if all([_check(device), _compare(device)]) else 1


if __name__ == "__main__":
    sys.exit(main())
