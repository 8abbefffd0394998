"""The edge of an encoder-decoder: token ids and tutorial masks, read and checked in one go."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.arguments import check_tensor
from ..ops.host import check_ids, download, read_obstacle, upload
from .stack_calls import Keep


class Side(NamedTuple):
    """The source or the target as the caller gave it."""

    name: str
    ids: Tensor  # (batch, length)
    mask: Tensor | None
    causal: bool  # True for the target, whose mask has a row per query
    embed: Any = None

    def check(self) -> None:
        check_tensor(self.name, self.ids)
        if self.ids.dim() != 2 or self.ids.dtype not in (torch.int64, torch.int32):
            got = f"{self.ids.dtype} {tuple(self.ids.shape)}"
            raise ValueError(f"{self.name} must hold integer ids as (batch, length), got {got}")
        batch, length = self.ids.shape
        if self.mask is None:
            return
        name, queries = f"{self.name}_mask", length if self.causal else 1
        check_tensor(name, self.mask)
        if self.mask.shape not in ((batch, queries, length), (1, queries, length)):
            expected = (batch, queries, length)
            raise ValueError(f"{name} has shape {tuple(self.mask.shape)}, expected {expected}")
        if self.mask.is_floating_point():
            raise TypeError(f"{name} must be boolean (True keeps), got {self.mask.dtype}")


def vocabulary(embed: Any) -> int | None:
    """The number of ids that an embedding takes, if it holds just one table."""
    modules = embed.modules() if isinstance(embed, nn.Module) else ()
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    return tables[0].num_embeddings if len(tables) == 1 else None


def _keep(ids: Tensor, mask: Tensor | None, causal: bool, pad_id: int, readable: bool) -> Keep:
    batch, length = ids.shape

    def with_causality(real: Tensor) -> Tensor:
        return (
            real[:, None] & torch.ones(length, length, dtype=torch.bool, device=real.device).tril()
        )

    if mask is None:
        real = ids != pad_id
        return Keep(with_causality(real) if causal else real[:, None], real, causal)
    mask = mask.bool()
    if mask.shape[1] == 1:
        return Keep(mask, mask[:, 0].expand(batch, length), False)
    real = mask.any(1) | (ids != pad_id)
    return Keep(mask, real, True if readable and (mask == with_causality(real)).all() else None)


def read_sides(
    sides: list[Side], pad_id: int, device: torch.device
) -> tuple[list[Keep], str | None]:
    """The sides' masks, and why they could not be read. Those that were read are on the CPU."""
    for side in sides:
        side.check()
    if any(side.ids.shape[0] != sides[0].ids.shape[0] for side in sides):
        raise ValueError(f"src and tgt differ in batch size: {[len(side.ids) for side in sides]}")
    tensors = [x for side in sides for x in (side.ids, side.mask) if x is not None]
    reason = read_obstacle(sides[0].ids)
    moved = iter([upload(x, device) for x in tensors] if reason else download(*tensors))
    keeps = []
    for side in sides:
        ids, mask = next(moved), None if side.mask is None else next(moved)
        if reason is None and (count := vocabulary(side.embed)):
            check_ids(side.name, ids, count, "words in the vocabulary")
        keeps.append(_keep(ids, mask, side.causal, pad_id, reason is None))
    return keeps, reason


def on_device(keep: Keep, device: torch.device) -> Keep:
    return Keep(upload(keep.mask, device), upload(keep.real, device), keep.causal)
