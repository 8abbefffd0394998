"""BERT on packed tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat import has_hooks, optional_label, trainer_call
from ...engine import fusable, old_pickles, spec
from ...engine.context import Request
from ...engine.layout import Batch, Layout
from ...engine.packing import lay_out
from ...engine.run import run_stack
from ...engine.stack import Stacks, prepare
from ...ops.arguments import check_tensor
from ...ops.cross_entropy import loss_and_tokens
from ...ops.host import check_ids, download, read_obstacle, upload
from ...reference.activation import FUNCTIONS
from .checkpoint import Pretrained
from .config import ACTIVATIONS, AnyConfig, BertConfig, as_config
from .modules import Group, Layer, check_groups, initialise, norm

IGNORE = -100
Inputs = dict[str, Any]  # the arguments of `forward` by name, before they have been checked


class BertOutput(NamedTuple):
    last_hidden_state: Tensor
    pooler_output: Tensor | None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class PreTrainingOutput(NamedTuple):
    """With `labels`, the head sees only masked positions, and `prediction_logits` is None."""

    loss: Tensor | None
    prediction_logits: Tensor | None
    seq_relationship_logits: Tensor
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    mlm_loss: Tensor | None = None
    nsp_loss: Tensor | None = None


class _Predictions(dict[str, Tensor]):
    """For `Trainer`, which gathers all that it is given, and cannot gather a None."""

    def __getattr__(self, name: str) -> Tensor | None:
        if name not in PreTrainingOutput._fields:
            raise AttributeError(name)
        return self.get(name)


def _read(config: BertConfig, given: Inputs, device: torch.device) -> dict[str, Tensor]:
    """Check the inputs, and bring them to the CPU in one go unless something is in the way."""
    ids, inputs = given["input_ids"], {name: x for name, x in given.items() if x is not None}
    for name, x in ({"input_ids": ids} | inputs).items():
        check_tensor(name, x)
    if ids.dim() != 2 or not ids.shape[1]:
        raise ValueError(f"input_ids must be a (batch, length) tensor, got {tuple(ids.shape)}")
    if "position_ids" not in inputs and ids.shape[1] > config.max_position_embeddings:
        raise ValueError(
            f"input_ids has length {ids.shape[1]}, but the model has "
            f"{config.max_position_embeddings} positions: truncate the text"
        )
    ranges: dict[str, tuple[int, str, int | None]] = {
        "input_ids": (config.vocab_size, "words in the vocabulary", None),
        "token_type_ids": (config.type_vocab_size, "token types", None),
        "position_ids": (config.max_position_embeddings, "positions", None),
        "labels": (config.vocab_size, "words in the vocabulary", IGNORE),
        "next_sentence_label": (2, "classes", IGNORE),
    }
    for name, x in inputs.items():
        shape = ids.shape[:1] if name == "next_sentence_label" else ids.shape
        if x.shape != shape and not (name == "position_ids" and x.shape == (1, shape[1])):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, expected {tuple(shape)}")
        if name in ranges and x.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{name} must hold integers, got {x.dtype}")
    if read_obstacle(ids):
        return {name: upload(x, device) for name, x in inputs.items()}
    inputs = dict(zip(inputs, download(*inputs.values())))
    for name in inputs.keys() & ranges.keys():
        check_ids(name, inputs[name], *ranges[name])
    if "attention_mask" in inputs and (inputs["attention_mask"] < 0).any():
        raise ValueError("attention_mask must be 1 for tokens and 0 for padding, not additive")
    return inputs


def _device(model: nn.Module, ids: Tensor) -> torch.device:
    """A replica under DataParallel lists no parameters, and is given ids on its own device."""
    check_tensor("input_ids", ids)
    return next(model.parameters(), ids).device


def _describe_layer(layer: nn.Module) -> spec.Layer:
    if not (isinstance(layer, Layer) and fusable.has_forward_of(layer, Layer)):
        return fusable.called_layer(layer, layer)  # a wrapper, which hands its arguments on
    return fusable.hooked_layer(layer, layer.describe()) if has_hooks(layer) else layer.describe()


def _describe(encoder: Group) -> spec.StackSpec:
    return fusable.stack([_describe_layer(layer) for layer in encoder.layer])


class _Encoded(NamedTuple):
    hidden: Tensor  # laid out as `layout` says
    layout: Layout
    states: tuple[Tensor, ...] | None
    maps: tuple[Tensor, ...] | None
    inputs: dict[str, Tensor]  # as they were read


class BertModel(Pretrained):
    """Embeddings, encoder and pooler. Hidden states are zero where `attention_mask` is 0.

    Args:
        config: A `BertConfig`, a config of transformers, or the contents of a config.json.
        add_pooling_layer: Whether there is a pooler, for `pooler_output`.

    Example:
        >>> model = BertModel(fastformer.models.BertConfig(100, 32, 1, 2, 64))
        >>> states = model(torch.tensor([[5, 6, 7]])).last_hidden_state
    """

    def __init__(self, config: AnyConfig, add_pooling_layer: bool = True) -> None:
        super().__init__()
        self.config = config = as_config(config)
        width = config.hidden_size
        self.embeddings = Group(
            word_embeddings=nn.Embedding(config.vocab_size, width, config.pad_token_id),
            position_embeddings=nn.Embedding(config.max_position_embeddings, width),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, width),
            LayerNorm=norm(config),
            dropout=nn.Dropout(config.hidden_dropout_prob),
        )
        self.encoder = Group(
            layer=nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        )
        self.pooler = Group(dense=nn.Linear(width, width)) if add_pooling_layer else None
        initialise(self, config)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        old_pickles.upgrade(self.encoder)

    def _stacks(self) -> Stacks:
        return {self.encoder: lambda: prepare(self.encoder, _describe)}

    def _encode(self, given: Inputs, want_states: bool, want_maps: bool) -> _Encoded:
        check_groups(self.embeddings, self.encoder)
        stack = prepare(self.encoder, _describe)
        before = (fusable.norm(self.embeddings.LayerNorm), fusable.dropout(self.embeddings.dropout))
        foreign = fusable.foreign_reason(before)
        if self.pooler is not None and type(self.pooler) is not Group:
            foreign = "the pooler is custom, and may read the padding"
        tables, device = self.embeddings, _device(self, given["input_ids"])
        read = _read(self.config, given, device)
        ids = upload(given["input_ids"], device)
        types, positions = given["token_type_ids"], given["position_ids"]
        x = tables.word_embeddings(ids) + tables.token_type_embeddings(
            ids.new_zeros(1, 1) if types is None else upload(types, device)
        )
        x = x + tables.position_embeddings(
            torch.arange(ids.shape[1], device=device)
            if positions is None
            else upload(positions, device)
        )
        batch = Batch(ids.shape[0], ids.shape[1], pooled=self.pooler is not None)
        if "attention_mask" in read:
            labelled = "labels" in read and read["labels"] != IGNORE
            batch = batch._replace(padding=read["attention_mask"] == 0, read=labelled)
        request = Request(None, [] if want_states else None, [] if want_maps else None)
        (layout,) = lay_out(stack, x, [batch], obstacle=request.obstacle() or foreign)
        x = tables.dropout(tables.LayerNorm(layout.pack(x)))
        hidden = run_stack(stack, x, layout, request)
        states, maps = (None if found is None else tuple(found) for found in request[1:])
        return _Encoded(hidden, layout, states, maps, read)

    def _pool(self, encoded: _Encoded, output: Tensor | None = None) -> Tensor | None:
        """Through `output`, if the caller gets one, so that it is in the pooled result's graph."""
        if self.pooler is None:
            return None
        hidden, layout = encoded.hidden, encoded.layout
        if type(self.pooler) is not Group:  # as in transformers, it is given every position
            return self.pooler(hidden if output is None else layout.with_unread(output, hidden))
        if output is None:
            first = hidden.flatten(0, -2).index_select(0, layout.first_rows(hidden.device))
        else:
            first = layout.with_unread(output, hidden)[:, 0]
        return self.pooler.dense(first).tanh()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        _labels: Tensor | None = None,
    ) -> BertOutput:
        """The arguments are those of transformers' `BertModel`, and may stay on the CPU."""
        given = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "position_ids": position_ids,
            "labels": _labels,  # padding that has one is computed
        }
        encoded = self._encode(given, output_hidden_states, output_attentions)
        output = encoded.layout.output(encoded.hidden)
        return BertOutput(output, self._pool(encoded, output), encoded.states, encoded.maps)


class BertForPreTraining(Pretrained):
    """BERT with its masked-language-model head and its next-sentence head.

    Args:
        config: A `BertConfig`, a config of transformers, or the contents of a config.json.

    Example:
        >>> model = BertForPreTraining(fastformer.models.BertConfig(100, 32, 1, 2, 64))
        >>> loss = model(torch.tensor([[5, 4, 7]]), labels=torch.tensor([[-100, 6, -100]])).loss
    """

    def __init__(self, config: AnyConfig) -> None:
        super().__init__()
        self.config = config = as_config(config)
        width = config.hidden_size
        self.bert = BertModel(config)
        transform = Group(dense=nn.Linear(width, width), LayerNorm=norm(config))
        decoder = nn.Linear(width, config.vocab_size)
        predictions = Group(bias=decoder.bias, transform=transform, decoder=decoder)
        self.cls = Group(predictions=predictions, seq_relationship=nn.Linear(width, 2))
        initialise(self.cls, config)
        if config.tie_word_embeddings:
            decoder.weight = self.bert.embeddings.word_embeddings.weight

    def _transform(self, hidden: Tensor) -> Tensor:
        transform = self.cls.predictions.transform
        activation = FUNCTIONS[ACTIVATIONS[self.config.hidden_act]]
        return transform.LayerNorm(activation(transform.dense(hidden)))

    def _logits(self, hidden: Tensor) -> Tensor:
        return fusable.logits(self.cls.predictions.decoder, self._transform(hidden))

    def mlm_logits(self, hidden: Tensor) -> Tensor:
        """The vocabulary logits of any selection of `last_hidden_state`'s rows."""
        return self._logits(hidden).contiguous()

    def _encode(
        self, given: Inputs, want_states: bool, want_maps: bool
    ) -> tuple[_Encoded, Tensor | None]:
        """Also returns the pooled output."""
        if fusable.is_fusable(self.bert, BertModel):
            encoded = self.bert._encode(given, want_states, want_maps)
            return encoded, self.bert._pool(encoded)
        read = _read(self.config, given, _device(self, given["input_ids"]))
        *inputs, labels, _ = given.values()
        options = {"output_hidden_states": want_states, "output_attentions": want_maps}
        if fusable.has_forward_of(self.bert, BertModel):
            options["_labels"] = labels
        hidden, pooled, states, maps = self.bert(*inputs, **options)
        return _Encoded(hidden, Layout(*hidden.shape[:2]), states, maps, read), pooled

    def _head_is_foreign(self) -> bool:
        """Whether it holds code that has to see (batch, length, width), as under transformers."""
        head = self.cls.predictions
        parts = (
            *map(fusable.linear, (head.transform.dense, head.decoder)),
            fusable.norm(head.transform.LayerNorm),
        )
        return bool(fusable.foreign_reason(parts))

    def _all_logits(self, encoded: _Encoded) -> Tensor:
        hidden, layout = encoded.hidden, encoded.layout
        if self._head_is_foreign():
            return self.mlm_logits(layout.output(hidden))
        return layout.output(self._logits(hidden)).contiguous()

    def _mlm_loss(self, encoded: _Encoded) -> Tensor:
        hidden, labels = encoded.hidden, encoded.inputs["labels"]
        if self._head_is_foreign():
            logits = self._all_logits(encoded).flatten(0, 1)
            return F.cross_entropy(logits, upload(labels.long(), logits.device).flatten())
        readable = read_obstacle(hidden) is None
        if readable:  # the labels are on the CPU, so choosing the rows costs no wait
            labels = encoded.layout.pack_labels(labels).flatten()
            rows = (labels != IGNORE).nonzero()[:, 0]
            hidden = hidden.flatten(0, -2).index_select(0, upload(rows, hidden.device))
            labels = labels[rows]
        else:
            labels = encoded.layout.pack_labels(labels)
        labels = upload(labels.long(), hidden.device)
        head = fusable.matrix(self.cls.predictions.decoder)
        if head is None:
            return F.cross_entropy(self.mlm_logits(hidden).flatten(0, -2), labels.flatten())
        hidden, options = self._transform(hidden), (IGNORE, 0.0, "mean")
        operands = (hidden, head.weight, labels, head.bias)
        return loss_and_tokens(*operands, *options, select=not readable)[0]

    @optional_label("next_sentence_label")
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> PreTrainingOutput:
        """`loss` is the sum of the losses whose labels are given. A label of -100 is not scored."""
        given = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "position_ids": position_ids,
            "labels": labels,
            "next_sentence_label": next_sentence_label,
        }
        check_groups(self.cls, self.cls.predictions, self.cls.predictions.transform)
        encoded, pooled = self._encode(given, output_hidden_states, output_attentions)
        relationship = self.cls.seq_relationship(pooled)
        logits = mlm = nsp = None
        prediction = None if self.training else trainer_call("prediction_step")
        for_metrics = prediction is not None and not prediction["prediction_loss_only"]
        if labels is not None:
            mlm = self._mlm_loss(encoded)
        if labels is None or for_metrics:
            logits = self._all_logits(encoded)
        if next_sentence_label is not None:
            nsp = F.cross_entropy(
                relationship, upload(next_sentence_label.long(), relationship.device)
            )
        loss = nsp if mlm is None else mlm if nsp is None else mlm + nsp
        if for_metrics:
            found = zip(PreTrainingOutput._fields, (loss, logits, relationship))
            return _Predictions((name, x) for name, x in found if x is not None)  # type: ignore[return-value]
        return PreTrainingOutput(loss, logits, relationship, encoded.states, encoded.maps, mlm, nsp)
