"""Checking the kernels on a GPU that Triton does not promise, before they first run there.

Each op is checked once per process, in float16 and in float32, against its explicit maths. If one
fails, all our kernels step aside on that GPU, since dropout's masks assume that all or none run.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .. import kernels
from ..generation.options import Options
from ..generation.search import Search
from ..ops.activation import activate
from ..ops.attention import PackedSequences, Visibility, attend
from ..ops.layer_norm import Norm, add_norm
from ..reference import activation, attention, layer_norm
from ..reference.search import Timestamps
from .selfcheck import Case, cases, worst_result

_RATE = 0.25
_SELF_CHECKS = {  # those of `python -m fastformer` that stand for each group of kernels
    "layers": (
        "attention", "short sequences", "window + position bias", "rotary positions",
        "head norm + rotary", "add + RMSNorm", "gated GELU",
    ),
    "linear_cross_entropy": ("linear + cross entropy",),
    "search": ("cached attention", "beam top-k"),
}  # fmt: skip


def _dropping_cases(device: torch.device) -> list[Case]:
    """The kernels as training calls them. Each mask is read off a call on ones."""
    seed, ones = torch.tensor([7], device=device), torch.ones(14, 768, device=device)
    dropping = {"dropout_p": _RATE, "seed": seed}
    rows_kept = add_norm(ones, None, None, **dropping)[0]  # type: ignore[arg-type]
    activations_kept = activate(ones, None, "relu", **dropping)  # type: ignore[arg-type]
    starts = torch.tensor([0, 9, 14], dtype=torch.int32, device=device)
    packed = Visibility(sequences=PackedSequences(starts, starts, 9, 9))
    identity = torch.eye(14, 64, device=device)[None, None]
    # With equal scores, and values that pick a key each, the output is the weights themselves.
    weights = attend(0 * identity, identity, identity, packed, **dropping)[..., :14]  # type: ignore[arg-type]
    first = torch.arange(14, device=device) < 9

    def packed_explicit(qkv: Tensor) -> Tensor:
        q, k, v = qkv[None, None].chunk(3, -1)
        kept = (weights != 0) / (1 - _RATE)
        return attention.explicit(q, k, v, first[:, None] == first, dropout=kept)[0, 0]

    def norm(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return add_norm(x, skip, Norm(weight, bias, 1e-5), **dropping)[0]  # type: ignore[arg-type]

    def norm_explicit(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return layer_norm.explicit(x * rows_kept.to(x), skip, weight, bias)[0]

    return [
        Case(
            "packed attention with dropout",
            lambda qkv: attend(qkv, None, None, packed, heads=1, **dropping),  # type: ignore[arg-type]
            packed_explicit,
            [(14, 3 * 64)],
        ),
        Case("dropout + add + LayerNorm", norm, norm_explicit, [*[(14, 768)] * 2, *[(768,)] * 2]),
        Case(
            "bias + GELU + dropout",
            partial(activate, activation="gelu", **dropping),  # type: ignore[arg-type]
            lambda x, bias: activation.explicit(x, bias, "gelu", activations_kept.to(x)),
            [(14, 768), (768,)],
        ),
    ]


def _copies_are_right(device: torch.device) -> bool:
    """Those that move tokens around torch's attention, gradients out of a graph, and weights."""
    x = torch.arange(5 * 32, dtype=torch.float32, device=device).view(5, 32)
    starts = torch.tensor([0, 3, 5], dtype=torch.int32, device=device)
    padded = kernels.padding.pad(x, starts, 3)
    packed = kernels.padding.pack([padded.view(2, 3, 2, 16).transpose(1, 2)], starts, 5, False)
    delivered, renewed, merged = (torch.zeros_like(x) for _ in range(3))
    kernels.delivery.deliver(torch.tensor([delivered.data_ptr()], device=device), 0, x)
    kernels.renewal.Renewal([renewed], [x], 256)()
    down, up = x[:1].clone(), x[:, :1].clone()
    kernels.renewal.MergeRenewal([kernels.renewal.Merge(merged, x, [(down, up, 1.0)])], 256)()
    copies = (padded[:5], packed, delivered, renewed, merged - up * down)
    return all(torch.equal(copy, x) for copy in copies) and not padded[5].any()


class _Bigrams:
    """A decoder whose logits depend on the latest token alone."""

    known = True

    def __init__(self, table: Tensor) -> None:
        self.table = table

    def reserve(self, positions: int) -> None: ...
    def feed(self, so_far: Tensor, step: Tensor) -> None: ...
    def select(self, sequences: Tensor) -> None: ...

    def logits(self, latest: Tensor, step: Tensor) -> Tensor:
        return self.table[latest]


def _searches_are_right(device: torch.device) -> bool:
    table = torch.randn(40, 40, generator=torch.Generator().manual_seed(0), device="cpu")

    def search(options: Options, on: torch.device) -> Tensor:
        start = torch.tensor([[3], [4]], device=on)
        return Search(_Bigrams(table.to(on)), options, table[:2].to(on)).run(start).tokens.cpu()

    greedy = Options((2,), 0, 6, no_repeat_ngram_size=2, repetition_penalty=1.5)
    timed = greedy._replace(timestamps=Timestamps(first=30, text_end=26, last_initial=33))
    settings = (greedy, greedy._replace(beams=3), timed)
    return all(torch.equal(search(one, device), search(one, table.device)) for one in settings)


def _checks(group: str, device: torch.device) -> Iterator[tuple[str, Callable[[], bool]]]:
    generator = torch.Generator().manual_seed(0)  # the user's random state stays as it is

    def agrees(case: Case, dtype: torch.dtype) -> bool:
        drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in case.shapes]
        inputs = [x.to(device, dtype) for x in drawn]
        return worst_result(case.ours, case.explicit, inputs, case.differentiable).ok

    chosen = [case for case in cases(device) if case.name in _SELF_CHECKS[group]]
    for case in chosen + (_dropping_cases(device) if group == "layers" else []):
        for dtype in (torch.float16, torch.float32):
            yield f"{case.name} in {dtype}", partial(agrees, case, dtype)
    if group == "layers":
        yield "copying", partial(_copies_are_right, device)
    if group == "search":
        yield "search", partial(_searches_are_right, device)


def first_failure(group: str, device: torch.device) -> str | None:
    """What is wrong with a group of kernels on this GPU, if anything is."""
    name = "a kernel"
    try:
        with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            for name, check in _checks(group, device):
                if not check():
                    return f"{name} disagrees with the reference"
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernels
    except Exception as error:  # as when Triton cannot compile for this GPU
        return f"{name} fails with {type(error).__name__}: {str(error).strip()[:200]}"
    return None
