"""Plans with random weights, and the explicit maths of any plan."""

from functools import cache
from itertools import accumulate, pairwise, starmap

import torch
import torch.nn.functional as F

from fastformer import native
from fastformer.engine import plan
from fastformer.engine.plan import BRANCH, GATE, HIDDEN, KEYS, MEMORY, RESIDUAL, VALUES
from fastformer.ops.attention import merge_heads, split_inputs
from fastformer.ops.disentangled import Settings, split_tables
from fastformer.reference import activation, attention, disentangled, layer_norm, rotary, tolerance
from tests.harness.compare import assert_within_tolerance


class Stack:
    """Each method appends ops, with new weights for them."""

    def __init__(self, width):
        self.width, self.ops, self.weights = width, [], []

    def slot(self, weight):
        self.weights.append(weight)
        return len(self.weights) - 1

    def vector(self, mean=0.0, size=None):
        return self.slot(mean + 0.2 * torch.randn(size or self.width))

    def add(self, op):
        self.ops.append(op)
        return self

    def count(self, kind):
        return sum(isinstance(op, kind) for op in self.ops)

    def project(self, x, outs, outputs, inputs=None, bias=True):
        inputs = inputs or self.width
        weight = self.slot(torch.randn(outputs, inputs) * inputs**-0.5)
        slots = plan.LinearSlots(weight, self.vector(size=outputs) if bias else None)
        return self.add(plan.Project("project", self.count(plan.Project), x, (slots,), outs, False))

    def attend(self, heads, kv_heads, dim, **options):
        number = self.count(plan.Attend)
        return self.add(plan.Attend("attend", number, heads, kv_heads, dim, dim**-0.5, **options))

    def add_norm(self, x=BRANCH, adds=True, pre_norm=False, rms=False, scale=False):
        norm = plan.NormSlots(self.vector(1.0), None if rms else self.vector(), 1e-6)
        options = {"rms": rms, "scale": self.vector(1.0) if scale else None}
        return self.add(plan.AddNorm("norm", x, RESIDUAL, adds, norm, pre_norm, True, **options))

    def keep_branch(self):
        """Makes BRANCH the result."""
        return self.add(plan.AddNorm("copy", BRANCH, RESIDUAL, False, None, False, False))

    def self_attention(self, x, heads, kv_heads, dim, table=None, **options):
        self.project(x, (BRANCH, KEYS, VALUES), (heads + 2 * kv_heads) * dim)
        if table is not None:
            self.add(plan.Rotate("rotate", table, heads, kv_heads, dim))
        self.attend(heads, kv_heads, dim, **options)
        return self.project(BRANCH, (BRANCH,), self.width, heads * dim)

    def cross_attention(self, x, heads, kv_heads, dim, memory_width):
        self.project(x, (BRANCH,), heads * dim)
        self.project(MEMORY, (KEYS, VALUES), 2 * kv_heads * dim, memory_width)
        self.attend(heads, kv_heads, dim, cross=True)
        return self.project(BRANCH, (BRANCH,), self.width, heads * dim)

    def feed_forward(self, inner, function="gelu", gated=False):
        self.project(HIDDEN, (BRANCH, GATE)[: 1 + gated], inner * (1 + gated))
        self.add(plan.Activate("activate", function, gated))
        return self.project(BRANCH, (BRANCH,), self.width, inner)

    def matrices(self, dtype=torch.float32):
        projects = [op for op in self.ops if isinstance(op, plan.Project)]
        linears = {op.number: native.Linear(*_read(self.weights, op.linears[0])) for op in projects}
        return native.pack(self.ops, linears, dtype)

    def program(self, dtype=torch.float32):
        return native.Program(self.ops, self.matrices(dtype), self.width)


def bert(width=40, heads=4, inner=72, layers=2):
    stack = Stack(width)
    for layer in range(layers):
        stack.self_attention(HIDDEN if layer else RESIDUAL, heads, heads, width // heads)
        stack.add_norm().feed_forward(inner).add_norm()
    return stack


def modern_encoder():
    """Pre-norm, with rotary tables, a window, grouped keys, a gate and a scale on its branches."""
    stack = Stack(44).add_norm(RESIDUAL, adds=False, pre_norm=True)
    for layer, window in enumerate((None, 5)):
        stack.self_attention(HIDDEN, 4, 2, 18, table=layer, window=window)
        stack.add_norm(pre_norm=True, scale=True).feed_forward(70, "silu", gated=True)
        stack.add_norm(pre_norm=layer == 0)
    return stack


def decoder(memory_width=28, **attention_options):
    """T5's kind, with two heads for each key head."""
    stack = Stack(36).add_norm(RESIDUAL, adds=False, pre_norm=True, rms=True)
    for layer in range(2):
        stack.self_attention(HIDDEN, 4, 2, 20, position_bias=True, **attention_options)
        stack.add_norm(pre_norm=True, rms=True).cross_attention(HIDDEN, 4, 2, 20, memory_width)
        stack.add_norm(pre_norm=True, rms=True).feed_forward(50, "gelu_tanh", gated=True)
        stack.add_norm(pre_norm=layer == 0, rms=True)
    return stack


def starts_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def rotary_tables(tokens, tables, dim):
    angles = 6 * torch.rand(tokens, tables, dim // 2)
    return torch.cat([angles.cos(), angles.sin()], -1)


def _read(weights, slots):
    return [None if slot is None else weights[slot] for slot in slots]


def _attend(op, qkv, batch):
    q, k, v = (x.unflatten(1, (-1, op.head_dim)).transpose(0, 1)[None] for x in qkv)
    starts, padding = batch.starts, batch.padding
    if op.cross:
        starts, padding = batch.memory_starts, batch.memory_padding
    distances = batch.distances if op.position_bias else None
    outs = []
    for queries, keys in zip(pairwise(batch.starts.tolist()), pairwise(starts.tolist())):
        own = q[:, :, slice(*queries)], k[:, :, slice(*keys)], v[:, :, slice(*keys)]
        mask = attention.with_window_and_distances(*own[:2], None, distances, op.window)
        hidden = None if padding is None else padding[None, slice(*keys)]
        out = attention.explicit(*own, mask, hidden, batch.causal and not op.cross, op.scale)
        outs.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(outs)


def _attend_disentangled(op, qkv, tables, batch):
    settings = Settings(op.heads, *op.disentangled, op.scale, 0.0)
    positions, outs = split_tables(tables, batch.buckets, settings), []
    for rows in starmap(slice, pairwise(batch.starts.tolist())):
        heads = split_inputs(qkv[rows], None, None, op.heads, 0)
        padding = None if batch.padding is None else batch.padding[None, rows]
        outs.append(
            merge_heads(disentangled.explicit(*heads, positions, op.scale, padding), False, 0)
        )
    return torch.cat(outs)


def _rotate(op, qkv, tables, weights):
    if op.norms:
        qkv = rotary.norm_heads(qkv, *_read(weights, op.norms[:2]), op.heads, *op.norms[2:])
    return rotary.explicit(qkv, tables, op.table, op.heads // op.kv_heads)


def _add_norm(op, values, weights):
    x = values[op.x] if op.scale is None else values[op.x] * weights[op.scale]
    normed = total = x + values[RESIDUAL] if op.adds else x
    if op.norm:
        weight, bias = _read(weights, op.norm[:2])
        vectors = weight + 1 if op.offset else weight, bias
        normed, _ = layer_norm.explicit(total, None, *vectors, eps=op.norm.eps, rms=op.rms)
    values[op.out] = total if op.pre_norm else normed
    if op.pre_norm or op.for_matmul:
        values[HIDDEN] = normed


def explicit(ops, weights, residual, batch, hidden=None, linear=F.linear):
    """Every value after the last op."""
    values = {RESIDUAL: residual, HIDDEN: hidden, MEMORY: batch.memory}

    def joined(*names):
        return torch.cat([values.pop(name) for name in names if name in values], -1)

    for op in ops:
        match op:
            case plan.Project():
                values[op.outs[0]] = linear(values[op.x], *_read(weights, op.linears[0]))
            case plan.Rotate():
                values[BRANCH] = _rotate(op, values[BRANCH], batch.rotary, weights)
            case plan.Attend() if op.disentangled:
                tables = values.get(plan.POSITIONS)
                values[BRANCH] = _attend_disentangled(op, values[BRANCH], tables, batch)
            case plan.Attend() if KEYS in values:
                qkv = values[BRANCH], *joined(KEYS, VALUES).chunk(2, -1)
                values[BRANCH] = _attend(op, qkv, batch)
            case plan.Attend():
                widths = [heads * op.head_dim for heads in (op.heads, op.kv_heads, op.kv_heads)]
                values[BRANCH] = _attend(op, values[BRANCH].split(widths, -1), batch)
            case plan.Activate():
                x = joined(BRANCH, GATE)
                values[BRANCH] = activation.explicit(x, None, op.function, gated=op.gated)
            case plan.AddNorm():
                _add_norm(op, values, weights)
            case plan.Select():
                values |= {name: values[name][batch.rows] for name in op.values}
    return values


@cache
def rotation():
    """What csrc/cpu/quantize.h multiplies each group of 128 channels by."""
    hadamard = torch.ones(1, 1)
    for _ in range(7):
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    bits = 0x13198A2E03707344_243F6A8885A308D3
    return torch.tensor([[1.0 - 2 * (bits >> i & 1)] for i in range(128)]) * hadamard


def linear_in_int8(x, weight, bias=None):
    """Explicit maths for int8: in float32 it rounds the operands, and as the oracle it does not.

    The tolerance rule then allows the error of rotated inputs of 191 levels, and weights of 255.
    """
    if x.dtype == torch.float64:
        return F.linear(x, weight, bias)

    def rounded(rows, levels):
        groups = F.pad(rows, (0, -rows.shape[-1] % 128)).unflatten(-1, (-1, 128)) @ rotation()
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / levels
        return ((groups / scale).round() * scale).flatten(-2)

    return F.linear(rounded(x, 95), rounded(weight, 127) / 128, bias)


def linear_for(dtype):
    return linear_in_int8 if dtype == torch.int8 else F.linear


def judge(actual, compute, weights, inputs, factor):
    """`compute(weights, **inputs)` is the explicit maths of the named results in `actual`."""

    def with_weights(**given):
        return compute([given.pop(f"slot {i}") for i in range(len(weights))], **given)

    slots = {f"slot {i}": weight for i, weight in enumerate(weights)}
    assert_within_tolerance(actual, with_weights, inputs | slots, factor)


def check(stack, x, batch=None, dtype=torch.float32, hidden=None, result=None):
    """Hold a stack's program, or a `result` of it, to the tolerance rule."""
    batch, before = batch or native.Batch(), x.clone()
    result = result or stack.program(dtype)(x, stack.weights, batch, hidden)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    actual = {name: out for name, out in result._asdict().items() if out is not None}

    def compute(weights, x, hidden, **fields):
        values = explicit(stack.ops, weights, x, native.Batch(**fields), hidden, linear_for(dtype))
        return {name: values[RESIDUAL if name == "residual" else HIDDEN] for name in actual}

    factor = tolerance.MODEL if stack.count(plan.Project) > 2 else tolerance.OP
    judge(actual, compute, stack.weights, {"x": x, "hidden": hidden, **batch._asdict()}, factor)
    return result
