"""The weights of The Annotated Transformer's own models, in the classic blocks."""

from collections.abc import Mapping

from torch import Tensor, nn

from .blocks import Decoder, DecoderLayer, Encoder, EncoderLayer
from .encoder_decoder import EncoderDecoder
from .parts import (
    Embeddings,
    Generator,
    MultiHeadedAttention,
    PositionalEncoding,
    PositionwiseFeedForward,
)

# The tutorial adds 1e-6 to the deviation. For a constant row this is the same, and for any other
# both are lost in float32's rounding, or nearly.
_EPS = 1e-12
_EXPECTED = (
    "src_embed.0.lut.weight",
    "tgt_embed.0.lut.weight",
    "src_embed.1.pe",
    "encoder.layers.0.feed_forward.w_1.weight",
    "encoder.norm.a_2",
)


def _renamed(state: Mapping[str, Tensor], width: int) -> dict[str, Tensor]:
    """The tutorial's norm divides by the unbiased deviation, which its weight can make up for."""
    renamed = {}
    for name, tensor in state.items():
        if name.endswith(".a_2"):
            name, tensor = f"{name[:-3]}weight", tensor * (1 - 1 / width) ** 0.5
        elif name.endswith(".b_2"):
            name = f"{name[:-3]}bias"
        renamed[name] = tensor
    return renamed


def from_annotated_transformer(
    state_dict: Mapping[str, Tensor], *, heads: int = 8, dropout: float = 0.1, pad_id: int = 0
) -> EncoderDecoder:
    """A model with the log-probabilities of one from The Annotated Transformer's `make_model`.

    It is in eval mode, and has the dtype and the device of the weights, which it copies.

    Args:
        state_dict: That of the tutorial's model. The sizes are read from it.
        heads: The tutorial's `h`, which the weights do not show.
        dropout: For further training. As in the tutorial, attention keeps a rate of 0.1.
        pad_id: For calls without masks. The tutorial's Multi30k example has 2.

    Example:
        >>> model = from_annotated_transformer(theirs.state_dict(), heads=8, pad_id=2)
    """
    if missing := [name for name in _EXPECTED if name not in state_dict]:
        raise ValueError(f"this is no state_dict of the tutorial's model: it lacks {missing[0]}")
    source, target, table, up, _ = (state_dict[name] for name in _EXPECTED)
    inner, width = up.shape

    def depth(stack: str) -> int:
        return len(
            {name.split(".")[2] for name in state_dict if name.startswith(f"{stack}.layers.")}
        )

    def embed(vocab_size: int) -> nn.Module:
        positions = PositionalEncoding(width, dropout, table.shape[1])
        return nn.Sequential(Embeddings(width, vocab_size), positions)

    own, cross = (MultiHeadedAttention(heads, width) for _ in range(2))
    mix = PositionwiseFeedForward(width, inner, dropout)
    model = EncoderDecoder(
        Encoder(EncoderLayer(width, own, mix, dropout), depth("encoder")),
        Decoder(DecoderLayer(width, own, cross, mix, dropout), depth("decoder")),
        embed(len(source)),
        embed(len(target)),
        Generator(width, len(target)),
        pad_id=pad_id,
    )
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = _EPS
    model.to(up.device, up.dtype).load_state_dict(_renamed(state_dict, width))
    return model.eval()
