"""BERT, RoBERTa, XLM-RoBERTa, CamemBERT and ELECTRA, whose layers are alike."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...compat import children
from ...engine.spec import Sublayer
from ...models.bert.modules import bert_sublayers
from .family import Family, WordHead, activation, are_stock, count_heads, register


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
    x = model.embeddings(**{name: arguments.get(name) for name in names})
    narrow = children(model).get("embeddings_project")  # ELECTRA's
    return x if narrow is None else narrow(x)


def _roberta_transform(head: Any, x: Tensor) -> Tensor:
    return head.lm_head.layer_norm(F.gelu(head.lm_head.dense(x)))


ROBERTA_WORDS = WordHead(_roberta_transform, "lm_head.decoder")
_BERT_WORDS = WordHead(lambda head, x: head.cls.predictions.transform(x), "cls.predictions.decoder")
_ELECTRA_WORDS = WordHead(lambda head, x: head.generator_predictions(x), "generator_lm_head")


def _family(name: str, words: WordHead, output: str) -> Family:
    heads = {
        f"{name}ForSequenceClassification": None if name == "Bert" else "classifier",
        f"{name}ForMultipleChoice": "sequence_summary" if name == "Electra" else None,
        f"{name}ForNextSentencePrediction": None,
    }
    return Family(f"{name}Model", "encoder", "layer", _describe_layer, _embed, output, heads, words)


def _electra_pooling(head: Any) -> str:
    summary = getattr(children(head).get("sequence_summary"), "summary_type", "first")
    return "first" if summary == "first" else "all"


_ELECTRA = _family("Electra", _ELECTRA_WORDS, "BaseModelOutputWithPastAndCrossAttentions")
_POOLED = "BaseModelOutputWithPoolingAndCrossAttentions"
register("bert", _family("Bert", _BERT_WORDS, _POOLED))
register("roberta", _family("Roberta", ROBERTA_WORDS, _POOLED))
register("xlm-roberta", _family("XLMRoberta", ROBERTA_WORDS, _POOLED))
register("camembert", _family("Camembert", ROBERTA_WORDS, _POOLED))
register("electra", _ELECTRA._replace(pooling=_electra_pooling))
