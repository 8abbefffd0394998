"""The `forward` of an encoder's base model, for any family."""

import inspect
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ..._compat import (
    children,
)
from ...engine import fusable
from ...engine.context import Request
from ...engine.layout import Batch, lay_out, padded
from ...engine.run import run_stack
from ...engine.spec import StackSpec
from ...ops import routing
from .family import Family, are_stock, family_of
from .heads import READS, HeadReads
from .layers import describe_layers, model_obstacle

# Arguments that the fused forward handles, or that mean nothing to an encoder.
_UNDERSTOOD = {
    "input_ids", "token_type_ids", "position_ids", "inputs_embeds", "attention_mask", "is_causal",
    "output_hidden_states", "output_attentions", "return_dict", "use_cache", "num_items_in_batch",
}  # fmt: skip


def describe(model: Any, family: Family, module_name: str) -> StackSpec | str:
    """The model's stack as a spec, or the reason why its original `forward` has to run."""
    stack = children(model)[family.stack]
    if reason := model_obstacle(model):
        return reason
    if vars(model.config).get("is_decoder"):
        return "its config has is_decoder=True"
    if not are_stock(module_name, stack):
        return f"its {family.stack} is custom or has hooks"
    layers = describe_layers(children(stack)[family.layers], family, module_name)
    return layers if isinstance(layers, str) else fusable.stack(stack, layers)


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


def _batch(model: Any, x: Tensor, mask: Any, head: HeadReads, skip: bool, causal: bool) -> Batch:
    """With what a task head reads of the padding, if that is being skipped."""
    padding = None if mask is None else mask == 0
    read: Tensor | bool = not skip
    if padding is not None and read is False and not head.first_only:
        if model._first_is_read:
            read = torch.arange(padding.shape[1], device=padding.device) == 0
        if head.padding is not None and head.padding.shape == padding.shape:
            read = head.padding.to(padding.device) | read
    pooled = head.first_only or children(model).get("pooler") is not None
    return Batch(x.shape[0], x.shape[1], True, padding, None, causal, read, pooled)


def _encode(
    model: Any,
    spec: StackSpec,
    x: Tensor,
    mask: Any,
    request: Request,
    head: HeadReads,
    causal: bool,
) -> dict[str, Any]:
    """The fields of the output."""
    pooler, obstacle = children(model).get("pooler"), request.obstacle()
    if pooler is not None and not are_stock(type(spec.module).__module__, pooler):
        obstacle = "the pooler is custom or has hooks, and may read the padding"
    elif model._skip_padding and model._padding_is_read and not head.first_only:
        routing.note("packing", "padded", "the task head reads the padded positions")
    if obstacle or spec.padded_reason or request.states is not None:
        head = head._replace(first_only=False)
    skip = head.first_only or (model._skip_padding and not model._padding_is_read)
    (layout,) = lay_out(spec, x, [_batch(model, x, mask, head, skip, causal)], skip, obstacle)

    if head.first_only:
        request = request._replace(rows=layout.first_rows(x.device))
    hidden = run_stack(spec, layout.pack(x), layout, request)
    last = hidden[:, None] if head.first_only else layout.output(hidden)
    fields = {
        "last_hidden_state": last,
        "hidden_states": None if request.states is None else tuple(request.states),
        "attentions": None if request.maps is None else tuple(request.maps),
    }
    if pooler is not None:
        fields["pooler_output"] = pooler(
            last if head.first_only else layout.with_unread(last, hidden)
        )
    return fields


def _zero_padding(model: Any, output: Any, mask: Tensor, head: HeadReads) -> None:
    """Give the original's output the zeros that skipping the padding promises."""
    x = output.last_hidden_state
    layout = padded(_batch(model, x, mask, head._replace(first_only=False), True, False), x.device)
    output.last_hidden_state = layout.output(x)


@cache
def base_mixin(original: Any) -> type:
    from transformers import modeling_outputs

    module_name, stock = original.__module__, original.forward
    family = family_of(original)
    names = [*inspect.signature(stock).parameters][1:]
    output_class = getattr(modeling_outputs, family.output)

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        head = kwargs.pop(READS, HeadReads())
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}

        def option(name: str, default: bool = False) -> Any:
            return arguments[name] if name in arguments else getattr(self.config, name, default)

        spec, reason = describe(self, family, module_name), _uncovered(arguments)
        states, mask = option("output_hidden_states"), arguments.get("attention_mask")
        if not isinstance(states, bool):
            reason = "output_hidden_states selects layers"
        if reason is not None:
            routing.note("model", "transformers", reason)
            return original.forward(self, *args, **kwargs)
        if isinstance(spec, str):
            routing.note("model", "transformers", spec)
            output = original.forward(self, *args, **kwargs | {"return_dict": True})
            if self._skip_padding and not self._padding_is_read and mask is not None:
                _zero_padding(self, output, mask, head)
        else:
            x = family.embed(self, arguments)
            request = Request(
                None, [] if states else None, [] if option("output_attentions") else None
            )
            causal = bool(option("is_causal"))
            output = output_class(**_encode(self, spec, x, mask, request, head, causal))
        return output if option("return_dict", True) else output.to_tuple()

    # Settings, which `accelerate` may override on the instance. No call changes them.
    settings = {"_skip_padding": False, "_padding_is_read": False, "_first_is_read": False}
    facts = {"_stock_model": original, "_stack_names": (family.stack,)}
    return type("FusedEncoder", (), {"forward": forward, **facts, **settings})
