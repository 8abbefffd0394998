"""What one call of `generate` decodes from, and the search or the step that is set up for it."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine import fusable
from ....engine.stack import Stack
from ....engine.weights import Matrix
from ....generation.idle import Driver, IdleSearches
from ....generation.options import Options
from ....generation.search import Search
from ....generation.step import CachedDecoder, DecoderIO, StepWeights
from ....generation.stepper import Stepper
from ....graphs.fingerprint import fingerprint
from ....ops import routing
from ....ops.arguments import autocast_dtype
from ....ops.host import upload
from ..family import SEQ2SEQ, Arguments

_EMBEDDINGS = ("embed_tokens", "embed_positions", "layernorm_embedding", "dropout")


def embeddings_of(decoder: Module) -> list[Module]:
    return [children(decoder)[name] for name in _EMBEDDINGS if name in children(decoder)]


class Source:
    """It holds each sequence once, where the loop of transformers has it once for each beam."""

    def __init__(self, head: Module, stack: Stack, beams: int, arguments: Arguments) -> None:
        self.head, self.decoder, self.beams = head, head.base_model.decoder, beams
        self.family = SEQ2SEQ[head._stock_head.__module__]
        self.memory = arguments["encoder_outputs"][0][::beams]
        mask = arguments.get("attention_mask") if self.family.masks_source else None
        self.padding = None if mask is None else upload(mask[::beams] == 0, self.memory.device)
        self.output_layer = children(head)[self.family.output_layer]
        self.vocab_size = fusable.out_features(self.output_layer, head.config.vocab_size)
        self.weights = StepWeights.of(stack, self.output_layer, self.memory)

    def _build(self, options: Options | None, capacity: int | None) -> Driver:
        """With a `capacity` it is kept on the model, which it must not keep alive in turn."""
        family, stack = self.family, self.decoder
        io = DecoderIO(
            embed=lambda ids, step: family.embed_step(stack, ids, step)[:, 0],
            needs_all_ids=False,
            output_scale=family.output_scale(self.head),
            logits_bias=family.logits_bias(self.head),
            embed_prompt=lambda ids: family.embed(stack, ids, None),
            capturable=capacity is not None,
        )
        decoder = CachedDecoder(self.weights, io, self.memory, self.beams, capacity)
        return Search(decoder, options, self.memory) if options else Stepper(decoder, self.memory)

    def _key(self) -> Hashable | None:
        """All that a graph of the step would bake in, or None if there can be none."""
        head, (bound, output, _), memory = self.head, self.weights, self.memory
        state = fingerprint([bound], self.output_layer, *embeddings_of(self.decoder))
        if isinstance(state, str):
            routing.note("search", "eager", state, head)
            return None
        tensors = [*state.parameters, *state.buffers, *head.buffers(recurse=False)]
        tensors += [x for x in output if x is not None] if isinstance(output, Matrix) else []
        scales = (self.family.output_scale(head), vars(self.decoder).get("embed_scale"))
        modes = (
            autocast_dtype(memory),
            routing.current_backend(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.is_inference_mode_enabled(),
            torch.cuda.current_stream(memory.device),
        )
        tables = tuple((id(x), x.data_ptr(), x.dtype, x.shape) for x in tensors)
        sizes = (self.beams, memory.shape[::2], memory.dtype)
        return state.settings, state.addresses, tables, scales, sizes, modes

    @contextmanager
    def running(self, options: Options | None, idle: IdleSearches) -> Iterator[Driver]:
        """A `Search`, or without options a `Stepper`, that has taken in the memory."""
        with ExitStack() as cleanup:
            if self.memory.is_cuda and (key := self._key()) is not None:
                build = partial(self._build, options)
                driver = cleanup.enter_context(
                    idle.borrowed((key, options), self.memory.shape[1], build)
                )
            else:
                driver = self._build(options, None)
            assert isinstance(driver.decoder, CachedDecoder)
            driver.decoder.start(self.memory, self.padding)
            yield driver
