"""`generate` of transformers on our cached step.

Their `generate` prepares everything as always, and then calls one of two search methods, which are
replaced. If our search covers the settings, it runs whole. Otherwise their loop runs, and calls the
model with `_CacheStandIn` in place of its cache. What our step cannot do goes to the stock code.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...compat import children, has_hooks, is_unpatched
from ...engine import fusable
from ...engine.frozen import for_a_search
from ...engine.spec import Called, Linear, StackSpec
from ...generation.cache import uncached_reason
from ...generation.idle import IdleSearches
from ...generation.options import Options
from ...generation.search import Search
from ...generation.step import CachedDecoder, DecoderIO
from ...generation.stepper import Stepper
from ...graphs.fingerprint import fingerprint
from ...ops import routing
from ...ops.arguments import autocast_dtype
from ...ops.host import read_obstacle, upload
from .family import Seq2Seq, are_stock, family_of
from .reads import READS
from .search_settings import options_for
from .seq2seq_stacks import Reads, describe

CACHE_NAMES = ("cache", "past_key_values")  # the second is from before transformers renamed it
# Model arguments that the step handles, or that have served the encoder already.
_UNDERSTOOD = {
    "encoder_outputs", "attention_mask", "use_cache", "inputs_embeds", "labels", "streamer",
    "num_items_in_batch", *CACHE_NAMES,
}  # fmt: skip
_EMBEDDINGS = ("embed_tokens", "embed_positions", "layernorm_embedding", "dropout")


def _logits(family: Seq2Seq, head: Any, x: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
    logits, bias = project(family.before_output(head, x)), family.logits_bias(head)
    return logits if bias is None else logits + bias


class _Call:
    """What one search decodes from, with each sequence once where their loop has it per beam."""

    def __init__(self, head: Any, spec: StackSpec, beams: int, arguments: dict[str, Any]) -> None:
        self.head, self.beams = head, beams
        self.family: Seq2Seq = family_of(head._stock_head)
        self.memory = arguments["encoder_outputs"][0][::beams]
        mask = arguments.get("attention_mask") if self.family.masks_source else None
        self.padding = None if mask is None else upload(mask[::beams] == 0, self.memory.device)
        output: Any = fusable.linear(children(head)[self.family.output_layer])
        self.words = (
            len(output.weight) if isinstance(output, Linear) else output.module.out_features
        )
        self.spec, self.output = for_a_search(spec, output, self.memory)

    def _decoder(self, capacity: int | None) -> CachedDecoder:
        """With a `capacity` it is kept on the model, which it must not keep alive in turn."""
        family, stack = self.family, self.spec.module
        io = DecoderIO(
            embed=lambda ids, step: family.embed_step(stack, ids, step)[:, 0],
            needs_all_ids=False,
            output=self.output,
            finish=partial(_logits, family, weakref.proxy(self.head)),
            embed_prompt=lambda ids: family.embed(stack, ids, None),
        )
        options: Any = {"capturable": capacity is not None, "known": True, "capacity": capacity}
        return CachedDecoder(self.spec, io, self.memory, self.beams, **options)

    def _key(self) -> Any:
        """All that a graph of the step would bake in, or None if there can be none."""
        head, own = self.head, children(self.spec.module)
        embeddings = [Called(own[name]) for name in _EMBEDDINGS if name in own]
        state = fingerprint([self.spec], self.output, *embeddings)
        if isinstance(state, str):
            routing.note("search", "eager", state)
            return None
        tensors = [*state.parameters, *state.buffers, *head.buffers(recurse=False)]
        return (
            state.settings, [(id(x), x.data_ptr(), x.dtype, x.shape) for x in tensors],
            getattr(head.config, "scale_decoder_outputs", None), vars(head).get("model_dim"),
            vars(self.spec.module).get("embed_scale"),
            self.beams, self.memory.shape[::2], self.memory.dtype, autocast_dtype(self.memory),
            routing.current_backend(), torch.backends.cuda.matmul.fp32_precision,
            torch.is_inference_mode_enabled(), torch.cuda.current_stream(self.memory.device),
        )  # fmt: skip

    @contextmanager
    def running(self, options: Options | None) -> Iterator[Any]:
        """A `Search`, or without options a `Stepper`, that has taken in the memory."""

        def build(capacity: int | None) -> Search | Stepper:
            decoder = self._decoder(capacity)
            return (
                Search(decoder, options, self.memory) if options else Stepper(decoder, self.memory)
            )

        with ExitStack() as stack:
            if self.memory.is_cuda and (key := self._key()) is not None:
                idle = vars(self.head).setdefault("_searches", IdleSearches())
                borrowing = idle.borrowed((key, options), self.memory.shape[1], build)
                driver = stack.enter_context(borrowing)
            else:
                driver = build(None)
            driver.decoder.start(self.memory, self.padding)
            yield driver


class _CacheStandIn:
    """Stands where their loop keeps its cache, and has the methods that the loop calls on that."""

    is_compileable = False

    def __init__(self, call: _Call, name: str, cleanup: ExitStack) -> None:
        self.call, self.name, self.cleanup = call, name, cleanup
        self.stepper: Any = None

    def get_seq_length(self, layer: int = 0) -> int:
        return 0 if self.stepper is None else self.stepper.length

    def reorder_cache(self, parents: Tensor) -> None:
        self.stepper.reorder(parents)

    def forward(self, ids: Tensor) -> Any:
        from transformers.modeling_outputs import Seq2SeqLMOutput

        if self.stepper is None:  # only now, since a wrapper around `forward` may turn autocast on
            self.stepper = self.cleanup.enter_context(self.call.running(None))
            self.stepper.start()
        return Seq2SeqLMOutput(logits=self.stepper(ids)[:, None], **{self.name: self})

    def fill(self, cache: Any) -> Any:
        """Give an empty cache of transformers what it would hold now."""
        contents = self.stepper.decoder.cache.contents(self.stepper.length)
        for index, (cross, keys, values) in enumerate(contents):
            part = cache.cross_attention_cache if cross else cache.self_attention_cache
            part.update(keys, values, index // 2)
            cache.is_updated[index // 2] = True
        return cache


def continued(kwargs: dict[str, Any]) -> Any:
    """The model's output, if this call of it is a step of their loop on our cache."""
    for name in CACHE_NAMES:
        if type(steps := kwargs.get(name)) is _CacheStandIn:
            return steps.forward(kwargs["decoder_input_ids"])
    return None


def release(head: Any) -> None:
    if (idle := vars(head).get("_searches")) is not None:
        idle.clear()


def _settings_obstacle(config: Any, arguments: dict[str, Any]) -> str | None:
    given = [name for name, value in arguments.items() if value is not None and value is not False]
    if unknown := [name for name in given if name not in _UNDERSTOOD]:
        return f"the argument {unknown[0]} is not covered"
    if config.output_attentions or config.output_hidden_states:
        return "attention weights or hidden states were asked for"
    cache = next((arguments[name] for name in CACHE_NAMES if name in arguments), None)
    if cache is None or not config.use_cache:
        return "use_cache is off"
    if config.cache_implementation or compat.is_users_cache(cache):
        return "a particular cache was asked for"
    if config.is_assistant or config.prefill_chunk_size:
        return "it assists another model, or takes its prompt in chunks"
    memory, mask = arguments["encoder_outputs"][0], arguments.get("attention_mask")
    if memory.device.type not in ("cpu", "cuda") or memory.dim() != 3 or not memory.numel():
        return "the encoder's output is empty, or on neither the CPU nor CUDA"
    return read_obstacle(memory) or (
        None if mask is None or mask.dim() == 2 else "attention_mask is not (batch, length)"
    )


def _describe(head: Any, config: Any, rows: int, arguments: dict[str, Any]) -> StackSpec | str:
    """The decoder, if our step can stand in for a call of the whole model."""
    base, family = head.base_model, family_of(head._stock_head)
    decoder, module_name = base.decoder, head._stock_head.__module__
    if not hasattr(type(decoder), "_decodes") or has_hooks(decoder):
        return "the decoder is custom or has hooks"
    if base is not head and not are_stock(module_name, base):
        return "the base model is custom or has hooks"
    if not is_unpatched(head._stock_head) or compat.is_watched(head):
        return "the model's forward is custom or has hooks"
    if any(module.training for module in decoder.modules()):
        return "the decoder is in training mode"
    own = children(decoder)
    for module in [own[name] for name in _EMBEDDINGS if name in own]:
        plain = fusable.is_fusable(module, nn.Embedding, nn.Dropout, *fusable.LAYER_NORMS)
        if not (plain or are_stock(module_name, module)):
            return "an embedding is custom or has hooks"
    if reason := fusable.foreign_reason([fusable.linear(children(head)[family.output_layer])]):
        return reason
    if config.max_length - 1 > family.positions(decoder):
        return "max_length is beyond the table of positions"
    memory, mask = arguments["encoder_outputs"][0], arguments.get("attention_mask")
    if len(memory) != rows:
        return "there are not as many sources as prompts"
    if family.masks_source and mask is not None and mask.shape != memory.shape[:2]:
        return "attention_mask is not that of the encoder's output"
    spec = describe(decoder)
    return spec if isinstance(spec, str) else uncached_reason(spec) or spec


def _our_search(
    call: _Call, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
) -> Tensor | str:
    """The tokens, or why it takes their loop."""
    if streamer is not None:
        return "there is a streamer"
    if has_hooks(call.head) or compat.changes_loop(call.head):
        return "the model's forward, or a part of its loop, is wrapped"
    options = options_for(
        config, *compat.special_ids(config), processors, criteria, ids.shape[1], call.words
    )
    if isinstance(options, str):
        return options
    with call.running(options) as search:
        tokens, scores = search.run(upload(ids[:: call.beams], call.memory.device))
    if not scores.isfinite().all():
        return "the model gave NaN, or the rules leave too few sequences"
    routing.note("search", "fused")
    return tokens.flatten(0, 1).to(ids.device)


def assisted_method(original: Any) -> Callable[..., Any]:
    @wraps(stock := getattr(original, compat.ASSISTED_SEARCH))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        routing.note("search", "transformers", "an assistant or a lookup proposes the tokens")
        return stock(self, *args, **kwargs)

    return method


def search_method(original: Any, name: str) -> Callable[..., Any]:
    @wraps(getattr(original, name))
    def method(
        self: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any,
        generation_config: Any, **arguments: Any,
    ) -> Any:  # fmt: skip
        config, given = generation_config, (input_ids, logits_processor, stopping_criteria)
        stock = partial(getattr(original, name), self, *given, config)
        spec: StackSpec | str = "a part of generate has been replaced"
        if not compat.changes_search(self, original):
            spec = _settings_obstacle(config, arguments) or _describe(
                self, config, len(input_ids), arguments
            )
        if isinstance(spec, str):
            routing.note("search", "transformers", spec)
            if arguments.get("decoder_attention_mask") is not None and not config.use_cache:
                arguments[READS] = Reads(everything=True)  # the loop reads a padded last position
            return stock(**arguments)
        call = _Call(self, spec, max(config.num_beams, config.num_return_sequences), arguments)
        result = _our_search(call, *given, config, arguments.get("streamer"))
        if isinstance(result, Tensor):
            return result
        routing.note("search", "cached", f"the loop is that of transformers, since {result}")
        key = next(name for name in CACHE_NAMES if name in arguments)
        with ExitStack() as cleanup:
            steps = _CacheStandIn(call, key, cleanup)
            output = stock(**arguments | {key: steps})
            if not isinstance(output, Tensor) and output.get(key) is steps:
                output[key] = steps.fill(arguments[key])
        return output

    return method
