"""Task heads, which tell their base model what they will read of its output."""

import inspect
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import Tensor

from ..._compat import has_hooks, is_unpatched
from ..subclassing import forward_owner, subclass
from .family import Family, are_stock, family_of

# A head hands its keyword arguments on to its base model, which takes this one out.
READS = "fastformer_head_reads"
_TOKEN_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForPreTraining")


class HeadReads(NamedTuple):
    first_only: bool = False  # position 0 is all that anyone sees of the last layer
    padding: Tensor | None = None  # the positions that are read, even where they are padding


def _first_token_heads(cls: type) -> dict[str, str | None]:
    return family.first_token_heads if isinstance(family := family_of(cls), Family) else {}


@cache
def head_mixin(original: Any) -> type:
    stock, heads = original.forward, _first_token_heads(original)
    classifies, reader = original.__name__ in heads, heads.get(original.__name__)
    names, module_name = [*inspect.signature(stock).parameters][1:], original.__module__
    known = family_of(original) is not None  # an old pickle may bring a class of the user's

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        base = self.base_model
        if not (known and hasattr(type(base), "_skip_padding") and is_unpatched(original)):
            return original.forward(self, *args, **kwargs)
        if not classifies:
            labels = (dict(zip(names, args)) | kwargs).get("labels")
            if labels is not None and base._skip_padding:
                kwargs[READS] = HeadReads(padding=labels != -100)
        elif not has_hooks(base) and (
            reader is None or are_stock(module_name, getattr(self, reader))
        ):
            kwargs[READS] = HeadReads(True)
        return original.forward(self, *args, **kwargs)

    return type("ReadingHead", (), {"forward": forward, "_tells_reads": True})


def convert_head(model: Any) -> None:
    base, cls = model.base_model, type(model)
    if base is model or not hasattr(base, "_first_is_read"):
        return
    owner = forward_owner(cls)
    scores_tokens = family_of(owner) is not None and owner.__name__.endswith(_TOKEN_HEADS)
    # Several heads may share one base model, so no head takes back what another one reads.
    # The question-answering loss is a softmax over all positions.
    if any(ancestor.__name__.endswith("ForQuestionAnswering") for ancestor in cls.__mro__):
        base._padding_is_read = True
    if not scores_tokens:
        base._first_is_read = True
    tells = scores_tokens or owner.__name__ in _first_token_heads(owner)
    if tells and not hasattr(cls, "_tells_reads"):
        model.__class__ = subclass(cls, head_mixin, owner)
