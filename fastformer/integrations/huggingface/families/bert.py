"""BERT, RoBERTa, XLM-RoBERTa, CamemBERT and ELECTRA, whose layers are alike."""

import torch.nn.functional as F
from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine.fusable import out_features
from ....engine.spec import Sublayer
from ....models.bert.modules import bert_sublayers
from ..family import (
    Arguments,
    Family,
    LanguageHead,
    activation,
    are_stock,
    counted_positions,
    register,
    replaces_method,
)


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    if not are_stock(module_name, layer.attention, layer.intermediate, layer.output):
        return None
    if replaces_method(layer, "feed_forward_chunk"):
        return None
    own = layer.attention.self
    if not are_stock(module_name, own, layer.attention.output) or own.is_causal:
        return None
    function, head_dim = activation(layer.intermediate.intermediate_act_fn), own.attention_head_size
    heads = out_features(own.query, own.all_head_size) // head_dim
    return bert_sublayers(layer, heads, head_dim, own.scaling, function)


def embed(model: Module, arguments: Arguments) -> Tensor:
    names = ("input_ids", "position_ids", "token_type_ids", "inputs_embeds")
    x = model.embeddings(**{name: arguments.get(name) for name in names})
    narrow = children(model).get("embeddings_project")  # ELECTRA's
    return x if narrow is None else narrow(x)


def _roberta_positions(model: Module, ids: Tensor) -> Tensor:
    return model.embeddings.create_position_ids_from_input_ids(ids, model.embeddings.padding_idx)


def _roberta_transform(head: Module, x: Tensor) -> Tensor:
    return head.lm_head.layer_norm(F.gelu(head.lm_head.dense(x)))


ROBERTA_HEAD = LanguageHead(_roberta_transform, "lm_head.decoder")
BERT_HEAD = LanguageHead(
    lambda head, x: head.cls.predictions.transform(x), "cls.predictions.decoder"
)
_ELECTRA_HEAD = LanguageHead(lambda head, x: head.generator_predictions(x), "generator_lm_head")


def _family(name: str, language_head: LanguageHead, output: str) -> Family:
    heads = {
        f"{name}ForSequenceClassification": None if name == "Bert" else "classifier",
        f"{name}ForMultipleChoice": "sequence_summary" if name == "Electra" else None,
        f"{name}ForNextSentencePrediction": None,
    }
    return Family(
        base_model=f"{name}Model",
        stack="encoder",
        layers="layer",
        describe_layer=_describe_layer,
        embed=embed,
        output=output,
        first_token_heads=heads,
        language_head=language_head,
        positions=_roberta_positions if language_head is ROBERTA_HEAD else counted_positions,
    )


def _electra_pooling(head: Module) -> str:
    summary = getattr(children(head).get("sequence_summary"), "summary_type", "first")
    return "first" if summary == "first" else "all"


_ELECTRA = _family("Electra", _ELECTRA_HEAD, "BaseModelOutputWithPastAndCrossAttentions")
_POOLED = "BaseModelOutputWithPoolingAndCrossAttentions"
register("bert", _family("Bert", BERT_HEAD, _POOLED))
register("roberta", _family("Roberta", ROBERTA_HEAD, _POOLED))
register("xlm-roberta", _family("XLMRoberta", ROBERTA_HEAD, _POOLED))
register("camembert", _family("Camembert", ROBERTA_HEAD, _POOLED))
register(
    "electra", _ELECTRA._replace(pooling=_electra_pooling, masking_heads=("ElectraForPreTraining",))
)
