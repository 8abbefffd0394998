"""The `forward` of an encoder's base model, for any family."""

import inspect
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ...compat import (
    changes_masks,
    children,
    parts_packed_sequences,
    uses_eager_attention,
    uses_flash_attention,
)
from ...engine import fusable
from ...engine.context import Request
from ...engine.layout import Batch, Layout, lay_out, padded
from ...engine.run import run_stack
from ...engine.spec import Attention, StackSpec
from ...ops import routing
from ...ops.host import download, read_obstacle, upload
from . import packed_batches
from .family import Family, are_stock, family_of
from .layers import describe_layers, model_obstacle, stack_of
from .reads import IGNORE, READS, HeadReads, Scored

# Beside a family's inputs: arguments that the fused forward handles, or that change nothing.
_UNDERSTOOD = {
    "output_hidden_states", "output_attentions", "return_dict", "use_cache", "is_causal",
    "num_items_in_batch", "special_tokens_mask", "offset_mapping", *packed_batches.FLASH_ARGUMENTS,
}  # fmt: skip


def describe(model: Any, family: Family, module_name: str) -> StackSpec | str:
    """The model's stack as a spec, or the reason why its original `forward` has to run."""
    stack, settings = stack_of(model, family), vars(model.config)
    if reason := model_obstacle(model) or family.obstacle(model):
        return reason
    if settings.get("is_decoder"):
        return "its config has is_decoder=True"
    if changes_masks(model, model._stock_model):
        return "it makes its own masks"
    if stack is not model and not are_stock(module_name, stack):
        return f"its {family.stack} is custom or has hooks"
    layers = describe_layers(children(stack)[family.layers], family, module_name)
    if isinstance(layers, str):
        return layers
    if isinstance(bias := family.position_bias(stack), str):
        return bias
    spec = fusable.stack(stack, layers, children(model).get(family.final_norm or ""))
    if bias is None:
        return spec
    if any(_attention(layer).heads != bias.table.shape[1] for layer in layers):
        return "a layer has other heads than the position bias"
    return spec._replace(position_bias=bias)


def _attention(layer: Any) -> Attention:
    return layer.sublayers[0].branch


def _has_window(spec: StackSpec) -> bool:
    return any(_attention(layer).window is not None for layer in spec.layers)


def _shows_blind_queries(model: Any, spec: StackSpec) -> bool:
    """Padding beyond a window sees no key, and eager attention then lets it see them all."""
    shown = not model._skip_padding or model._padding_is_read
    return shown and _has_window(spec) and uses_eager_attention(model.config)


def _uncovered(model: Any, family: Family, arguments: dict[str, Any]) -> str | None:
    for name in arguments:
        if name not in _UNDERSTOOD and name not in family.inputs:
            return f"the argument {name} is not covered"
    if "pixel_values" in family.inputs:
        return None if "pixel_values" in arguments else "there are no pixel_values"
    mask, embeds = arguments.get("attention_mask"), arguments.get("inputs_embeds")
    if (embeds is None) == ("input_ids" not in arguments):
        return "exactly one of input_ids and inputs_embeds is needed"
    shape = arguments["input_ids"].shape if embeds is None else embeds.shape[:-1]
    if len(shape) != 2 or (mask is not None and getattr(mask, "shape", None) != shape):
        return "attention_mask is not (batch, length)"
    positions = arguments.get("position_ids")
    if positions is not None and positions.shape != shape and positions.shape != (1, shape[1]):
        return "position_ids is not (batch, length)"
    packed = (mask is None and positions is not None) or "cu_seq_lens_q" in arguments
    if packed and uses_flash_attention(model.config):
        return "flash attention has its own way to part a packed batch"
    return None


def _batch(model: Any, x: Tensor, mask: Any, head: HeadReads, skip: bool) -> Batch:
    """With what a task head reads of the padding, if that is being skipped."""
    padding = None if mask is None else mask == 0
    read: Tensor | bool = not skip
    if padding is not None and read is False and not head.first_only:
        if model._first_is_read:
            read = torch.arange(padding.shape[1], device=padding.device) == 0
        if head.read is not None and head.read.shape == padding.shape:
            read = head.read.to(padding.device) | read
    pooled = head.first_only or children(model).get("pooler") is not None
    return Batch(x.shape[0], x.shape[1], padding=padding, read=read, pooled=pooled)


def _lay_out(
    model: Any, spec: StackSpec, x: Tensor, arguments: Any, head: HeadReads, obstacle: str | None
) -> tuple[Layout, Tensor | None]:
    """Also returns the head's labels on the CPU. All that is read costs one wait."""
    mask, positions, labels = *map(arguments.get, ("attention_mask", "position_ids")), head.labels
    parted = positions is not None and mask is None and model._parts_sequences
    checks = positions is not None and not parted and read_obstacle(x) is None
    checks = checks and not packed_batches.has_warned(model)
    if checks or labels is not None:
        mask, positions, labels, read = download(mask, positions, labels, head.read)
        head = head._replace(read=read if labels is None else labels != IGNORE)
        if checks:
            packed_batches.warn_if_packed(model, positions, mask)
    skip = head.unseen() or (model._skip_padding and not model._padding_is_read)
    batch = _batch(model, x, mask, head, skip)
    if labels is not None and not (labels != IGNORE).any():
        batch = batch._replace(pooled=True)  # position 0 then stands in for the labelled ones
    if parted:
        batch = batch._replace(cuts=packed_batches.cuts(positions, len(x)))
    if _has_window(spec) or spec.position_bias is not None:
        batch = batch._replace(spaced=True)
    return lay_out(spec, x, [batch], skip, obstacle)[0], labels


def _scored(model: Any, spec: StackSpec, x: Tensor, layout: Layout, labels: Tensor) -> Scored:
    """The last layer finishes the labelled rows, after each position 0 if a pooler wants it."""
    pooler, labelled = children(model).get("pooler"), labels != IGNORE
    firsts = torch.arange(0, device="cpu")
    if pooler is not None or not labelled.any():
        firsts = torch.arange(len(labels), device="cpu") * labels.shape[1]
    others = labelled.flatten().index_fill(0, firsts, False).nonzero()[:, 0]
    positions = torch.cat([firsts, others])
    hidden = run_stack(spec, x, layout, Request(upload(layout.rows_of(positions), x.device)))
    pooled = None if pooler is None else pooler(hidden[: len(firsts), None])
    if len(firsts) and len(others) and not labelled[:, 0].any():  # the loss needs none of those
        hidden, positions = hidden[len(firsts) :], others
    return Scored(hidden, labels.flatten()[positions], pooled)


def _encode(
    model: Any, family: Family, spec: StackSpec, arguments: Any, request: Request, head: HeadReads
) -> dict[str, Any] | Scored:
    """The fields of the output."""
    x = family.embed(model, arguments)
    angles = family.angles and family.angles(model, x, arguments.get("position_ids"))
    pooler, obstacle = children(model).get("pooler"), request.obstacle()
    if pooler is not None and not are_stock(model._stock_model.__module__, pooler):
        obstacle = "the pooler is custom or has hooks, and may read the padding"
    elif model._skip_padding and model._padding_is_read and not head.unseen():
        routing.note("packing", "padded", "the task head reads the padded positions")
    if obstacle or spec.padded_reason or request.states is not None:
        head = HeadReads(read=head.read)
    elif head.labels is not None and (read_obstacle(x) or head.labels.shape != x.shape[:2]):
        head = head._replace(labels=None)
    layout, labels = _lay_out(model, spec, x, arguments, head, obstacle)
    if isinstance(angles, Tensor):
        layout = layout.with_angles(angles)
    x = layout.pack(x)
    if labels is not None:
        return _scored(model, spec, x, layout, labels)

    if head.first_only:
        request = request._replace(rows=layout.first_rows(x.device))
    hidden, states = run_stack(spec, x, layout, request), request.states
    last = hidden[:, None] if head.first_only else layout.output(hidden)
    if states is not None and spec.norm is not None and family.normed_last_state:
        states[-1] = last
    fields = {
        "last_hidden_state": last,
        "hidden_states": None if states is None else tuple(states),
        "attentions": None if request.maps is None else tuple(request.maps),
    }
    if pooler is not None:
        fields["pooler_output"] = pooler(
            last if head.first_only else layout.with_unread(last, hidden)
        )
    elif family.pools_first:
        fields["pooler_output"] = last[:, 0]
    return fields


def _zero_padding(model: Any, output: Any, mask: Tensor, head: HeadReads) -> None:
    """Give the original's output the zeros that skipping the padding promises."""
    x = output.last_hidden_state
    layout = padded(_batch(model, x, mask, HeadReads(read=head.read), True), x.device)
    output.last_hidden_state = layout.output(x)


def _as_tuple(family: Family, output: Any) -> tuple[Any, ...]:
    members = output.to_tuple()
    if family.passes_kwargs or output.pooler_output is not None:
        return members
    return members[0], None, *members[1:]  # heads of the older style count on the pooler's place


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
        if isinstance(kwargs.get("return_dict"), HeadReads):  # see `heads.call_with_reads`
            head, kwargs["return_dict"] = kwargs["return_dict"], True
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}

        def option(name: str, default: Any = False) -> Any:
            return arguments[name] if name in arguments else getattr(self.config, name, default)

        spec, reason = describe(self, family, module_name), _uncovered(self, family, arguments)
        states, mask = option("output_hidden_states"), arguments.get("attention_mask")
        if not isinstance(states, bool):
            reason = "output_hidden_states selects layers"
        if option("is_causal"):
            spec = "is_causal is set, which each attention function takes in its own way"
        elif (
            states is True
            and family.final_norm
            and option("tie_last_hidden_states", None) is not None
        ):
            spec = "tie_last_hidden_states is set, which only some versions follow"
        elif mask is not None and not isinstance(spec, str) and _shows_blind_queries(self, spec):
            spec = "eager attention has its own result for padding beyond the window"
        if reason is not None:
            routing.note("model", "transformers", reason)
            return original.forward(self, *args, **kwargs)
        if isinstance(spec, str):
            routing.note("model", "transformers", spec)
            output = original.forward(self, **given | {"return_dict": True})
            if self._skip_padding and not self._padding_is_read and mask is not None:
                _zero_padding(self, output, mask, head)
        else:
            maps: list[Tensor] | None = [] if option("output_attentions") else None
            request = Request(None, [] if states else None, maps)
            if isinstance(fields := _encode(self, family, spec, arguments, request, head), Scored):
                return fields
            output = output_class(**fields)
        return output if option("return_dict", True) else _as_tuple(family, output)

    # Settings, which `accelerate` may override on the instance. No call changes them.
    settings = dict.fromkeys(
        ("_skip_padding", "_always_skips", "_padding_is_read", "_first_is_read"), False
    )
    facts = {
        "_stock_model": original,
        "_stack_names": (family.stack,) if family.stack else (),
        "_parts_sequences": parts_packed_sequences(original),
    }
    return type("FusedEncoder", (), {"forward": forward, **facts, **settings})
