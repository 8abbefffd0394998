"""What graphs did in a block, on any GPU."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

from fastformer.graphs.capture import Graph, Pool


@contextmanager
def counted():
    """The block's "replays" and "captures". A training step takes two of each."""
    counts, replay, capture = Counter(), Graph.__call__, Pool.capture

    def replaying(graph):
        counts["replays"] += 1
        replay(graph)

    def capturing(pool, work):
        counts["captures"] += 1
        return capture(pool, work)

    with (
        mock.patch.object(Graph, "__call__", replaying),
        mock.patch.object(Pool, "capture", capturing),
    ):
        yield counts


def replays(work):
    with counted() as counts:
        work()
    return counts["replays"]


@torch.no_grad()
def request(model, rows, length):
    ids = torch.full((rows, length), 5, device="cuda")
    return model(ids, torch.ones_like(ids))
