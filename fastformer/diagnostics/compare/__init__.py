"""`compare`: the stock model beside ours, on the user's own input."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from ...api import accelerate, freeze
from ...engine.stack import stacks_of
from ...engine.state import state_of
from ...integrations import is_converted
from ...integrations.huggingface import has_fused_loss
from ...ops import routing
from ..clock import Clock
from ..explanation import Step, steps_of
from . import cost, differences
from .call import Call
from .padding import recording_padding, stacks_that_skip_padding
from .report import NOT_ACCELERATED, Comparison, slow_steps
from .sides import as_stock, refusing_optimizer_steps, without_dropout


def compare(model: Callable[..., object], /, *args: object, **kwargs: object) -> Comparison:
    """Run a model with and without fastformer on one input. The result prints as a table.

    It shows how far the outputs differ at the real positions, the time and the peak memory of a
    call on each side, and what did not run on the fast path. In training mode it also compares the
    gradients. Results are compared with dropout off, and times are taken with it on.

    A model that is still stock is tried with `accelerate(skip_padding=True)` in training mode, and
    with `freeze` in eval mode. The model, its gradients and the random state end as they began.
    No other thread may use the model meanwhile.

    Args:
        model: A module, a method such as `model.generate`, a pipeline, or a function.
        *args, **kwargs: What it is called with, several times on each side.

    Example:
        >>> layer = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True)
        >>> encoder = fastformer.freeze(torch.nn.TransformerEncoder(layer, 2), torch.int8)
        >>> fastformer.compare(encoder, torch.randn(2, 8, 64)).least_cosine > 0.99
        True
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    with ExitStack() as undo:
        undo.enter_context(refusing_optimizer_steps())
        return _compare(Call(model, args, kwargs, undo))


def _compare(call: Call) -> Comparison:
    models, clock = call.models, Clock(call.device)
    is_stock = not (stacks_of(models) or any(map(is_converted, models.modules())))
    for model in models if is_stock else ():
        accelerate(model, skip_padding=True)
    stacks, ops_without_stock_form = stacks_that_skip_padding(models), []
    with as_stock(models):
        with (
            without_dropout(models),
            recording_padding(models, stacks, call.paddings),
            routing.observing(lambda op, path, reason: ops_without_stock_form.append(op)),
            torch.compiler.set_stance("force_eager"),  # so that the hooks which record do run
        ):
            expected = call.results()
        stock_cost = cost.measure(call, clock)
    # Only now is the mode known, since a call such as `encode` switches to eval mode itself.
    for model in filter(stacks_of, models) if is_stock and not call.is_training else ():
        freeze(model)
    with without_dropout(models):
        found = call.results()
    our_cost = cost.measure(call, clock)
    with call.fresh_forward() as forward:
        steps = steps_of(forward, call.root)

    caption = [_our_form(models, steps, is_stock)]
    if ops_without_stock_form:
        caption.append("A part has no stock form, and ran on the reference back end in its place.")
    if expected.gradients:
        caption.append("Dropout is off for the differences. A timed call has dropout and backward.")
    elif call.is_training:
        caption.append("The call gives no gradients, so none are compared.")
    drops_logits = any(map(has_fused_loss, models.modules()))
    rows = differences.between(expected, found, call.paddings, drops_logits)
    return Comparison(rows, stock_cost, our_cost, slow_steps(steps, call.device), caption)


def _our_form(models: nn.Module, steps: list[Step], is_temporary: bool) -> str:
    """Going by what the call did, and not only by what the model was converted to."""
    paths = {step.path for step in steps}
    if paths <= {"torch", "transformers", "unavailable"}:
        return NOT_ACCELERATED
    frozen = [one for stack in stacks_of(models) if (one := state_of(stack).frozen) is not None]
    form = "frozen" if frozen else "accelerated"
    if frozen and frozen[0].dtype is not None:
        form += f" in {str(frozen[0].dtype).removeprefix('torch.')}"
    if is_temporary:
        form += ", for this comparison only"
    if frozen and "frozen" not in paths:
        form += ", but this call ran on the original weights"
    return f"Ours is {form}."
