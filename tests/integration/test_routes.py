"""A call can take several routes. All give one result, and under one seed most drop alike."""

import copy
from functools import partial
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastformer as ff
from tests.harness.compare import check_results, randn, reseed, tensors_in
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.kernels import on_the_reference

from . import encoders, seq2seq
from .encoders import transformers

pytestmark = pytest.mark.filterwarnings("ignore:fastformer", "ignore:None of the inputs")

TEXT_HEADS = (
    "Model",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMaskedLM",
    "ForQuestionAnswering",
)
HEADS = {
    **{
        family: [head for head in TEXT_HEADS if hasattr(transformers, family + head)]
        for family in encoders.TEXT + encoders.DECODERS
    },
    **dict.fromkeys(encoders.IMAGE, ("Model", "ForImageClassification")),
    **dict.fromkeys(encoders.TOWERS, ("Model",)),
    **dict.fromkeys(seq2seq.CONFIGS, (None, "Model")),
}
LENGTH = 9


class Case(NamedTuple):
    family: str
    head: str | None
    spans: list[tuple[int, int]]  # each sequence's padding on the left, and its real tokens
    skip_padding: bool

    def build(self, rate=0.0):
        reseed()
        model = (seq2seq if self.family in seq2seq.CONFIGS else encoders).build(*self[:2])
        for module in model.modules():
            for name in ("p", "dropout", "attention_dropout", "activation_dropout", "dropout_prob"):
                if isinstance(vars(module).get(name), float):
                    setattr(module, name, rate)
        return model

    @property
    def mask(self):
        first, count = torch.tensor(self.spans, device=DEVICE).T[..., None]
        positions = torch.arange(LENGTH, device=DEVICE)
        return (positions >= first) & (positions < first + count)

    def inputs(self):
        reseed(1)
        rows, mask = len(self.spans), self.mask
        if encoders.takes_images(self.family):
            return {"pixel_values": randn(rows, 3, 8, 8)}
        ids = torch.randint(3, 23, mask.shape).to(DEVICE).masked_fill(~mask, 1)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if self.family == "Whisper":
            inputs = {"input_features": randn(rows, 4, 14)}
        if self.family in seq2seq.CONFIGS:
            inputs |= {"decoder_input_ids": ids[:, :4].flip(0), "use_cache": False}
        return inputs

    def results(self, model, **inputs):
        """What every route has to agree on, with zeros where a route may skip the padding."""
        output = model(**inputs)
        found = {name: x for name, x in output.items() if torch.is_tensor(x)}
        if "attention_mask" not in inputs:
            return found
        for name, x in found.items():
            if x.shape[:2] == self.mask.shape:
                found[name] = x * self.mask.view(*x.shape[:2], *[1] * (x.dim() - 2))
        if self.head == "Model" and not self.mask[:, 0].all():  # ModernBERT has no pooler
            found.pop("pooler_output", None)
        return found


@st.composite
def cases(draw):
    family = draw(st.sampled_from([*HEADS]))
    span = st.tuples(st.sampled_from([0, 0, 0, 2]), st.integers(1, LENGTH))
    spans = draw(st.lists(span, min_size=1, max_size=3))
    return Case(family, draw(st.sampled_from(HEADS[family])), spans, draw(st.booleans()))


def plain(case, model, inputs, **options):
    return case.results(ff.accelerate(model, skip_padding=case.skip_padding, **options), **inputs)


def without_gradients(case, model, inputs):
    with torch.no_grad():
        return plain(case, model, inputs)


def checkpointed(case, model, inputs, reentrant=False):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return plain(case, model, inputs)


def with_hidden_states(case, model, inputs):
    return plain(case, model, inputs | {"output_hidden_states": True})


def with_graphs(case, model, inputs):
    """The first call captures, and the second replays."""
    state = torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()
    with torch.no_grad():
        plain(case, model, inputs, graphs=True)
        (torch.cuda.set_rng_state if ON_GPU else torch.set_rng_state)(state)
        return plain(case, model, inputs, graphs=True)


def on_torchs_ops(case, model, inputs):
    with on_the_reference():
        return plain(case, model, inputs)


def with_a_hook(case, model, inputs):
    linears = [one for one in model.base_model.modules() if isinstance(one, nn.Linear)]
    linears[2].register_forward_hook(lambda *_: None)
    return plain(case, model, inputs)


def with_the_original_forward(case, model, inputs):
    return plain(case, model, inputs | {"output_hidden_states": [1]})


def frozen(case, model, inputs):
    with torch.no_grad():
        return case.results(ff.freeze(model), **inputs)


ONE_MASK = {
    "plain": plain,
    "without gradients": without_gradients,
    "checkpointed": checkpointed,
    "checkpointed, reentrant": partial(checkpointed, reentrant=True),
    "with hidden states": with_hidden_states,
    "with graphs": with_graphs,
}
ROUTES = ONE_MASK | {
    "torch's ops": on_torchs_ops,
    "with a hook": with_a_hook,
    "the original forward": with_the_original_forward,
    "frozen": frozen,
}


@settings(max_examples=settings().max_examples * (1 if ON_GPU else 2))
@given(cases())
def test_every_route_gives_stocks_outputs(case):
    stock, inputs = case.build(), case.inputs()
    for name, route in ROUTES.items():
        if name == "the original forward" and case.family in ("MPNet", "DebertaV2"):
            continue  # its `forward` takes no list of layers
        actual = route(case, copy.deepcopy(stock), inputs)
        try:
            check_results(actual, stock, case.results, **inputs)
        except AssertionError as error:
            raise AssertionError(f"on the route {name!r}") from error


@settings(max_examples=settings().max_examples * (1 if ON_GPU else 2))
@given(cases())
def test_one_seed_drops_the_same_elements_on_every_route(case):
    stock, inputs = case.build(rate=0.3), case.inputs()

    def run(route, seed=0):
        model = copy.deepcopy(stock)
        torch.manual_seed(seed)
        results = tensors_in(route(case, model, inputs)).values()
        return torch.cat([x.flatten() / x.abs().max() for x in results])

    usual = run(plain)
    assert not torch.allclose(run(plain, seed=1), usual)
    for name, route in ONE_MASK.items():
        torch.testing.assert_close(run(route), usual, msg=lambda why, name=name: f"{name}: {why}")


@pytest.mark.parametrize("family", [*encoders.TEXT, *encoders.DECODERS, "T5", "Bart"])
@pytest.mark.unsimulated
def test_skipped_padding_is_zero_on_every_route(family):
    case = Case(family, "Model", [(0, 9), (0, 3), (2, 4)], skip_padding=True)
    stock, inputs = case.build(), case.inputs()
    name = "encoder_last_hidden_state" if family in seq2seq.CONFIGS else "last_hidden_state"
    for options in ({}, {"output_attentions": True}, {"output_hidden_states": [1]}):
        for prepare in (partial(ff.accelerate, skip_padding=True), ff.freeze):
            states = prepare(copy.deepcopy(stock))(**inputs, **options)[name]
            assert torch.equal(states.any(-1), case.mask), options


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("graphs", [False, True])
def test_gradient_caching_in_sentence_transformers(checkpointing, graphs, tmp_path):
    """It embeds each small batch twice under one seed, first without gradients and then with."""
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    rates = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
    encoders.build("Bert", **rates).save_pretrained(tmp_path)
    # Loaded onto a GPU, it would ask the hub for kernels.
    model = library.SentenceTransformer(str(tmp_path), device="cpu").train().to(DEVICE)
    if checkpointing:
        model.gradient_checkpointing_enable()
    ff.accelerate(model, skip_padding=True, graphs=graphs)
    texts = (["a b c d e f a b", "b", "c d", "e"], ["f", "e d c b a a", "a b", "c c c"])

    def gradient(loss):
        columns = [library.util.batch_to_device(model.preprocess(x), DEVICE) for x in texts]
        model.zero_grad()
        torch.manual_seed(0)
        loss(columns, None).backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    cached = gradient(losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4))
    right = gradient(losses.MultipleNegativesRankingLoss(model))
    torch.testing.assert_close(cached / right.norm(), right / right.norm())
