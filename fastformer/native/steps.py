"""The records that cross into C++. csrc/cpu/program.h has their twins, and says what each means."""

from enum import IntEnum
from typing import NamedTuple, Protocol

Address = int  # 0 where there is no tensor
ABSENT = -1  # in place of the number of a buffer, a vector or a cache, or of a window

ACTIVATIONS = ("", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu")  # as in csrc/cpu/kernels.h


class Norm(IntEnum):
    NONE = 0
    LAYER = 1
    RMS = 2


class Axis(IntEnum):
    TOKENS = 0
    MEMORY = 1
    SELECTED = 2


class Storage(IntEnum):
    GIVEN = 0
    WHOLE = 1
    BLOCK = 2


class Buffer(NamedTuple):
    width: int
    axis: Axis
    storage: Storage


class Operand(NamedTuple):
    buffer: int
    column: int = 0


NO_OPERAND = Operand(ABSENT)


class PackedMatrix(Protocol):
    def nbytes(self) -> int: ...


class MatrixSource(NamedTuple):
    outputs: int
    inputs: int
    int8: bool
    gated: bool
    weight: Address
    bias: Address


class MatmulStep(NamedTuple):
    packed: PackedMatrix
    activation: int
    x: Operand
    out: Operand


class ActivateStep(NamedTuple):
    activation: int
    x: Operand
    gate: Operand
    out: Operand


class AddNormStep(NamedTuple):
    x: Operand
    total: Operand
    residual: Operand = NO_OPERAND
    scale: int = ABSENT
    norm: Norm = Norm.NONE
    eps: float = 0.0
    weight: int = ABSENT
    bias: int = ABSENT
    normed: Operand = NO_OPERAND
    offset: float = 0.0


class RotateStep(NamedTuple):
    table: int
    heads: int
    head_dim: int
    x: Operand
    query_heads: int = 0
    query_weight: int = ABSENT
    key_weight: int = ABSENT
    eps: float = 0.0
    offset: float = 0.0


class FinishLogitsStep(NamedTuple):
    packed: PackedMatrix
    bias: int
    weight: int
    candidates: int
    x: Operand
    logits: Operand


class AttendStep(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    cross: bool
    position_bias: bool
    cache: int
    q: Operand
    k: Operand
    v: Operand
    out: Operand
    disentangled: bool = False
    position_queries: Operand = NO_OPERAND
    position_keys: Operand = NO_OPERAND


class SelectStep(NamedTuple):
    x: Operand
    out: Operand


RowStep = MatmulStep | ActivateStep | AddNormStep | RotateStep | FinishLogitsStep
Step = RowStep | AttendStep | SelectStep


class RowStage(NamedTuple):
    axis: Axis
    steps: list[RowStep]


Stage = RowStage | AttendStep | SelectStep


class Threads(NamedTuple):
    size: int
    openmp: Address


class Cache(NamedTuple):
    data: Address
    positions: int
    queries: Address = 0


class Call(NamedTuple):
    threads: Threads
    interruptible: bool
    given: list[Address]
    vectors: list[Address]
    tokens: int
    memory_tokens: int = 0
    selected_tokens: int = 0
    selected: Address = 0
    sequences: int = 0
    starts: Address = 0
    padding: Address = 0
    memory_starts: Address = 0
    memory_padding: Address = 0
    causal: bool = False
    distances: Address = 0
    distances_stride: int = 0
    rotary: Address = 0
    rotary_stride: int = 0
    buckets: Address = 0
    buckets_reach: int = 0
    caches: tuple[Cache, ...] = ()
    origins: Address = 0
    origins_stride: int = 0
    step: int = 0
