"""What stands where a weight stood, once `keep_weights=False` has freed it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from ..compat.names import SHALLOW_COPY_QUERY

# What tells nothing of the values, beside properties such as `shape`.
_QUERIES = {
    *("size", "dim", "numel", "nelement", "stride", "element_size", "get_device", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "__hash__"),
    SHALLOW_COPY_QUERY,
}
# Pipelines move a model to where it is already. That goes through, as long as nothing changes.
_MOVES = {"to", "cpu", "float", "half", "bfloat16", "double", "type"}


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} needs the original weights, which fastformer.freeze(keep_weights=False) has "
        "freed. Load the model again, and freeze it with keep_weights=True"
    )


class FreedWeight(nn.Parameter):
    """It has the weight's shape and dtype, and raises for anything that would read its values."""

    @staticmethod
    def like(weight: Tensor) -> "FreedWeight":
        # Code that gets past `__torch_function__` finds NaN, and so cannot be wrong in silence.
        values = weight.new_full((), torch.nan).expand(weight.shape)
        return FreedWeight(values, requires_grad=False)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__set__", "requires_grad_"):
            new = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if new is args[0] or new is False or new is None:  # as it is already
                return args[0]
        elif name in _QUERIES or name in _MOVES or name == "__get__":
            result = super().__torch_function__(function, (), args, kwargs)
            if result is args[0] or not isinstance(result, Tensor):
                return result
        refuse("moving or casting this model" if name in _MOVES else "this use of the model")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"FreedWeight({self.dtype}, {tuple(self.shape)})"

    def __deepcopy__(self, memo: object) -> NoReturn:
        refuse("copying this model")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("pickling this model")
