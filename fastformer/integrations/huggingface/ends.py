"""An encoder's embeddings, pooler and classifier in the form in which a graph can hold them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...compat import DynamicModule as Module
from ...compat import children, offloads_activations
from ...engine.fusable import holds_active_dropout
from ...engine.stack import Stack
from ...graphs.fingerprint import Modules, summarize
from ...graphs.job import Ends
from ...ops import routing
from ...ops.arguments import autocast_dtype
from ...ops.host import read_obstacle
from .family import Arguments, Family, family_of_base, sees_only_rows
from .reads import HeadReads


def capturable(parts: list[Module], module_name: str) -> Modules | None:
    """None unless they are as stock has them, and nothing in them is random or watched."""
    if any(map(holds_active_dropout, parts)):
        return None
    if not all(sees_only_rows(part, module_name) for part in parts):
        return None
    summary = summarize(parts)
    return None if isinstance(summary, str) or summary.are_parametrized else summary


class _Own(NamedTuple):
    """The base model's parts. Its stack's guard watches them."""

    modules: Modules
    table: Callable[[], Tensor]  # of the tokens' embeddings
    width: int  # of the layers


def _own_parts(stack: Stack) -> _Own | None:
    model: Module = stack.module  # type: ignore[assignment]
    named = dict(model.named_modules(remove_duplicate=False))
    module_name = model._stock_model.__module__
    parts = [named[path] for path in family_of_base(model._stock_model).ends if path in named]
    modules, tokens = capturable(parts, module_name), model.get_input_embeddings()
    if modules is None or not (
        isinstance(tokens, nn.Embedding) and any(tokens in part.modules() for part in parts)
    ):
        return None
    return _Own(modules, lambda: tokens.weight, model.config.hidden_size)


def _fits(ids: object, like: Tensor) -> bool:
    """Stock has its own errors for other ids."""
    if type(ids) is not Tensor or ids.dtype not in (torch.int32, torch.int64):
        return False
    return ids.device == like.device and ids.shape in (like.shape[:2], (1, like.shape[1]))


class Embeddable(NamedTuple):
    """A call whose ends can join its stack's graph."""

    ids: Tensor  # (batch, length, kinds of id)
    like: Tensor  # has the form of the embeddings' output, and no values
    ends: Ends


def embeddable(
    stack: Stack, family: Family, arguments: Arguments, head: HeadReads
) -> Embeddable | None:
    model: Module = stack.module  # type: ignore[assignment]
    tokens = arguments.get("input_ids")
    if torch.is_grad_enabled() or stack.graphs is None or tokens is None or head.labels is not None:
        return None
    if not (tokens.is_cuda and tokens.numel()) or read_obstacle(tokens) or offloads_activations():
        return None
    if (
        not family.ends
        or stack.spec.padded_reason
        or stack.spec.calls_dropout
        or stack.programs is None
    ):
        return None
    if "position_ids" in arguments and "attention_mask" not in arguments:
        return None  # a row may hold several sequences
    own = stack.remember(_own_parts)
    if own is None or not routing.is_ordinary(table := own.table()):
        return None
    # Autocast makes the embeddings' LayerNorm float32, and so the result of a batch with no tokens.
    dtype = table.dtype if autocast_dtype(table) is None else torch.float32
    like = table.new_empty_strided((*tokens.shape, own.width), (0, 0, 0), dtype=dtype)
    given = {name: arguments.get(name) for name in ("input_ids", "token_type_ids", "position_ids")}
    if given["position_ids"] is None and _fits(tokens, like):
        given["position_ids"] = family.positions(model, tokens)
    columns = {name: ids for name, ids in given.items() if ids is not None}
    if not all(_fits(ids, like) for ids in columns.values()):
        return None
    pooler, classifier = children(model).get("pooler"), head.classifier

    def embed(ids: Tensor) -> Tensor:
        return family.embed(model, dict(zip(columns, ids.T.contiguous()[:, None])))[0]

    def pool(first: Tensor) -> list[Tensor]:
        first = first[:, None]
        pooled = [] if pooler is None else [family.pool(model, first)]
        if classifier is not None:
            return [classifier.logits(first, *pooled)]
        return [first, *pooled] if head.first_only else pooled

    modules = [own.modules] if classifier is None else [own.modules, classifier.modules]
    settings = (*columns, head.first_only, classifier and classifier.kind)
    ids = torch.stack(torch.broadcast_tensors(*columns.values()), 2)
    reads_first = head.first_only or pooler is not None
    ends = Ends(embed, pool if reads_first else None, head.first_only, modules, settings)
    return Embeddable(ids, like, ends)
