import random

import pretrain_bert
import pytest
import torch

pytestmark = pytest.mark.unsimulated


def test_masking_follows_the_80_10_10_rule():
    ids = torch.randint(1000, (400, 500))
    masked, labels = pretrain_bert.mask_tokens(ids, 1000, torch.Generator().manual_seed(0))
    chosen = labels != -100
    assert torch.equal(masked[~chosen], ids[~chosen]) and (ids[chosen] > pretrain_bert.MASK).all()
    shares = [
        chosen[ids > pretrain_bert.MASK],
        masked[chosen] == pretrain_bert.MASK,
        (masked == ids)[chosen],
    ]
    assert [round(share.float().mean().item(), 2) for share in shares] == [0.15, 0.8, 0.1]


def test_a_pair_is_labelled_0_only_if_it_is_contiguous():
    documents = [[[100 * d + 2 * s, 100 * d + 2 * s + 1] for s in range(5)] for d in range(3)]
    places, rng = [(d, cut) for d in range(3) for cut in range(1, 5)], random.Random(0)
    pairs = [pretrain_bert.draw_pair(documents, places, 5, rng) for _ in range(200)]
    assert all((b[0] == a[-1] + 1) == (label == 0) and len(a + b) <= 5 for a, b, label in pairs)
    assert 70 < sum(label for _, _, label in pairs) < 130
