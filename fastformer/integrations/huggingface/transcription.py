"""What one call of Whisper's `generate` remembers between its searches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from ...compat import DynamicModule as Module
from ...compat import has_hooks
from .family import Arguments

_OUTPUT = "last_hidden_state"


def _samples(features: Tensor) -> list[list[float]]:
    """A few values of each row, so that most pairs need no comparison in full."""
    return features[:, ::16, ::97].flatten(1).tolist()


class Encoded:
    """The encoder's output for the present windows.

    Transformers encodes a window again after detecting its language, and for each temperature.
    """

    def __init__(self, encoder: nn.Module) -> None:
        # Dropout draws anew on each call, and a hook may count them.
        self.is_deterministic = not any(one.training or has_hooks(one) for one in encoder.modules())
        self.forget()

    def forget(self) -> None:
        self.kept: tuple[Tensor, Tensor] | None = None  # the features, and what they gave

    def _places(self, features: Tensor) -> list[int | None]:
        """The kept row that each row is equal to, if any."""
        if self.kept is None or self.kept[0].shape[1:] != features.shape[1:]:
            return [None] * len(features)
        kept = [*enumerate(zip(self.kept[0], _samples(self.kept[0])))]
        return [
            next((i for i, (old, few) in kept if few == sample and torch.equal(old, row)), None)
            for row, sample in zip(features, _samples(features))
        ]

    def through(self, encode: Callable[[Arguments], Arguments], arguments: Arguments) -> Arguments:
        """`encode(arguments)`, with only those rows computed that the last call did not have."""
        if not self.is_deterministic or torch.is_grad_enabled():
            return encode(arguments)
        features = arguments["input_features"]
        places = self._places(features)
        missing = [row for row, place in enumerate(places) if place is None]
        if self.kept is None or len(missing) == len(features):
            self.forget()
            states = encode(arguments)[_OUTPUT]
        else:
            states = self.kept[1][[place or 0 for place in places]]
            if missing:
                states[missing] = encode(arguments | {"input_features": features[missing]})[_OUTPUT]
        self.kept = features, states
        return {_OUTPUT: states}


class Transcription:
    """If it `is_lean`, its caller has asked for no scores, no attention weights and no cache.

    Whisper's loop turns those on for its word times and its thresholds, and would keep them all.
    """

    def __init__(self, head: Module, is_lean: bool, shortens_prompts: bool) -> None:
        self.head, self.is_lean, self.shortens_prompts = head, is_lean, shortens_prompts
        self.encoded = Encoded(head.base_model.encoder)
        self.in_window = False  # whether a search is one of the tries at the present windows
        # Which of those windows the last search had, and whether each has to be tried again.
        self.tried: list[int] = []
        self.verdicts: list[bool] = []
        # The last search's weights, if it ran on our step: by sequence and by alignment head,
        # (new tokens - 1, frames).
        self.weights: list[list[Tensor]] | None = None

    def start_search(self, sequences: int) -> None:
        again = [window for window, fails in zip(self.tried, self.verdicts) if fails]
        self.tried = again if len(again) == sequences else [*range(sequences)]
        self.verdicts, self.weights = [], None

    def end_window(self) -> None:
        self.in_window, self.tried, self.weights = False, [], None
        self.encoded.forget()


_current: ContextVar[Transcription | None] = ContextVar("transcription", default=None)


@contextmanager
def transcribing(transcription: Transcription) -> Iterator[None]:
    token = _current.set(transcription)
    try:
        yield
    finally:
        _current.reset(token)


def transcription_with(module: nn.Module) -> Transcription | None:
    """The one that is under way in this thread, if this is its model or that model's encoder."""
    found = None if torch.compiler.is_compiling() else _current.get()
    if found is not None and (module is found.head or module is found.head.base_model.encoder):
        return found
    return None
