"""The native CPU engine, which runs a plan's ops in one call into csrc/cpu, without the GIL.

It is for inference in float32 or int8. A back end uses it in three steps:

    reason = native.load_error() or next(filter(None, map(native.declined, ops)), None)

    matrices = native.pack(ops, {number: native.Linear(weight, bias), ...}, torch.int8)
    program = native.Program(ops, matrices, width)

    residual, hidden = program(x, weights, native.Batch(starts))

`pack` is the costly step, and copies the weights. Programs are cheap, and any number of them can
share matrices, as a plan with a Select does with one without. A `Decoder` is a program for one
decoding step. None of these can be pickled or copied, and all can be called from several threads.
"""

from .assembler import TABLE, declined, pack
from .decoder import Decoder, DecodingState, OutputLayer
from .extension import instruction_set, instruction_sets, load_error, start
from .matrices import Linear, Matrix, pack_one
from .program import Batch, Matmul, Program, linear

__all__ = [
    "TABLE",
    "Batch",
    "Decoder",
    "DecodingState",
    "Linear",
    "Matmul",
    "Matrix",
    "OutputLayer",
    "Program",
    "declined",
    "instruction_set",
    "instruction_sets",
    "linear",
    "load_error",
    "pack",
    "pack_one",
    "start",
]
