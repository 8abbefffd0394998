"""training.safetensors: the weights, the optimizer, and a record of settings and progress.

Version 2 adds checksums and the adjustable settings to the record, and splits BERT's documents by
today's rules. A run keeps the version that it began with, and so keeps its data.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .command_line import UsageError
from .files import write_whole

VERSION = 2


@dataclass
class Record:
    settings: dict[str, Any]  # a run cannot go on with others
    adjustable: dict[str, Any] = field(default_factory=dict)
    progress: dict[str, Any] = field(default_factory=lambda: {"step": 0, "history": []})
    checksums: dict[str, int] = field(default_factory=dict)
    version: int = VERSION

    @property
    def step(self) -> int:
        return self.progress["step"]


def _damaged(path: Path, why: object) -> UsageError:
    return UsageError(
        f"{path} is damaged, or is not a training state ({why}). "
        "Put back a good copy, or start again with another --out"
    )


def _checksum(tensors: dict[str, Tensor]) -> int:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].numpy(), value)
    return value


def read_record(path: Path) -> Record:
    try:
        with safetensors.safe_open(path, "pt") as file:
            saved = json.loads((file.metadata() or {})["run"])
        if saved["version"] > VERSION:
            raise UsageError(f"{path} was written by a newer version of this script")
        return Record(**saved)
    except KeyError as error:
        raise _damaged(path, f"it has no {error}") from None
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None


def write(path: Path, record: Record, tensors: dict[str, Tensor]) -> None:
    record.checksums["tensors"] = _checksum(tensors)
    write_whole(path, safetensors.torch.save(tensors, {"run": json.dumps(asdict(record))}))


def tensors_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    tensors = {f"weights/{name}": p.data for name, p in model.named_parameters()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def restore(path: Path, record: Record, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = safetensors.torch.load_file(path)
    if record.checksums.get("tensors") not in (None, _checksum(tensors)):
        raise _damaged(path, "its tensors do not match their checksum")
    for name, parameter in model.named_parameters():
        saved = tensors.pop(f"weights/{name}", None)
        if saved is None or saved.shape != parameter.shape:
            raise UsageError(f"{name} in {path} does not fit: was tokenizer.json replaced?")
        parameter.data.copy_(saved)
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        _, index, name = key.split("/")
        state.setdefault(int(index), {})[name] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
