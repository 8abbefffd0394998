"""`warm_up`: capturing a model's graphs before it serves."""

from collections.abc import Callable

from torch import nn

from ..engine.stack import stacks_of
from ..engine.state import own_state


def warm_up(model: nn.Module, work: Callable[[], object]) -> None:
    """Capture the CUDA graphs that `work` needs now, and none later.

    While a graph is being captured, `torch.cuda.synchronize()` fails on other threads, and on torch
    2.11 so does sampling. So call this before a server starts its threads. Afterwards a call takes
    the next larger graph, or runs eagerly if there is none.

    Args:
        model: A frozen model, or one with graphs.
        work: Calls the model as the server will, on batches of many sizes up to the largest. It may
            be run twice.

    Example:
        >>> model, x = fastformer.freeze(torch.nn.Transformer(16, 2, 1, 1)), torch.randn(9, 2, 16)
        >>> fastformer.warm_up(model, torch.no_grad()(lambda: [model(x[:n], x) for n in (3, 9)]))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not callable(work):
        raise TypeError(f"work must be a function that calls the model, got {type(work).__name__}")
    if not (ledgers := [own_state(stack).ledger for stack in stacks_of(model)]):
        found = f"fastformer found no stack to warm up in {type(model).__name__}"
        raise ValueError(f"{found}: call freeze() or accelerate() on it first")
    phases, captures = [one.phase for one in ledgers], sum(one.captures for one in ledgers)
    try:
        for ledger in ledgers:
            ledger.phase = "warming"
        work()
        if sum(one.captures for one in ledgers) > captures:
            work()  # each new largest batch has cost the smaller ones their graphs
        phases = ["warm"] * len(ledgers)
    finally:
        for ledger, phase in zip(ledgers, phases):
            ledger.phase = phase
