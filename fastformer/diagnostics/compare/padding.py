"""Which positions of an output are real, going by the masks that the stock model was given."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ...engine.layout import hidden_by, up_to_the_last
from ...engine.stack import stacks_of
from ...engine.state import state_of
from ...integrations import registered
from ...integrations.huggingface import is_transformers_model
from ...integrations.huggingface.reads import IGNORE
from ...nn.stacks import is_batch_first

# For each call of a stack, the positions of its output that are padding, or None without a mask.
Paddings = list[Tensor | None]
_Arguments = dict[str, object]


def _padding(stack: nn.Module, arguments: _Arguments) -> Tensor | None:
    if isinstance(stack, nn.TransformerEncoder | nn.TransformerDecoder):
        mask = arguments.get("src_key_padding_mask", arguments.get("tgt_key_padding_mask"))
        if not (isinstance(mask, Tensor) and mask.dim() == 2):
            return None
        return hidden_by(mask if is_batch_first(stack) else mask.T).cpu()
    is_registered = registered.registration_of(stack) is not None
    mask = (
        registered.mask_in(stack, arguments) if is_registered else arguments.get("attention_mask")
    )
    return mask.cpu() == 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _by_name(module: nn.Module, args: tuple[object, ...], kwargs: _Arguments) -> _Arguments:
    return dict(zip(inspect.signature(module.forward).parameters, args)) | kwargs


def stacks_that_skip_padding(model: nn.Module) -> list[nn.Module]:
    """On either side: torch's own encoder does so in inference. Other padding is compared too."""
    return [
        stack
        for stack in stacks_of(model)
        if state_of(stack).options.skip_padding or isinstance(stack, nn.TransformerEncoder)
    ]


@contextmanager
def recording_padding(
    model: nn.Module, stacks: list[nn.Module], paddings: Paddings
) -> Iterator[None]:
    def record(stack: nn.Module, args: tuple[object, ...], kwargs: _Arguments) -> None:
        paddings.append(_padding(stack, _by_name(stack, args, kwargs)))

    def record_labels(
        head: nn.Module, args: tuple[object, ...], kwargs: _Arguments, _: object
    ) -> None:
        """A decoder without a mask has its padding after the last label."""
        labels = _by_name(head, args, kwargs).get("labels")
        if isinstance(labels, Tensor) and labels.dim() == 2 and paddings and paddings[-1] is None:
            paddings[-1] = ~up_to_the_last(labels.cpu() != IGNORE)

    with ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack.register_forward_pre_hook(record, with_kwargs=True))
        for head in filter(is_transformers_model, model.modules()):
            if head.config.is_encoder_decoder:
                hooks.enter_context(head.register_forward_hook(record_labels, with_kwargs=True))
        yield


def _masks_matching(x: Tensor, paddings: Paddings) -> list[Tensor]:
    """The masks that `x` may have been padded by. A model may swap its first two axes later."""
    if x.dim() not in (2, 3):
        return []
    given = [one for one in paddings if one is not None]
    either = [one if one.shape == x.shape[:2] else one.T for one in given]
    return [one for one in either if one.shape == x.shape[:2] and one.any()]


def without_padding(x: Tensor, paddings: Paddings) -> Tensor:
    """With zeros wherever it may be padding."""
    for padding in _masks_matching(x, paddings):
        x = x.masked_fill(padding.to(x.device).reshape(*padding.shape, *[1] * (x.dim() - 2)), 0)
    return x


def real_positions(ours: Tensor, paddings: Paddings) -> Tensor | None:
    """Of the first two axes of one of our outputs. None if all of it is to be compared.

    A shape alone can mislead: a source may be as long as its target, and a pooled vector as wide as
    the batch is long. So the values have a say.
    """
    # A stack's own output is zero at its padding.
    zeroed = [one for one in _masks_matching(ours, paddings) if not ours[one].any()]
    if zeroed:
        return ~max(zeroed, key=lambda one: int(one.sum()))
    # Anything else comes from a head on the last stack. A single score for each token is then the
    # same at all the padding.
    for padding in _masks_matching(ours, paddings[-1:]):
        if ours.dim() == 3 or torch.allclose(ours[padding].double(), ours[padding][0].double()):
            return ~padding
    return None


def is_all_the_padding(zero_vectors: int, vectors: int, paddings: Paddings) -> bool:
    """For an output that was reshaped or split up: whether its zero vectors are just the padding.

    Their share has to fit exactly, so a real position that has become zero is still compared.
    """
    counts = [int(one.sum()) for one in paddings if one is not None]
    sizes = [one.numel() for one in paddings if one is not None]
    # An output may hold one batch or all of them, and the states of several layers.
    shares = [*zip(counts, sizes), (sum(counts), sum(sizes))]
    return zero_vectors > 0 and any(
        zero_vectors * size == vectors * count for count, size in shares if size
    )
