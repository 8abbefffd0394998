"""The ways to run `torch.compile` as a peer, and the padding that gives two of them few shapes."""

import torch
import torch.nn.functional as F

DYNAMIC = "torch.compile"
STATIC = "torch.compile, static shapes"
GRAPHS = "torch.compile, reduce-overhead"
OPTIONS = {
    DYNAMIC: {"dynamic": True},
    STATIC: {"dynamic": False},
    GRAPHS: {"dynamic": False, "mode": "reduce-overhead"},
}
BUCKETED = (STATIC, GRAPHS)  # these compile once for each shape


def pad_to_bucket(ids: torch.Tensor, multiple: int, value: int = 0) -> torch.Tensor:
    """Past 128 tokens the buckets are 64 apart, or nearly every batch would have its own shape."""
    length = ids.shape[1]
    return F.pad(ids, (0, -length % (multiple if length <= 128 else 64)), value=value)


def bucketed(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An encoder's batch with more padding, which the mask hides and the loss ignores."""
    return {
        key: pad_to_bucket(x, 16, -100 if key == "labels" else 0) if x.dim() == 2 else x
        for key, x in batch.items()
    }
