"""What an encoder's task head tells its base model, and what it may get back."""

from typing import Any, NamedTuple

from torch import Tensor

# A head hands its keyword arguments on to its base model, which takes this one out.
READS = "fastformer_head_reads"
IGNORE = -100


class HeadReads(NamedTuple):
    first_only: bool = False  # position 0 is all that anyone sees of the last layer
    read: Tensor | None = None  # the positions that are read, even where they are padding
    masks_padding: bool = False  # whether no one sees any other padding
    labels: Tensor | None = None  # (batch, length), if the head can do with `Scored` alone

    def unseen(self) -> bool:
        """Whether padding may be skipped without being asked."""
        return self.first_only or self.masks_padding or self.labels is not None


class Scored(NamedTuple):
    """In place of a base model's output: the rows that have labels, and no others."""

    hidden: Tensor
    labels: Tensor  # on the CPU. A few may be IGNORE.
    pooled: Tensor | None


def as_asked(output: Any, head: Any, arguments: dict[str, Any]) -> Any:
    """A head's output, or its tuple if the call or the config says so."""
    wanted = arguments.get("return_dict")
    return output if (head.config.return_dict if wanted is None else wanted) else output.to_tuple()
