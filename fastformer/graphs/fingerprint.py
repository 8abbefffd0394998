"""Everything about some specs that a captured graph would bake in."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..compat import has_hooks, replica
from ..engine.spec import Called, StackSpec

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


def fingerprint(specs: Sequence[StackSpec], *other_parts: Any) -> Fingerprint | str:
    """Returns a reason if no graph can stand in for them. It runs on each call, so it is flat."""
    if any(layer.call or layer.checkpoint for spec in specs for layer in spec.layers):
        return "a layer is sharded or checkpointed"
    parts: list[Any] = [*specs, *other_parts]
    settings: list[object] = []
    tensors: dict[int, tuple[int, Tensor]] = {}
    called: list[nn.Module] = []
    buffers: list[Tensor] = []
    for part in parts:
        if type(part) is Called and isinstance(part.module, nn.Module):
            called.append(part.module)
        if isinstance(part, tuple):
            parts += part
            settings.append(len(part))
        elif isinstance(part, Tensor):
            settings.append(tensors.setdefault(id(part), (len(tensors), part))[0])
        else:
            settings.append(part)
    for module in (module for root in called for module in root.modules()):
        if has_hooks(module):
            return "a module has hooks, which a replay would skip"
        settings += type(module), module.training, _state(module)
        for parameter in module.parameters(recurse=False):
            tensors.setdefault(id(parameter), (len(tensors), parameter))
        buffers += module.buffers(recurse=False)
    parameters = [tensor for _, tensor in tensors.values()]
    if not all(isinstance(tensor, nn.Parameter) for tensor in parameters):
        return "a weight is computed anew for each call"
    settings += [(tensor.requires_grad, tensor.stride()) for tensor in parameters]
    addresses = tuple(tensor.data_ptr() for tensor in parameters + buffers)
    return Fingerprint(addresses, tuple(settings), parameters, buffers, bool(called))


def with_tensors(part: Any, replacements: Mapping[int, Tensor]) -> Any:
    """A spec whose tensors are replaced, by their ids. The model itself is never touched."""
    if type(part) is Called and isinstance(part.module, nn.Module):
        return Called(replica(part.module, replacements))
    if not isinstance(part, tuple):
        return replacements.get(id(part), part)
    members = [with_tensors(member, replacements) for member in part]
    return tuple(members) if type(part) is tuple else type(part)(*members)
