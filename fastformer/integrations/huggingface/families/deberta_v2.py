"""DeBERTa-v2 and v3: BERT's layers, with disentangled attention to relative positions."""

import sys
from functools import partial

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine.context import Context
from ....engine.fusable import dropout, linear, norm
from ....engine.spec import Called, FeedForward, RelativePositions, Sublayer
from ..family import Arguments, Family, activation, are_stock, attention, register, replaces_method
from . import relative_positions
from .bert import BERT_HEAD

_SETTINGS = ("relative_attention", "position_buckets", "max_relative_positions")


def _relative(own: Module) -> RelativePositions | None:
    if not own.relative_attention:
        return RelativePositions(None, None, 0.0)
    if isinstance(rate := dropout(own.pos_dropout), Called):
        return None
    prefix = "" if own.share_att_key else "pos_"
    queries, keys = (
        linear(getattr(own, prefix + name)) if term in own.pos_att_type else None
        for name, term in (("query_proj", "p2c"), ("key_proj", "c2p"))
    )
    return RelativePositions(queries, keys, rate)


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    if not are_stock(module_name, layer.attention, layer.intermediate, layer.output):
        return None
    own, first, middle, second = (
        layer.attention.self,
        layer.attention.output,
        layer.intermediate,
        layer.output,
    )
    steps = ("disentangled_attention_bias", "transpose_for_scores")
    if not are_stock(module_name, own, first) or any(replaces_method(own, one) for one in steps):
        return None
    if isinstance(rate := dropout(own.dropout), Called) or (relative := _relative(own)) is None:
        return None
    linears = (own.query_proj, own.key_proj, own.value_proj, first.dense)
    attend = attention(own, linears, own.attention_head_size, own.all_head_size)
    if attend.heads != own.num_attention_heads:  # stock would then find another head dimension
        return None
    terms = 1 + ("c2p" in own.pos_att_type) + ("p2c" in own.pos_att_type)
    attend = attend._replace(
        dropout=rate, scale=(terms * attend.head_dim) ** -0.5, relative=relative
    )
    mix = FeedForward(
        linear(middle.dense), activation(middle.intermediate_act_fn), linear(second.dense)
    )
    return (
        Sublayer(attend, dropout(first.dropout), norm(first.LayerNorm)),
        Sublayer(mix, dropout(second.dropout), norm(second.LayerNorm)),
    )


def _lasting_obstacle(model: Module) -> str | None:
    encoder = model.encoder
    if model.z_steps > 1:
        return "z_steps repeats its last layer"
    if any(replaces_method(encoder, step) for step in ("get_rel_pos", "get_attention_mask")):
        return "its encoder makes its own masks or relative positions"
    own = [one for one in encoder.modules() if hasattr(one, "pos_att_type")]
    if any(vars(one).get(name) != vars(encoder).get(name) for one in own for name in _SETTINGS):
        return "its layers and its encoder differ in their relative positions"
    count = encoder.position_buckets if encoder.relative_attention else 0
    if encoder.relative_attention:
        span = count if count > 0 else encoder.max_relative_positions
        if any(one.pos_ebd_size != span for one in own):
            return "a layer's pos_ebd_size has been changed"
    # The distances beyond `max_relative_positions` have to share the last bucket.
    if count > 0 and (count % 2 or not 1 < count // 2 < encoder.max_relative_positions - 1):
        return "its position_buckets are odd, or too many for its max_relative_positions"
    return None


def _rows(distances: Tensor, module_name: str, count: int, reach: int) -> Tensor:
    """The embeddings' row for each distance. Ours is key less query, and stock's the opposite."""
    span, buckets = reach, -distances
    if count > 0:
        span, buckets = (
            count,
            sys.modules[module_name].make_log_bucket_position(buckets, count, reach),
        )
    return (buckets.int() + span).clamp(0, 2 * span - 1)


def _relative_positions(encoder: Module) -> tuple[Tensor, Tensor] | None:
    terms = [layer.attention.self.pos_att_type for layer in encoder.layer]
    if not (encoder.relative_attention and any(terms)):
        return None
    table = encoder.get_rel_embedding()
    settings = (type(encoder).__module__, encoder.position_buckets, encoder.max_relative_positions)
    return table, relative_positions.buckets_like(table, _rows, *settings)


def _convolve(conv: Module, x: Tensor, context: Context) -> Tensor:
    embeddings, mask = context.arguments
    assert isinstance(embeddings, Tensor)
    mask = torch.ones_like(embeddings[..., 0]) if mask is None else mask
    return context.layout.pack(conv(embeddings, context.layout.unpack(x), mask))


def _convolution(encoder: Module) -> Called | None:
    """The largest v2 models add a convolution of the embeddings to the first layer's output."""
    if (conv := children(encoder).get("conv")) is None:
        return None
    return Called(partial(_convolve, conv), conv, "the convolution works on the padded batch")


def _embed(model: Module, arguments: Arguments) -> Tensor:
    names = ("input_ids", "token_type_ids", "position_ids", "inputs_embeds")
    return model.embeddings(
        **{name: arguments.get(name) for name in names}, mask=arguments.get("attention_mask")
    )


DEBERTA = Family(
    base_model="DebertaV2Model",
    stack="encoder",
    layers="layer",
    describe_layer=_describe_layer,
    embed=_embed,
    ends=(),  # the embeddings take the padded batch's mask, and the layers a second table
    output="BaseModelOutput",
    first_token_heads=dict.fromkeys(
        ["DebertaV2ForSequenceClassification", "DebertaV2ForMultipleChoice"], "pooler"
    ),
    language_head=BERT_HEAD,
    relative_positions=_relative_positions,
    first_epilogue=_convolution,
    lasting_obstacle=_lasting_obstacle,
    passes_kwargs=False,
)
register("deberta-v2", DEBERTA)
