"""What one call of `generate` decodes from, and the search or the step that is set up for it."""

from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine import fusable
from ....engine.stack import Stack
from ....generation.idle import Decoding, Driver, running
from ....generation.options import Options
from ....generation.step import DecoderIO, Prompt, StepWeights
from ....ops.host import upload
from ..family import SEQ2SEQ, Arguments

if TYPE_CHECKING:
    from transformers import GenerationConfig

_EMBEDDINGS = ("embed_tokens", "embed_positions", "layernorm_embedding", "dropout")


def embeddings_of(decoder: Module) -> list[Module]:
    return [children(decoder)[name] for name in _EMBEDDINGS if name in children(decoder)]


class Source:
    """It holds each sequence once, where the loop of transformers has it once for each beam."""

    def __init__(
        self,
        head: Module,
        stack: Stack,
        config: "GenerationConfig",
        arguments: Arguments,
        prompt: Prompt,
        watched: tuple[int, ...],
    ) -> None:
        self.prompt, self.watched = prompt, watched
        self.head, self.decoder, self.stack = head, head.base_model.decoder, stack
        self.beams = beams = max(config.num_beams, config.num_return_sequences)
        self.max_length = config.max_length
        self.family = SEQ2SEQ[head._stock_head.__module__]
        self.memory = arguments["encoder_outputs"][0][::beams]
        mask = arguments.get("attention_mask") if self.family.masks_source else None
        self.padding = None if mask is None else upload(mask[::beams] == 0, self.memory.device)
        self.output_layer = children(head)[self.family.output_layer]
        self.vocab_size = fusable.out_features(self.output_layer, head.config.vocab_size)
        self.weights = StepWeights.of(stack, self.output_layer, self.memory)

    def running(self, options: Options | None) -> AbstractContextManager[Driver]:
        """A `Search`, or without options a `Stepper`, that has taken in the memory."""
        # What is kept on the model must not keep the model alive in turn.
        family, decoder = self.family, self.decoder
        io = DecoderIO(
            embed=lambda ids, step: family.embed_step(decoder, ids, step)[:, 0],
            needs_all_ids=False,
            output_scale=family.output_scale(self.head),
            logits_bias=family.logits_bias(self.head),
            embed_prompt=lambda ids: family.embed(decoder, ids, None),
            embed_at=partial(family.embed_step, decoder) if family.transcribes else None,
        )
        decoding = Decoding(
            self.stack,
            self.weights,
            io,
            self.memory,
            self.padding,
            self.beams,
            options,
            self.max_length,
            modules=[self.output_layer, *embeddings_of(decoder)],
            settings=vars(decoder).get("embed_scale"),
            prompt=self.prompt,
            watched=self.watched,
        )
        return running(self.head, decoding)
