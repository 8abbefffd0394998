"""Compile every shipped configuration for every GPU, and hold the machine code to its targets.

    python -m tests.harness.machine_code [--sample] [--arch 90 ...] [--only TEXT]

The real ops make the launches, on a simulated GPU of each architecture that computes no values.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import triton

import fastformer as ff
from fastformer.engine.backends.kernels import rows
from fastformer.engine.backends.kernels.tape import Gradients, Run, Tape, play_back
from fastformer.engine.backends.table import Bound, Frame, Randomness
from fastformer.engine.context import Context
from fastformer.engine.layout import Layout
from fastformer.engine.plan import BRANCH, HIDDEN, RESIDUAL, AddNorm, NormSlots
from fastformer.kernels.attention import tiles
from fastformer.kernels.delivery import deliver
from fastformer.kernels.padding import pack, pad
from fastformer.kernels.renewal import Merge, MergeRenewal, Renewal
from fastformer.ops import disentangled, head_norm, turing
from fastformer.ops import search as search_ops
from fastformer.ops.attention import PackedSequences, Visibility, attend
from fastformer.ops.layer_norm import Norm, add_norm
from fastformer.ops.rotary import rotate
from fastformer.reference.dropout import Places
from fastformer.reference.search import Beams, Rules, Timestamps
from tests.simulator.environment import environment

from .binaries import report
from .launchers import triton_launches

ARCHS = (75, 80, 86, 89, 90, 100, 120)
TUNED = (80, 90)  # where spills and instruction counts are held to targets


class Case(NamedTuple):
    name: str
    arch: int
    run: partial
    no_spills: bool = False
    needs: str | None = None  # an opcode
    without_dropout: partial | None = None


def _leaf(*shape, dtype):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def _backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])


def _with_distances(q, k, v, features):
    length = q.shape[1]
    keys = Visibility(causal="causal" in features, distances=_leaf(4, 257, dtype=torch.float32))
    if "packed" in features:
        starts = torch.tensor([0, length // 2, length, length * 3 // 2], dtype=torch.int32)
        keys = keys._replace(sequences=PackedSequences(starts, starts, length, length))
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    else:
        keys = keys._replace(padding=torch.zeros(2, length, dtype=torch.bool))
    _backward(attend(*(x.transpose(1, 2) for x in (q, k, v)), keys, dropout_p=0.1, scale=1.0))


def attention(dtype, dim, length, features):
    group = 2 if "grouped" in features else 1
    q, k, v = (_leaf(2, length, heads, dim, dtype=dtype) for heads in (4, 4 // group, 4 // group))
    options = {"dropout_p": 0.1 * ("dropout" in features), "is_causal": "causal" in features}
    options["window"] = 64 if "window" in features else None
    if "distances" in features:
        return _with_distances(q, k, v, features)
    if "packed" in features:
        starts = torch.tensor([0, length // 2, length, length * 3 // 2])
        inputs = [x.flatten(0, 1) for x in (q, k, v)]
        _backward(
            ff.functional.varlen_attention(*inputs, starts, starts, length, length, **options)
        )
        return
    if "padded" in features:
        options["key_padding_mask"] = torch.zeros(2, length, dtype=torch.bool)
    if "bias" in features:
        options["attn_mask"] = _leaf(length, length, dtype=dtype)
    if "mask" in features:
        options["attn_mask"] = torch.ones(length, length, dtype=torch.bool)
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    _backward(ff.functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options))


def layer_norm(dtype, width):
    x, residual = _leaf(64, width, dtype=dtype), _leaf(64, width, dtype=torch.float32)
    weight, bias, x_bias = (_leaf(width, dtype=torch.float32) for _ in range(3))
    options = {"dropout_p": 0.1, "x_bias": x_bias, "return_sum": True}
    _backward(*ff.functional.dropout_add_layer_norm(x, residual, weight, bias, **options))


def placed_layer_norm(dtype, width):
    x, residual = _leaf(64, width, dtype=dtype), _leaf(64, width, dtype=torch.float32)
    weight, bias, x_bias = (_leaf(width, dtype=torch.float32) for _ in range(3))
    options = {"dropout_p": 0.1, "x_bias": x_bias, "places": Places(torch.arange(64), 128)}
    _backward(*add_norm(x, residual, Norm(weight, bias, 1e-5), pre_norm=True, **options))


def rms_norm(width, placed=False):
    x, residual = _leaf(64, width, dtype=torch.bfloat16), _leaf(64, width, dtype=torch.float32)
    norm = Norm(_leaf(width, dtype=torch.float32), None, 1e-6, rms=True)
    places = Places(torch.arange(64), 128) if placed else None
    _backward(*add_norm(x, residual, norm, dropout_p=0.1, pre_norm=True, places=places))


def layer_scale():
    """Only a fused layer gives the kernel a scale."""
    x, total = _leaf(64, 768, dtype=torch.bfloat16), _leaf(64, 768, dtype=torch.float32)
    bound = Bound(None, None, (), [_leaf(768, dtype=torch.float32)], ())
    frame = Frame(bound, Context(Layout(1, 64)), Randomness(), total)
    tape, grads = (
        Tape(Run(x.device, x.dtype, total.dtype), frame, range(1), {}, {}, False),
        Gradients(),
    )
    tape.values[BRANCH], tape.values[RESIDUAL], tape.waiting_bias = x, total, 0
    tape.wanted[BRANCH] = tape.wanted[RESIDUAL] = True
    norm = NormSlots(0, 0, 1e-6)
    rows.add_norm(AddNorm("", BRANCH, RESIDUAL, True, norm, True, True, scale=0), tape)
    grads.values[HIDDEN], grads.values[RESIDUAL] = x, total
    play_back(tape.steps, tape.saved, grads)


def rotary():
    _backward(rotate(_leaf(64, 3 * 768, dtype=torch.bfloat16), torch.empty(64, 2, 64), 0, 12))


def norm_of_heads(dim):
    qkv, weight = _leaf(64, 8 * dim, dtype=torch.bfloat16), _leaf(dim, dtype=torch.float32)
    settings = head_norm.Settings(0, 4, 2, 1e-6, True)
    _backward(head_norm.norm_and_rotate(qkv, torch.empty(64, 1, dim), weight, weight, settings))


def disentangled_attention(dtype, dim, length):
    qkv, tables = (
        _leaf(2 * length, 3 * 12 * dim, dtype=dtype),
        _leaf(512, 2 * 12 * dim, dtype=dtype),
    )
    starts, buckets = torch.zeros(3, dtype=torch.int32), torch.zeros(1025, dtype=torch.int32)
    keys = Visibility(sequences=PackedSequences(starts, starts, length, length))
    _backward(
        disentangled.attend(
            qkv, tables, buckets, keys, disentangled.Settings(12, True, True, 0.1, 0.1)
        )
    )


def search(beams):
    ids, scores = torch.zeros(2, beams, 9, dtype=torch.int64), torch.zeros(2, beams)
    state = Beams(ids[0, 0, :1], ids, ids, scores, ids, scores, ids, scores.bool())
    flags, rules = torch.zeros(50265, dtype=torch.uint8), Rules(1, 8)
    logits = torch.empty(2 * beams, len(flags), dtype=torch.bfloat16)
    values = search_ops.score_tokens(logits, state, flags, None, rules)[:2, : 2 * beams]
    search_ops.rule_logits(logits, state, flags, None, rules)
    search_ops.rule_timestamps(logits.float(), state, 1, Timestamps(48764, 48700, 48814))
    search_ops.advance(state, values, ids, ids.int(), flags, scores, rules)


def cross_entropy(dtype, words, weighted=False):
    hidden, weight = _leaf(2, 8, dtype=dtype), _leaf(words, 8, dtype=dtype)
    target = torch.zeros(2, dtype=torch.int64)
    options = {"label_smoothing": 0.1, "class_weight": torch.empty(words) if weighted else None}
    _backward(ff.functional.linear_cross_entropy(hidden, weight, target, **options))


def delivery():
    source = _leaf(4096, dtype=torch.float32)
    deliver(source.new_zeros(1, dtype=torch.int64), 0, source)


def renewal():
    copy, base, factor = torch.empty(64, 64, dtype=torch.half), *torch.empty(2, 64, 64)
    Renewal([copy], [base], 256)()
    MergeRenewal([Merge(copy, base, [(factor, factor, 1.0)])], 256)()


def padding():
    x, starts = torch.empty(64, 768, dtype=torch.half), torch.zeros(3, dtype=torch.int32)
    heads = pad(x, starts, 32).view(2, 32, 12, 64).transpose(1, 2)
    pack([heads] * 3, starts, 64, True)


def _variants(table, dim, strict):
    """The features that cost the most registers and shared memory, and the commonest ones."""
    if table == "dense mask":
        heaviest = ["bias causal padded dropout", "distances causal padded dropout"]
        return heaviest + ["mask fp16", "distances packed dropout fp16"] * strict
    if table == "float32":
        return [
            "bias causal grouped dropout" if dim == 64 else "causal padded dropout",
            "distances packed dropout",
        ]
    others = ["padded dropout", "packed causal dropout fp16", "packed window dropout"]
    return ["causal padded dropout"] + others * strict


def _attention_cases(arch):
    seen = set()
    for dtype, dense in ((torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)):
        table = tiles.table_name(arch, dtype, dense)
        for (dim, longest), plan in tiles.TABLES[table].items():
            length = int(min(longest, 1024))
            strict = arch in TUNED and dtype != torch.float32 and dim in (64, 128)
            if (dtype, dim, plan) in seen and not strict:
                continue  # two tables share this row
            seen.add((dtype, dim, plan))
            for features in _variants(table, dim, strict):
                run = partial(attention, torch.half if "fp16" in features else dtype, dim, length)
                headline = features == "padded dropout" and length >= 512
                yield Case(
                    f"attention [{table}] dim {dim}, length {length}: {features}",
                    arch,
                    partial(run, features),
                    strict,
                    "HGMMA" if headline and arch == 90 else None,
                    partial(run, "padded") if headline else None,
                )


def _turing_cases():
    """It has no bfloat16, and 64 KiB of shared memory."""
    for dtype, dim in [
        *itertools.product((torch.half, torch.float32), (64, 128)),
        (torch.half, 256),
    ]:
        for features in (
            "packed dropout",
            "bias causal padded dropout",
            "distances packed dropout",
        ):
            run = partial(attention, dtype, dim, 16, features)
            is_usual = dim == 64 and features == "packed dropout"
            yield Case(f"attention [turing] {dtype}, dim {dim}: {features}", 75, run, is_usual)
    for width in (768, 16384):
        yield Case(f"layer norm, width {width}", 75, partial(placed_layer_norm, torch.half, width))
    yield Case("cross entropy", 75, partial(cross_entropy, torch.half, 30522))
    for run in (renewal, padding, delivery):
        yield Case(run.__name__, 75, partial(run))


def cases(arch):
    if arch == 75:
        yield from _turing_cases()
        return
    yield from _attention_cases(arch)
    for dtype, width in (
        (torch.bfloat16, 768),
        (torch.bfloat16, 1024),
        (torch.float32, 2048),
        (torch.half, 16384),
    ):
        strict, sizes = arch in TUNED and width < 4096, f"{dtype}, width {width}"
        yield Case(f"layer norm {sizes}", arch, partial(layer_norm, dtype, width), strict)
        run = partial(placed_layer_norm, dtype, width)
        yield Case(f"layer norm with places, {sizes}", arch, run, strict)
    yield Case("RMSNorm", arch, partial(rms_norm, 1024), arch in TUNED)
    yield Case("RMSNorm with places", arch, partial(rms_norm, 1024, True), arch in TUNED)
    yield Case("layer scale", arch, partial(layer_scale), arch in TUNED)
    yield Case("rotary positions", arch, partial(rotary), True, "LDG.E.128")
    for dim in (128, 256):
        yield Case(f"norm of heads of {dim}", arch, partial(norm_of_heads, dim), True, "LDG.E.128")
    for dtype, dim, length in (
        (torch.bfloat16, 64, 16),
        (torch.bfloat16, 64, 512),
        (torch.float32, 64, 512),
    ):
        run, strict = (
            partial(disentangled_attention, dtype, dim, length),
            arch in TUNED and dtype == torch.bfloat16,
        )
        yield Case(f"disentangled attention {dtype}, dim {dim}, length {length}", arch, run, strict)
    yield Case(
        "class weights", arch, partial(cross_entropy, torch.half, 30522, True), arch in TUNED
    )
    for beams in (4, 16):
        yield Case(f"search, {beams} beams", arch, partial(search, beams), arch in TUNED)
    yield Case("cross entropy", arch, partial(cross_entropy, torch.half, 30522), True, "LDG.E.128")
    yield Case("renewal of frozen weights", arch, partial(renewal), True)
    yield Case("padding for torch's attention", arch, partial(padding), True, "STG.E.128")
    yield Case("delivery", arch, partial(delivery), True, "STG.E.128")


SAMPLE = {
    75: "[turing] torch.float16, dim 64: packed dropout",
    80: "[ampere] dim 64, length 1024: padded dropout",
    86: "[ampere] dim 128, length 1024",
    89: "layer norm torch.float32",
    90: "[hopper] dim 64, length 512: padded dropout",
    100: "layer norm torch.bfloat16, width 768",
    120: "[dense mask] dim 64, length 1024: bias",
}


def _compile(arch, run, disassemble=True):
    """Triton itself raises OutOfResources for a kernel past that GPU's shared memory."""
    torch.cuda.set_device(ARCHS.index(arch))
    # These GPUs compute no values, so the kernels could not pass their check at first use.
    turing._passed.update((ARCHS.index(75), group) for group in turing.GROUPS)
    with torch.device("cuda"), triton_launches() as kernels, ff.backend("fused"):
        run()
    return [report(kernel, disassemble) for kernel in kernels]


def _main_loop(kernel):
    """The instructions of the shortest loop that holds a matrix product."""
    return min(loop.total() for loop in kernel.loops if loop["HMMA"] + loop["HGMMA"])


def inspect(case):
    """Returns a line of findings and the targets missed."""
    try:
        kernels = _compile(case.arch, case.run, bool(case.needs or case.without_dropout))
    except Exception as error:
        return "", [f"{type(error).__name__}: {str(error)[-600:]}"]
    missed = [] if kernels else ["no kernel was launched"]
    for kernel in kernels:
        if case.no_spills and kernel.spilled_bytes:
            missed.append(f"{kernel.name} spills {kernel.spilled_bytes} bytes")
        if case.needs and not any(opcode.startswith(case.needs) for opcode in kernel.opcodes):
            missed.append(f"{kernel.name} has no {case.needs}")
    findings = "registers " + " ".join(str(kernel.registers) for kernel in kernels)
    findings += f", at most {max(kernel.shared_bytes for kernel in kernels) / 1024:.0f} KiB shared"
    if case.without_dropout:
        plain = _compile(case.arch, case.without_dropout)
        ratios = [_main_loop(a) / _main_loop(b) for a, b in zip(kernels, plain)]
        findings += ", dropout's instruction ratios " + " ".join(f"{ratio:.2f}" for ratio in ratios)
        missed += [f"dropout costs {ratio:.2f} times" for ratio in ratios if ratio > 2]
    return findings, missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--arch", type=int, nargs="+", choices=ARCHS, default=ARCHS)
    parser.add_argument("--only", default="", help="only cases whose name holds this text")
    parser.add_argument("--sample", action="store_true", help="one case per GPU")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    chosen = [
        case
        for arch in args.arch
        for case in cases(arch)
        if (SAMPLE[arch] if args.sample else args.only) in case.name
    ]
    failures = 0
    settings = {"SIMULATED_GPU_ASSEMBLE": "1", "SIMULATED_GPU_VALUES": "0"}
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    # For the workers: the simulator can only be loaded as a process starts.
    os.environ.update(environment(SIMULATED_GPUS=" ".join(map(str, ARCHS)), **settings))
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for case, (findings, missed) in zip(chosen, pool.map(inspect, chosen)):
            verdict = "".join(f"\n    MISSED: {target}" for target in missed)
            print(f"sm_{case.arch} {case.name}: {findings}{verdict}", flush=True)
            failures += bool(missed)
    print(f"Triton {triton.__version__}: {len(chosen) - failures} of {len(chosen)} cases pass")
    return 1 if failures or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
