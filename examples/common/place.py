"""Where a process runs: its device, and its rank among the others."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import fastformer as ff

from .command_line import EXPECTED_ERRORS, UsageError

Result = TypeVar("Result")


class Place:
    """Under `torchrun` it joins the process group."""

    def __init__(self) -> None:
        self.rank, self.ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            index, gpus = int(os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
            if index >= gpus:
                raise UsageError(f"--nproc-per-node exceeds the number of GPUs, which is {gpus}")
            self.device = torch.device("cuda", index)
            torch.cuda.set_device(self.device)
        if self.ranks > 1:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def precision(self, asked: str) -> str:
        if asked != "auto":
            return asked
        if self.device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(False) else "fp32"
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"

    def autocast(self, precision: str) -> torch.autocast:
        enabled = self.precision(precision) == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    def wrap(self, module: nn.Module, graphs: bool) -> nn.Module:
        """What a training step calls. Graphs go inside DDP, which must see every `forward`."""
        if graphs and self.device.type == "cuda":
            module = ff.graphed(module)
        return nn.parallel.DistributedDataParallel(module) if self.ranks > 1 else module

    def on_leader(self, work: Callable[..., Result], *args: Any) -> Result:
        """One rank does the work. All wait for its result, or stop with its error."""
        if self.ranks == 1:
            return work(*args)
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work(*args)
            except EXPECTED_ERRORS as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise UsageError(outcome[1])
        return outcome[0]

    def say(self, text: str) -> None:
        if self.leads:
            print(text, file=sys.stderr, flush=True)
