"""Greedy search takes the largest logit, where rounding would make a tie of two scores."""

import pytest
import torch

import fastformer as ff
from fastformer.generation.options import Options, Sampling
from fastformer.generation.search import Search
from tests.harness.compare import assert_within_tolerance
from tests.harness.device import DEVICE
from tests.harness.kernels import fused, on_the_reference

from .test_encoder_decoder import SRC, small

VOCAB_SIZE, STEPS = 40, 6
PAD, BOS, EOS, BANNED, FORCED = range(5)
ROUTES = ["reference", "kernels"]


class FixedLogits:
    """A decoder that gives the same logits at every step."""

    capturable, known = True, False

    def __init__(self, logits):
        self.fixed = logits

    def reserve(self, positions):
        return None

    def feed(self, so_far, step):
        pass

    def logits(self, latest, step):
        return self.fixed


def close_logits(dtype):
    """Rows in which the later ids lead by less than a log-probability resolves, and one of ties."""
    logits = torch.full((4, VOCAB_SIZE), -1.0, dtype=torch.float64)
    ladder = torch.arange(VOCAB_SIZE - 20, dtype=torch.float64)
    logits[0, 20:] = ladder * (2.0**-24 if dtype == torch.float16 else 1e-20)
    logits[1, 20:] = 1 + ladder * torch.finfo(dtype).eps
    logits[2, 20:], logits[2, BANNED] = logits[1, 20:], 60000.0  # which makes the score huge
    logits[3, 7::3] = 0.5
    return logits.to(DEVICE, dtype)


def one_by_one(logits, options, prefix):
    """The search as transformers defines it. Returns the tokens, and their summed scores."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    tokens = torch.full((len(logits), 1), BOS, device=DEVICE)
    total = wide.new_zeros(len(logits), 1)
    for made in range(STEPS):
        ruled, seen, penalty = wide.clone(), wide.gather(1, tokens), options.repetition_penalty
        ruled.scatter_(1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
        if options.no_repeat_ngram_size:
            ruled.scatter_(1, tokens, -torch.inf)
        ruled[:, [*options.banned]] = -torch.inf
        best = ruled.argmax(-1, keepdim=True)
        if made == 0 and (prefix is not None or options.forced_first >= 0):
            best.fill_(FORCED)
        if made or options.forced_first < 0:
            basis = ruled if options.renormalize else wide
            largest = basis.amax(-1, keepdim=True)
            total += ruled.gather(1, best) - largest - (basis - largest).logsumexp(-1, keepdim=True)
        tokens = torch.cat([tokens, best], 1)
    return tokens, total


RULES = {
    "none": {"banned": ()},
    "one banned": {},
    "three banned": {"banned": (PAD, BOS, BANNED)},
    "repetition penalty": {"repetition_penalty": 2.0},
    "no repeats": {"no_repeat_ngram_size": 1},
    "least length": {"min_new_tokens": 3},
    "forced": {"forced_first": FORCED},
    "renormalized": {"renormalize": True},
    "prefix": {},
    "top_k=1": {"sampling": Sampling(0.5, 1)},
    "top_k=1 with a rule": {"sampling": Sampling(top_k=1), "no_repeat_ngram_size": 1},
}
CASES = [
    (route, dtype) for route in ROUTES for dtype in (torch.float32, torch.bfloat16, torch.half)
]


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("route, dtype", [*CASES, ("reference", torch.float64)])
def test_the_largest_logit_wins_and_of_equal_ones_the_first(route, dtype, rules):
    logits = close_logits(dtype)
    options = Options((EOS,), PAD, STEPS, length_penalty=0.0, banned=(BANNED,))
    options = options._replace(**RULES[rules])
    start = torch.full((len(logits), 1), BOS, device=DEVICE)
    prefix = torch.full_like(start, FORCED) if rules == "prefix" else None
    with fused("beam_topk", "search_advance") if route == "kernels" else on_the_reference():
        found = Search(FixedLogits(logits.clone()), options, logits).run(start, prefix)
    assert found.tokens[:, 0].tolist() == one_by_one(logits, options, prefix)[0].tolist()
    assert_within_tolerance(
        {"scores": found.scores},
        lambda logits: {"scores": one_by_one(logits, options, prefix)[1]},
        {"logits": logits.to(found.scores.dtype)},
    )


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 2}, {"do_sample": True, "top_k": 1}])
def test_our_encoder_decoder_takes_the_largest_logit(options, hooked):
    model = small(layers=1).eval()
    with torch.no_grad():
        model.generator.proj.weight.zero_()
        model.generator.proj.bias.zero_()[8] = 1e-9
    if hooked:
        model.generator.proj.register_forward_hook(lambda *args: None)
    tokens = model.generate(SRC[:1], bos_id=BOS, eos_id=EOS, max_new_tokens=3, **options)
    assert tokens.tolist() == [[8] * 3]


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 2}, {"renormalize_logits": True}])
def test_generate_of_transformers_takes_the_largest_logit(options):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": VOCAB_SIZE}
    sizes |= {"encoder_ffn_dim": 16, "encoder_attention_heads": 1}
    sizes |= {"decoder_ffn_dim": 16, "decoder_attention_heads": 1}
    config = transformers.BartConfig(**sizes, tie_word_embeddings=False, forced_eos_token_id=None)
    model = ff.accelerate(transformers.BartForConditionalGeneration(config).to(DEVICE).eval())
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.final_logits_bias[0, 8] = 1e-9
    ids, options = torch.tensor([[5, 6, 7]], device=DEVICE), options | {"max_new_tokens": 3}
    assert model.generate(ids, **options)[0, 1:].tolist() == [8] * 3
    assert ("search", "fused") in [s[1:3] for s in ff.explain(model.generate, ids, **options)]
