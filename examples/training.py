"""What both examples need: text files, devices, ranks, and a run that survives interruption."""

import json
import os
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn


class UsageError(Exception):
    """Something the user can put right. It is shown without a traceback."""


def split_lines(data: bytes, name: object) -> list[str]:
    """Only a line feed ends a line, so that parallel files stay aligned as `wc -l` counts them."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{name} holds NUL characters, as UTF-16 does. Save the file as UTF-8.")
    if "\r" in text.strip() and "\n" not in text:
        raise UsageError(f"{name} ends its lines with a bare CR. Save it with LF or CRLF.")
    return [" ".join(line.split()) for line in text.removesuffix("\n").split("\n")] if text else []


def read_lines(path: Path) -> list[str]:
    return split_lines(path.read_bytes(), path)


def padded(rows: list[list[int]], value: int = 0) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + [value] * (longest - len(row)) for row in rows])


class Place:
    """This process's device and rank. Under `torchrun` it joins the process group."""

    def __init__(self) -> None:
        self.rank, self.ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")))
            torch.cuda.set_device(self.device)
        if self.ranks > 1:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def autocast(self, precision: str) -> torch.autocast:
        if precision == "auto":
            gpu = self.device.type == "cuda"
            fast = (
                torch.cuda.is_bf16_supported(False)
                if gpu
                else torch.cpu._is_avx512_bf16_supported()
            )
            precision = "bf16" if fast else "fp32"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bf16")

    def wrap(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model) if self.ranks > 1 else model

    def wait(self) -> None:
        if self.ranks > 1:
            dist.barrier()

    def say(self, text: str) -> None:
        if self.leads:
            print(text, file=sys.stderr, flush=True)


def write_whole(path: Path, data: bytes) -> None:
    """The file is either the old one or the new one, whenever the process dies."""
    partial = path.with_name(f"{path.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Run:
    """The state of a training run, in one file: weights, optimizer, settings and progress."""

    VERSION = 1

    def __init__(self, folder: Path, settings: dict, resume: bool) -> None:
        self.path, self.settings = folder / "training.safetensors", settings
        self.progress: dict = {"step": 0, "history": []}
        self.resumed = self.path.exists()
        if not self.resumed:
            if resume and not (folder / "tokenizer.json").exists():
                raise UsageError(f"there is no run to resume in {folder}")
            if (folder / "model.safetensors").exists():
                raise UsageError(f"{folder} already holds a model: choose another --out")
            return
        if not resume:
            raise UsageError(
                f"{folder} already holds a run: pass --resume, or choose another --out"
            )
        with safetensors.safe_open(self.path, "pt") as file:
            saved = json.loads(file.metadata()["run"])
        if saved["version"] > self.VERSION:
            raise UsageError(f"{self.path} was written by a newer version of this script")
        for name, before in saved["settings"].items():
            if settings[name] != before:
                raise UsageError(
                    f"the run began with {name} {before}, and now it is {settings[name]}"
                )
        self.progress = saved["progress"]

    def restore(self, modules: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not self.resumed:
            return
        tensors = safetensors.torch.load_file(self.path)
        for name, parameter in modules.named_parameters():
            parameter.data.copy_(tensors.pop(f"weights/{name}"))
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            _, index, name = key.split("/")
            state.setdefault(int(index), {})[name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def save(self, modules: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = {f"weights/{name}": p.data for name, p in modules.named_parameters()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
        run = {"version": self.VERSION, "settings": self.settings, "progress": self.progress}
        write_whole(self.path, safetensors.torch.save(tensors, {"run": json.dumps(run)}))


def set_learning_rate(
    optimizer: torch.optim.Optimizer, peak: float, step: int, warmup: int, total: int
) -> None:
    """Linear warm-up, then linear decay to zero."""
    warmup = min(warmup, total // 2)
    rate = peak * min((step + 1) / max(warmup, 1), (total - step) / (total - warmup))
    for group in optimizer.param_groups:
        group["lr"] = rate


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(function) -> None:
    try:
        function()
    except (UsageError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted: the last checkpoint is intact, and --resume continues from it")
    finally:
        if dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
