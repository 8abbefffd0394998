"""Whisper's own `generate`, which goes through a recording in windows, and searches in each.

Its loop still cuts the windows and the segments, and decides on another try. These methods stand
around it, and take over the parts whose cost is not the model's.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .... import compat
from ....compat import DynamicModule as Module
from ....generation.alignment import affinity, first_frames
from ....ops.host import download, upload
from ...subclassing import like_method_of
from .. import calls
from ..family import Arguments
from ..transcription import Transcription, transcribing, transcription_with

_EXTRA_OUTPUTS = (
    "return_dict_in_generate", "output_scores", "output_logits", "output_attentions",
    "output_hidden_states",
)  # fmt: skip
_FRAME = 0.02  # in seconds
_LEAN_RESULT = ("sequences", "sequences_scores", "token_timestamps")


def _asks_for_extra_outputs(head: Module, arguments: Arguments) -> bool:
    configs = (arguments.get("generation_config"), head.generation_config)
    for name in _EXTRA_OUTPUTS:
        settings = (arguments.get(name), *[getattr(config, name, None) for config in configs])
        if next((one for one in settings if one is not None), False):
            return True
    return False


def _frames_of(counts: Tensor | None, sequences: int, frames: int) -> list[int]:
    """How many of a window's `frames` each sequence's words may lie in, from `counts` of features.

    Past a recording's end a count is negative. Transformers slices with it anyway, which drops
    frames from the end, and slices twice if all counts are equal. We do both, for equal times.
    """
    if counts is None:
        return [frames] * sequences
    halves = [count // 2 for count in counts.tolist()]
    whole = range(frames)[: halves[0]] if len({*counts.tolist()}) == 1 else range(frames)
    return [len(whole[:half]) for half in halves]


def _token_times(
    weights: list[list[Tensor]], counts: Tensor | None, width: int, prompt: int, precision: float
) -> Tensor:
    """Each token's start in seconds. The prompt's are 0, and the last repeats the one before."""
    if not weights[0]:
        return torch.zeros(len(weights), prompt + 1, dtype=torch.float32, device="cpu")
    frames = _frames_of(counts, len(weights), weights[0][0].shape[1])
    matrices = [affinity([x[:, :n] for x in heads], width) for heads, n in zip(weights, frames)]
    firsts = [first_frames((-matrix).numpy()) for matrix in download(*matrices)]
    times = [[0.0] * prompt + [frame * precision for frame in (*own, own[-1])] for own in firsts]
    return torch.tensor(times, dtype=torch.float32, device="cpu")


def _recent(segments: list[Arguments], tokens: int) -> list[Arguments]:
    """The last ones, which give a prompt so many tokens even if each loses its final timestamp."""
    first = len(segments)
    while first and tokens >= 0:
        first -= 1
        tokens -= max(len(segments[first]["tokens"]) - 1, 0)
    return segments[first:]


def whisper_methods(original: type[nn.Module]) -> dict[str, Callable[..., object]]:
    names = calls.parameter_names(inspect.getattr_static(original, "generate"))

    def stock(self: Module, name: str) -> Callable[..., Any]:
        """A subclass may have made a static method an ordinary one."""
        return inspect.getattr_static(original, name).__get__(self, type(self))

    @like_method_of(original, "generate")
    def generate(self: Module, *args: object, **kwargs: object) -> object:
        asks = _asks_for_extra_outputs(self, calls.by_name(names, args, kwargs) or {})
        is_lean = not (asks or compat.changes_windows(self, original))
        shortens_prompts = not compat.changes_prompts(self, original)
        with transcribing(Transcription(self, is_lean, shortens_prompts)):
            return stock(self, "generate")(*args, **kwargs)

    @like_method_of(original, "generate_with_fallback")
    def generate_with_fallback(self: Module, *args: object, **kwargs: object) -> object:
        search = stock(self, "generate_with_fallback")
        if (transcription := transcription_with(self)) is None:
            return search(*args, **kwargs)
        transcription.in_window = True
        found = search(*args, **kwargs)
        transcription.end_window()
        if not (transcription.is_lean and isinstance(found[1][0], dict)):
            return found
        # Each segment keeps its window's result, until the end of the recording.
        results = [{name: x[name] for name in _LEAN_RESULT if name in x} for x in found[1]]
        return found[0], results, *found[2:]

    def token_times(self: Module, *args: Any, **kwargs: Any) -> object:
        transcription = transcription_with(self)
        if transcription is None or (weights := transcription.weights) is None:
            return stock(self, compat.TOKEN_TIMES)(*args, **kwargs)
        # At a later temperature these are still the counts of all windows, on which stock fails.
        counts = kwargs["num_frames"]
        counts = None if counts is None else counts[transcription.tried]
        width, precision = self.config.median_filter_width, kwargs.get("time_precision", _FRAME)
        times = _token_times(weights, counts, width, kwargs["num_input_ids"], precision)
        return upload(times, args[0]["sequences"].device)

    def verdict(self: Module, *args: object, **kwargs: object) -> object:
        found = stock(self, compat.VERDICT)(*args, **kwargs)
        if (transcription := transcription_with(self)) is not None and transcription.is_lean:
            transcription.verdicts.append(found[0])
        return found

    def mean_score(self: Module, *args: Any, **kwargs: object) -> object:
        transcription = transcription_with(self)
        if transcription is None or not transcription.is_lean or args[0][0].dim():
            return stock(self, compat.MEAN_SCORE)(*args, **kwargs)
        scores, tokens, *_ = args
        return torch.stack(scores[: len(tokens)]).mean()  # our search gave the tokens' own

    def next_prompt(self: Module, *args: object, **kwargs: Any) -> object:
        """Stock joins all the text so far for each window, and then keeps its end."""
        transcription = transcription_with(self)
        if transcription and transcription.shortens_prompts and "current_segments" in kwargs:
            most = self.config.max_target_positions // 2
            kwargs["current_segments"] = [_recent(x, most) for x in kwargs["current_segments"]]
        return stock(self, compat.NEXT_PROMPT)(*args, **kwargs)

    return {
        "generate": generate,
        "generate_with_fallback": generate_with_fallback,
        compat.TOKEN_TIMES: token_times,
        compat.VERDICT: verdict,
        compat.MEAN_SCORE: mean_score,
        compat.NEXT_PROMPT: next_prompt,
    }
