"""The whole encoder-decoder model: embeddings, stacks, loss, generation and checkpoints."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import nn as drop_ins
from ..engine import fusable, old_pickles
from ..engine.context import Memory, Request
from ..engine.layout import Batch, Layout, up_to_the_last
from ..engine.ledger import retry_without_graphs
from ..engine.lower import Variant
from ..engine.packing import lay_out
from ..engine.run import run_padded, run_stack
from ..engine.stack import Stack, Stacks
from ..generation.cache import uncached_reason
from ..generation.evaluating import in_eval_mode
from ..generation.idle import Decoding, Driver, release_searches, running
from ..generation.options import Options, Sampling, check_integer
from ..generation.search import Found, Search
from ..generation.step import (
    DecoderIO,
    Function,
    StepWeights,
    UncachedDecoder,
    is_known,
)
from ..ops import routing
from ..ops.cross_entropy import loss_and_tokens
from ..ops.host import read_obstacle, upload
from . import encoder_decoder_checkpoint, limits, stack_calls
from .parts import Embeddings, Generator, PositionalEncoding
from .token_masks import Side, read_prefix, read_sides, vocabulary


class AttentionMaps(NamedTuple):
    """Each is (layers, batch, heads, queries, keys)."""

    encoder: Tensor
    decoder: Tensor
    cross: Tensor


def _is_classic(embed: Any) -> bool:
    return (
        fusable.is_fusable(embed, nn.Sequential)
        and len(embed) == 2
        and fusable.is_fusable(embed[0], Embeddings)
        and fusable.is_fusable(embed[1], PositionalEncoding)
    )


def _without_dropout(embed: Any, ids: Tensor) -> Tensor:
    if not _is_classic(embed):
        return embed(ids)
    embed[1].check_length(ids.shape[1])
    return embed[0](ids) + embed[1].pe[:, : ids.shape[1]]


def _checked_ids(bos_id: Any, eos_id: Any, vocab_size: int | None) -> list[int]:
    """BOS, and then each EOS."""
    ends = eos_id.tolist() if hasattr(eos_id, "tolist") else eos_id
    ends = [*ends] if isinstance(ends, list | tuple | set) else [ends]
    if not ends:
        raise ValueError("eos_id must hold at least one id")
    for name, token in (("bos_id", bos_id), *(("eos_id", end) for end in ends)):
        check_integer(name, token)
        if token < 0 or (vocab_size is not None and token >= vocab_size):
            raise ValueError(
                f"{name} is {token}, but there are {vocab_size or 'no negative'} words"
            )
    return [int(bos_id), *dict.fromkeys(map(int, ends))]


class EncoderDecoder(nn.Module):
    """An encoder and a decoder with their embeddings and output layer.

    The stacks are torch.nn's, the classic blocks, or any modules called like those blocks. Ids are
    (batch, length). In masks True keeps: `src_mask` is (batch, 1, source) and `tgt_mask` is
    (batch, target, target). Left out, they come from `pad_id` and causality. Hidden states are
    zero at padded positions. Around torch.nn stacks with `batch_first=False`, the embeddings are
    given (length, batch) ids, as they are in such a model.

    Args:
        encoder, decoder: The two stacks. They are shared, not copied.
        src_embed, tgt_embed: Modules from ids to vectors, with their positions added.
        generator: The output layer, which gives logits or log-probabilities.
        pad_id: The token that pads a batch.

    Example:
        >>> core, embed = torch.nn.Transformer(32, 2, 1, 1, 64), torch.nn.Embedding(100, 32)
        >>> head = torch.nn.Linear(32, 100)
        >>> model = EncoderDecoder(core.encoder, core.decoder, embed, embed, head)
    """

    def __init__(
        self,
        encoder: Callable[..., Tensor],
        decoder: Callable[..., Tensor],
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

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        for stack in self._stacks():
            old_pickles.upgrade(stack)

    def _stacks(self) -> Stacks:
        modules = [one for one in (self.encoder, self.decoder) if isinstance(one, nn.Module)]
        return {one: partial(stack_calls.as_stack, one) for one in modules}

    def train(self, mode: bool = True) -> "EncoderDecoder":
        if mode:
            release_searches(self)
        return super().train(mode)

    def _device(self, ids: Tensor) -> torch.device:
        return next(self.parameters(), ids).device

    def _relaid(self, x: Tensor) -> Tensor:
        """From batch-first to the stacks' layout, or back."""
        return x if self._batch_first else x.transpose(0, 1)

    def _embed(self, embed: Function, ids: Tensor) -> Tensor:
        return embed(self._relaid(upload(ids, self._device(ids))))

    def _read(self, sides: list[Side], like: Tensor) -> tuple[list[Batch], Tensor]:
        return read_sides(sides, self.pad_id, self._batch_first, self._device(like))

    def _read_pair(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> tuple[list[Stack], list[Batch], Tensor]:
        """The decoder and the encoder, their batches, and the target's ids as they were read."""
        stacks = [stack_calls.as_stack(self.decoder), stack_calls.as_stack(self.encoder)]
        target = Side("tgt", tgt, tgt_mask, True, self.tgt_embed)
        source = Side("src", src, src_mask, False, self.src_embed)
        return stacks, *self._read([target, source], src)

    def _run_pair(
        self,
        stacks: list[Stack],
        batches: list[Batch],
        src: Tensor,
        tgt: Tensor,
        maps: list[Tensor] | None = None,
    ) -> tuple[Tensor, Layout]:
        decoder, encoder = stacks
        x, y = self._embed(self.src_embed, src), self._embed(self.tgt_embed, tgt)
        request = Request(maps=maps)
        obstacle = request.obstacle() or encoder.spec.padded_reason
        own, source = lay_out(decoder, y, batches, obstacle=obstacle)
        memory = Memory(source.pack(x), source, encoder)
        return run_stack(decoder, own.pack(y), own, request, memory), own

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> Tensor:
        """The decoder's hidden states, which `generator` turns into log-probabilities."""
        stacks, batches, _ = self._read_pair(src, tgt, src_mask, tgt_mask)
        hidden, layout = self._run_pair(stacks, batches, src, tgt)
        return self._relaid(layout.output(hidden))

    def _encode(
        self, stack: Stack, embed: Function, src: Tensor, src_mask: Tensor | None
    ) -> tuple[Tensor, Batch]:
        batches, _ = self._read([Side("src", src, src_mask, False, self.src_embed)], src)
        x = self._embed(embed, src)
        return self._relaid(run_padded(stack, x, batches)), batches[0]

    def encode(self, src: Tensor, src_mask: Tensor | None = None) -> Tensor:
        """The memory that `decode` attends to, which is zero at padded positions."""
        return self._encode(stack_calls.as_stack(self.encoder), self.src_embed, src, src_mask)[0]

    def decode(
        self, memory: Tensor, src_mask: Tensor | None, tgt: Tensor, tgt_mask: Tensor | None = None
    ) -> Tensor:
        """Without `src_mask`, the source's padding is where `encode` left `memory` zero."""
        if memory.dim() != 3:
            raise ValueError(f"memory must be (batch, source, d_model), got {tuple(memory.shape)}")
        device = memory.device if read_obstacle(memory) else "cpu"
        placeholder = torch.zeros((), dtype=torch.int64, device=device).expand(memory.shape[:2])
        source = Side(
            "src", placeholder, memory.any(-1)[:, None] if src_mask is None else src_mask, False
        )
        stack = stack_calls.as_stack(self.decoder)
        batches, _ = self._read([Side("tgt", tgt, tgt_mask, True, self.tgt_embed), source], memory)
        y = self._embed(self.tgt_embed, tgt)
        return self._relaid(run_padded(stack, y, batches, self._relaid(memory)))

    def loss(
        self, src: Tensor, tgt: Tensor, *, label_smoothing: float = 0.1, reduction: str = "mean"
    ) -> Tensor:
        """The cross entropy of each target token given those before it, as a "mean" or a "sum".

        Args:
            src: (batch, length) ids, padded with `pad_id`.
            tgt: Whole sequences, from BOS through EOS. Padding is neither computed nor scored.
            label_smoothing: As in torch's loss.
            reduction: Over the real tokens.

        Example:
            >>> model = make_model(100, 100, layers=1)
            >>> loss = model.loss(torch.tensor([[11, 12, 2]]), torch.tensor([[1, 21, 2]]))
        """
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
        stacks, (whole, source), ids = self._read_pair(src, tgt)
        real = ids != self.pad_id
        scored = real[:, :-1] & real[:, 1:]
        # A token after the last scored one, such as EOS, changes no loss.
        needed = real[:, :-1] & up_to_the_last(scored)
        target = whole._replace(length=needed.shape[1], padding=~needed)
        hidden, layout = self._run_pair(stacks, [target, source], src, tgt[:, :-1])
        labels, head = ids[:, 1:].masked_fill(~scored, -100).long(), fusable.matrix(self._head())
        if head is None:  # it sees what it would see after `forward`
            logits = self.generator(self._relaid(layout.output(hidden))).flatten(0, 1)
            labels = upload(labels, hidden.device).flatten()
            return F.cross_entropy(
                logits, labels, label_smoothing=label_smoothing, reduction=reduction
            )
        if layout.rows is None:
            hidden = self._relaid(layout.output(hidden))
        labels, options = layout.pack_labels(labels), (-100, label_smoothing, reduction)
        return loss_and_tokens(hidden, head.weight, labels, head.bias, *options, select=True)[0]

    def _head(self) -> nn.Module:
        """What gives the logits, or log-probabilities, which serve as well."""
        return (
            self.generator.proj if fusable.is_fusable(self.generator, Generator) else self.generator
        )

    def attention_maps(self, src: Tensor, tgt: Tensor) -> AttentionMaps:
        """The attention weights of every layer and head for `forward(src, tgt)`."""
        stacks, batches, _ = self._read_pair(src, tgt)
        for stack in reversed(stacks):
            if reason := stack_calls.called_attention(stack.spec):
                raise RuntimeError(f"the attention weights are out of reach: {reason}")
        maps: list[Tensor] = []
        self._run_pair(stacks, batches, src, tgt, maps)
        count = len(stacks[1].spec.layers)
        kinds = ((maps[:count], src), (maps[count::2], tgt), (maps[count + 1 :: 2], tgt))
        real = [upload(ids != self.pad_id, maps[0].device)[:, None, :, None] for _, ids in kinds]
        return AttentionMaps(*[torch.stack(own) * rows for (own, _), rows in zip(kinds, real)])

    def _decoder_io(self, most: int) -> DecoderIO:
        embed = self.tgt_embed
        if _is_classic(embed):
            embed[1].check_length(most)

            def last_only(ids: Tensor, step: Tensor) -> Tensor:
                return (embed[0](ids) + embed[1].pe.index_select(1, step))[:, 0]

            return DecoderIO(last_only, needs_all_ids=False)

        # Any other embedding knows positions only by where a token stands, so it sees them all.
        def all_ids(ids: Tensor, step: Tensor) -> Tensor:
            return self._relaid(embed(self._relaid(ids)))[:, -1].clone()

        return DecoderIO(all_ids, needs_all_ids=True)

    def _search(
        self, stack: Stack, memory: Tensor, source: Batch, options: Options, may_keep: bool
    ) -> AbstractContextManager[Driver]:
        assert source.padding is not None
        padding, plain = upload(source.padding, memory.device), stack.bind(stack.variant, None)
        if reason := stack.spec.padded_reason or uncached_reason(plain):
            routing.note("search", "uncached", reason, self)
            decoder = UncachedDecoder(self.decode, self._head(), memory, padding, options.beams)
            return nullcontext(Search(decoder, options, memory))
        routing.note("search", "cached", module=self)
        io = self._decoder_io(options.max_new_tokens)
        capturable = all(map(is_known, [self._head(), *plain.callables]))
        known = capturable and not io.needs_all_ids and is_known(self.tgt_embed)
        decoding = Decoding(
            stack,
            StepWeights.of(stack, self._head(), memory),
            io._replace(capturable=capturable, known=known),
            memory,
            padding,
            options.beams,
            options,
            most_positions=options.max_new_tokens,
            modules=[self._head(), self.tgt_embed] if known and may_keep else None,
        )
        return running(self, decoding)

    @torch.no_grad()
    def generate(
        self,
        src: Tensor,
        *,
        bos_id: int,
        eos_id: int | Sequence[int],
        max_new_tokens: int,
        beams: int = 1,
        length_penalty: float = 1.0,
        n_best: int | None = None,
        return_scores: bool = False,
        src_mask: Tensor | None = None,
        early_stopping: bool | Literal["never"] = "never",
        min_new_tokens: int = 0,
        no_repeat_ngram_size: int = 0,
        repetition_penalty: float = 1.0,
        prefix: Tensor | None = None,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Search or sample. Returns the tokens after BOS, through EOS, padded with `pad_id`.

        The shape is (batch, length), or with `n_best` (batch, n_best, length), best first. A score
        is the log-probability divided by `length ** length_penalty`. A sequence that reaches
        `max_new_tokens` ends there without EOS. Dropout is off, whatever the model's mode.

        Args:
            eos_id: One id, or several that each end a sequence.
            early_stopping: "never" goes on while a better score is possible. True stops a sequence
                once `beams` have ended, and False once no beam would beat those if it ended now.
            min_new_tokens: No EOS comes before so many other tokens.
            no_repeat_ngram_size: No run of so many tokens comes twice.
            repetition_penalty: Above 1, it makes tokens that have come before less likely.
            prefix: (batch, length) ids that the results start with, padded with `pad_id`.
            do_sample: Draw each token, after `temperature`, `top_k` and `top_p`, with `generator`.

        Example:
            >>> model, src = make_model(100, 100, layers=1), torch.tensor([[11, 12, 2]])
            >>> tokens = model.generate(src, bos_id=1, eos_id=2, max_new_tokens=5, beams=4)
        """
        vocab_size, sampling = vocabulary(self.tgt_embed), Sampling(temperature, top_k, top_p)
        if not do_sample and (sampling != Sampling() or generator is not None):
            raise ValueError("temperature, top_k, top_p and generator need do_sample=True")
        bos_id, *ends = _checked_ids(bos_id, eos_id, vocab_size)
        options = Options(
            eos_ids=tuple(ends),
            pad_id=self.pad_id,
            max_new_tokens=max_new_tokens,
            beams=beams,
            length_penalty=length_penalty,
            n_best=1 if n_best is None else n_best,
            early_stopping=early_stopping,
            min_new_tokens=min_new_tokens,
            no_repeat_ngram_size=no_repeat_ngram_size,
            repetition_penalty=repetition_penalty,
            banned=tuple(sorted({bos_id, self.pad_id} - {*ends})),
            sampling=sampling if do_sample else None,
        )
        options.check()
        if prefix is not None:
            prefix = read_prefix(prefix, len(src), vocab_size, bos_id, options)
        encoder, decoder = (
            stack_calls.as_stack(stack)._replace(variant=Variant(dropout=False))
            for stack in (self.encoder, self.decoder)
        )
        # Where all is known the modes stay as they are, so another thread may go on training.
        plans = [stack.bind(stack.variant, None) for stack in (encoder, decoder)]
        known = (
            not (plans[0].callables or plans[1].callables or uncached_reason(plans[1]))
            and _is_classic(self.src_embed)
            and _is_classic(self.tgt_embed)
            and fusable.matrix(self._head()) is not None
        )
        with nullcontext() if known else in_eval_mode(self):
            embed = partial(_without_dropout, self.src_embed)
            memory, source = self._encode(encoder, embed, src, src_mask)
            start = memory.new_full((len(memory), 1), bos_id, dtype=torch.int64)
            prefix = None if prefix is None else upload(prefix, memory.device)
            # A graph reads a prefix at one address, and training needs the memory.
            may_keep = prefix is None and not self.training

            def find() -> Found:
                with self._search(decoder, memory, source, options, may_keep) as search:
                    assert isinstance(search, Search)
                    return search.run(start, prefix, generator)

            tokens, scores = retry_without_graphs(find)
        if scores.isnan().any():
            raise FloatingPointError("the model's output holds NaN, so no search is possible")
        tokens = tokens[..., 1:]
        if n_best is None:
            tokens, scores = tokens[:, 0], scores[:, 0]
        return (tokens, scores) if return_scores else tokens

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and model.safetensors. It takes a model from `make_model`.

        The model is saved as it is now. One that would not come back the same, such as one with a
        replaced layer, raises ValueError before the folder is touched.
        """
        if self._config is None:
            raise ValueError("only make_model's models have a config: save this one's state_dict()")
        encoder_decoder_checkpoint.save(self, folder, make_model)

    @staticmethod
    def from_pretrained(folder: str | os.PathLike[str]) -> "EncoderDecoder":
        """Load what `save_pretrained` wrote, on the CPU, in its saved dtype and in eval mode."""
        return encoder_decoder_checkpoint.load(folder, make_model)


def _check_sizes(config: dict[str, Any]) -> None:
    most = {
        "src_vocab": limits.MAX_ROWS,
        "tgt_vocab": limits.MAX_ROWS,
        "layers": limits.MAX_LAYERS,
        "d_model": limits.MAX_WIDTH,
        "d_ff": limits.MAX_INNER_WIDTH,
        "heads": limits.MAX_WIDTH,
    }
    for name in most:
        limits.check_size(name, config[name], most[name])
    sizes = {name: int(config[name]) for name in most}
    source, target, layers, width, inner, _ = sizes.values()
    limits.check_total(sizes, width * (source + 2 * target + layers * (12 * width + 4 * inner)))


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
    """The Transformer of "Attention Is All You Need".

    Args:
        src_vocab, tgt_vocab: The numbers of tokens in the two languages.
        layers: In the encoder, and as many in the decoder.
        d_model, d_ff, heads, dropout: As in the paper.
        norm_first: Normalise before each sublayer. The paper does so after it.
        pad_id: The token that pads a batch.
        tie_weights: The output layer uses the target's embeddings.
        share_embeddings: The source uses them too, which needs one vocabulary for both languages.

    Example:
        >>> model = make_model(100, 100, layers=1, d_model=32, d_ff=64, heads=2)
        >>> model.loss(torch.tensor([[11, 12, 2]]), torch.tensor([[1, 21, 2]])).backward()
    """
    config = dict(locals())
    _check_sizes(config)
    limits.check_number("dropout", dropout, 1)
    if d_model % heads:
        raise ValueError(f"d_model={d_model} must be a multiple of heads={heads}")
    if not hasattr(pad_id, "__index__") or not 0 <= pad_id < min(src_vocab, tgt_vocab):
        raise ValueError(f"pad_id={pad_id!r} must be in both vocabularies")
    if share_embeddings and src_vocab != tgt_vocab:
        raise ValueError(f"share_embeddings needs one vocabulary, got {src_vocab} and {tgt_vocab}")

    sizes, options = (
        (d_model, heads, d_ff, dropout),
        {"batch_first": True, "norm_first": norm_first},
    )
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
