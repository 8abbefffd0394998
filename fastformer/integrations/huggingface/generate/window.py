"""What Whisper's loop needs of one search beyond its tokens, and how our step provides it.

That is prompts of different lengths, the probability of silence, the tokens' log-probabilities and
the weights of the alignment heads. For any other family, a `Window` changes nothing.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .... import compat
from ....compat import DynamicModule as Module
from ....generation.options import Options
from ....generation.search import Found, Search
from ....generation.step import CachedDecoder, Prompt
from ....ops.host import upload
from ..family import SEQ2SEQ, Arguments
from ..transcription import transcription_with
from .settings import Loop, options_for, stock_name

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessor

_MASK = "decoder_attention_mask"


def _left_padding(mask: object, ids: Tensor) -> Tensor | None:
    """Where the mask hides, on the CPU, if it hides nothing but the starts of the prompts."""
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        return None
    shown = mask.to("cpu")
    hidden = shown == 0
    plain = (hidden | (shown == 1)).all() and not hidden[:, -1].any()
    return hidden if plain and (hidden[:, 1:] <= hidden[:, :-1]).all() else None


def _alignment_heads(head: Module, config: "GenerationConfig") -> list[tuple[int, int]]:
    """(layer, head) pairs. Empty if any is unusual, so that stock runs and raises its errors."""
    layers, width = head.base_model.decoder.layers, getattr(head.config, "median_filter_width", 0)
    given = getattr(config, "alignment_heads", None)
    given = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    pairs = [tuple(pair) for pair in given or ()]
    known = all(
        [*map(type, pair)] == [int, int]
        and 0 <= pair[0] < min(len(layers), head.config.decoder_layers)
        and 0 <= pair[1] < head.config.decoder_attention_heads
        for pair in pairs
    )
    return pairs if known and type(width) is int and width > 0 and width % 2 else []


class Window:
    def __init__(self, head: Module, ids: Tensor, loop: Loop, arguments: Arguments) -> None:
        self.ids, self.loop, config = ids, loop, loop.generation_config
        self.beams = max(config.num_beams, config.num_return_sequences)
        self.served: list[str] = []  # the arguments that would otherwise call for the stock code
        self.prompt, self.heads = Prompt(), list[tuple[int, int]]()
        self.detector: LogitsProcessor | None = None
        self.transcription, self.is_lean = None, False
        if not SEQ2SEQ[head._stock_head.__module__].transcribes:
            return
        if (padding := _left_padding(arguments.get(_MASK), ids)) is not None:
            self.served.append(_MASK)
            if padding.any():
                device = arguments["encoder_outputs"][0].device
                self.prompt = Prompt(upload(padding[:: self.beams], device))
        transcription = transcription_with(head)
        if transcription is None or not transcription.in_window:
            return
        self.transcription = transcription
        transcription.start_search(len(ids) // self.beams)
        self.is_lean = transcription.is_lean and bool(config.return_dict_in_generate)
        if self.is_lean and config.return_token_timestamps:
            self.heads = _alignment_heads(head, config)
            self.served += ["output_attentions"] * bool(self.heads)
        self._take_over_the_detector()

    @property
    def watched(self) -> tuple[int, ...]:
        return tuple(sorted({layer for layer, _ in self.heads}))

    def _take_over_the_detector(self) -> None:
        """It would run the whole model again, for logits that the prompt's pass has anyway."""
        processors, length = self.loop.logits_processor, self.ids.shape[1]
        found = [one for one in processors if stock_name(one) == "WhisperNoSpeechDetection"]
        if len(found) != 1 or found[0].inputs is None:
            return
        (detector,) = found
        detector.inputs["use_cache"] = False  # where it does run, our decoder can then serve it
        offset = detector.start_of_trans_offset
        # With a start token alone it reads the scores, as any earlier processor has left them.
        reads_logits = offset > 1 or detector is processors[0]
        usual = detector.begin_index == length and 1 <= offset <= length
        if usual and reads_logits and not compat.silence_obstacle():
            self.detector = detector
            self.prompt = self.prompt._replace(probe=length - offset)

    def _without_detector(self) -> Loop:
        processors = self.loop.logits_processor
        others = [one for one in processors if one is not self.detector]
        return self.loop._replace(logits_processor=type(processors)(others))

    def options(self, vocab_size: int) -> Options | str:
        """Our search's options, or why the loop of transformers runs."""
        loop = self.loop if self.detector is None else self._without_detector()
        options = options_for(loop, self.ids.shape[1], vocab_size, self.is_lean)
        if isinstance(options, str) or not self.is_lean:
            return options
        config = loop.generation_config
        scored = config.logprob_threshold is not None
        if options.n_best > 1 or (scored and options.pad_id != config.pad_token_id):
            return "Whisper's thresholds would read the scores of other beams"
        return options._replace(traces_rows=bool(self.heads), traces_scores=scored)

    def their_loop(self) -> Loop:
        """A detector that only reads the scores stays in it."""
        if self.detector is not None and self.detector.start_of_trans_offset == 1:
            self.detector = None
        return self.loop if self.detector is None else self._without_detector()

    def _detect_silence(self, decoder: CachedDecoder) -> None:
        if (detector := self.detector) is None:
            return
        assert decoder.probed is not None
        logits = decoder.probed[: len(self.ids) // self.beams].float()
        if detector.start_of_trans_offset == 1:
            scores = logits if self.beams == 1 else logits.log_softmax(1)
            detector(self.ids, scores.repeat_interleave(self.beams, 0))
        # On a retry of some windows, the detector keeps the first try's probabilities for all.
        elif len(logits) == len(detector.inputs["decoder_input_ids"]):
            compat.tell_silence(detector, logits.softmax(1)[:, detector.no_speech_token].cpu())

    def _keep_weights(self, decoder: CachedDecoder, rows: Tensor) -> None:
        """`rows` are the `beam_indices`. Transformers takes row 0 for all after a beam's end."""
        assert self.transcription is not None
        cache, first, fed = decoder.cache, self.ids.shape[1], rows[:, 1:].clamp(min=0).long()
        with torch.autocast(cache.origins.device.type, enabled=False):
            self.transcription.weights = [
                [cache.cross_weights(*pair, own, first) for pair in self.heads if len(own)]
                for own in fed
            ]

    def after_our_search(self, search: Search, found: Found) -> object:
        """In place of each step's scores, a lean result has those of the chosen tokens alone."""
        from transformers.generation import utils

        assert isinstance(search.decoder, CachedDecoder)
        self._detect_silence(search.decoder)
        tokens = found.tokens.flatten(0, 1).to(self.ids.device)
        if search.trace is None:
            return utils.GenerateEncoderDecoderOutput(sequences=tokens) if self.is_lean else tokens
        path = search.trace.follow(tokens)
        if self.heads:
            self._keep_weights(search.decoder, path.rows)
        scores: Any = path.scores.unbind(1) if search.options.traces_scores else None
        if self.beams == 1:
            return utils.GenerateEncoderDecoderOutput(sequences=tokens, scores=scores)
        return utils.GenerateBeamEncoderDecoderOutput(
            sequences=tokens, sequences_scores=found.scores.flatten(), scores=scores
        )

    def after_their_loop(self, decoder: CachedDecoder, output: Any) -> Any:
        self._detect_silence(decoder)
        if not self.is_lean:
            return output
        if self.heads:
            sequences, new = output.sequences[:, self.ids.shape[1] :].shape
            own = torch.arange(sequences, device="cpu")[:, None].expand(-1, new)
            self._keep_weights(decoder, output.get("beam_indices", own).cpu())
        kept = ("sequences", "sequences_scores", "scores", "beam_indices")
        return type(output)(**{name: output[name] for name in kept if name in output})
