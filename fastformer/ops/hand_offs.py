"""The cases that `auto` gives to torch's own kernels, because those are faster.

A tuned table overrides the published rules, and it alone can hand off training: SDPA's fused
backward adds with atomics, so the same seed would no longer give the same bits. Dropout is not
handed off, since cuDNN can round its rate to a 16th and FlashAttention 2 rounds it to a 256th.

The rule for sm_75 is the exception to both. That GPU has neither of those back ends, and torch's
memory-efficient attention keeps the rate.
"""

import math
import os
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import tuned
from ..kernels.target import architecture
from . import routing, turing
from .library import needs_dispatcher

TUNED = "the tuned table"
LAYER_NORM = "lone LayerNorm"  # sized by its elements


def attention_case(dim: int) -> str:
    """In half precision, with no mask or dropout. It is sized by the shorter of its two lengths."""
    return f"unmasked attention, dim {dim}"


class Rule(NamedTuple):
    case: str
    arch: int | None  # None for every GPU
    least: float
    most: float
    source: str
    needs_cudnn: bool = False


_FLASH_2 = "Dao 2023, FlashAttention-2, section 4.1"
_FLASH_3 = "Shah et al. 2024, FlashAttention-3, forward speed without a causal mask"
PUBLISHED = (
    # On an A100, from length 512 on, it is 1.3 to 1.5 times as fast as Triton's forward pass.
    Rule(attention_case(64), 80, 512, math.inf, _FLASH_2),
    Rule(attention_case(128), 80, 512, math.inf, _FLASH_2),
    # On an H100, cuDNN against Triton in TFLOP/s. At dim 64: 395 to 396 at length 2,048, and 408 to
    # 400 at 4,096. At dim 128: 497 to 323 at 512. FlashAttention 2 is slower than either.
    Rule(attention_case(64), 90, 4096, math.inf, _FLASH_3, needs_cudnn=True),
    Rule(attention_case(128), 90, 512, math.inf, _FLASH_3, needs_cudnn=True),
    # On an A100, Triton's kernel saves 7 us at 2^23 elements and 34 us at 2^24. Our launch costs
    # the host some 50 us more than torch's.
    Rule(LAYER_NORM, None, 0, 2**23, "Liger Kernel 0.2.1, benchmark data for layer_norm"),
)


# On a T4 our attention gets no tensor cores. It is kept for the lengths at which it takes under
# a tenth of the time of the layer's matmuls. For a token, forward and backward, those take
# 72 * width ** 2 FLOPs, and attention takes `length` scores for each 64 columns.
# The tables go by the size of an element. The rates are from NVIDIA's data sheet.
_INSTRUCTIONS_PER_SCORE = {2: 1352, 4: 1845}  # counted by benchmarks/test_recipes.py
_T4_INSTRUCTIONS = 4.05e12  # a second: half its float32 FLOPs, as an FMA is two
_T4_FLOPS = {2: 65e12, 4: 8.1e12}
_T4_ROW_BYTES = 512  # of a head, beyond which no tile fits the 64 KiB of shared memory
_T4 = "the instructions that ours needs without tensor cores"


@cache
def _turing_rule(itemsize: int, width: int) -> Rule:
    matmuls = 72 * width**2 / _T4_FLOPS[itemsize]
    per_key = width / 64 * _INSTRUCTIONS_PER_SCORE[itemsize] / _T4_INSTRUCTIONS
    # Graphs round lengths up, but never past a power of two. So they choose as eager calls do.
    longest = 2 ** int(0.1 * matmuls / per_key).bit_length() // 2
    return Rule("attention", turing.ARCH, longest + 1, math.inf, _T4)


def without_tensor_cores(
    x: Tensor, dtype: torch.dtype, heads: int, dim: int, length: int
) -> Rule | None:
    """The rule, if any, that gives torch an attention to so many keys, in any mode and mask."""
    if (
        not (x.is_cuda and turing.is_turing(x.device.index))
        or routing.obstacle(x)
        or not heads * dim
    ):
        return None
    if dtype.itemsize * dim > _T4_ROW_BYTES:
        return Rule("attention", turing.ARCH, 0, math.inf, "the shared memory that ours would need")
    forced = routing.current_backend() != "auto" or turing.is_checking()
    if forced or torch.are_deterministic_algorithms_enabled():
        return None
    if torch.compiler.is_compiling():  # a look at the length would tie its graph to one side
        return Rule("attention", turing.ARCH, 0, math.inf, _T4)
    rule = _turing_rule(dtype.itemsize, heads * dim)
    return rule if length >= rule.least else None


class CpuRule(NamedTuple):
    """A frozen model whose matmuls are in this dtype runs op by op on oneDNN, and not natively."""

    dtype: torch.dtype
    source: str


_HALF = "the native engine computes in float32 and int8; benchmarks/test_cpu_routes.py"
CPU_RULES = (CpuRule(torch.bfloat16, _HALF), CpuRule(torch.float16, _HALF))


def choice_name(case: str, training: bool) -> str:
    """The choice is (least, most) of the sizes that are handed off, or () for none."""
    return f"hand-off of {case}{tuned.TRAINING if training else ''}"


def are_open(x: Tensor) -> bool:
    """Whether our kernel would take `x`, and nothing rules out giving it away."""
    if not x.is_cuda:
        return False
    # Under a compiler, a look at the size would tie its graph to one side of a threshold.
    if routing.current_backend() != "auto" or needs_dispatcher(x) or routing.obstacle(x):
        return False
    return not torch.are_deterministic_algorithms_enabled()


def find(case: str, size: int, x: Tensor, training: bool) -> Rule | None:
    """The rule, if any, that hands off a case on the GPU of `x`, given that they `are_open`."""
    sizes = tuned.choice(x.get_device(), choice_name(case, training))
    if sizes is not None:
        inside = sizes and sizes[0] <= size <= sizes[1]
        return Rule(case, None, sizes[0], sizes[1], TUNED) if inside else None
    for rule in () if training else PUBLISHED:
        fits = rule.case == case and rule.least <= size <= rule.most
        if fits and rule.arch in (None, architecture(x.device)):
            return rule
    return None


def has_flash_attention() -> bool:
    """Where cuDNN declines a call, this stands between it and a quadratic fallback."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() and cuda.is_flash_attention_available()


def _prefers_cudnn() -> bool:
    """On sm_90, as `check_prefer_cudnn_attention` in torch's sdp_utils.cpp decides it."""
    if (
        not torch.backends.cuda.cudnn_sdp_enabled()
        or (torch.backends.cudnn.version() or 0) <= 91500
    ):
        return False
    return os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"


def for_attention(dim: int, length: int, x: Tensor, training: bool) -> Rule | None:
    """`find`, unless torch would not take the kernel that was measured."""
    rule = find(attention_case(dim), length, x, training)
    if rule is None or not has_flash_attention() or (rule.needs_cudnn and not _prefers_cudnn()):
        return None
    return rule


def reason(rule: Rule) -> str:
    return f"torch's own kernel is faster here, according to {rule.source}"
