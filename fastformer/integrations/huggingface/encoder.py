"""The `forward` of an encoder's base model and of its layers, for any family."""

import inspect
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ..._compat import checkpoint_function, children, has_hooks
from ...engine import fusable
from ...engine.context import Context, Request
from ...engine.layout import Batch, lay_out
from ...engine.run import hooked_layer, run_layer, run_stack
from ...engine.spec import StackSpec, calls_foreign_code, padded_reason
from ...ops import routing
from .family import Family, are_stock, family_of
from .heads import READS, HeadReads

_EMBEDDING_INPUTS = ("input_ids", "token_type_ids", "position_ids", "inputs_embeds")
# Arguments that the fused forward handles, or that mean nothing to an encoder.
_UNDERSTOOD = {
    *_EMBEDDING_INPUTS, "attention_mask", "output_hidden_states", "output_attentions",
    "return_dict", "use_cache", "num_items_in_batch", "is_causal",
}  # fmt: skip


def _describe(stack: Any, family: Family, home: str) -> StackSpec | None:
    if not are_stock(home, stack):
        return None
    layers = []
    for layer in stack.layer:
        ours, hooked = hasattr(type(layer), "_takes_context"), has_hooks(layer)
        if "forward" in layer.__dict__ or not (ours or are_stock(home, layer)):
            return None
        if (sublayers := family.describe_layer(layer, home)) is None:
            return None
        described = fusable.layer(*sublayers, checkpoint=checkpoint_function(layer))
        layers.append(hooked_layer(layer, described) if hooked else described)
    return StackSpec(stack, tuple(layers))


@cache
def layer_mixin(original: Any) -> type:
    """A layer with hooks, such as FSDP's, has to be called. This lets that call be fused too."""
    home, stock = original.__module__, original.forward
    family: Any = family_of(original)

    @wraps(stock)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Context):
            sublayers = family.describe_layer(self, home)
            return run_layer(fusable.layer(*sublayers), hidden_states, args[0])
        return stock(self, hidden_states, *args, **kwargs)

    return type("FusedLayer", (), {"forward": forward, "_takes_context": True})


def _uncovered(arguments: dict[str, Any]) -> str | None:
    if unknown := [name for name in arguments if name not in _UNDERSTOOD]:
        return f"the argument {unknown[0]} is not covered"
    mask, embeds = arguments.get("attention_mask"), arguments.get("inputs_embeds")
    if (embeds is None) == ("input_ids" not in arguments):
        return "exactly one of input_ids and inputs_embeds is needed"
    shape = arguments["input_ids"].shape if embeds is None else embeds.shape[:-1]
    if len(shape) != 2 or (mask is not None and getattr(mask, "shape", None) != shape):
        return "attention_mask is not (batch, length)"
    if mask is None and "position_ids" in arguments:
        return "position_ids without an attention_mask may describe packed sequences"
    return None


def _read_padding(model: Any, head: HeadReads, padding: Tensor) -> Tensor | bool:
    """What a task head reads of the padding, when that is being skipped."""
    read: Tensor | bool = False
    if model._first_is_read:
        read = torch.arange(padding.shape[1], device=padding.device) == 0
    if head.labels is not None and head.labels.shape == padding.shape:
        labelled = head.labels.to(padding.device) != -100
        read = labelled if read is False else read | labelled
    return read


def _encode(
    model: Any, spec: StackSpec, x: Tensor, batch: Batch, request: Request, head: HeadReads
) -> dict[str, Any]:
    """The fields of the output."""
    pooler = children(model).get("pooler")
    pools_first = pooler is None or are_stock(type(spec.module).__module__, pooler)
    first_only = (
        head.first_only
        and pools_first
        and request.states is None
        and request.maps is None
        and (model._skip_padding or not calls_foreign_code(spec))
    )
    skip = first_only or model._skip_padding
    if skip and (model._padding_is_read or not pools_first):
        routing.note("packing", "padded", "the task head or the pooler reads the padded positions")
        skip = first_only = False
    read: Tensor | bool = not skip
    if skip and not first_only and batch.padding is not None:
        read = _read_padding(model, head, batch.padding)
    batch = batch._replace(read=read, pooled=first_only or pooler is not None)
    (layout,) = lay_out(x, [batch], padded_reason(spec, request.maps), skip)

    if first_only:
        request = request._replace(rows=layout.first_rows(x.device))
    hidden = run_stack(spec, layout.pack(x), layout, request)
    last = hidden[:, None] if first_only else layout.output(hidden)
    fields = {
        "last_hidden_state": last,
        "hidden_states": None if request.states is None else tuple(request.states),
        "attentions": None if request.maps is None else tuple(request.maps),
    }
    if pooler is not None:
        zeroed = not first_only and layout.zeros is not None
        fields["pooler_output"] = pooler(layout.first(hidden) if zeroed else last)
    return fields


@cache
def base_mixin(original: Any) -> type:
    from transformers import modeling_outputs

    home, stock = original.__module__, original.forward
    family: Any = family_of(original)
    names = [*inspect.signature(stock).parameters][1:]
    output_class = getattr(modeling_outputs, family.output)

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        head = kwargs.pop(READS, HeadReads())
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}

        def option(name: str, default: bool = False) -> Any:
            return arguments[name] if name in arguments else getattr(self.config, name, default)

        spec, reason = _describe(children(self)[family.stack], family, home), _uncovered(arguments)
        states = option("output_hidden_states")
        if not isinstance(states, bool):
            reason = "output_hidden_states selects layers"
        if spec is None or reason:
            reason = reason or "a layer's module is custom or has hooks"
            routing.note("model", "transformers", reason)
            return stock(self, *args, **kwargs)

        inputs = {name: arguments.get(name) for name in _EMBEDDING_INPUTS if name in names}
        x, mask = self.embeddings(**inputs), arguments.get("attention_mask")
        padding = None if mask is None else mask == 0
        batch = Batch(x.shape[0], x.shape[1], True, padding, None, bool(option("is_causal")))
        request = Request(None, [] if states else None, [] if option("output_attentions") else None)
        output = output_class(**_encode(self, spec, x, batch, request, head))
        return output if option("return_dict", True) else output.to_tuple()

    # Settings, which `accelerate` may override on the instance. No call changes them.
    settings = {"_skip_padding": False, "_padding_is_read": False, "_first_is_read": False}
    return type("FusedEncoder", (), {"forward": forward, **settings})
