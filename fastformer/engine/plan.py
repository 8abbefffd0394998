"""A stack as a flat, hashable list of a few ops, which is all that a back end sees of it.

Ops pass tensors through a handful of numbered values, as instructions do through registers. They
name weights and foreign code by slot, so a plan holds neither a tensor nor a module. One of BERT's
layers reads:

    Project   HIDDEN -> BRANCH, KEYS, VALUES       Q, K and V
    Attend    BRANCH, KEYS, VALUES -> BRANCH
    Project   BRANCH -> BRANCH
    AddNorm   BRANCH, RESIDUAL -> HIDDEN, RESIDUAL
    Project   HIDDEN -> BRANCH                     the feed-forward's way up
    Activate  BRANCH -> BRANCH
    Project   BRANCH -> BRANCH
    AddNorm   BRANCH, RESIDUAL -> HIDDEN, RESIDUAL

A field with a default is an option. A back end lists the options that it implements, and declines
an op that sets any other, so no back end can ignore a new one. Each op's `name` is the path from
the stack to the module that it stands for, which `explain` shows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Slot = int  # an index into the weights, or into the callables, that a plan is run with
Value = int

RESIDUAL = 0  # the stack's input, the sum that runs through it, and its output
HIDDEN = 1  # a norm's output, where the next branch does not read RESIDUAL itself
MEMORY = 2  # what cross-attention takes its keys and values from
BRANCH = 3  # a branch on its way. Ahead of an attention, it holds the queries.
KEYS = 4
VALUES = 5
GATE = 6
INPUT = 7  # what the last Project read, for its adapters
# In disentangled attention, the memory is a table of position embeddings.
DROPPED_MEMORY = 8
POSITIONS = 9  # their first projection, or both side by side: the queries, and then the keys
POSITION_KEYS = 10
VALUE_COUNT = 11
ON_MEMORY = (MEMORY, DROPPED_MEMORY)  # the inputs of Projects whose rows are not the tokens


class Dropout(NamedTuple):
    rate: float  # above 0
    site: int  # which of the call's seeds draws the mask
    selected: bool  # whether it follows a Select, and so sees the request's rows alone
    of_memory: bool = False  # whether its rows are the memory's tokens


class LinearSlots(NamedTuple):
    weight: Slot
    bias: Slot | None


class AdapterSlots(NamedTuple):
    linear: int  # which of its Project's Linears it updates
    down: Slot
    up: Slot


class NormSlots(NamedTuple):
    weight: Slot | None
    bias: Slot | None
    eps: float


class HeadNorms(NamedTuple):
    """An RMSNorm over each head. All heads of Q share one weight, and those of K another."""

    queries: Slot
    keys: Slot
    eps: float
    offset: bool  # as in `AddNorm`


class Terms(NamedTuple):
    """Which tables disentangled attention finds in POSITIONS."""

    queries: bool  # the position-to-content term
    keys: bool  # the content-to-position term


class Project(NamedTuple):
    """Linears that share an input. Each gives one of `outs`.

    A back end may run them as one matmul. It then leaves the results side by side in the first of
    `outs`, and the others empty. A Linear that stacks Q, K and V gives its result in that form too.
    """

    name: str
    number: int  # counts a stack's Projects, and finds a matrix that was prepared for this one
    x: Value
    linears: tuple[LinearSlots, ...]
    outs: tuple[Value, ...]
    bias_may_wait: bool  # the next op is an Activate or an AddNorm, which can add the bias for free
    rows: tuple[int, int] | None = None  # the only rows of a lone Linear's weight that are used
    cast: torch.dtype | None = None  # of the input, as T5 does for a weight that stays float32
    has_adapters: bool = False  # LowRank ops follow, so the input is left in INPUT
    # Adapters whose updates are added to the weights instead, each with its scale.
    merged: tuple[tuple[AdapterSlots, float], ...] = ()

    @property
    def merged_slots(self) -> list[Slot]:
        return [slot for adapter, _ in self.merged for slot in (adapter.down, adapter.up)]

    @property
    def slots(self) -> list[Slot]:
        own = [slot for linear in self.linears for slot in linear if slot is not None]
        return own + self.merged_slots


class LowRank(NamedTuple):
    """LoRA. It adds `scale * up(down(dropout(INPUT)))` to results of the Project before it.

    Its adapters share the dropout's mask, and so one matmul down.
    """

    name: str
    number: int  # counts a stack's LowRanks
    x: Value  # these two are the Project's
    outs: tuple[Value, ...]
    adapters: tuple[AdapterSlots, ...]
    scale: float
    dropout: Dropout | None = None

    @property
    def slots(self) -> list[Slot]:
        return [slot for adapter in self.adapters for slot in (adapter.down, adapter.up)]


class Rotate(NamedTuple):
    """Rotary positions for Q and K, which lie side by side with V in BRANCH."""

    name: str
    table: int  # which of the layout's rotary tables
    heads: int
    kv_heads: int
    head_dim: int
    norms: HeadNorms | None = None  # which come first


class Drop(NamedTuple):
    """`DROPPED_MEMORY = dropout(MEMORY)`."""

    name: str
    dropout: Dropout


class Attend(NamedTuple):
    """Attention from BRANCH, KEYS and VALUES into BRANCH, under the masks of the call."""

    name: str
    number: int  # counts a stack's Attends, and finds this one's cached keys and values
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    cross: bool = False  # whether the keys are those of the memory's tokens
    dropout: Dropout | None = None
    window: int | None = None  # how far from its query a key may lie
    position_bias: bool = False  # whether the stack's bias by distance is added to the scores
    disentangled: Terms | None = None  # DeBERTa's attention, as `reference/disentangled.py` has it


class Activate(NamedTuple):
    """`BRANCH = dropout(function(BRANCH))`."""

    name: str
    function: str  # one of `reference.activation.FUNCTIONS`, or "" beside `custom`
    gated: bool = False  # GATE, or else the second half of BRANCH, multiplies the function's result
    dropout: Dropout | None = None
    custom: Slot | None = None  # a function of the user's
    recomputable: bool = False  # a Project comes next, whose backward may make its input again


class AddNorm(NamedTuple):
    """`total = clamp(RESIDUAL + dropout(x * scale))`, and then its norm.

    Without `adds`, RESIDUAL is left out of the sum. The results are:

        with no norm      out = total
        with `pre_norm`   out = total, and HIDDEN = norm(total)
        otherwise         out = norm(total), and with `for_matmul` so is HIDDEN
    """

    name: str
    x: Value
    out: Value
    adds: bool
    norm: NormSlots | None
    pre_norm: bool
    for_matmul: bool  # only Projects read HIDDEN, so it may come in autocast's dtype
    rms: bool = False  # T5's norm: no mean, and a result in the weight's dtype
    dropout: Dropout | None = None
    scale: Slot | None = None  # a factor for each column
    clamp: Callable[[Tensor], Tensor] | None = None  # keeps a float16 total finite
    offset: bool = False  # Gemma's RMSNorm, which multiplies by one plus its weight


class Select(NamedTuple):
    """Keep only the request's rows of these values. No later op of the plan mixes rows."""

    name: str
    values: tuple[Value, ...]


class Call(NamedTuple):
    """`out = callable(x)`, for foreign code: a module that is custom or has hooks."""

    name: str
    x: Value
    out: Value
    callable: Slot
    role: str  # what it stands in for, such as "linear" or "layer"
    reason: str  # why it is called, as `explain` gives it
    takes_context: bool = False  # a whole branch or layer is also given the call's `Context`
    cast: torch.dtype | None = None  # as in `Project`


Op = Project | LowRank | Rotate | Drop | Attend | Activate | AddNorm | Select | Call


class Block(NamedTuple):
    """The ops that one back end runs together. Only RESIDUAL, HIDDEN and MEMORY outlive them."""

    ops: tuple[Op, ...]
    slots: range  # of its weights, which no other block names
    is_layer: bool = True  # or else it is what follows the last layer
    checkpoint: Slot | None = None  # the function that runs it under activation checkpointing
    is_state: bool = False  # whether RESIDUAL is then one of the hidden states that were asked for

    @property
    def base_slots(self) -> list[Slot]:
        """All but those of adapters, which may have a dtype of their own."""
        adapters = {slot for op in self.ops if isinstance(op, LowRank) for slot in op.slots}
        adapters |= {slot for op in self.ops if isinstance(op, Project) for slot in op.merged_slots}
        return [slot for slot in self.slots if slot not in adapters]


class Plan(NamedTuple):
    blocks: tuple[Block, ...]
    seeds: int  # how many dropout sites there are
    position_bias: tuple[Slot, Slot] | None = None  # the table, and the bucket of each distance

    @property
    def ops(self) -> list[Op]:
        return [op for block in self.blocks for op in block.ops]


def slots_of(op: Op) -> list[Slot]:
    """Those of the weights that it reads."""
    if isinstance(op, Project | LowRank):
        return op.slots
    if isinstance(op, Rotate) and op.norms is not None:
        return [op.norms.queries, op.norms.keys]
    own = (op.scale, *(op.norm or ())[:2]) if isinstance(op, AddNorm) else ()
    return [slot for slot in own if slot is not None]


def reads_memory(op: Op) -> bool:
    """Such an op gives the same at every step of a search, so a cache holds its result."""
    return isinstance(op, (Project, LowRank, Call)) and op.x in ON_MEMORY
