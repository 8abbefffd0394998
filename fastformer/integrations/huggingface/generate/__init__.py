"""`generate` of transformers on our cached step.

Their `generate` prepares everything as always, and then calls one of two search methods, which are
replaced. If our search covers the settings, it runs whole. Otherwise their loop runs, and calls the
model with `_CacheStandIn` in place of its cache. What our step cannot do goes to the stock code.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .... import compat
from ....compat import DynamicModule as Module
from ....engine.ledger import retry_without_graphs
from ....engine.stack import Stack
from ....engine.state import state_of, warn_once
from ....generation.search import Search
from ....generation.stepper import Stepper
from ....ops import routing
from ....ops.host import upload
from ...subclassing import like_method_of
from ..calls import CACHE_NAMES
from ..family import Arguments
from ..reads import READS, Seq2SeqReads
from ..seq2seq_stacks import STOCK_SEARCH
from .obstacles import decoder_of, settings_obstacle
from .settings import Loop
from .source import Source
from .window import Window

if TYPE_CHECKING:
    from transformers import EncoderDecoderCache


class _CacheStandIn:
    """Stands where their loop keeps its cache, and has the methods that the loop calls on that."""

    is_compileable = False

    def __init__(self, source: Source, name: str, cleanup: ExitStack) -> None:
        self.source, self.name, self.cleanup = source, name, cleanup
        self.stepper: Stepper | None = None

    def get_seq_length(self, layer: int = 0) -> int:
        return 0 if self.stepper is None else self.stepper.length

    def reorder_cache(self, parents: Tensor) -> None:
        assert self.stepper is not None
        self.stepper.reorder(parents)

    def forward(self, ids: Tensor) -> object:
        from transformers.modeling_outputs import Seq2SeqLMOutput

        if self.stepper is None:  # only now, since a wrapper around `forward` may turn autocast on
            stepper = self.cleanup.enter_context(self.source.running(None))
            assert isinstance(stepper, Stepper)
            self.stepper = stepper
            stepper.start()
        return Seq2SeqLMOutput(logits=self.stepper(ids)[:, None], **{self.name: self})

    def fill(self, cache: "EncoderDecoderCache") -> "EncoderDecoderCache":
        """Give an empty cache of transformers what it would hold now."""
        assert self.stepper is not None
        contents = self.stepper.decoder.cache.contents(self.stepper.length)
        for index, (cross, keys, values) in enumerate(contents):
            part = cache.cross_attention_cache if cross else cache.self_attention_cache
            part.update(keys, values, index // 2)
            cache.is_updated[index // 2] = True
        return cache


def continued(kwargs: Arguments) -> object | None:
    """The model's output, if this call of it is a step of their loop on our cache."""
    for name in CACHE_NAMES:
        if type(steps := kwargs.get(name)) is _CacheStandIn:
            return steps.forward(kwargs["decoder_input_ids"])
    return None


def _our_search(source: Source, window: Window, ids: Tensor, streams: bool) -> object:
    """What the search method returns, or a string that says why it takes their loop."""
    if streams:
        return "there is a streamer"
    if compat.has_hooks(source.head) or compat.changes_loop(source.head):
        return compat.loop_obstacle() or "the model's forward, or a part of its loop, is wrapped"
    if isinstance(options := window.options(source.vocab_size), str):
        return options

    def find() -> object:
        with source.running(options) as search:
            assert isinstance(search, Search)
            prompt = upload(ids[:: source.beams], source.memory.device)
            found = search.run(prompt, prefills=source.prompt.probe is not None)
            if not found.scores.isfinite().all():
                return "the model gave NaN, or the rules leave too few sequences"
            return window.after_our_search(search, found)

    if not isinstance(output := retry_without_graphs(find), str):
        routing.note("search", "fused", module=source.head)
    return output


def _note_stock_search(head: Module, reason: str) -> None:
    routing.note("search", "transformers", reason, head)
    if (state := state_of(head.base_model.decoder)).frozen is not None:
        warn_once(state.warned, "freeze", f"the stock search runs: {reason}")
        state.warned.add(STOCK_SEARCH)


def note_if_bypassed(head: Module, kwargs: Arguments) -> None:
    """A `generate` that no longer ends in the methods that we replace shows only by its steps."""
    if kwargs.get("encoder_outputs") is not None and (reason := compat.entry_obstacle()):
        _note_stock_search(head, reason)


def assisted_method(original: type[nn.Module]) -> Callable[..., object]:
    @like_method_of(original, compat.ASSISTED_SEARCH)
    def method(self: Module, *args: object, **kwargs: object) -> object:
        _note_stock_search(self, "an assistant or a lookup proposes the tokens")
        return getattr(original, compat.ASSISTED_SEARCH)(self, *args, **kwargs)

    return method


def search_method(original: type[nn.Module], name: str) -> Callable[..., object]:
    @like_method_of(original, name)
    def method(self: Module, input_ids: Tensor, *args: Any, **arguments: Any) -> object:
        given = [arguments.pop(field) for field in Loop._fields[len(args) :]]
        loop = Loop(*args, *given)
        config, stock = loop.generation_config, partial(getattr(original, name), self, input_ids)
        stack: Stack | str
        window = Window(self, input_ids, loop, arguments)
        if compat.changes_search(self, original):
            stack = compat.step_obstacle() or "a part of generate has been replaced"
        else:
            reason = settings_obstacle(self, config, arguments, window.served)
            stack = reason or decoder_of(self, config, len(input_ids), arguments)
        if isinstance(stack, str):
            _note_stock_search(self, stack)
            if arguments.get("decoder_attention_mask") is not None and not config.use_cache:
                # The loop reads the last position, even if it is padding.
                arguments[READS] = Seq2SeqReads(everything=True)
            return stock(*loop, **arguments)
        source = Source(self, stack, config, arguments, window.prompt, window.watched)
        result = _our_search(source, window, input_ids, arguments.get("streamer") is not None)
        if not isinstance(result, str):
            return result
        routing.note("search", "cached", f"the loop is that of transformers, since {result}", self)
        key = next(name for name in CACHE_NAMES if name in arguments)
        with ExitStack() as cleanup:
            steps = _CacheStandIn(source, key, cleanup)
            output = stock(*window.their_loop(), **arguments | {key: steps})
            assert steps.stepper is not None
            output = window.after_their_loop(steps.stepper.decoder, output)
            if not isinstance(output, Tensor) and output.get(key) is steps:
                output[key] = steps.fill(arguments[key])
        return output

    return method
