"""Running a job that found no graph, so that it drops what its graph would have."""

import torch.nn.functional as F
from torch import Tensor

from .buffers import Buffers
from .inputs import StaticInputs, capacities_for
from .job import Job, Operand
from .obstacles import drops_in_torch


def run_eagerly(job: Job) -> list[Tensor]:
    """Gradient caching and checkpoints run a batch twice, and maybe only one run finds a graph.

    Torch's dropout goes by a tensor's shape. Where it is used, the batch gets a graph's filler.
    """
    if not drops_in_torch(job):
        return job.run()
    static = StaticInputs(job, capacities_for(job), Buffers(job.like.device))
    static.load(job)
    operands = [
        Operand(F.pad(given.x, (0, 0, 0, len(x) - len(given.x))), layout)
        for given, (x, layout) in zip(job.operands, static.operands)
    ]
    return job.without_filler(job.on(operands, job.seeds, {}).run())
