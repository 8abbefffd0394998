"""The tables in which a module of torch keeps its children, parameters and buffers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from .names import MOVE_METHOD
from .probes import first_missing, step_aside

_Tensor = TypeVar("_Tensor", bound=Tensor)
_PLAIN = (
    nn.Linear,
    nn.LayerNorm,
    getattr(nn.modules.linear, "NonDynamicallyQuantizableLinear", nn.Linear),
)
_fresh_versions = count(-1, -1)

if TYPE_CHECKING:

    class DynamicModule(nn.Module):
        """A module whose attributes a type checker cannot know, as those of transformers."""

        def __getattr__(self, name: str) -> Any: ...
        def __iter__(self) -> Iterator["DynamicModule"]: ...  # of a ModuleList

else:
    DynamicModule = nn.Module


def children(module: nn.Module) -> dict[str, DynamicModule]:
    """By name. Reading one as an attribute takes ten times as long."""
    try:
        return module._modules  # type: ignore[return-value]
    except AttributeError:
        step_aside("_modules")
        # `named_children` would list a child that has two names under one of them alone.
        below = module.named_modules(remove_duplicate=False)
        return {name: child for name, child in below if name and "." not in name}


class _LiveTable(Mapping[str, _Tensor]):
    """A module's own parameters or buffers, which it is asked for anew at each look."""

    def __init__(self, named: Callable[..., Iterator[tuple[str, _Tensor]]]) -> None:
        self.named = named

    def _now(self) -> dict[str, _Tensor]:
        return dict(self.named(recurse=False, remove_duplicate=False))

    def __getitem__(self, name: str) -> _Tensor:
        return self._now()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._now()

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """The module's own table, so a parameter that is replaced later shows in it."""
    try:
        return module._parameters
    except AttributeError:
        step_aside("_parameters")
        return _LiveTable(module.named_parameters)


def tensor_tables(module: nn.Module) -> tuple[Mapping[str, Tensor | None], ...]:
    """Those of its own parameters, and of its own buffers."""
    try:
        return own_parameters(module), module._buffers
    except AttributeError:
        step_aside("_buffers")
        return own_parameters(module), _LiveTable(module.named_buffers)


def weight_and_bias(module: nn.Linear | nn.LayerNorm) -> tuple[Tensor | None, Tensor | None]:
    """The two attributes, without `Module.__getattr__` where that cannot make a difference."""
    state = module.__dict__
    if type(module) in _PLAIN and "weight" not in state and "bias" not in state:
        own = own_parameters(module)
        if "weight" in own and "bias" in own:
            return own["weight"], own["bias"]
    return module.weight, module.bias


def replica(module: nn.Module, parameters: Mapping[int, Tensor]) -> nn.Module:
    """A module that shares all but the `parameters`, which replace those with these ids.

    Only graphs need one, and `graph_obstacle` probes its names for them.
    """
    made = object.__new__(type(module))
    own = {name: parameters.get(id(value), value) for name, value in module._parameters.items()}
    inside = {
        name: None if child is None else replica(child, parameters)
        for name, child in module._modules.items()
    }
    vars(made).update(vars(module), _parameters=own, _modules=inside)
    return made


def is_replica(module: nn.Module) -> bool:
    """Whether it may be one of DataParallel's copies, which last for one call."""
    return module.__dict__.get("_is_replica", False) or replica_obstacle() is not None


def replica_obstacle() -> str | None:
    """Why any module has to be taken for a replica, if it has."""
    return first_missing("_is_replica")


def can_intercept_moves() -> bool:
    return first_missing(MOVE_METHOD) is None


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except (AttributeError, RuntimeError):  # the second is an inference tensor's
        return [*map(version_of, tensors)]


def version_of(tensor: Tensor) -> int:
    """It counts changes in place, but for those through `.data` or of an inference tensor."""
    try:
        return 0 if tensor.is_inference() else tensor._version
    except AttributeError:
        step_aside("_version")
        return next(_fresh_versions)  # as if it had changed since the last look
