"""`compare`: the stock model beside ours, on the user's own input."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from ...api import accelerate, freeze
from ...engine.stack import stacks_of
from ...engine.state import state_of
from ...freeing import refuse_if_freed
from ...integrations import is_converted
from ...ops import routing
from ..clock import Clock
from ..explanation import Step, steps_of
from . import cost, differences
from .call import Call
from .padding import recording_padding, skipping_stacks
from .report import Comparison
from .sides import as_stock, refusing_optimizer_steps, unchanged, without_dropout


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

        def protect(module: nn.Module) -> None:
            refuse_if_freed(module, "comparing this model with stock")
            undo.enter_context(unchanged(module))

        return _compare(Call(model, args, kwargs, protect))


def _compare(call: Call) -> Comparison:
    models, clock = call.models, Clock(call.device)
    on_trial = len(models) > 0 and not (
        stacks_of(models) or any(map(is_converted, models.modules()))
    )
    if on_trial:
        for model in models:
            accelerate(model, skip_padding=True)
    skipping = skipping_stacks(models)
    our_ops: list[str] = []
    with as_stock(models):
        with (
            without_dropout(models),
            recording_padding(models, skipping, call.paddings),
            routing.observing(lambda op, path, reason: our_ops.append(op)),
            torch.compiler.set_stance("force_eager"),  # so that the hooks which record do run
        ):
            expected = call.results()
        stock_cost = cost.measure(call, clock)
    # Only now is the mode known, since a call such as `encode` switches to eval mode itself.
    if on_trial and not any(model.training for model in models):
        for model in filter(stacks_of, models):
            freeze(model)
    with without_dropout(models):
        found = call.results()
    our_cost = cost.measure(call, clock)
    with call.prepared() as prepared:
        steps: list[Step] = steps_of(prepared, call.root)
    if call.device.type == "cpu":  # where a search's bookkeeping has no faster path than torch's
        steps = [step for step in steps if step.op != "advance_beams"]
    return Comparison(
        differences.between(expected, found, call.paddings),
        stock_cost,
        our_cost,
        steps,
        _caption(models, on_trial, bool(expected.gradients), has_stock=not our_ops),
    )


def _caption(models: nn.Module, on_trial: bool, trains: bool, has_stock: bool) -> list[str]:
    """What was compared."""
    frozen = [one for stack in stacks_of(models) if (one := state_of(stack).frozen) is not None]
    form = "frozen" if frozen else "accelerated"
    if frozen and frozen[0].dtype is not None:
        form += f" in {str(frozen[0].dtype).removeprefix('torch.')}"
    lines = [f"Ours is {form}{', for this comparison only' * on_trial}."]
    if not has_stock:
        lines.append("A part has no stock form, and ran on the reference back end in its place.")
    if trains:
        lines.append("Dropout is off for the differences. A timed call has dropout and backward.")
    return lines
