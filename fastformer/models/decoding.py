"""What a search step asks of the model: the next logits, from a cache where the layers allow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.children import linear_parameters, plain, replayable
from ..nn.layers import decoder_sublayers
from ..nn.masks import Masks
from ..nn.sublayers import Branch, Sublayer, project_out, run
from ..ops import routing
from ..ops.arguments import autocast
from ..ops.attention import Visibility, attend
from ..ops.decoding import cached_attention
from . import blocks, stack_calls
from .parts import Embeddings, PositionalEncoding
from .search import Options, StepDecoder
from .stack_calls import Keep
from .token_masks import vocabulary


class _Attention(NamedTuple):
    weight: Tensor  # Q, K and V stacked
    bias: Tensor
    out: nn.Module
    heads: int


def _attention(module: Any) -> _Attention | None:
    """None if a projection has to be called."""
    pairs: list[Any]
    if isinstance(module, nn.MultiheadAttention):
        pairs = [module.in_proj_weight is not None and (module.in_proj_weight, module.in_proj_bias)]
        out, heads = module.out_proj, module.num_heads
    else:
        pairs = [linear_parameters(linear) for linear in [*module.linears][:3]]
        out, heads = module.linears[3], module.h
    if not all(pairs):
        return None
    weights = [autocast(weight) for weight, _ in pairs]
    biases = [
        w.new_zeros(len(w)) if b is None else autocast(b) for w, (_, b) in zip(weights, pairs)
    ]
    weight, bias = (
        parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (weights, biases)
    )
    return _Attention(weight, bias, out, heads)


def _embedder(model: Any, options: Options) -> Callable[[Tensor, Tensor], Tensor]:
    """Embeds position `step` of the tokens."""
    embed = model.tgt_embed
    if (
        plain(embed, nn.Sequential)
        and len(embed) == 2
        and plain(embed[0], Embeddings)
        and plain(embed[1], PositionalEncoding)
    ):
        embed[1].check_length(options.max_new_tokens)
        return lambda tokens, step: (
            embed[0](tokens.index_select(1, step)) + embed[1].pe.index_select(1, step)
        )[:, 0]
    # Any other embedding knows positions only by where a token stands, so it sees them all.
    return lambda tokens, step: model._relaid(embed(model._relaid(tokens[:, :-1]))).index_select(
        1, step
    )[:, 0]


class _Cached:
    """Keys and values are written once. `origins` says which row holds each of a beam's past."""

    def __init__(
        self, model: Any, attentions: list[Any], memory: Tensor, keep: Keep, options: Options
    ) -> None:
        self.model, self.embed = model, _embedder(model, options)

        self.capturable = replayable(model.decoder, model.generator)
        self.batch, self.source = len(memory), Visibility(padding=~keep.real)
        rows, positions = self.batch * options.beams, options.max_new_tokens
        self.origins = memory.new_zeros((rows, positions), dtype=torch.int32)
        self.step = memory.new_zeros(1, dtype=torch.int64)
        self.x: Tensor | None = None
        self.sublayers: list[Sublayer] = []
        unused = Masks(Visibility())
        for layer, (own, cross) in zip(model.decoder.layers, attentions):
            if isinstance(layer, nn.TransformerDecoderLayer):
                sublayers: Any = decoder_sublayers(layer, unused, memory, unused)
            else:
                sublayers = blocks.layer_sublayers(layer, memory, None, None)
            self.sublayers += [
                sublayers[0]._replace(branch=self._self_attention(own)),
                sublayers[1]._replace(branch=self._cross_attention(cross, memory)),
                sublayers[2],
            ]

    def _self_attention(self, parts: _Attention) -> blocks.BranchFunction:
        shape = (*self.origins.shape, 2, parts.heads, parts.weight.shape[1] // parts.heads)
        cache = parts.weight.new_empty(shape)

        def branch(x: Tensor, seed: Tensor | None) -> Branch:
            qkv = F.linear(x, parts.weight, parts.bias)
            return project_out(parts.out, cached_attention(qkv, cache, self.origins, self.step))

        return branch

    def _cross_attention(self, parts: _Attention, memory: Tensor) -> blocks.BranchFunction:
        width = parts.weight.shape[1]
        keys_and_values = F.linear(memory, parts.weight[width:], parts.bias[width:])
        weight, bias = parts.weight[:width], parts.bias[:width]

        def branch(x: Tensor, seed: Tensor | None) -> Branch:
            # A sentence's beams are the queries of one attention, so they share its keys.
            q = F.linear(x, weight, bias).view(self.batch, -1, width)
            out = attend(q, keys_and_values, None, self.source, heads=parts.heads)
            return project_out(parts.out, out.flatten(0, 1))

        return branch

    def feed(self, tokens: Tensor, step: Tensor) -> None:
        x, self.step = self.embed(tokens, step), step
        self.x = x if self.x is None else self.x.copy_(x)  # a graph reads it at a fixed address

    def logits(self) -> Tensor:
        assert self.x is not None
        return self.model._head()(run(self.sublayers, self.x, False, self.model.decoder.norm))

    def reorder(self, parents: Tensor, step: Tensor) -> None:
        self.origins.copy_(self.origins[parents].index_copy_(1, step, parents.int()[:, None]))


class _Uncached:
    """For a decoder that can only be called whole: each step runs it on the prefix so far."""

    capturable = False

    def __init__(self, model: Any, memory: Tensor, keep: Keep, options: Options) -> None:
        self.model, self.length = model, 0
        self.memory = memory.repeat_interleave(options.beams, 0)
        self.src_mask = keep.real.repeat_interleave(options.beams, 0)[:, None]

    def feed(self, tokens: Tensor, step: Tensor) -> None:
        self.length += 1
        self.prefix = tokens[:, : self.length]

    def logits(self) -> Tensor:
        past = torch.ones(1, self.length, self.length, dtype=torch.bool, device="cpu").tril()
        hidden = self.model.decode(self.memory, self.src_mask, self.prefix, past)
        return self.model._head()(hidden[:, -1])

    def reorder(self, parents: Tensor, step: Tensor) -> None:
        """The tokens are all the state there is."""


def make_decoder(model: Any, memory: Tensor, keep: Keep, options: Options) -> StepDecoder:
    if words := vocabulary(model.tgt_embed):
        options.check_vocabulary(words)
    reason = stack_calls.padded_only(model.decoder)
    if reason is None:
        attentions = [
            [_attention(layer.self_attn), _attention(_cross(layer))]
            for layer in model.decoder.layers
        ]
        if all(all(pair) for pair in attentions):
            routing.note("search", "cached")
            return _Cached(model, attentions, memory, keep, options)
    routing.note("search", "uncached", reason or "an attention projection is custom or has hooks")
    return _Uncached(model, memory, keep, options)


def _cross(layer: Any) -> nn.Module:
    return layer.multihead_attn if isinstance(layer, nn.TransformerDecoderLayer) else layer.src_attn
