"""A training run's folder: one job at a time, nobody else's files, and safe to kill at any point.

The state is always written before what it accounts for: one of step 0 before the tokenizer, and
each checkpoint's before its model. So model files without a state are never this run's.
"""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import safetensors
import torch
from torch import nn

from . import state
from .command_line import UsageError, warn
from .files import write_whole
from .place import Place

STATE, TOKENIZER, DATA = "training.safetensors", "tokenizer.json", "data checksum"
# What a run writes, and what a loader would mix up with that.
_MODEL_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "config.json", "adapter_config.json", "loss.png"),
    *("tokenizer*", "vocab.txt", "vocab.json", "special_tokens_map.json", "added_tokens.json"),
)


def checksum(text: object) -> int:
    return zlib.crc32(repr(text).encode())


class Run:
    """Enter it, then `begin`, `restore` and `save`. Only the leading rank writes."""

    def __init__(self, place: Place, folder: Path, settings: dict[str, Any], resume: bool) -> None:
        self.place, self.folder, self.settings, self.resume = place, folder, settings, resume
        self.path = folder / STATE
        # The system drops this lock when its process dies, so a killed job blocks nothing.
        self._lock = filelock.FileLock(folder / ".lock", timeout=0)

    def __enter__(self) -> "Run":
        self.record = self.place.on_leader(self._open)
        self.resumed = self.record.step > 0
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _open(self) -> state.Record:
        if self.folder.exists() and not self.folder.is_dir():
            raise UsageError(f"--out must be a folder, and {self.folder} is a file")
        if not self.path.exists():
            self._read()  # a folder that is refused does not even get a lock file
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"another job is using {self.folder}: wait for it, or choose another --out"
            ) from None
        try:
            return self._read()
        except BaseException:
            self._lock.release()
            raise

    def _read(self) -> state.Record:
        """The record to go on from. A run that reached no checkpoint starts again."""
        found = {path.name for pattern in _MODEL_FILES for path in self.folder.glob(pattern)}
        if self.path.exists():
            record = state.read_record(self.path)
            if record.step > 0:
                self._check_settings(record)
                return record
            found = {name for name in found if name != STATE and not name.startswith("tokenizer")}
        elif self.resume and (self.folder / f"{STATE}.partial").exists():
            found = set()  # killed in its first save, which in version 1 came after the model
        elif self.resume and not found and not Path(self._lock.lock_file).exists():
            raise UsageError(f"there is no run to resume in {self.folder}")
        if found:
            raise UsageError(
                f"{self.folder} already holds {', '.join(sorted(found))}, and no checkpoint that "
                "they belong to: choose another --out, or move them away"
            )
        return state.Record(dict(self.settings))

    def _check_settings(self, record: state.Record) -> None:
        if record.settings.keys() - {DATA} != self.settings.keys():
            raise UsageError(f"{self.folder} holds a run of another script: choose another --out")
        if not self.resume:
            raise UsageError(
                f"{self.folder} already holds a run: pass --resume, or choose another --out"
            )
        for name, now in self.settings.items():
            if (before := record.settings[name]) != now:
                raise UsageError(f"the run began with {name} {before}, and now it is {now}")

    def begin(
        self,
        text: object,
        adjustable: dict[str, Any],
        tokenizer_files: Callable[[], dict[str, str]],
    ) -> None:
        """Write a new run's tokenizer, or compare a resumed run with how it was before."""
        if self.resumed:
            self.place.on_leader(self._compare, text, adjustable)
        else:
            self.place.on_leader(self._start, text, tokenizer_files)
        self.record.adjustable = adjustable

    def _start(self, text: object, tokenizer_files: Callable[[], dict[str, str]]) -> None:
        self.record.settings[DATA] = checksum(text)
        state.write(self.path, self.record, {})
        (self.folder / "tokenizer_config.json").unlink(missing_ok=True)  # of an abandoned start
        for name, content in tokenizer_files().items():
            write_whole(self.folder / name, content.encode())
        self.record.checksums[TOKENIZER] = self._tokenizer_checksum()

    def _tokenizer_checksum(self) -> int:
        return zlib.crc32((self.folder / TOKENIZER).read_bytes())

    def _compare(self, text: object, adjustable: dict[str, Any]) -> None:
        if self.record.settings[DATA] != checksum(text):
            raise UsageError(
                "the run began with other training text, or split it differently: "
                "resume with the same files and options, or choose another --out"
            )
        if self.record.checksums.get(TOKENIZER) not in (None, self._tokenizer_checksum()):
            raise UsageError(f"{self.folder / TOKENIZER} is not the one that the run began with")
        if not self.record.adjustable:
            warn(f"this run has no record of {', '.join(adjustable)}: they are taken as given now")
        for name, before in self.record.adjustable.items():
            if (now := adjustable.get(name, before)) != before:
                warn(f"the run had {name} {before}, and goes on with {now}")

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if self.resumed:
            state.restore(self.path, self.record, model, optimizer)

    def save(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        state.write(self.path, self.record, state.tensors_of(model, optimizer))

    def export(self, model: Any) -> None:
        for abandoned in self.folder.glob(".saving-*"):  # a killed save_pretrained leaves one
            shutil.rmtree(abandoned, ignore_errors=True)
        try:
            model.save_pretrained(self.folder)
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"could not write the model to {self.folder}: {error}") from None
