"""BERT, RoBERTa and XLM-RoBERTa, whose layers are alike."""

from typing import Any

from ..._compat import children
from ...engine.spec import Sublayer
from ...models.bert.modules import bert_sublayers
from .family import Family, activation, are_stock, count_heads, register


def _describe_layer(layer: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    attention, intermediate = parts["attention"], parts["intermediate"]
    if not are_stock(module_name, attention, intermediate, parts["output"]):
        return None
    own = children(attention)["self"]
    if not are_stock(module_name, own, children(attention)["output"]) or own.is_causal:
        return None
    function = children(intermediate).get("intermediate_act_fn") or intermediate.intermediate_act_fn
    heads = count_heads(children(own)["query"], own.attention_head_size, own.all_head_size)
    return bert_sublayers(layer, heads, own.scaling, activation(function))


def _embed(model: Any, arguments: dict[str, Any]) -> Any:
    names = ("input_ids", "position_ids", "token_type_ids", "inputs_embeds")
    return model.embeddings(**{name: arguments.get(name) for name in names})


for _type, _name in (("bert", "Bert"), ("roberta", "Roberta"), ("xlm-roberta", "XLMRoberta")):
    _heads = {
        f"{_name}ForSequenceClassification": None if _type == "bert" else "classifier",
        f"{_name}ForMultipleChoice": None,
        f"{_name}ForNextSentencePrediction": None,
    }
    _output = "BaseModelOutputWithPoolingAndCrossAttentions"
    register(
        _type, Family(f"{_name}Model", "encoder", "layer", _describe_layer, _embed, _output, _heads)
    )
