"""NomicBERT and GTE: post-norm layers like BERT's, with rotary positions and a gate."""

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine.fusable import dropout, linear, norm
from ....engine.spec import FeedForward, Sublayer
from ..family import Family, LanguageHead, activation, are_stock, attention, register
from . import bert, rotary_positions


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own, mlp = layer.self_attn, layer.mlp
    if not are_stock(module_name, own, mlp) or own.is_causal:
        return None
    linears = (own.q_proj, own.k_proj, own.v_proj, own.o_proj)
    attend = attention(own, linears, own.head_dim, own.config.num_attention_heads * own.head_dim)
    rate = own.attention_dropout if own.training else 0.0
    attend = attend._replace(dropout=rate, scale=own.scaling, rotary=0)
    inner_dropout = dropout(mlp.dropout) if "dropout" in children(mlp) else 0.0  # GTE's
    # Our `up` is the one that gets the activation, which transformers calls the gate.
    up, gate, down = linear(mlp.gate_proj), linear(mlp.up_proj), linear(mlp.down_proj)
    mix = FeedForward(up, activation(mlp.act_fn), down, inner_dropout, gate=gate)
    first, second = norm(layer.post_attention_layernorm), norm(layer.post_mlp_layernorm)
    return (
        Sublayer(attend, dropout(layer.post_attention_dropout), first),
        Sublayer(mix, dropout(layer.post_mlp_dropout), second),
    )


def _obstacle(model: Module) -> str | None:
    if model.config.num_hidden_layers < len(children(model)["layers"]):
        return "its config's num_hidden_layers leaves some of its layers out"
    return rotary_positions.obstacle(model)


def _family(name: str, language_head: LanguageHead) -> Family:
    return Family(
        base_model=f"{name}Model",
        stack="",
        layers="layers",
        describe_layer=_describe_layer,
        embed=bert.embed,
        output="BaseModelOutputWithPooling",
        first_token_heads={f"{name}ForSequenceClassification": None},
        language_head=language_head,
        rotary=rotary_positions.only_table,
        obstacle=_obstacle,
    )


register("nomic_bert", _family("NomicBert", bert.BERT_HEAD))
register("gte", _family("Gte", bert.ROBERTA_HEAD))
