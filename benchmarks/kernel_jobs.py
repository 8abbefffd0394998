"""Each kernel's job at a real shape, with the least work that it needs.

The least bytes are each operand read once and each result written once. The least instructions are
one per 16 of those bytes, one per 128 tensor FLOPs, and the job's arithmetic: one for each add,
multiply-add, comparison, exponential or conversion in its formula, and 6 for a dropout draw.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fastformer import kernels
from fastformer.kernels import extension
from fastformer.kernels.target import processors
from fastformer.ops import attention, decoding, layer_norm, search
from fastformer.reference.cross_entropy import Labels
from fastformer.reference.search import Beams, Rules
from tests import simulator
from tests.harness import binaries
from tests.harness.launchers import triton_launches

HALF, DRAW = torch.bfloat16, 6
DEVICE = torch.device("cuda", 0)


class Job(NamedTuple):
    run: Callable[[], object]
    bytes: int
    arithmetic: int
    flops: int = 0
    scores: int = 0
    # From the Triton kernels that ran, the machine instructions that all warps issued.
    issued: Callable[[list], float] | None = None


def _randn(*shape, dtype=HALF):
    return torch.randn(shape).to(DEVICE, dtype)


def _size(*tensors):
    return sum(x.nbytes for x in tensors if x is not None)


def _seed():
    return torch.tensor([1], device=DEVICE)


def packed_attention(mean, dtype=HALF, heads=2, *, tiny):
    """32 lengths at even quantiles of a log-normal with sigma 0.45. Every head costs the same."""
    quantiles = (torch.arange(count := 2 if tiny else 32) + 0.5) / count
    lengths = (mean * torch.exp(0.45 * torch.special.ndtri(quantiles) - 0.45**2 / 2)).round().int()
    starts = F.pad(lengths.cumsum(0), (1, 0)).to(DEVICE, torch.int32)
    qkv = _randn(int(lengths.sum()), 3 * heads * 64, dtype=dtype)
    inputs = (qkv, None, None, None, None, starts, starts, _seed(), 0.1, False, 0.125, heads, 0)
    out, stats = attention.forward(*inputs)
    scores, unit = heads * int(lengths.square().sum()), out.nbytes

    def job(run, tensors, arithmetic, products):
        return Job(run, tensors * unit, arithmetic * scores, products * 128 * scores, scores)

    forward = partial(attention.forward, *inputs)
    backward = partial(attention.backward, out, out, stats, False, *inputs)
    return {
        "both ways": job(lambda: (forward(), backward()), 12, 11 + 2 * DRAW, 7),
        "forward": job(forward, 4, 5 + DRAW, 2),
        "backward": job(backward, 8, 6 + DRAW, 5),
    }


def add_and_norm(rows, stored=HALF, *, tiny):
    """`stored` is the dtype of the parameters and of the residual, as float32 is under autocast."""
    rows, width = 8 if tiny else rows, 768
    x, residual, vector = (
        _randn(rows, width),
        *(_randn(*s, dtype=stored) for s in ((rows, width), (width,))),
    )
    seed, copy = _seed(), None if stored == HALF else stored
    forward = partial(
        layer_norm.forward, x, residual, vector, vector, vector, seed, 0.1, 1e-5, HALF, copy, True
    )
    y, y_copy, total, stats = forward()
    backward = partial(
        layer_norm.backward, y, residual, None, total, stats, vector, seed, 0.1, HALF, *[stored] * 4
    )

    def issued(is_backward, launched):
        shape = kernels.layer_norm.choose_shape(DEVICE, width, is_backward)
        blocks = programs = math.ceil(rows / shape.rows)
        if is_backward:
            programs = min(blocks, processors(DEVICE) * shape.programs)
        count = shape.warps * binaries.assembled(launched[0]).issued(programs, blocks)
        for kernel in launched[1:]:  # the partial sums' reduction
            own = 3 * width // 32
            trips = own * math.ceil(programs / 128)
            count += kernel.num_warps * binaries.assembled(kernel).issued(own, trips)
        return count

    moved = _size(x, residual, y, y_copy, total), _size(y, residual, total, x, residual)
    return {
        "forward": Job(forward, moved[0], (10 + DRAW) * x.numel(), issued=partial(issued, False)),
        "backward": Job(backward, moved[1], (14 + DRAW) * x.numel(), issued=partial(issued, True)),
    }


def activation(rows, *, tiny):
    rows, width = 8 if tiny else rows, 3072
    x, bias = _randn(rows, width), _randn(width, dtype=torch.float32)
    y, dx = torch.empty_like(x), torch.empty_like(x)
    forward = partial(extension.bias_activation, y, x, bias, _seed(), "gelu", 0.1)
    backward = partial(forward, (x, dx, torch.empty_like(bias)))

    def issued(is_backward, _):
        chunks, strips = math.ceil(rows / extension.activation_height(0, rows)), width // 256
        name = rf"bias_activation_kernelI13__nv_bfloat16\S+E1ELb1ELb{int(is_backward)}E"
        # A warp takes four rows in each trip of the forward loop, and two in the backward one.
        trips = rows * strips / (2 if is_backward else 4)
        count = binaries.in_the_extension(name).issued(8 * chunks * strips, trips)
        if is_backward:
            warps = 8 * width // 32
            reduction = binaries.in_the_extension("sum_chunks_kernelIf")
            count += reduction.issued(warps, warps * math.ceil(chunks / 64))
        return count

    return {
        "forward": Job(
            forward, 2 * x.nbytes, (12 + DRAW) * x.numel(), issued=partial(issued, False)
        ),
        "backward": Job(
            backward, 4 * x.nbytes, (19 + DRAW) * x.numel(), issued=partial(issued, True)
        ),
    }


def gated_activation(*, tiny):
    x = _randn(8 if tiny else 800, 2 * 1152)
    y = _randn(len(x), 1152)
    forward = partial(extension.gated_activation, y, x, _seed(), "gelu", 0.1)
    backward = partial(forward, (y.clone(), torch.empty_like(x)))

    def issued(is_backward, _):
        name = f"gated_activation_kernelI13__nv_bfloat16Lb1ELb{int(is_backward)}E"
        return binaries.in_the_extension(name).issued(y.numel() / 256, 0)

    size, count = _size(x, y), y.numel()
    return {
        "forward": Job(forward, size, (13 + DRAW) * count, issued=partial(issued, False)),
        "backward": Job(backward, 2 * size, (22 + DRAW) * count, issued=partial(issued, True)),
    }


def rotary(*, tiny):
    qkv = _randn(8 if tiny else 800, 3 * 768)
    table = _randn(len(qkv), 1, 64, dtype=torch.float32)
    launch = kernels.rotary.launch(len(qkv), 12, table.shape, 0, False, True, 12)
    turned = qkv[:, : 2 * 768]
    job = Job(partial(launch, qkv, qkv, table), _size(turned, turned, table), 3 * turned.numel())
    return {"in place": job}


def loss(smoothing, *, tiny):
    logits = _randn(2 if tiny else 256, 30528)
    target, ones = torch.arange(len(logits), device=DEVICE), torch.ones(len(logits), device=DEVICE)
    rows = partial(
        kernels.cross_entropy.rows,
        logits,
        30522,
        Labels(target, -100, smoothing),
        ones,
        ones.clone(),
    )
    return {"with its gradient": Job(rows, 2 * logits.nbytes, 9 * logits.numel())}


def search_step(*, tiny):
    sentences, beams, words, step = 1 if tiny else 16, 4, 50265, 31
    rows = sentences * beams
    logits, qkv = _randn(rows, 50272)[:, :words], _randn(rows, 3 * 768)
    cache = _randn(rows, step + 1, 2, 12, 64)
    with DEVICE:
        ids, scores = torch.zeros(sentences, beams, step + 3).long(), torch.zeros(sentences, beams)
        at, flags = torch.tensor([step]), torch.zeros(words, dtype=torch.uint8)
        origins = torch.zeros(rows, step + 2, dtype=torch.int32)
        lengths, searching = scores.long(), torch.ones(sentences, dtype=torch.bool)
        state = Beams(
            at,
            lengths.flatten(),
            ids,
            scores,
            ids.clone(),
            scores - math.inf,
            lengths.clone(),
            searching,
        )
        penalties, rules = torch.ones(step + 3), Rules(1, step + 2)
    best = partial(decoding.beam_topk, logits, scores, 2 * beams, [])
    attend = partial(decoding.cached_attention, qkv, cache, origins[:, :-1].contiguous(), at)
    rule = partial(search.score_tokens, logits, state, flags, None, rules)
    advance = partial(kernels.search.advance, state, *best(), origins, flags, penalties, rules)
    return {
        "cached attention": Job(attend, _size(cache, qkv) + qkv.nbytes // 3, 2 * cache.numel()),
        "top-k": Job(best, logits.nbytes, 5 * logits.numel()),
        "rules": Job(rule, 3 * logits.nbytes + words, 8 * logits.numel()),
        "bookkeeping": Job(advance, 2 * _size(ids, origins), 2 * ids.numel()),
    }


def delivery(*, tiny):
    source = _randn(4096 if tiny else 768 * 3072, dtype=torch.float32)
    target = torch.empty_like(source)
    addresses = torch.tensor([target.data_ptr()], device=DEVICE)
    copy = partial(kernels.delivery.deliver, addresses, 0, source)
    return {"copy": Job(lambda: (copy(), target), 2 * source.nbytes, 0)}


JOBS = {
    **{f"attention, mean length {n}": partial(packed_attention, n) for n in (15, 25, 50, 140)},
    "attention, mean length 25, float32": partial(packed_attention, 25, torch.float32),
    **{f"add and norm, {n} x 768": partial(add_and_norm, n) for n in (800, 8960)},
    "add and norm, 8960 x 768, autocast": partial(add_and_norm, 8960, torch.float32),
    **{f"GELU, {n} x 3072": partial(activation, n) for n in (800, 8960)},
    "gated GELU, 800 x 1152": gated_activation,
    "rotary positions, 800 x 768": rotary,
    "loss, 256 x 30522": partial(loss, 0.0),
    "loss, 256 x 30522, smoothed": partial(loss, 0.1),
    "search step, 16 x 4 beams, 50265 words": search_step,
    "gradient out of a graph, 768 x 3072": delivery,
}


def count(case: str, tiny: bool = False) -> dict[str, dict[str, float]]:
    """Instructions are per thread, as if every lane of a warp were busy."""
    rows = {}
    for name, job in JOBS[case](tiny=tiny).items():
        with triton_launches() as launched:
            events = [event for event in simulator.trace(job.run) if event.kind == "launch"]
        instructions = 32 * sum(event.instructions for event in events)
        least = job.bytes / 16 + job.flops / 128 + job.arithmetic
        row = rows[name] = {
            "ptx_per_byte": instructions / job.bytes,
            "times_least_instructions": instructions / least,
            "times_least_bytes": sum(event.bytes for event in events) / job.bytes,
        }
        if job.scores:
            row["ptx_per_score"] = instructions / job.scores
            row["times_least_flops"] = sum(event.flops for event in events) / job.flops
        if job.issued:
            row["machine_code_per_byte"] = 32 * job.issued(launched) / job.bytes
    return rows
