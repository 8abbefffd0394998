"""A stack of residual sublayers, written once for every module and model of the package.

A sublayer's branch stops short of its last bias. That bias, the dropout, the residual add and the
norm that follows are then one kernel. In a pre-norm stack the norm that follows is the next
sublayer's, so the whole stack is run as one list.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import routing
from ..ops.activation import activate
from ..ops.arguments import draw_seeds
from ..ops.layer_norm import add_norm
from ..reference.dropout import dropout as drop
from .children import activation_name, dropout_rate, linear_parameters, norm_parameters


class Branch(NamedTuple):
    """A sublayer's output is `hidden + bias`."""

    hidden: Tensor
    bias: Tensor | None = None

    def total(self) -> Tensor:
        return self.hidden if self.bias is None else self.hidden + self.bias.to(self.hidden.dtype)


class Sublayer(NamedTuple):
    """`norm(x + dropout(branch(x)))`, or with `norm_first`, `x + dropout(branch(norm(x)))`."""

    branch: Callable[[Tensor, Tensor | None], Branch]  # takes the input and a dropout seed
    dropout: nn.Module | None
    norm: nn.Module
    norm_first: bool
    # Only plain Linears read the input, so it may come in autocast's dtype.
    linear_input: bool = False


def project_out(linear: nn.Module, x: Tensor) -> Branch:
    """Apply a sublayer's last Linear, and leave its bias to the kernel that follows if one does."""
    parameters = linear_parameters(linear) if routing.obstacle(x) is None else None
    if parameters is None:
        return Branch(linear(x))
    return Branch(F.linear(x, parameters[0]), parameters[1])


def feed_forward(
    linear1: nn.Module,
    activation: Callable[[Tensor], Tensor],
    dropout: nn.Module | None,
    linear2: nn.Module,
    x: Tensor,
    seed: Tensor | None = None,
) -> Branch:
    """`linear2(dropout(activation(linear1(x))))`."""
    name, p = activation_name(activation), dropout_rate(dropout)
    reason = routing.obstacle(x, cuda_cpp=True)
    if reason is None and (name is None or p is None):
        reason = f"its {'activation' if name is None else 'dropout'} is custom or has hooks"
    if reason is not None or name is None or p is None:
        routing.note("bias_activation", "reference", reason or "")
        hidden = activation(linear1(x))
        if dropout is not None:
            hidden = dropout(hidden) if p is None else drop(hidden, p)
        return project_out(linear2, hidden)
    first, second = linear_parameters(linear1), linear_parameters(linear2)
    hidden, bias = (linear1(x), None) if first is None else (F.linear(x, first[0]), first[1])
    if second is None:
        return Branch(linear2(activate(hidden, bias, name, dropout_p=p, seed=seed)))
    return Branch(activate(hidden, bias, name, dropout_p=p, seed=seed, weight=second[0]), second[1])


def join(
    norm: nn.Module | None,
    dropout: nn.Module | None,
    branch: Branch,
    residual: Tensor | None,
    seed: Tensor | None = None,
    pre_norm: bool = False,
    for_matmul: bool = False,
) -> tuple[Tensor, Tensor]:
    """`ops.layer_norm.add_norm` on modules, calling those that cannot be fused."""
    p = dropout_rate(dropout)
    if p is None:
        assert dropout is not None
        routing.note("dropout", "module", "it is custom or has hooks")
        branch, p = Branch(dropout(branch.total())), 0.0
    parameters = None if norm is None else norm_parameters(norm)
    x, bias = branch
    if parameters is not None or residual is not None or bias is not None or p:
        x, residual = add_norm(
            x, residual, parameters,
            x_bias=bias, dropout_p=p, seed=seed, pre_norm=pre_norm, for_matmul=for_matmul,
        )  # fmt: skip
    if norm is None or parameters is not None:
        return x, x if residual is None else residual
    routing.note("add_norm", "module", "the norm is custom or has hooks")
    normed = norm(x)
    return normed, x if pre_norm else normed


def run(
    sublayers: Sequence[Sublayer], x: Tensor, training: bool, final_norm: nn.Module | None = None
) -> Tensor:
    """Apply the sublayers in turn, and then `final_norm`."""
    seeds: Sequence[Tensor | None] = (None,) * (2 * len(sublayers))
    if training and sublayers and routing.obstacle(x) is None:
        seeds = draw_seeds(len(seeds), x.device).view(-1, 1).unbind()
    hidden: Tensor | None = None
    for index, (branch, dropout, norm, norm_first, linear_input) in enumerate(sublayers):
        following = sublayers[index + 1] if index + 1 < len(sublayers) else None
        if hidden is None:
            hidden = x
            if norm_first:
                hidden, _ = join(norm, None, Branch(x), None, None, True, linear_input)
        output, seed = branch(hidden, seeds[2 * index]), seeds[2 * index + 1]
        if following is not None and following.norm_first == norm_first:
            norm = following.norm if norm_first else norm
            hidden, x = join(norm, dropout, output, x, seed, norm_first, following.linear_input)
            continue
        last: nn.Module | None = norm
        if norm_first:
            last, final_norm = (final_norm, None) if following is None else (None, final_norm)
        hidden, (x, _) = None, join(last, dropout, output, x, seed)
    return x if final_norm is None else join(final_norm, None, Branch(x), None)[0]
