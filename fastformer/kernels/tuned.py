"""The table that `python -m fastformer tune` saved for a GPU: finding, reading and writing it.

A table maps the name of a choice to a few integers. Whatever it does not name keeps its default.
"""

import hashlib
import json
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch

# Raise this when a change to a kernel could make a saved choice wrong, or changes what one means.
REVISION = 1
SHIPPED = Path(__file__).with_name("tables")
TRAINING = ", training"  # ends the name of a hand-off that only the user's own table may make

Choice = tuple[int, ...]
Choices = Mapping[str, Choice]


class Identity(TypedDict):
    """All that a table's measurements depend on, as its file holds it."""

    gpu: str
    kernels: int  # REVISION
    torch: str
    triton: str | None


class Table(NamedTuple):
    choices: Choices
    path: Path | None = None


_tables: dict[int, Table] = {}  # by the GPU's index
_loading = threading.Lock()


def cache_folder() -> Path:
    if folder := os.environ.get("FASTFORMER_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastformer")


def _without_patch(version: str) -> str:
    """Makes "2.11+cu130" of "2.11.1+cu130". A nightly or a pre-release keeps its whole name."""
    return re.sub(r"^(\d+\.\d+)\.\d+(?=\+|$)", r"\1", version)


def _across_patches(made_for: Identity) -> Identity:
    """Triton's patch number goes too, since a patch release of torch often brings one of Triton."""
    triton = made_for["triton"]
    return {
        **made_for,
        "torch": _without_patch(made_for["torch"]),
        "triton": triton and _without_patch(triton),
    }


def identity(index: int) -> Identity:
    gpu = torch.cuda.get_device_properties(index)
    installed = Identity(
        gpu=f"{gpu.name}, {gpu.multi_processor_count} SMs",
        kernels=REVISION,
        torch=str(torch.__version__),
        triton=next((d.version for d in metadata.distributions(name="triton")), None),
    )
    return _across_patches(installed)


def _digest(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _prefix(made_for: Identity) -> str:
    return re.sub(r"[^a-z0-9]+", "-", made_for["gpu"].lower())


def file_name(made_for: Identity) -> str:
    """Environments with other versions share the folder, and each keeps its own table."""
    return f"{_prefix(made_for)}.{_digest(made_for)}.json"


def save(folder: Path, index: int, choices: Choices) -> Path:
    made_for = identity(index)
    content = {"made_for": made_for, "choices": dict(choices)}
    path = folder / file_name(made_for)
    # Through a rename, so that a process that starts meanwhile never reads half of it.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(json.dumps(content | {"checksum": _digest(content)}, indent=1) + "\n")
        draft.replace(path)
    _tables.clear()
    return path


def _tables_for_the_gpu(folder: Path, made_for: Identity) -> list[Path]:
    return sorted(folder.glob(f"{_prefix(made_for)}.*.json")) if os.path.isdir(folder) else []


def _read_file(path: Path, made_for: Identity) -> Table:
    content = json.loads(path.read_bytes())
    # A tile that was never checked against the reference must not run.
    if not isinstance(content, dict) or content.pop("checksum", None) != _digest(content):
        raise ValueError("its checksum does not match")
    if _across_patches(content["made_for"]) != made_for:
        raise ValueError(f"it was made for {content['made_for']}")
    return Table({name: tuple(choice) for name, choice in content["choices"].items()}, path)


def read(folder: Path, made_for: Identity) -> Table:
    """Raises OSError or ValueError unless the folder has a sound table under this one's name."""
    return _read_file(folder / file_name(made_for), made_for)


def look_in(folder: Path, made_for: Identity) -> tuple[Table, str | None]:
    """Also returns why a table is ignored, if one is."""
    if os.path.exists(path := folder / file_name(made_for)):
        try:
            return read(folder, made_for), None
        except (OSError, ValueError) as error:
            return Table({}), f"{path}, which is damaged: {error}"
    # Earlier releases of fastformer saved the patch numbers too, so their files have other names.
    for path in _tables_for_the_gpu(folder, made_for):
        with suppress(OSError, ValueError):
            return _read_file(path, made_for), None
    return Table({}), None


def _find(made_for: Identity) -> tuple[Table, str | None]:
    """The user's choices, on top of any that are shipped."""
    folder = cache_folder()
    (own, complaint), (shipped, other) = look_in(folder, made_for), look_in(SHIPPED, made_for)
    if not (own.path or complaint):
        for stale in _tables_for_the_gpu(folder, made_for):
            complaint = f"{stale}, which was tuned for other versions"
    choices = {name: c for name, c in shipped.choices.items() if not name.endswith(TRAINING)}
    return Table(choices | dict(own.choices), own.path or shipped.path), complaint or other


def table(index: int) -> Table:
    """Read once per process, and once for all GPUs of a kind."""
    if index not in _tables:
        with _loading:
            if index not in _tables:
                made_for = identity(index)
                found, complaint = _find(made_for)
                alike = [i for i in range(torch.cuda.device_count()) if identity(i) == made_for]
                _tables.update(dict.fromkeys(alike, found))
                if complaint:
                    advice = "Run `python -m fastformer tune`, or delete it"
                    warnings.warn(f"fastformer ignores {complaint}. {advice}.", stacklevel=1)
    return _tables[index]


def choice(index: int, name: str) -> Choice | None:
    return table(index).choices.get(name)


def paths_in_use() -> list[Path]:
    return [*dict.fromkeys(found.path for found in _tables.values() if found.path)]


@contextmanager
def trying(index: int, choices: Choices) -> Iterator[None]:
    """These choices and no others, for the whole process."""
    previous, _tables[index] = _tables.get(index), Table(choices)
    try:
        yield
    finally:
        if previous is None:
            _tables.pop(index, None)
        else:
            _tables[index] = previous
