"""The `forward` of an encoder's base model, for any family."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import DynamicModule as Module
from ...compat import (
    changes_masks,
    children,
    masks_obstacle,
    parts_packed_sequences,
    replaced_function,
)
from ...engine import fusable, old_pickles
from ...engine.adapters import unwrapped
from ...engine.context import Memory, Request
from ...engine.layout import Batch, Layout, padded
from ...engine.packing import lay_out, packed_whole
from ...engine.run import run_stack
from ...engine.spec import StackSpec, attentions
from ...engine.stack import Stack, Stacks, prepare
from ...engine.state import state_of
from ...graphs.ends import run_with_ends
from ...ops import routing
from ...ops.host import download, read_obstacle, upload
from . import calls, encoder_calls, packed_batches
from .calls import option
from .ends import Embeddable, embeddable
from .family import Arguments, Family, are_stock, family_of_base
from .layers import describe_layers, model_obstacle
from .reads import IGNORE, READS, HeadReads, Scored, one_in_each_row

# Functions of a family's Python module that stock calls and we do not. Not every family has each.
_BYPASSED = (
    *("create_bidirectional_mask", "create_bidirectional_sliding_window_mask", "repeat_kv"),
    *("create_causal_mask", "create_sliding_window_causal_mask", "eager_attention_forward"),
    *("build_relative_position", "build_rpos", "make_log_bucket_position", "scaled_size_sqrt"),
)


def _family(model: Module) -> Family:
    return family_of_base(model._stock_model)


def layers_owner(model: Module, family: Family) -> Module:
    return children(model)[family.stack] if family.stack else model


def _describe(model: Module) -> StackSpec | str:
    family, module_name = _family(model), model._stock_model.__module__
    owner = layers_owner(model, family)
    if vars(model.config).get("is_decoder") and not family.is_decoder:
        return "its config has is_decoder=True"
    if changes_masks(model, model._stock_model):
        return masks_obstacle(model._stock_model) or "it makes its own masks"
    if owner is not model and not are_stock(module_name, owner):
        return f"its {family.stack} is custom or has hooks"
    if reason := family.lasting_obstacle(model):
        return reason
    layers = describe_layers(family.layers_of(owner), family.describe_layer, module_name)
    if isinstance(layers, str):
        return layers
    if isinstance(bias := family.position_bias(owner), str):
        return bias
    heads = {part.heads for layer in layers for part in attentions(layer)}
    if bias is not None and heads - {bias.table.read().shape[1]}:
        return "a layer has other heads than the position bias"
    if layers and (epilogue := family.first_epilogue(owner)) is not None:
        layers[0] = layers[0]._replace(epilogue=epilogue)
    norm = children(model).get(family.final_norm or "")
    return fusable.stack(
        layers,
        None if norm is None else family.describe_norm(norm, module_name),
        position_bias=bias,
    )


def stack_of(model: Module) -> Stack | str:
    """The model's stack, or the reason why every call goes to the original `forward`."""
    if name := replaced_function(model._stock_model.__module__, _BYPASSED):
        return f"its {name} has been patched"
    return model_obstacle(model) or _family(model).obstacle(model) or prepare(model, _describe)


def _stack_for(model: Module, arguments: Arguments, head: HeadReads) -> Stack | str:
    """The model's stack, or the reason why this call goes to the original `forward`."""
    stack = encoder_calls.uncovered(model, _family(model), arguments, head) or stack_of(model)
    if isinstance(stack, Stack) and encoder_calls.reads_a_blind_query(
        stack, _family(model), arguments, head
    ):
        return "eager attention has its own result for padding that sees no key"
    return stack


def _with_pooled_position(model: Module, arguments: Arguments, head: HeadReads) -> HeadReads:
    """The model reads that position itself, even where it is padding."""
    find, ids = _family(model).pooled_position, arguments.get("input_ids")
    if find is None or ids is None or ids.dim() != 2 or "attention_mask" not in arguments:
        return head
    pooled = one_in_each_row(find(model, ids), ids.shape[1])
    return head._replace(read=pooled if head.read is None else pooled | head.read)


def _batch(model: Module, x: Tensor, mask: Tensor | None, head: HeadReads, skip: bool) -> Batch:
    """With what a task head reads of the padding, if that is being skipped."""
    padding, options = None if mask is None else mask == 0, state_of(model).options
    read: Tensor | bool = not skip
    if padding is not None and skip and not head.first_only:
        if options.first_is_read:
            read = torch.arange(padding.shape[1], device=padding.device) == 0
        if head.read is not None and head.read.shape == padding.shape:
            read = head.read.to(padding.device) | read
    return Batch(
        x.shape[0],
        x.shape[1],
        padding=padding,
        causal=_family(model).is_causal(model),
        read=read,
        pooled=head.first_only or children(model).get("pooler") is not None,
        unasked=skip and padding is not None and not options.skips,
    )


def _lay_out(
    stack: Stack, x: Tensor, arguments: Arguments, head: HeadReads, obstacle: str | None
) -> tuple[Layout, Tensor | None]:
    """Also returns the head's labels on the CPU. All that is read costs one wait."""
    model: Module = stack.module  # type: ignore[assignment]
    labels = head.labels
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    parted = positions is not None and mask is None and model._parts_sequences
    checks = positions is not None and not parted and read_obstacle(x) is None
    checks = checks and not packed_batches.has_warned(model)
    if checks or labels is not None:
        mask, positions, labels, read = download(mask, positions, labels, head.read)
        head = head._replace(read=read if labels is None else labels != IGNORE)
        if checks:
            packed_batches.warn_if_packed(model, positions, mask)
    skip = head.unseen() or stack.state.options.skips
    batch = _batch(model, x, mask, head, skip)
    if labels is not None and not (labels != IGNORE).any():
        batch = batch._replace(pooled=True)  # position 0 then stands in for the labelled ones
    if parted and positions is not None:
        batch = batch._replace(cuts=packed_batches.cuts(positions, len(x)))
    return lay_out(stack, x, [batch], skip, obstacle)[0], labels


def _relative_positions(stack: Stack, family: Family, layout: Layout) -> Memory | None:
    found = family.relative_positions(layers_owner(stack.module, family))  # type: ignore[arg-type]
    if found is None:
        return None
    table, buckets = found
    if table.is_cpu and not (read_obstacle(table) or stack.spec.padded_reason):
        # Every layer projects the table, which for short text would take longer than the tokens do.
        unreached = max(len(buckets) // 2 - max(layout.length - 1, 0), 0)
        buckets = buckets[unreached : len(buckets) - unreached]
        first, last = map(int, buckets.aminmax())
        table, buckets = table[first : last + 1], buckets - first
    if table.is_cuda and stack.graphs is not None and layout.starts is not None:
        return Memory(
            table, packed_whole(Batch(1, len(table)), table.device)._replace(buckets=buckets)
        )
    return Memory(table[None], Layout(1, len(table), buckets=buckets))


def _scored(
    model: Module,
    run: Callable[[Request], Tensor],
    layout: Layout,
    labels: Tensor,
    device: torch.device,
) -> Scored:
    """The last layer finishes the labelled rows, after each position 0 if a pooler wants it."""
    pooler, labelled = children(model).get("pooler"), labels != IGNORE
    firsts = torch.arange(0, device="cpu")
    if pooler is not None or not labelled.any():
        firsts = torch.arange(len(labels), device="cpu") * labels.shape[1]
    others = labelled.flatten().index_fill(0, firsts, False).nonzero()[:, 0]
    positions = torch.cat([firsts, others])
    hidden = run(Request(upload(layout.rows_of(positions), device)))
    pooled = None if pooler is None else _family(model).pool(model, hidden[: len(firsts), None])
    if len(firsts) and len(others) and not labelled[:, 0].any():  # the loss needs none of those
        hidden, positions = hidden[len(firsts) :], others
    return Scored(hidden, positions, labels.flatten()[positions], pooled)


def _note_read_padding(stack: Stack, arguments: Arguments, head: HeadReads) -> None:
    options = stack.state.options
    is_read = options.skip_padding and options.padding_is_read and not head.unseen()
    if is_read and "attention_mask" in arguments:
        calls.note_read_padding(stack)


def _encode_in_one_graph(
    stack: Stack, family: Family, call: Embeddable, arguments: Arguments, head: HeadReads
) -> dict[str, object] | Tensor:
    _note_read_padding(stack, arguments, head)
    layout, _ = _lay_out(stack, call.like, arguments, head, None)
    if family.rotary is not None:
        tables = family.rotary(stack.module, call.like, arguments.get("position_ids"))  # type: ignore[arg-type]
        layout = layout.with_rotary(tables)
    if not len(ids := layout.pack(call.ids)):  # padding alone, which the embeddings cannot take
        return {"last_hidden_state": torch.zeros_like(call.like).contiguous()}
    first, *pooled = run_with_ends(stack, ids, call.like, layout, call.ends)
    if head.classifier is not None:
        return first
    last = first if head.first_only else layout.output(first)
    return dict(zip(("last_hidden_state", "pooler_output"), (last, *pooled)))


def _encode(
    model: Module, stack: Stack, arguments: Arguments, head: HeadReads
) -> dict[str, object] | Scored | Tensor:
    """The fields of the output, or what the head can do with in their place."""
    family = _family(model)
    states: list[Tensor] | None = [] if option(model, arguments, "output_hidden_states") else None
    maps: list[Tensor] | None = [] if option(model, arguments, "output_attentions") else None
    call = embeddable(stack, family, arguments, head) if states is None and maps is None else None
    if call is not None:
        return _encode_in_one_graph(stack, family, call, arguments, head)
    request, x = Request(None, states, maps), family.embed(model, arguments)
    pooler, obstacle = children(model).get("pooler"), request.obstacle()
    if pooler is not None and family.pool_first is None:  # so it is handed all positions
        is_stock = are_stock(model._stock_model.__module__, unwrapped(pooler))
        reason = "the pooler is custom or has hooks, and may read the padding"
        obstacle = obstacle if is_stock else reason
    if obstacle or stack.spec.padded_reason or states is not None:
        head = HeadReads(read=head.read)
    elif head.labels is not None and (read_obstacle(x) or head.labels.shape != x.shape[:2]):
        head = head._replace(labels=None)
    _note_read_padding(stack, arguments, head)
    layout, labels = _lay_out(stack, x, arguments, head, obstacle)
    if family.rotary is not None:
        layout = layout.with_rotary(family.rotary(model, x, arguments.get("position_ids")))
    has_epilogue = len(stack.spec.layers) > 0 and stack.spec.layers[0].epilogue is not None
    given = (x, arguments.get("attention_mask")) if has_epilogue else ()
    x, memory = layout.pack(x), _relative_positions(stack, family, layout)

    def run(request: Request) -> Tensor:
        return run_stack(stack, x, layout, request, memory, given)

    if labels is not None:
        return _scored(model, run, layout, labels, x.device)

    if head.first_only:
        request = request._replace(rows=layout.first_rows(x.device))
    hidden = run(request)
    last = hidden[:, None] if head.first_only else layout.output(hidden)
    fields: dict[str, object] = {"last_hidden_state": last}
    if states is not None:
        normed = stack.spec.norm is not None and family.normed_last_state
        fields["hidden_states"] = (*states[:-1], last) if normed else tuple(states)
    if maps is not None:
        fields["attentions"] = tuple(maps)
        if "cross_attentions" in (model.can_record_outputs or ()):
            fields["cross_attentions"] = ()
    if pooler is not None:
        whole = last if head.first_only else layout.with_unread(last, hidden)
        fields["pooler_output"] = family.pool(model, whole)
    elif family.pool_output is not None:
        fields["pooler_output"] = family.pool_output(model, last, arguments)
    return fields


def _fall_back(model: Module, given: Arguments, head: HeadReads, reason: str) -> Any:
    mask = given.get("attention_mask")
    if reason == encoder_calls.CACHE_ASKED and state_of(model).frozen is None:
        routing.note("model", "transformers", reason, model)  # `generate` is meant to be stock's
    else:
        calls.note_fallback(model, reason, mask is not None, reason == calls.CACHE_BY_DEFAULT)
    output = model._stock_model.forward(model, **given | {"return_dict": True})
    if any(given.get(name) is not None for name in calls.CACHE_NAMES):
        return output  # a step of a search reads the last position, even if it is padding
    x = output.last_hidden_state
    if state_of(model).options.skips and isinstance(mask, Tensor) and mask.shape == x.shape[:2]:
        batch = _batch(model, x, mask, HeadReads(read=head.read), skip=True)
        calls.zero_padding(output, padded(batch, x.device))
    return output


def base_mixin(original: type[nn.Module]) -> type:
    from transformers import modeling_outputs

    family, names = family_of_base(original), calls.parameter_names(original.forward)
    output_class = getattr(modeling_outputs, family.output)

    @wraps(original.forward)
    def forward(self: Module, *args: object, **kwargs: Any) -> object:
        head = kwargs.pop(READS, None) or HeadReads()
        if (given := calls.by_name(names, args, kwargs)) is None:
            return original.forward(self, *args, **kwargs)
        arguments = calls.without_nones(given)
        head = _with_pooled_position(self, arguments, head)
        if isinstance(stack := _stack_for(self, arguments, head), str):
            output = _fall_back(self, given, head, stack)
        else:
            fields = calls.with_retry(self, lambda: _encode(self, stack, arguments, head))
            if not isinstance(fields, dict):
                return fields
            output = output_class(**fields)
        if option(self, arguments, "return_dict", True):
            return output
        members = output.to_tuple()
        if family.passes_kwargs or getattr(output, "pooler_output", True) is not None:
            return members
        # Heads of the older style count on the pooler's place.
        return (members[0], None, *members[1:])

    def set_state(self: Module, state: dict[str, object]) -> None:
        original.__setstate__(self, state)
        old_pickles.upgrade(self, layers_owner(self, family))

    def stacks(self: Module) -> Stacks:
        return {self: lambda: stack_of(self)}

    members = {"forward": forward, "__setstate__": set_state, "_stacks": stacks}
    parts = family.is_decoder or parts_packed_sequences(original)
    facts = {"_stock_model": original, "_parts_sequences": parts}
    return type("FusedEncoder", (), {**members, **facts, "_is_fused_encoder": True})


def is_fused_decoder(module: nn.Module) -> bool:
    """Whether it is a decoder-only model, which runs as an encoder does."""
    return is_fused_encoder(module) and _family(module).is_decoder  # type: ignore[arg-type]


def is_fused_encoder(module: object) -> bool:
    return hasattr(type(module), "_is_fused_encoder")
