"""The logits processors and stopping criteria of transformers, as options of our own search."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ....compat import is_unpatched, special_ids, times_by_total
from ....generation.options import Options
from ....reference.search import Timestamps

if TYPE_CHECKING:
    from transformers import (
        GenerationConfig,
        LogitsProcessor,
        LogitsProcessorList,
        StoppingCriteriaList,
    )

# In the order in which they must come for one pass of our rules to do the same.
_STAGES = {
    "RepetitionPenaltyLogitsProcessor": 0,
    "NoRepeatNGramLogitsProcessor": 1,
    "NoBadWordsLogitsProcessor": 2,
    "MinLengthLogitsProcessor": 3,
    "MinNewTokensLengthLogitsProcessor": 4,
    "ForcedBOSTokenLogitsProcessor": 5,
    "ForcedEOSTokenLogitsProcessor": 6,
    "SuppressTokensLogitsProcessor": 7,
    "SuppressTokensAtBeginLogitsProcessor": 7,
    "WhisperTimeStampLogitsProcessor": 8,
    "LogitNormalization": 9,
}
_SUPPRESSION = 7  # may come any number of times


def stock_name(step: object) -> str | None:
    kind = type(step)
    theirs = kind.__module__.startswith("transformers.generation.")
    return kind.__name__ if theirs and is_unpatched(kind, "__call__") else None


def _ids(given: Any) -> tuple[int, ...]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    return tuple(map(int, ids)) if isinstance(ids, list | tuple) else (int(ids),)


def _timestamps(step: "LogitsProcessor", prompt: int, vocab_size: int) -> Timestamps | None:
    first, text_end, by_total = step.timestamp_begin, step.eos_token_id, times_by_total(step)
    initial = step.max_initial_timestamp_index
    initial = vocab_size if initial is None else initial
    if by_total is None or not all(type(one) is int for one in (first, text_end, initial)):
        return None
    usual = step.begin_index == prompt and step.no_timestamps_token_id == first - 1
    fits = 0 < text_end < first < vocab_size and initial >= 0
    return Timestamps(first, text_end, first + initial, by_total) if usual and fits else None


def _changes(
    name: str, step: "LogitsProcessor", options: Options, vocab_size: int
) -> dict[str, Any] | None:
    """What a processor adds to the options, or None if they cannot express it."""
    prompt, forced = options.prompt_length, {options.forced_first, options.forced_last}
    if name == "RepetitionPenaltyLogitsProcessor":
        ignored = step.prompt_ignore_length  # under a decoder's mask, each row's left padding
        reads_all = ignored is None or not any(_ids(ignored))
        return {"repetition_penalty": step.penalty} if reads_all else None
    if name == "NoRepeatNGramLogitsProcessor":
        return {"no_repeat_ngram_size": step.ngram_size}
    if name == "NoBadWordsLogitsProcessor":
        single = all(len(run) == 1 and run[0] < vocab_size for run in step.sequence_bias)
        return {"banned": tuple(int(run[0]) for run in step.sequence_bias)} if single else None
    if name.startswith("Min"):
        least = getattr(step, "min_length", None)
        least = step.prompt_length_to_skip + step.min_new_tokens if least is None else least
        least = min(max(least - prompt, options.min_new_tokens), options.max_new_tokens)
        return {"min_new_tokens": least} if _ids(step.eos_token_id) == options.eos_ids else None
    if name == "ForcedBOSTokenLogitsProcessor":
        token, *more = _ids(step.bos_token_id)
        return (
            None
            if more or not 0 <= token < vocab_size
            else {"forced_first": token if prompt == 1 else -1}
        )
    if name == "ForcedEOSTokenLogitsProcessor":
        token, *more = _ids(step.eos_token_id)
        fits = (
            not more and token < vocab_size and step.max_length == prompt + options.max_new_tokens
        )
        return {"forced_last": token} if fits else None
    if name == "SuppressTokensLogitsProcessor":
        ids = _ids(step.suppress_tokens)
        return None if forced & {*ids} else {"banned": options.banned + ids}
    if name == "SuppressTokensAtBeginLogitsProcessor":
        ids = _ids(step.begin_suppress_tokens)
        first = forced if options.max_new_tokens == 1 else {options.forced_first}
        fits = step.begin_index == prompt and not first & {*ids}
        return {"banned_first": options.banned_first + ids} if fits else None
    if name == "WhisperTimeStampLogitsProcessor":
        rules = _timestamps(step, prompt, vocab_size)
        return None if rules is None or max(forced) >= 0 else {"timestamps": rules}
    return {"renormalize": True} if name == "LogitNormalization" else None


class Loop(NamedTuple):
    """What `generate` hands its search methods, beside the prompt and the model's arguments."""

    logits_processor: "LogitsProcessorList"
    stopping_criteria: "StoppingCriteriaList"
    generation_config: "GenerationConfig"


def options_for(loop: Loop, prompt: int, vocab_size: int, is_lean: bool) -> Options | str:
    """Our search's options, or why the loop of transformers runs. `prompt` is a length.

    If it `is_lean`, the config asks for more than the tokens only on behalf of Whisper's own loop.
    """
    processors, criteria, config = loop
    pad_id, eos_ids = special_ids(config)
    if config.do_sample:
        return "sampling follows the random numbers of transformers"
    if config.return_dict_in_generate and not is_lean:
        return "more than the tokens was asked for"
    ends, found = () if eos_ids is None else _ids(eos_ids), {}
    for criterion in criteria:
        found[stock_name(criterion)] = criterion
    expected = {"MaxLengthCriteria", "EosTokenCriteria"} if ends else {"MaxLengthCriteria"}
    if len(found) != len(criteria) or found.keys() != expected:
        return "there is a stopping criterion other than the length and EOS"
    if found["MaxLengthCriteria"].max_length != config.max_length or (
        ends and _ids(found["EosTokenCriteria"].eos_token_id) != ends
    ):
        return "the stopping criteria differ from the config"
    if config.low_memory or not all(0 <= token < vocab_size for token in ends):
        return "the config is one that transformers should judge"

    options = Options(ends, pad_id, config.max_length - prompt, prompt_length=prompt)
    if config.num_beams > 1:
        stopping = config.early_stopping
        options = options._replace(
            pad_id=pad_id or ends[0] if ends else -1,  # as their beam search fills its rows
            beams=config.num_beams,
            length_penalty=config.length_penalty,
            n_best=config.num_return_sequences,
            early_stopping="never" if stopping == "never" else stopping is True,
        )
    stage = -1
    for step in processors:
        name, before = stock_name(step) or "", stage
        stage = _STAGES.get(name, -1)
        in_order = stage > before or stage == before == _SUPPRESSION
        if not in_order or (changes := _changes(name, step, options, vocab_size)) is None:
            return f"a {type(step).__name__} is not among our search's rules"
        options = options._replace(**changes)
    try:
        options.check()
    except (TypeError, ValueError) as error:
        return str(error)
    return options
