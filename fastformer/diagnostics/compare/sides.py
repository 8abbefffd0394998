"""Putting a model into the state that one side of the comparison needs, and back again."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...integrations import STATE_ATTRIBUTES, snapshot, stock_class
from ...ops.routing import backend


@contextmanager
def _setting(target: object, name: str, value: object) -> Iterator[None]:
    """It goes past `__setattr__`, which a config may use to check or to pass on a value."""
    own = vars(target)
    before, own[name] = own[name], value
    try:
        yield
    finally:
        own[name] = before


@contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """Like `restore`, but frozen weights and graphs are only put aside, and come back afterwards.

    The model is changed in place, because a function that calls it would not call a copy.
    """
    with ExitStack() as undo:
        undo.enter_context(backend("reference"))  # for the parts that have no stock form
        for module in model.modules():
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = stock_class(type(module))
            for name in vars(module).keys() & STATE_ATTRIBUTES:
                undo.enter_context(_setting(module, name, None))
        yield


def _dropout_rates(holder: object) -> list[str]:
    """The names of its attributes that are such rates: `p`, `attention_dropout`, `layerdrop`."""
    is_dropout = "drop" in type(holder).__name__.lower()
    return [
        name
        for name, value in vars(holder).items()
        if isinstance(value, float) and value and ("drop" in name or (is_dropout and name == "p"))
    ]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Eval mode would not do, since it also turns off checkpointing and the fused loss."""
    training = [module for module in model.modules() if module.training]
    configs = [vars(module).get("config") for module in training]
    with ExitStack() as undo:
        for holder in [*training, *(config for config in configs if hasattr(config, "__dict__"))]:
            for name in _dropout_rates(holder):
                undo.enter_context(_setting(holder, name, 0.0))
        yield


@contextmanager
def keeping_random_state() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """A call may update them, as it does the running mean of a BatchNorm."""
    before = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not buffer.is_meta and buffer.layout == torch.strided
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in before:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not torch.equal(buffer, values):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(values)


@contextmanager
def keeping_gradients(tensors: Iterable[Tensor]) -> Iterator[None]:
    """They are None meanwhile. Their values are saved too, since DDP may reuse their memory."""
    before = [(x, x.grad, None if x.grad is None else x.grad.clone()) for x in tensors]
    try:
        for x, _, _ in before:
            x.grad = None
        yield
    finally:
        for x, gradient, values in before:
            x.grad = gradient
            if gradient is not None and values is not None:
                with torch.no_grad():
                    gradient.copy_(values)


@contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Afterwards the model has the classes, attributes, buffers and gradients that it has now."""
    put_back = snapshot(model)
    with keeping_buffers(model), keeping_gradients(model.parameters()):
        try:
            yield
        finally:
            put_back()


@contextmanager
def refusing_optimizer_steps() -> Iterator[None]:
    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(
            "compare repeats the call and leaves the weights as they are, so the call must not "
            "step an optimizer. Let it return the loss"
        )

    with register_optimizer_step_pre_hook(refuse):
        yield
