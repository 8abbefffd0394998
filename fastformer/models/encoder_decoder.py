"""The whole encoder-decoder model: embeddings, stacks, loss, generation and checkpoints."""

import os
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import nn as drop_ins
from ..nn.children import linear_parameters, plain
from ..nn.packing import Packing, plan_packing, run_packed
from ..ops import routing
from ..ops.cross_entropy import projected_loss
from ..ops.host import upload
from . import checkpoint, search, stack_calls
from .decoding import make_decoder
from .parts import Embeddings, Generator, PositionalEncoding
from .stack_calls import Keep
from .token_masks import Side, on_device, read_sides

FORMAT = "fastformer.EncoderDecoder"
FORMAT_VERSION = 1


class AttentionMaps(NamedTuple):
    """Each is (layers, batch, heads, queries, keys)."""

    encoder: Tensor
    decoder: Tensor
    cross: Tensor


class EncoderDecoder(nn.Module):
    """An encoder and a decoder with their embeddings and output layer.

    The stacks are torch.nn's, the classic blocks, or any modules called like those blocks. Ids are
    (batch, length). In masks True keeps: `src_mask` is (batch, 1, source) and `tgt_mask` is
    (batch, target, target). Left out, they come from `pad_id` and causality. Hidden states are
    zero at padded positions. Around torch.nn stacks with `batch_first=False`, the embeddings are
    given (length, batch) ids, as they are in such a model.
    """

    def __init__(
        self,
        encoder: Any,
        decoder: Any,
        src_embed: Any,
        tgt_embed: Any,
        generator: Any,
        *,
        pad_id: int = 0,
    ) -> None:
        super().__init__()
        if stack_calls.batch_first(encoder) != stack_calls.batch_first(decoder):
            raise ValueError("the encoder and the decoder must agree on batch_first")
        self.encoder, self.decoder = encoder, decoder
        self.src_embed, self.tgt_embed, self.generator = src_embed, tgt_embed, generator
        self.pad_id = pad_id
        self._batch_first = stack_calls.batch_first(encoder)
        self._config: dict[str, Any] | None = None

    def _device(self, ids: Tensor) -> torch.device:
        return next(self.parameters(), ids).device

    def _relaid(self, x: Tensor) -> Tensor:
        """From batch-first to the stacks' layout, or back."""
        return x if self._batch_first else x.transpose(0, 1)

    def _embed(self, embed: Any, ids: Tensor) -> Tensor:
        return embed(self._relaid(upload(ids, self._device(ids))))

    def _plans(
        self, stacks: list[Any], keeps: list[Keep], reason: str | None, x: Tensor
    ) -> list[Packing] | None:
        for stack in stacks:
            reason = reason or stack_calls.padded_only(stack)
        if any(keep.causal is None for keep in keeps):
            reason = reason or "a mask says more than padding and causality"
        if reason is not None:
            routing.note("packing", "padded", reason)
            return None
        return [plan_packing(keep.real, x.device, self._batch_first) for keep in keeps]

    def _zeroed(self, x: Tensor, keep: Keep) -> Tensor:
        return self._relaid(x).masked_fill(~keep.real[..., None], 0)

    def _sides(
        self, src: Tensor, src_mask: Any, tgt: Tensor, tgt_mask: Any
    ) -> tuple[list[Keep], str | None]:
        """The target's mask and the source's."""
        sides = [
            Side("tgt", tgt, tgt_mask, True, self.tgt_embed),
            Side("src", src, src_mask, False, self.src_embed),
        ]
        return read_sides(sides, self.pad_id, self._device(src))

    def _padded(self, y: Tensor, x: Tensor, keeps: list[Keep], maps: Any = (None, None)) -> Tensor:
        own, source = (on_device(keep, x.device) for keep in keeps)
        memory = stack_calls.encode_padded(self.encoder, x, source, maps[0])
        return self._zeroed(
            stack_calls.decode_padded(self.decoder, y, memory, own, source, maps[1]), own
        )

    def _packed(self, y: Tensor, x: Tensor, causal: bool, plans: list[Packing]) -> Tensor:
        def both(y: Tensor, x: Tensor, own: Packing, source: Packing) -> Tensor:
            memory = stack_calls.run_encoder(self.encoder, x, source.seeing(source))
            masks = own.seeing(own, causal), own.seeing(source)
            return stack_calls.run_decoder(self.decoder, y, memory, *masks)

        return run_packed((self.encoder, self.decoder), causal, both, [y, x], plans)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> Tensor:
        """The decoder's hidden states, which `generator` turns into log-probabilities."""
        keeps, reason = self._sides(src, src_mask, tgt, tgt_mask)
        x, y = self._embed(self.src_embed, src), self._embed(self.tgt_embed, tgt)
        plans = self._plans([self.encoder, self.decoder], keeps, reason, x)
        if plans is None:
            return self._padded(y, x, keeps)
        return self._relaid(plans[0].unpack(self._packed(y, x, bool(keeps[0].causal), plans)))

    def _encode(self, src: Tensor, src_mask: Tensor | None) -> tuple[Tensor, Keep]:
        side = Side("src", src, src_mask, False, self.src_embed)
        keeps, reason = read_sides([side], self.pad_id, self._device(src))
        x = self._embed(self.src_embed, src)
        keep, plans = on_device(keeps[0], x.device), self._plans([self.encoder], keeps, reason, x)
        if plans is None:
            return self._zeroed(stack_calls.encode_padded(self.encoder, x, keep), keep), keep

        def encode(x: Tensor, own: Packing) -> Tensor:
            return stack_calls.run_encoder(self.encoder, x, own.seeing(own))

        return self._relaid(
            plans[0].unpack(run_packed((self.encoder,), False, encode, [x], plans))
        ), keep

    def encode(self, src: Tensor, src_mask: Tensor | None = None) -> Tensor:
        return self._encode(src, src_mask)[0]

    def decode(
        self, memory: Tensor, src_mask: Tensor | None, tgt: Tensor, tgt_mask: Tensor | None = None
    ) -> Tensor:
        """Without `src_mask`, the source's padding is where `encode` left `memory` zero."""
        if memory.dim() != 3:
            raise ValueError(f"memory must be (batch, source, d_model), got {tuple(memory.shape)}")
        placeholder = torch.zeros((), dtype=torch.int64, device="cpu").expand(memory.shape[:2])
        source = Side(
            "src", placeholder, memory.any(-1)[:, None] if src_mask is None else src_mask, False
        )
        sides = [Side("tgt", tgt, tgt_mask, True, self.tgt_embed), source]
        keeps, reason = read_sides(sides, self.pad_id, memory.device)
        y, memory = self._embed(self.tgt_embed, tgt), self._relaid(memory)
        plans = self._plans([self.decoder], keeps, reason, y)
        if plans is None:
            own, cross = (on_device(keep, y.device) for keep in keeps)
            return self._zeroed(stack_calls.decode_padded(self.decoder, y, memory, own, cross), own)
        causal = bool(keeps[0].causal)

        def decode(y: Tensor, memory: Tensor, own: Packing, source: Packing) -> Tensor:
            masks = own.seeing(own, causal), own.seeing(source)
            return stack_calls.run_decoder(self.decoder, y, memory, *masks)

        return self._relaid(
            plans[0].unpack(run_packed((self.decoder,), causal, decode, [y, memory], plans))
        )

    def loss(
        self, src: Tensor, tgt: Tensor, *, label_smoothing: float = 0.1, reduction: str = "mean"
    ) -> Tensor:
        """The cross entropy of each target token given those before it, as a "mean" or a "sum".

        `tgt` holds whole sentences, from BOS through EOS. Padding is neither computed nor scored.
        """
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
        (whole, source), reason = self._sides(src, None, tgt, None)
        scored = whole.real[:, :-1] & whole.real[:, 1:]
        # A token after the last scored one, such as EOS, changes no loss.
        real = whole.real[:, :-1] & (scored.flip(1).cumsum(1) > 0).flip(1)
        keeps = [Keep(whole.mask[:, :-1, :-1], real, True), source]
        x, y = self._embed(self.src_embed, src), self._embed(self.tgt_embed, tgt[:, :-1])
        labels = upload(tgt[:, 1:], x.device).masked_fill(~upload(scored, x.device), -100).long()
        plans = self._plans([self.encoder, self.decoder], keeps, reason, x)
        if plans is None:
            hidden = self._padded(y, x, keeps)
        else:
            hidden, labels = self._packed(y, x, True, plans), plans[0].pack(self._relaid(labels))
        head = linear_parameters(self._head())
        if head is None:
            logits = self.generator(hidden).flatten(0, -2)
            options: Any = {"label_smoothing": label_smoothing, "reduction": reduction}
            return F.cross_entropy(logits, labels.flatten(), **options)
        select = plans is None
        return projected_loss(
            hidden, head[0], labels, head[1], -100, label_smoothing, reduction, select
        )

    def _head(self) -> Any:
        """What gives the logits, or log-probabilities, which serve as well."""
        return self.generator.proj if plain(self.generator, Generator) else self.generator

    def attention_maps(self, src: Tensor, tgt: Tensor) -> AttentionMaps:
        """The attention weights of every layer and head for `forward(src, tgt)`."""
        if reason := stack_calls.padded_only(self.encoder) or stack_calls.padded_only(self.decoder):
            raise RuntimeError(f"the attention weights are out of reach: {reason}")
        keeps, _ = self._sides(src, None, tgt, None)
        maps: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._padded(
            self._embed(self.tgt_embed, tgt), self._embed(self.src_embed, src), keeps, maps
        )
        own, source = (upload(keep.real, maps[0][0].device)[:, None, :, None] for keep in keeps)
        kinds = ((maps[0], source), (maps[1][0::2], own), (maps[1][1::2], own))
        return AttentionMaps(*(torch.stack(weights) * real for weights, real in kinds))

    @torch.no_grad()
    def generate(
        self,
        src: Tensor,
        *,
        bos_id: int,
        eos_id: int,
        max_new_tokens: int,
        beams: int = 1,
        length_penalty: float = 1.0,
        n_best: int | None = None,
        return_scores: bool = False,
        src_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Greedy or beam search. Returns the tokens after BOS, through EOS, padded with `pad_id`.

        The shape is (batch, length), or with `n_best` (batch, n_best, length), best first. A score
        is the log-probability divided by `length ** length_penalty`. A sentence that reaches
        `max_new_tokens` ends there without EOS. Dropout is off, whatever the model's mode.
        """
        options = search.Options(
            bos_id, eos_id, self.pad_id, max_new_tokens, beams, length_penalty, n_best or 1
        )
        options.check(n_best)
        training = [module for module in self.modules() if module.training]
        try:
            self.eval()
            memory, keep = self._encode(src, src_mask)
            tokens, scores = search.search(
                make_decoder(self, memory, keep, options), memory, options
            )
        finally:
            for module in training:
                module.training = True
        if n_best is None:
            tokens, scores = tokens[:, 0], scores[:, 0]
        return (tokens, scores) if return_scores else tokens

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and model.safetensors. It takes a model from `make_model`."""
        if self._config is None:
            raise ValueError("only make_model's models have a config: save this one's state_dict()")
        config = {"format": FORMAT, "format_version": FORMAT_VERSION, **self._config}
        checkpoint.save(folder, config, checkpoint.distinct_tensors(self))

    @staticmethod
    def from_pretrained(folder: str | os.PathLike[str]) -> "EncoderDecoder":
        """Load what `save_pretrained` wrote, on the CPU, in its saved dtype and in eval mode."""
        config = checkpoint.read_config(folder)
        kind, version = config.pop("format", None), config.pop("format_version", None)
        if kind != FORMAT:
            raise ValueError(f"{folder} holds no {FORMAT}: its config's format is {kind!r}")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}: upgrade fastformer to read it"
            )
        tensors = checkpoint.read_tensors(folder)
        with torch.random.fork_rng(devices=[]):
            model = make_model(**config)
        dtypes = {tensor.dtype for tensor in tensors.values()}
        checkpoint.load_into(model.to(dtypes.pop()) if len(dtypes) == 1 else model, tensors, folder)
        return model.eval()


def make_model(
    src_vocab: int,
    tgt_vocab: int,
    *,
    layers: int = 6,
    d_model: int = 512,
    d_ff: int = 2048,
    heads: int = 8,
    dropout: float = 0.1,
    norm_first: bool = True,
    pad_id: int = 0,
    tie_weights: bool = False,
    share_embeddings: bool = False,
) -> EncoderDecoder:
    """The Transformer of "Attention Is All You Need", pre-norm by default.

    `tie_weights` makes the output layer use the target embeddings. `share_embeddings` makes the
    source use them too, which needs one vocabulary for both languages.
    """
    config = dict(locals())
    for name in ("src_vocab", "tgt_vocab", "layers", "d_model", "d_ff", "heads"):
        if config[name] < 1:
            raise ValueError(f"{name} must be at least 1, got {config[name]}")
    if d_model % heads:
        raise ValueError(f"d_model={d_model} must be a multiple of heads={heads}")
    if not 0 <= pad_id < min(src_vocab, tgt_vocab):
        raise ValueError(f"pad_id={pad_id} must be in both vocabularies")
    if share_embeddings and src_vocab != tgt_vocab:
        raise ValueError(f"share_embeddings needs one vocabulary, got {src_vocab} and {tgt_vocab}")

    sizes: Any = (d_model, heads, d_ff, dropout)
    options: Any = {"batch_first": True, "norm_first": norm_first}
    encoder_layer = drop_ins.TransformerEncoderLayer(*sizes, **options)
    decoder_layer = drop_ins.TransformerDecoderLayer(*sizes, **options)
    source, target = Embeddings(d_model, src_vocab), Embeddings(d_model, tgt_vocab)
    model = EncoderDecoder(
        drop_ins.TransformerEncoder(encoder_layer, layers, drop_ins.LayerNorm(d_model), False),
        drop_ins.TransformerDecoder(decoder_layer, layers, drop_ins.LayerNorm(d_model)),
        nn.Sequential(source, PositionalEncoding(d_model, dropout)),
        nn.Sequential(target, PositionalEncoding(d_model, dropout)),
        Generator(d_model, tgt_vocab),
        pad_id=pad_id,
    )
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
    for table in (source.lut, target.lut):  # unit variance once scaled, like the positions
        nn.init.normal_(table.weight, std=d_model**-0.5)
    for embed in (model.src_embed, model.tgt_embed):  # constants, and larger than a small model
        embed[1].register_buffer("pe", embed[1].pe, persistent=False)
    if share_embeddings:
        source.lut.weight = target.lut.weight
    if tie_weights:
        model.generator.proj.weight = target.lut.weight
    model._config = config
    return model
