"""A tiny Whisper with random weights and all of the special tokens, and recordings for it."""

import copy

import torch

import fastformer as ff
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import steps

from .seq2seq import build, transformers

EOS, START, ENGLISH, GERMAN, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMES, FIRST_TIME = range(30, 39)
FRAMES = 20  # of a window, after the encoder has halved them
WINDOW = 2 * FRAMES


def tiny_whisper(seed=0, multilingual=True):
    torch.manual_seed(seed)
    ids = {"pad_token_id": EOS, "eos_token_id": EOS, "bos_token_id": EOS}
    ids["decoder_start_token_id"] = START
    sizes = {"vocab_size": FIRST_TIME + FRAMES + 1, "max_source_positions": FRAMES}
    sizes |= {"max_target_positions": 32, "encoder_layers": 1, "median_filter_width": 3}
    model = build("Whisper", **ids, **sizes).eval()
    # Tied random weights would repeat one word. One channel is made a constant, which gives each
    # token a bias, so that segments close and sentences end at various lengths.
    decoder, weight = model.model.decoder, 0.6 * torch.randn(model.proj_out.weight.shape)
    weight[:, 0], weight[EOS, 0] = 0, 3
    weight[FIRST_TIME:, 0] = torch.linspace(-0.5, 0.5, FRAMES + 1)
    model.proj_out.weight = torch.nn.Parameter(weight.to(DEVICE))
    with torch.no_grad():
        decoder.layer_norm.bias.zero_()[0], decoder.layer_norm.weight[0] = 1, 0
        decoder.embed_tokens.weight *= 5
        decoder.embed_positions.weight *= 8
        for layer in decoder.layers:  # the median would wipe out attention that is too sharp
            layer.encoder_attn.q_proj.weight *= 0.2
    languages = {
        "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
        "task_to_id": {"transcribe": TRANSCRIBE},
    }
    model.generation_config = transformers.GenerationConfig(
        **ids,
        **languages if multilingual else {},
        is_multilingual=multilingual,
        max_new_tokens=10,
        suppress_tokens=[3, *range(START, NO_TIMES)],
        begin_suppress_tokens=[7, EOS],
        no_timestamps_token_id=NO_TIMES,
        prev_sot_token_id=PREVIOUS,
        max_initial_timestamp_index=6,
        alignment_heads=[[0, 1], [1, 0], [1, 1]],
    )
    return model


def pair(prepare=ff.freeze, **options):
    stock = tiny_whisper(**options)
    return prepare(copy.deepcopy(stock)), stock


def recordings(*lengths, seed=0):
    features = torch.randn(len(lengths), 4, max(lengths), generator=torch.manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_features": 2 * features.to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def transcribe(model, inputs, **options):
    torch.manual_seed(5)
    return model.generate(**inputs, **{"return_segments": True} | options)


def assert_same_transcript(ours, stock):
    """Tokens and segments are equal, and the times of words agree to one frame."""
    assert ours.keys() == stock.keys()
    assert ours["sequences"].tolist() == stock["sequences"].tolist()
    segments = [
        [[(float(x["start"]), float(x["end"]), x["tokens"].tolist()) for x in own] for own in found]
        for found in (ours["segments"], stock["segments"])
    ]
    assert segments[0] == segments[1]
    if "token_timestamps" in stock:
        times = (ours["token_timestamps"], stock["token_timestamps"])
        torch.testing.assert_close(*times, atol=0.0201, rtol=0)


def check(models, inputs, routes, **options):
    """Returns our result, once it is known to be stock's and to have come by these routes."""
    results = []
    found = steps(lambda: results.append(transcribe(models[0], inputs, **options)), "search")
    paths = {step.path for step in found} - ({"graph"} if ON_GPU else set())
    assert paths == {*routes.split()}, found
    assert_same_transcript(results[0], transcribe(models[1], inputs, **options))
    return results[0]
