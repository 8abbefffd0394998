"""ColBERT's queries in sentence-transformers, whose score reads positions that the mask hides."""

from functools import wraps

from torch import Tensor, nn

from .huggingface.encoder import is_fused_encoder
from .huggingface.reads import READS, HeadReads
from .subclassing import subclass


def reader_mixin(original: type[nn.Module]) -> type:
    stock = original.forward

    @wraps(stock)
    def forward(self: nn.Module, features: dict[str, Tensor], **kwargs: object) -> object:
        positions = features.get("query_expansion_positions")
        if positions is not None and any(map(is_fused_encoder, self.modules())):
            kwargs[READS] = HeadReads(read=positions != 0)
        return stock(self, features, **kwargs)

    return type("ReadingModule", (), {"forward": forward, "_tells_reads": True})


def convert(module: nn.Module) -> None:
    """For the library's module around a model that has been converted."""
    kind = type(module)
    theirs = any(cls.__module__.startswith("sentence_transformers.") for cls in kind.__mro__)
    if theirs and hasattr(kind, "query_expansion") and not hasattr(kind, "_tells_reads"):
        module.__class__ = subclass(kind, reader_mixin, kind)
