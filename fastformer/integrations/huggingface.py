"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT of transformers, on the shared sublayers.

The base model's `forward` is replaced. The embeddings, the pooler and the task head are
called as before, and whatever this `forward` does not cover goes to the original.
"""

import inspect
import sys
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import packing
from ..nn.bert_encoder import BertLayer, Layers, Tokens, bert_layer, encode, run_layer
from ..nn.children import undecorated, unobserved
from ..nn.masks import Masks
from ..ops import routing
from ..ops.host import download, read_obstacle
from ..reference.activation import FUNCTIONS
from .subclassing import subclass

_FAMILIES = {
    "transformers.models.bert.modeling_bert": "BertModel",
    "transformers.models.roberta.modeling_roberta": "RobertaModel",
    "transformers.models.xlm_roberta.modeling_xlm_roberta": "XLMRobertaModel",
    "transformers.models.distilbert.modeling_distilbert": "DistilBertModel",
}
_ACTIVATIONS = {
    "GELUActivation": F.gelu,
    "GELUTanh": FUNCTIONS["gelu_tanh"],
    "NewGELUActivation": FUNCTIONS["gelu_tanh"],
    "SiLUActivation": F.silu,
}
# RoBERTa's is not among them: it hands every position to a classifier that users replace.
_FIRST_TOKEN_HEADS = ("BertForSequenceClassification", "DistilBertForSequenceClassification")
_EMBEDDING_INPUTS = ("input_ids", "token_type_ids", "position_ids", "inputs_embeds")
# Arguments that the fused forward handles, or that mean nothing to an encoder.
_UNDERSTOOD = {
    *_EMBEDDING_INPUTS, "attention_mask", "output_hidden_states", "output_attentions",
    "return_dict", "use_cache", "num_items_in_batch", "is_causal",
}  # fmt: skip


def is_transformers_model(module: nn.Module) -> bool:
    """Asks without importing transformers."""
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def _family(model: nn.Module) -> Any:
    """The supported base model class that `model` is an instance of."""
    classes = reversed(type(model).__mro__)
    return next((c for c in classes if _FAMILIES.get(c.__module__) == c.__name__), None)


def _untouched(module: nn.Module, home: str) -> bool:
    """Whether a container is still transformers' own."""
    return type(module).__module__ == home and unobserved(module)


def _activation(function: Any) -> Any:
    known = type(function).__module__ == "transformers.activations" and undecorated(function)
    return _ACTIVATIONS.get(type(function).__name__, function) if known else function


def _parts(layer: Any, home: str) -> BertLayer | None:
    """None if a module inside that would not be called is custom or has hooks."""
    known = type(layer).__module__ == home or hasattr(type(layer), "_takes_masks")
    if not known or not _untouched(layer.attention, home):
        return None
    recompute = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    checkpoint = layer._gradient_checkpointing_func if recompute else None
    own = layer.attention
    if home.endswith("distilbert"):
        ffn = layer.ffn
        if not _untouched(ffn, home):
            return None
        return BertLayer(
            own, (own.q_lin, own.k_lin, own.v_lin), own.n_heads, own.dropout.p,
            own.out_lin, None, layer.sa_layer_norm,
            ffn.lin1, _activation(ffn.activation), ffn.lin2, ffn.dropout, layer.output_layer_norm,
            checkpoint,
        )  # fmt: skip
    if not all(
        _untouched(m, home) for m in (own.self, own.output, layer.intermediate, layer.output)
    ):
        return None
    return bert_layer(layer, _activation(layer.intermediate.intermediate_act_fn), checkpoint)


def _stack(model: Any) -> Any:
    return model._modules.get("transformer") or model.encoder


def _layers(stack: Any, home: str) -> Layers | None:
    if not _untouched(stack, home):
        return None
    layers: list[BertLayer | nn.Module] = []
    for layer in stack.layer:
        parts = _parts(layer, home)
        if parts is None or "forward" in layer.__dict__:
            return None
        if not (unobserved(layer) or hasattr(layer, "_takes_masks")):
            return None
        layers.append(parts if unobserved(layer) else layer)
    return layers


@cache
def _fast_layer(original: Any) -> type:
    """A layer with hooks, such as FSDP's, has to be called. This lets that call be fused too."""
    home, stock = original.__module__, original.forward

    @wraps(stock)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Masks) and (parts := _parts(self, home)) is not None:
            return run_layer(parts, hidden_states, args[0])
        return stock(self, hidden_states, *args, **kwargs)

    return type("FusedLayer", (), {"forward": forward, "_takes_masks": True})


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


def _tokens(model: Any, mask: Tensor | None, x: Tensor, causal: bool) -> Tokens:
    real = None if mask is None else mask != 0
    if not (model._skip_padding or packing.graphing()):
        return Tokens(real, causal=causal)
    reason, needed = read_obstacle(x), None
    if real is not None:
        labels = model._labels
        if reason is None:
            real, *read = download(real, *([] if labels is None else [labels]))
            labels = read[0] if read else None
        # Without `skip_padding`, this runs under `graphed`, which replays packed rows only.
        everything = model._padding_is_read or not model._skip_padding
        leading = real.shape[1] if everything else int(model._first_is_read)
        needed = torch.arange(real.shape[1], device=real.device) < leading
        if labels is not None and labels.shape == real.shape:
            needed = needed | (labels.to(real.device) != -100)
        if model._padding_is_read:
            routing.note("packing", "padded", "the task head reads the padded positions")
    pooled = getattr(model, "pooler", None) is not None
    return Tokens(real, needed, pooled, True, reason, causal, model._only_first)


@cache
def _fast_base(original: Any) -> type:
    from transformers import modeling_outputs

    home, stock = original.__module__, original.forward
    names = [*inspect.signature(stock).parameters][1:]
    distilled = home.endswith("distilbert")

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}

        def option(name: str, default: bool = False) -> Any:
            return arguments.get(name, getattr(self.config, name, default))

        stack = _stack(self)
        layers, reason = _layers(stack, home), _uncovered(arguments)
        if not isinstance(option("output_hidden_states"), bool):
            reason = "output_hidden_states selects layers"
        if layers is None or reason:
            routing.note(
                "model", "transformers", reason or "a layer's module is custom or has hooks"
            )
            return stock(self, *args, **kwargs)

        inputs = {name: arguments.get(name) for name in _EMBEDDING_INPUTS if name in names}
        x = self.embeddings(**inputs)
        tokens = _tokens(self, arguments.get("attention_mask"), x, bool(option("is_causal")))
        encoded = encode(
            stack, layers, x, tokens, option("output_hidden_states"), option("output_attentions")
        )
        outputs = {
            "last_hidden_state": encoded.shown(encoded.last),
            "hidden_states": encoded.states,
            "attentions": encoded.maps,
        }
        if distilled:
            output = modeling_outputs.BaseModelOutput(**outputs)
        else:
            pooled = None if self.pooler is None else self.pooler(encoded.first())
            output = modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions(
                pooler_output=pooled, **outputs
            )
        return output if option("return_dict", True) else output.to_tuple()

    state = {
        "_skip_padding": False,
        "_padding_is_read": False,
        "_first_is_read": False,
        "_labels": None,
        "_only_first": False,
    }
    return type("FusedEncoder", (), {"forward": forward, **state})


@cache
def _fast_head(original: Any) -> type:
    """Tells the base model, for the length of a call, what the head will read of its output."""
    stock, classifies = original.forward, original.__name__ in _FIRST_TOKEN_HEADS
    names = [*inspect.signature(stock).parameters][1:]

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        base = self.base_model
        if classifies:
            base._only_first = unobserved(base)
        else:  # a padded position with a label has to be computed
            base._labels = (dict(zip(names, args)) | kwargs).get("labels")
        try:
            return stock(self, *args, **kwargs)
        finally:
            base._labels, base._only_first = None, False

    return type("ReadingHead", (), {"forward": forward})


def _refusal(model: Any, family: Any) -> str | None:
    if type(model).forward is not family.forward and not hasattr(model, "_skip_padding"):
        return "it has its own forward"
    for name in ("is_decoder", "add_cross_attention"):
        if getattr(model.config, name, False):
            return f"its config has {name}=True"
    positions = getattr(model.config, "position_embedding_type", None) or "absolute"
    return (
        None if positions == "absolute" else f"its config has position_embedding_type={positions!r}"
    )


def convert_base(model: Any, skip_padding: bool) -> str | None:
    """Convert a base model. Returns why not, if it cannot be."""
    family = _family(model)
    if family is None:
        return "it is not a BERT, RoBERTa, XLM-RoBERTa or DistilBERT"
    if reason := _refusal(model, family):
        return reason
    if not hasattr(model, "_skip_padding"):
        model.__class__ = subclass(type(model), _fast_base, family)
        for layer in _stack(model).layer:
            if type(layer).__module__ == family.__module__:
                layer.__class__ = subclass(type(layer), _fast_layer, type(layer))
    if skip_padding:
        model._skip_padding = True
    return None


def convert_head(model: Any) -> None:
    """Tell the base model which padded positions its task head reads."""
    base = model.base_model
    if base is model or not getattr(base, "_skip_padding", False):
        return
    names = [cls.__name__ for cls in type(model).__mro__]
    # The question-answering loss is a softmax over all positions.
    base._padding_is_read = any(name.endswith("ForQuestionAnswering") for name in names)
    scores_tokens = names[0].endswith(("ForMaskedLM", "ForTokenClassification", "ForPreTraining"))
    base._first_is_read = not scores_tokens
    base._labels, base._only_first = None, False  # made by a first call, they would recompile it
    classifies = names[0] in _FIRST_TOKEN_HEADS and type(model).__module__ in _FAMILIES
    if (scores_tokens or classifies) and "ReadingHead" not in names:
        model.__class__ = subclass(type(model), _fast_head, type(model))
