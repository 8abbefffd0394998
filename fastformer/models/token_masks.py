"""The edge of an encoder-decoder: token ids and tutorial masks, read and checked in one go."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engine.layout import Batch, up_to_the_last
from ..generation.options import Options
from ..ops.arguments import check_tensor
from ..ops.host import check_ids, download, read_obstacle, upload


class Side(NamedTuple):
    """The source or the target as the caller gave it."""

    name: str
    ids: Tensor  # (batch, length)
    mask: Tensor | None
    causal: bool  # True for the target, whose mask has a row per query
    embed: object = None  # its embedding, which may tell the size of the vocabulary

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


def _check_float_mask(name: str, mask: Tensor) -> None:
    """The tutorial's masks may be floats. One that is added to scores would mean the opposite."""
    if mask.numel() and not (mask.any() and ((mask == 0) | (mask == 1)).all()):
        raise TypeError(
            f"{name} must be boolean (True keeps), or floats that are 1 to keep and 0 to hide"
        )


def read_prefix(
    prefix: Tensor, batch: int, vocab_size: int | None, bos_id: int, options: Options
) -> Tensor:
    """On the CPU, with -1 in place of the padding."""
    Side("prefix", prefix, None, False).check()
    (prefix,) = download(prefix)
    pad_id, most = options.pad_id, options.max_new_tokens
    real = prefix != pad_id
    if len(prefix) != batch:
        raise ValueError(f"prefix has {len(prefix)} rows, and src has {batch}")
    if not torch.equal(real, up_to_the_last(real)):
        raise ValueError(f"prefix must have its padding, pad_id={pad_id}, on the right only")
    if real[:, most:].any():
        raise ValueError(f"prefix is longer than max_new_tokens={most}, which counts it too")
    ends = real & torch.isin(prefix, torch.tensor(options.eos_ids, device="cpu"))
    if (real & ~ends & (prefix == bos_id)).any():
        raise ValueError(f"prefix holds bos_id={bos_id}: give only the tokens after BOS")
    if (ends[:, :-1] & real[:, 1:]).any() or ends[:, : options.min_new_tokens].any():
        raise ValueError("prefix holds an EOS before its end, or before min_new_tokens")
    check_ids("prefix", prefix, vocab_size or 2**31, "words in the vocabulary")
    return F.pad(prefix.long().masked_fill(~real, -1), (0, 1), value=-1).contiguous()


def vocabulary(embed: object) -> int | None:
    """The number of ids that an embedding takes, if it holds just one table."""
    modules = embed.modules() if isinstance(embed, nn.Module) else ()
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    return tables[0].num_embeddings if len(tables) == 1 else None


def _batch(
    ids: Tensor, mask: Tensor | None, causal: bool, pad_id: int, first: bool, readable: bool
) -> Batch:
    sequences, length = ids.shape
    if mask is None:
        return Batch(sequences, length, first, ids == pad_id, None, causal)
    hidden = mask == 0
    if hidden.shape[1] == 1:
        return Batch(sequences, length, first, hidden[:, 0].expand(sequences, length))
    padding = hidden.all(1) & (ids == pad_id)
    future = torch.ones(length, length, dtype=torch.bool, device=padding.device).triu(1)
    if readable and (hidden == padding[:, None] | future).all():
        return Batch(sequences, length, first, padding, None, True)
    return Batch(sequences, length, first, padding, hidden[:, None])


def read_sides(
    sides: list[Side], pad_id: int, batch_first: bool, device: torch.device
) -> tuple[list[Batch], Tensor]:
    """The sides' masks, and the first side's ids. All are on the CPU if they can be read."""
    for side in sides:
        side.check()
    if any(side.ids.shape[0] != sides[0].ids.shape[0] for side in sides):
        raise ValueError(f"src and tgt differ in batch size: {[len(side.ids) for side in sides]}")
    readable = read_obstacle(sides[0].ids) is None
    if readable:
        read = download(*(x for side in sides for x in (side.ids, side.mask)))
        all_ids, masks = read[::2], read[1::2]
    else:
        all_ids = [upload(side.ids, device) for side in sides]
        masks = [None if side.mask is None else upload(side.mask, device) for side in sides]
    batches = []
    for side, ids, mask in zip(sides, all_ids, masks):
        if readable and (count := vocabulary(side.embed)):
            check_ids(side.name, ids, count, "words in the vocabulary")
        if readable and mask is not None and mask.is_floating_point():
            _check_float_mask(f"{side.name}_mask", mask)
        batches.append(_batch(ids, mask, side.causal, pad_id, batch_first, readable))
    return batches, all_ids[0]
