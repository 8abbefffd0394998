"""Contests for the shapes of the norm's and the activation's kernels."""

import itertools
from functools import partial

import torch
from torch import Tensor

from ...kernels import extension, tuned
from ...kernels import layer_norm as norm_kernels
from ...kernels.layer_norm import Shape
from ...kernels.target import processors
from ...kernels.tuned import Choice
from ...ops import layer_norm as norm_op
from ...ops.activation import activate
from ...reference import activation as activation_reference
from ...reference import layer_norm as norm_reference
from ..clock import Step
from ..selfcheck import worst_result
from .session import Contest

_WIDTHS = (768, 1024, 512, 384)
_RATE, _HALF, _FULL = 0.1, torch.bfloat16, torch.float32


def _randn(*shape: int, dtype: torch.dtype = _HALF) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _seed() -> Tensor:
    return torch.tensor([7], device="cuda")


def _norm_workload(width: int, backward: bool, tokens: int) -> Step:
    """As in a post-norm layer under autocast."""
    x, residual = _randn(tokens, width), _randn(tokens, width, dtype=_FULL)
    vector, seed = _randn(width, dtype=_FULL), _seed()
    inputs = (x, residual, vector, vector, vector, seed, _RATE, 1e-5, _HALF, _FULL, True)
    if not backward:
        return partial(norm_op.forward, *inputs)
    y, y_copy, total, stats = norm_op.forward(*inputs)
    assert y is not None
    dtypes = (_HALF, _FULL, _FULL, _FULL, _FULL)
    return partial(norm_op.backward, y, y_copy, None, total, stats, vector, seed, _RATE, *dtypes)


def _norm_is_right(width: int) -> bool:
    device, seed = torch.device("cuda", torch.cuda.current_device()), _seed()
    shape = norm_kernels.choose_shape(device, width, backward=True)
    rows = 3 * processors(device) * shape.programs * shape.rows + 5  # fills the loop's pipeline
    with tuned.trying(device.index, {}):
        ones = torch.ones(rows, width, device="cuda")
        kept = norm_op.add_norm(ones, None, None, dropout_p=_RATE, seed=seed)[0] != 0

    def ours(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, x_bias: Tensor) -> Tensor:
        norm = norm_op.Norm(weight, bias, 1e-5)
        return norm_op.add_norm(x, residual, norm, x_bias=x_bias, dropout_p=_RATE, seed=seed)[0]

    def explicit(
        x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, x_bias: Tensor
    ) -> Tensor:
        factors = kept.double() / (1 - _RATE)
        return norm_reference.explicit(x, residual, weight, bias, x_bias, dropout=factors)[0]

    # The dtypes decide which elements a thread holds. The mixed ones are those of autocast.
    for x_dtype, dtype in ((_FULL, _FULL), (_HALF, _HALF), (_HALF, _FULL)):
        vectors = [_randn(width, dtype=dtype) for _ in range(3)]
        inputs = [_randn(rows, width, dtype=x_dtype), _randn(rows, width, dtype=dtype), *vectors]
        if not worst_result(ours, explicit, inputs, grads=True).ok:
            return False
    return True


def _shapes(width: int, default: Shape, backward: bool) -> list[Choice]:
    found = []
    for columns, warps, per_thread in itertools.product((128, 256, 512, 1024), (2, 4, 8), (4, 8)):
        rows, parts = 32 * warps * per_thread // columns, -(-width // columns)
        if rows and parts * per_thread <= 32 and parts * columns < 1.5 * width:
            # As many threads on an SM as the default has.
            found.append(Shape(columns, rows, warps, max(1, 8 // warps)))
    found.sort(key=lambda shape: sum(a != b for a, b in zip(shape, default)))
    if backward:  # these need no other binary
        found = [s._replace(programs=times * s.programs) for s in found[:8] for times in (1, 2)]
    return [tuple(shape) for shape in found[: 16 if backward else 10]]


def _describe_shape(backward: bool, choice: Choice) -> str:
    columns, rows, warps, programs = choice
    return f"{rows} rows in parts of {columns}, {warps} warps" + f", {programs} per SM" * backward


def _activation_rows(many: bool, tokens: int) -> int:
    return max(tokens, extension.MANY_ROWS) if many else min(tokens, 1024)


def _activation_workload(many: bool, tokens: int) -> Step:
    x, bias = _randn(_activation_rows(many, tokens), 3072), _randn(3072, dtype=_FULL)
    forward = partial(extension.bias_activation, torch.empty_like(x), x, bias, None, "gelu", 0.0)
    grads = (torch.randn_like(x), torch.empty_like(x), torch.empty_like(bias))
    return lambda: (forward(), forward(grads))


def _activation_is_right(many: bool) -> bool:
    x, ours = (
        _randn(_activation_rows(many, 700) + 3, 264),
        partial(activate, dropout_p=_RATE, seed=_seed()),
    )
    with tuned.trying(x.get_device(), {}):
        kept = ours(torch.ones_like(x), None, "relu") != 0
    explicit = partial(activation_reference.explicit, dropout=kept.double() / (1 - _RATE))
    both = [partial(function, activation="gelu") for function in (ours, explicit)]
    return worst_result(both[0], both[1], [x, _randn(264)], grads=True).ok


def _norm_contest(device: torch.device, width: int, backward: bool) -> Contest:
    default = norm_kernels.choose_shape(device, width, backward)
    return Contest(
        norm_kernels.choice_name(width, backward),
        tuple(default),
        _shapes(width, default, backward),
        partial(_norm_workload, width, backward),
        partial(_norm_is_right, width),
        partial(_describe_shape, backward),
    )


def _activation_contest(device: torch.device, many: bool) -> Contest:
    rows = _activation_rows(many, 1)
    return Contest(
        extension.height_choice_name(rows),
        (extension.activation_height(device.index, rows),),
        [(height,) for height in (64, 32, 128, 16, 256)],
        partial(_activation_workload, many),
        partial(_activation_is_right, many),
        lambda choice: f"{choice[0]} rows per block",
    )


def contests(device: torch.device) -> list[Contest]:
    with tuned.trying(device.index, {}):
        found = [_norm_contest(device, *case) for case in itertools.product(_WIDTHS, (False, True))]
        if not extension.device_error(device.index):
            found += [_activation_contest(device, many) for many in (False, True)]
    return found
