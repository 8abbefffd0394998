"""Everything about some modules that a captured graph would bake in."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..nn.children import unobserved

# Of these modules' attributes only a few change what they compute. Of others, any may.
_KNOWN = (
    "fastformer.",
    "transformers.",
    *(f"torch.nn.modules.{name}" for name in ("container", "dropout", "linear", "normalization")),
)
_SETTINGS = ("training", "p", "dropout", "eps", "activation", "norm_first")
_BOOKKEEPING = vars(nn.Module()).keys()


class Fingerprint(NamedTuple):
    addresses: tuple[int, ...]  # a graph whose tensors have moved is dead
    settings: Hashable  # a graph with other settings may be wanted again, as after `train()`
    parameters: list[Tensor]


def _foreign_state(module: nn.Module) -> str:
    """An adapter, say, is switched on and off through plain attributes."""
    own = [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
    return repr([value.data_ptr() if isinstance(value, Tensor) else value for value in own])


def fingerprint(roots: Sequence[nn.Module]) -> Fingerprint | None:
    """None if there are hooks, which a replay would skip. It runs on every call, so it is flat."""
    modules, parameters, buffers = [*roots], {}, []
    settings: list[object] = []
    for module in modules:
        if not unobserved(module) and (module not in roots or not module._modules):
            return None
        own = vars(module)
        modules += [child for child in own["_modules"].values() if child is not None]
        for parameter in own["_parameters"].values():
            if parameter is not None:
                parameters[id(parameter)] = parameter
        if own["_buffers"]:
            buffers += [buffer for buffer in own["_buffers"].values() if buffer is not None]
        settings += type(module), *map(own.get, _SETTINGS)
        if not type(module).__module__.startswith(_KNOWN):
            settings.append(_foreign_state(module))
    tensors = [*parameters.values()]
    settings += [tensor.requires_grad for tensor in tensors]
    return Fingerprint(tuple(t.data_ptr() for t in tensors + buffers), tuple(settings), tensors)
