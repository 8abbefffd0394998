"""Under `torch.compile` the matmuls follow the real tokens, in shapes that stay the padded ones."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastformer as ff
from fastformer.ops import compiled_packing
from tests.harness.compare import padding_mask, randn, randomized

from . import seq2seq
from .encoders import CLASSES, IDS, INPUTS, LABELS, MASK, build
from .test_lora import adapted

transformers = pytest.importorskip("transformers")
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture
def rows(monkeypatch):
    """How many rows each compiled matmul has computed."""
    torch.compiler.reset()
    counts, count = [], compiled_packing._real_rows

    def recording(*args):
        counts.append(count(*args))
        return counts[-1]

    monkeypatch.setattr(compiled_packing, "_real_rows", recording)
    return counts


def compiled(model, **options):
    return torch.compile(model, **{"fullgraph": True, "backend": "aot_eager"} | options)


def results(model, *args, **given):
    out = model(*args, **given)
    out = out if torch.is_tensor(out) else out[0]
    trained = [one for one in model.parameters() if one.requires_grad]
    return out, torch.autograd.grad(out.sin().sum(), trained, materialize_grads=True)


CASES = {
    "a classifier, unasked": lambda: (
        ff.accelerate(build("Bert", "ForSequenceClassification")),
        INPUTS | {"labels": CLASSES},
    ),
    "labels on padding": lambda: (
        ff.accelerate(
            build("Bert", "ForMaskedLM", **ONE_LAYER), skip_padding=True, fused_loss=True
        ),
        INPUTS | {"labels": LABELS.roll(1, 1)},
    ),
    "a window and rotary positions": lambda: (
        ff.accelerate(build("ModernBert", num_hidden_layers=2), skip_padding=True),
        INPUTS,
    ),
    "LoRA": lambda: (
        ff.accelerate(adapted(build("MPNet", **ONE_LAYER)), skip_padding=True),
        INPUTS,
    ),
    "an encoder-decoder": lambda: (
        ff.accelerate(seq2seq.build("T5", num_layers=1, num_decoder_layers=1), skip_padding=True),
        seq2seq.source("T5") | {"labels": seq2seq.LABELS},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_the_eager_ones(case, rows):
    model, given = CASES[case]()
    assert_close(results(compiled(model), **given), results(model, **given))
    assert rows and max(rows) < given["input_ids"].numel()


def test_new_lengths_and_masks_compile_nothing_and_a_nan_in_the_padding_reaches_nothing(rows):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0)
    model = ff.accelerate(
        randomized(nn.TransformerEncoder(layer, 1, None, False)), skip_padding=True
    )
    fast = compiled(model, dynamic=True)
    for index, lengths in enumerate([(5, 2, 3), (9, 0, 1), (4, 4, 4), (40, 7, 7, 2)]):
        padding = padding_mask(lengths, max(lengths))
        x = randn(max(lengths), len(lengths), 16).masked_fill(padding.T[..., None], torch.nan)
        rows.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = results(fast, x, None, padding)
        assert_close(actual, results(model, x, None, padding))
        assert {*rows} == {sum(lengths)}


def test_one_seed_drops_the_same_elements_with_and_without_gradients(rows):
    dropout = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    model = ff.accelerate(build("Bert", "ForSequenceClassification", **ONE_LAYER, **dropout))
    fast, logits = compiled(model), []
    for mode, options in [(True, {}), (False, {}), (True, {"output_hidden_states": True})]:
        torch.manual_seed(0)
        with torch.set_grad_enabled(mode):
            logits.append(fast(**INPUTS, **options).logits.detach())
    assert_close(logits[1:], logits[:1] * 2)
    assert rows and not torch.allclose(logits[0], fast(**INPUTS).logits)


@pytest.mark.gpu
def test_inductor_skips_the_padding_and_in_its_cuda_graphs_computes_it(rows):
    model = ff.accelerate(build("Bert", **ONE_LAYER), skip_padding=True)
    fast = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for mask in (MASK, MASK.flip(0), MASK.roll(1, 1), torch.ones_like(MASK)):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(results(fast, IDS, mask), results(model, IDS, mask))
    assert rows[0] < IDS.numel() == rows[-1]


@pytest.mark.gpu
def test_under_trainer_with_torch_compile(rows, tmp_path, monkeypatch):
    # The flag would otherwise turn on TF32, and in some releases set this variable, for good.
    monkeypatch.setattr(transformers.training_args, "enable_tf32", lambda enable: None)
    monkeypatch.setattr(type(torch.backends.cuda.matmul), "__setattr__", lambda *args: None)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    examples = [
        {"input_ids": ids[kept.bool()].tolist(), "labels": int(label)}
        for ids, kept, label in zip(IDS, MASK, CLASSES)
    ]
    collate = transformers.DataCollatorWithPadding(transformers.BertTokenizer())

    def trained(**options):
        torch.manual_seed(0)
        model = ff.accelerate(build("Bert", "ForSequenceClassification"))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, report_to=[], disable_tqdm=True,
            save_strategy="no", **options,
        )  # fmt: skip
        arguments._n_gpu = 1  # or it would wrap the model in DataParallel
        transformers.Trainer(model, arguments, collate, examples).train()
        return model.state_dict()

    eager = trained()
    assert_close(trained(torch_compile=True), eager)
    assert {*rows} == {MASK.sum().item()}


def test_export_computes_the_padding(rows):
    model = ff.accelerate(build("Bert", **ONE_LAYER), skip_padding=True).eval()
    for strict in (False, True):
        program = torch.export.export(copy.deepcopy(model), (IDS, MASK), strict=strict)
        assert "pack_tokens" not in str(program.graph)
        assert_close(program.module()(IDS, MASK)[0], model(IDS, MASK)[0])
