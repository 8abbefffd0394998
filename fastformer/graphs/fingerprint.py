"""Everything about some bound plans that a captured graph would bake in."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..compat import has_hooks, replica
from ..engine.backends.table import Bound
from ..engine.plan import Call

_BOOKKEEPING = vars(nn.Module()).keys()


class Fingerprint(NamedTuple):
    addresses: tuple[int, ...]  # a graph whose tensors have moved is dead
    settings: Hashable  # a graph with other settings may be wanted again, as after `train()`
    parameters: list[Tensor]
    buffers: list[Tensor]  # of the modules that are called
    calls_modules: bool


def _state(module: nn.Module) -> str:
    """Any attribute may matter in a module that is called: an adapter is switched through one."""
    own = [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
    return repr([value.data_ptr() if isinstance(value, Tensor) else value for value in own])


def fingerprint(bounds: Sequence[Bound], *other_modules: nn.Module) -> Fingerprint | str:
    """Returns a reason if no graph can stand in for them."""
    settings: list[object] = [*other_modules]
    called, tensors, constants = [*other_modules], [], []
    for bound in bounds:
        for block in bound.plan.blocks:
            first = block.ops[0]
            if block.checkpoint is not None or (type(first) is Call and first.takes_context):
                return "a layer is sharded or checkpointed"
        buckets = bound.plan.position_bias and bound.plan.position_bias[1]
        tensors += [weight for slot, weight in enumerate(bound.weights) if slot != buckets]
        constants += [x for matrix in bound.matrices.values() for x in matrix if x is not None]
        constants += [] if buckets is None else [bound.weights[buckets]]
        settings += bound.plan, *bound.callables
        called += [one for one in bound.callables if isinstance(one, nn.Module)]
    buffers: list[Tensor] = []
    for module in (module for root in called for module in root.modules()):
        if has_hooks(module):
            return "a module has hooks, which a replay would skip"
        settings += type(module), module.training, _state(module)
        tensors += module.parameters(recurse=False)
        buffers += module.buffers(recurse=False)
    if not all(isinstance(tensor, nn.Parameter) for tensor in tensors):
        return "a weight is computed anew for each call"
    parameters = [*{id(tensor): tensor for tensor in tensors}.values()]
    settings += [(x.requires_grad, x.dtype, x.shape, x.stride()) for x in parameters]
    addresses = tuple(map(Tensor.data_ptr, tensors + buffers + constants))
    return Fingerprint(addresses, tuple(settings), parameters, buffers, bool(called))


def with_tensors(bound: Bound, replacements: Mapping[int, Tensor]) -> Bound:
    """With tensors replaced, by their ids. The model itself is never touched."""
    if not replacements:
        return bound
    return bound._replace(
        weights=[replacements.get(id(weight), weight) for weight in bound.weights],
        callables=[
            replica(one, replacements) if isinstance(one, nn.Module) else one
            for one in bound.callables
        ],
    )
