"""ModernBERT: pre-norm and gated, with rotary positions, and a sliding window in most layers."""

from typing import Any

import torch
from torch import Tensor, nn

from ...compat import children, is_own_function
from ...engine.fusable import dropout, is_fusable, linear, norm
from ...engine.spec import Attention, FeedForward, Sublayer
from .family import Family, WordHead, activation, are_stock, count_heads, register

_POOLINGS = {"cls": "first", "mean": "real"}
_KINDS = ("full_attention", "sliding_attention")  # each has its own angles
_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")


def _describe_layer(layer: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    attention, mlp, kind = parts["attn"], parts["mlp"], layer.attention_type
    if not are_stock(module_name, attention, mlp) or attention.is_causal or kind not in _KINDS:
        return None
    # Stock's masks follow the config, and its flash attention follows the module.
    window = layer.config.sliding_window if kind == _KINDS[1] else None
    if attention.sliding_window != (None if window is None else window + 1):
        return None
    own, mix, head_dim = children(attention), children(mlp), attention.head_dim
    heads = count_heads(own["Wqkv"], 3 * head_dim, 3 * layer.config.hidden_size)
    p = attention.attention_dropout if attention.training else 0.0
    attend = Attention(
        attention, (linear(own["Wqkv"]),), linear(own["Wo"]), heads, p,
        window=window, rotation=_KINDS.index(kind),
    )  # fmt: skip
    up, function = mix["Wi"], activation(mix.get("act") or mlp.act)
    feed_forward = FeedForward(
        up, linear(up), function, dropout(mix["drop"]), linear(mix["Wo"]), holds_gate=True
    )
    first = None if is_fusable(parts["attn_norm"], nn.Identity) else norm(parts["attn_norm"])
    return (
        Sublayer(attend, dropout(own["out_drop"]), first, True),
        Sublayer(feed_forward, 0.0, norm(parts["mlp_norm"]), True),
    )


def _embed(model: Any, arguments: dict[str, Any]) -> Tensor:
    return model.embeddings(
        **{name: arguments.get(name) for name in ("input_ids", "inputs_embeds")}
    )


def _angles(model: Any, x: Tensor, positions: Tensor | None) -> Tensor:
    """From stock's own module, so every way of stretching the positions is followed."""
    if positions is None:
        positions = torch.arange(x.shape[1], device=x.device)[None]
    used = model.config.layer_types
    tables = {kind: model.rotary_emb(x, positions, kind) for kind in _KINDS if kind in used}
    both = [table for kind in _KINDS for table in tables.get(kind, tables[used[0]])]
    halves = [table[..., : table.shape[-1] // 2] for table in both]
    return torch.cat(halves, -1).unflatten(-1, (len(_KINDS), -1))


def _obstacle(model: Any) -> str | None:
    module_name, rotary = model._stock_model.__module__, children(model)["rotary_emb"]
    known = all(is_own_function(module_name, name) for name in _ROTARY_FUNCTIONS)
    if known and are_stock(module_name, rotary) and next(rotary.parameters(), None) is None:
        return None
    return "its rotary positions are custom, hooked or learned"


MODERNBERT = Family(
    base_model="ModernBertModel",
    stack="",
    layers="layers",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutput",
    first_token_heads={"ModernBertForSequenceClassification": None},
    word_head=WordHead(lambda head, x: head.head(x), "decoder"),
    final_norm="final_norm",
    angles=_angles,
    obstacle=_obstacle,
    pooling=lambda head: _POOLINGS.get(head.config.classifier_pooling, "all"),
    uses_loss_function=True,
)
register("modernbert", MODERNBERT)
