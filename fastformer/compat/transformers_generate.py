"""The parts of transformers' `generate` that our search stands in for."""

from typing import Protocol

import torch
from torch import Tensor, nn

from . import names
from .patches import is_own_function, is_unpatched
from .probes import first_missing, step_aside
from .torch_hooks import hooks_obstacle


class _GenerationConfig(Protocol):
    pad_token_id: int | None
    eos_token_id: int | list[int] | None
    _pad_token_tensor: Tensor | None
    _eos_token_tensor: Tensor | None


class _Cache(Protocol):
    def get_seq_length(self) -> int: ...


def _is_transformers(model: nn.Module, kind: type, name: str) -> bool:
    """Whether a method is still the one that transformers wrote."""
    owner = next((cls for cls in kind.__mro__ if name in vars(cls)), object)
    if not (owner.__module__.startswith("transformers.") and is_unpatched(kind, name)):
        return False
    if (own := vars(model).get(name)) is None:
        return True
    # PEFT wraps one during `generate`, to no effect under LoRA, and then leaves it on the instance.
    wrapper = getattr(own, "__self__", None)
    if type(wrapper).__module__.startswith("peft.") and not hasattr(wrapper, "prompt_encoder"):
        own = getattr(wrapper, f"base_model_{name}", None)
    function, bound_to = getattr(own, "__func__", None), getattr(own, "__self__", None)
    return function is vars(owner)[name] and bound_to is model


def entry_obstacle() -> str | None:
    """Why `generate` may never reach our search, which replaces the methods that it ends in."""
    return first_missing(*names.SEARCH_METHODS)


def step_obstacle() -> str | None:
    """Why we cannot tell what `generate` would do at each step, if we cannot."""
    first_missing(names.ASSISTED_SEARCH)  # which costs its own feature alone
    parts = (*names.INPUT_METHODS, "_reorder_cache", "_is_user_defined")
    return entry_obstacle() or first_missing(*parts) or hooks_obstacle()


def changes_search(model: nn.Module, stock_class: type) -> bool:
    """Whether `generate` may treat its inputs, its beams or its cache in another way than usual."""
    if step_obstacle() or hasattr(model, "_reorder_cache"):
        return True
    methods = (*names.SEARCH_METHODS, *names.INPUT_METHODS)
    return not all(_is_transformers(model, stock_class, name) for name in methods)


def loop_obstacle() -> str | None:
    """Why we cannot tell how their loop chooses and stops, if we cannot."""
    return first_missing(*names.LOOP_METHODS)


def changes_loop(model: nn.Module) -> bool:
    return not all(_is_transformers(model, type(model), name) for name in names.LOOP_METHODS)


def special_ids(config: _GenerationConfig) -> tuple[int, Tensor | None]:
    """The padding's id and those of EOS, as `generate` has settled them.

    A subclass may settle them in its own way, so the public settings are only the fallback.
    """
    pad: Tensor | int | None
    try:
        pad, ends = config._pad_token_tensor, config._eos_token_tensor
    except AttributeError:
        has_pad = hasattr(config, "_pad_token_tensor")
        step_aside("_eos_token_tensor" if has_pad else "_pad_token_tensor")
        pad, given = config.pad_token_id, config.eos_token_id
        ends = None if given is None else torch.as_tensor(given, device="cpu").flatten()
        if pad is None and ends is not None:
            pad = ends[0]
    return -1 if pad is None else int(pad), ends


def changes_windows(model: nn.Module, stock_class: type) -> bool:
    """Whether Whisper may read more of a search's result than usual, or time words otherwise."""
    if first_missing(*names.WINDOW_METHODS, *names.ALIGNMENT_FUNCTIONS):
        return True
    methods = (*names.WINDOW_METHODS, "generate", "generate_with_fallback")
    return not (
        all(_is_transformers(model, stock_class, name) for name in methods)
        and all(is_own_function(names.WHISPER, name) for name in names.ALIGNMENT_FUNCTIONS)
    )


def changes_prompts(model: nn.Module, stock_class: type) -> bool:
    """Whether Whisper may read more of the earlier text than its end."""
    missing = first_missing(names.NEXT_PROMPT)
    return bool(missing) or not _is_transformers(model, stock_class, names.NEXT_PROMPT)


def times_by_total(processor: object) -> bool | None:
    """Whether Whisper's rules weigh all times together against the text. None if we cannot tell."""
    if first_missing("_detect_timestamp_from_logprob"):
        return None
    return bool(vars(processor)["_detect_timestamp_from_logprob"])


def silence_obstacle() -> str | None:
    return first_missing("_no_speech_prob")


def tell_silence(detector: object, probabilities: Tensor) -> None:
    """Leave in Whisper's detector what it would have found by a call of the model."""
    vars(detector)["_no_speech_prob"] = probabilities


def is_users_cache(cache: _Cache) -> bool:
    return getattr(cache, "_is_user_defined", False) or cache.get_seq_length() > 0
