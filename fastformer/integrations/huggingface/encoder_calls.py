"""Which calls of an encoder's base model the engine covers. The others go to the original."""

from ...compat import DynamicModule as Module
from ...compat import uses_eager_attention, uses_flash_attention
from ...engine.stack import Stack
from ...engine.state import state_of
from ...ops.host import read_obstacle
from . import calls, packed_batches
from .calls import CACHE_BY_DEFAULT, option
from .family import Arguments, Family
from .reads import HeadReads

# Beside a family's inputs: arguments that the fused forward handles, or that change nothing.
_COVERED = {
    *("output_hidden_states", "output_attentions", "return_dict", "use_cache", "is_causal"),
    *("num_items_in_batch", *packed_batches.FLASH_ARGUMENTS),
}
CACHE_ASKED = "the call gives a cache or asks for one, as generate does"


def _unreadable(model: Module, family: Family, arguments: Arguments) -> str | None:
    """Why the call's positions are not simply those of its ids and its mask."""
    inputs = family.inputs
    if reason := calls.uncovered_argument(model._stock_model, arguments, _COVERED | inputs):
        return reason
    if "pixel_values" in inputs:
        return None if "pixel_values" in arguments else "there are no pixel_values"
    mask, embeds = arguments.get("attention_mask"), arguments.get("inputs_embeds")
    if (embeds is None) == ("input_ids" not in arguments):
        return "exactly one of input_ids and inputs_embeds is needed"
    shape = arguments["input_ids"].shape if embeds is None else embeds.shape[:-1]
    if len(shape) != 2:
        return "the input is not (batch, length)"
    if isinstance(mask, dict):
        return "it is given a mask for each kind of layer, as by a multimodal model"
    if mask is not None and getattr(mask, "shape", None) != shape:
        return "attention_mask is not (batch, length)"
    positions = arguments.get("position_ids")
    if positions is not None and positions.shape != shape and positions.shape != (1, shape[1]):
        return "position_ids is not (batch, length)"
    packed = (mask is None and positions is not None) or "cu_seq_lens_q" in arguments
    if packed and uses_flash_attention(model.config):
        return "flash attention has its own way to part a packed batch"
    return None


def _needs_a_cache(model: Module, arguments: Arguments, head: HeadReads) -> str | None:
    if arguments.get("use_cache") or calls.gives_a_cache(arguments):
        return CACHE_ASKED
    if not option(model, arguments, "use_cache"):
        return None
    state, wanted = state_of(model), head.wants_cache
    if wanted is None:
        wanted = state.frozen is None or state.options.cache_is_read
    return CACHE_BY_DEFAULT if wanted and not model.training else None


def _other_decoder_masks(model: Module, family: Family, arguments: Arguments) -> str | None:
    if option(model, arguments, "is_causal", None) != getattr(model.config, "is_causal", None):
        return "is_causal is given by the call, and not by the config"
    if "position_ids" not in arguments or "attention_mask" in arguments:
        return None
    if not family.is_causal(model):
        return "only some versions of transformers part the sequences of a bidirectional row"
    if option(model, arguments, "use_cache"):
        return "with a cache, position_ids part no sequences: pass use_cache=False"
    return None


def uncovered(model: Module, family: Family, arguments: Arguments, head: HeadReads) -> str | None:
    """Why this call goes to the original `forward`, if it does."""
    if family.is_decoder and (
        reason := _needs_a_cache(model, arguments, head)
        or _other_decoder_masks(model, family, arguments)
    ):
        return reason
    if reason := _unreadable(model, family, arguments):
        return reason
    states = option(model, arguments, "output_hidden_states")
    if not isinstance(states, bool):
        return "output_hidden_states selects layers"
    causal = option(model, arguments, "is_causal", None)
    if causal is not None and bool(causal) != family.is_causal(model):
        return "is_causal is set, which each attention function takes in its own way"
    ties = option(model, arguments, "tie_last_hidden_states", None)
    if states and family.final_norm and ties is not None:
        return "tie_last_hidden_states is set, which only some versions follow"
    return None


def reads_a_blind_query(
    stack: Stack, family: Family, arguments: Arguments, head: HeadReads
) -> bool:
    """Under eager attention, which lets a query that may see no key see them all instead.

    That can be padding beyond a window, or a causal model's padding on the left.
    """
    model: Module = stack.module  # type: ignore[assignment]
    mask, windowed, causal = (
        arguments.get("attention_mask"),
        stack.spec.narrowest_window is not None,
        family.is_causal(model),
    )
    if mask is None or not (windowed or causal) or not uses_eager_attention(model.config):
        return False
    read = head.read if stack.state.options.skips else mask == 0
    if read is None or read.shape != mask.shape:
        return False
    if read_obstacle(mask):
        return causal or not stack.state.options.skips
    may_be_blind = mask == 0 if windowed else (mask != 0).cumsum(1) == 0
    return bool((may_be_blind & read.to(mask.device)).any())
