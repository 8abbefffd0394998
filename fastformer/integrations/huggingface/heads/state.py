"""All that fastformer keeps on a task head, under one attribute."""

from torch import nn

from ....compat import DynamicModule as Module
from ....engine.guard import Guard
from ....engine.state import warn_once
from ....graphs.fingerprint import Modules
from ....ops import routing
from ..calls import option
from ..family import Arguments

HEAD_ATTRIBUTE = "_fastformer_head"
_NO_LABELS = (
    "it was given no labels. Trainer withholds them if it has a compute_loss_func or a "
    "label_smoothing_factor. In place of the latter, pass label_smoothing to fastformer.accelerate"
)


class HeadState:
    """Pickles name this class, so it has to keep its name and its module."""

    def __init__(
        self,
        fused_loss: bool = False,
        ignores_padding: bool = False,
        label_smoothing: float = 0.0,
        predicts_tokens: bool = False,
    ) -> None:
        self.fused_loss, self.ignores_padding = fused_loss, ignores_padding
        self.label_smoothing, self.predicts_tokens = label_smoothing, predicts_tokens
        # The head's own modules, if a graph can hold them, for as long as the guard holds.
        self.classifier: tuple[Guard, Modules | None] | None = None
        self.warned: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        settings = (
            self.fused_loss,
            self.ignores_padding,
            self.label_smoothing,
            self.predicts_tokens,
        )
        return HeadState, settings


def head_state(head: nn.Module) -> HeadState:
    """A head that was built by calling one of our classes has none until now."""
    if HEAD_ATTRIBUTE not in head.__dict__:
        head.__dict__[HEAD_ATTRIBUTE] = HeadState()
    return head.__dict__[HEAD_ATTRIBUTE]


def unpickle(head: nn.Module, state: dict[str, object]) -> None:
    """As `__setstate__`. Earlier releases kept loose attributes."""
    nn.Module.__setstate__(head, state)
    own, kept = vars(head), head_state(head)
    kept.fused_loss = own.pop("_fused_loss", kept.fused_loss)
    kept.ignores_padding = own.pop("_ignores_padding", kept.ignores_padding)
    own.pop("_searches", None)


def fuses_loss(head: nn.Module, arguments: Arguments) -> bool:
    """Whether this call is one that `fused_loss` was asked for."""
    state = head_state(head)
    if not (state.fused_loss and (head.training or state.predicts_tokens)):
        return False
    if arguments.get("labels") is None and head.training:
        warn_of_logits(head, _NO_LABELS)
    return arguments.get("labels") is not None


def warn_of_logits(head: nn.Module, reason: str) -> None:
    routing.note("loss", "transformers", reason, head)
    warn_once(head_state(head).warned, "fused_loss", reason)


def as_asked(output: Module, head: Module, arguments: Arguments) -> object:
    """A head's output, or its tuple if the call or the config says so."""
    given = {} if arguments.get("return_dict") is None else arguments
    return output if option(head, given, "return_dict", True) else output.to_tuple()
