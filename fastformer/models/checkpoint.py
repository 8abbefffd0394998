"""Checkpoints as config.json plus safetensors. Nothing here unpickles."""

import importlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from .outline import tied_names

if TYPE_CHECKING:
    from safetensors import safe_open

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_CONFIG_COPY = "fastformer.config"

Source = str | os.PathLike[str]


class Stored(NamedTuple):
    """What a file's header says of a tensor."""

    shape: tuple[int, ...]
    dtype: str  # such as "BF16"
    read: Callable[[], Tensor]


def _optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        hint = f"checkpoints need {error.name}: install it, or fastformer's 'checkpoints' extra"
        raise ModuleNotFoundError(hint, name=error.name) from error


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied tensor under its first name only."""
    state = model.state_dict(keep_vars=True)
    return {names[0]: state[names[0]] for names in tied_names(model)}


def save(folder: Source, config: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
    """Write both files in full before either replaces an older one.

    Two renames are not one step. If a crash between them would pair new weights with another
    model's config, the copy of the config inside the weights lets `read_config` put that right.
    """
    try:
        text = json.dumps(config, indent=2) + "\n"
    except TypeError as error:
        raise ValueError(f"the config cannot be written as JSON: {error}") from error
    save_file = _optional("safetensors.torch").save_file
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staged = Path(temporary)
        (staged / CONFIG).write_text(text, encoding="utf-8")
        try:
            save_file(stored, staged / WEIGHTS, {"format": "pt", _CONFIG_COPY: text})
        except _optional("safetensors").SafetensorError as error:  # such as a full disk
            raise OSError(f"could not write {folder / WEIGHTS}: {error}") from error
        (staged / WEIGHTS).chmod((staged / CONFIG).stat().st_mode)
        for name in (WEIGHTS, CONFIG):
            with open(staged / name, "rb+") as file:
                os.fsync(file.fileno())
        pending = folder / f"{CONFIG}.pending"
        (staged / CONFIG).replace(pending)
        (staged / WEIGHTS).replace(folder / WEIGHTS)
        pending.replace(folder / CONFIG)


def _locate(source: Source, name: str) -> Path | None:
    """A file of a folder, or of a model on the Hugging Face hub."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    if not isinstance(source, str) or source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"{source} is not a folder")
    hub, errors = _optional("huggingface_hub"), _optional("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(source, name))
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source} is neither a folder nor a model on the hub: {error}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _open(path: Path) -> "safe_open":
    """It reads the header alone, and checks that the file is as long as the header says."""
    safetensors = _optional("safetensors")
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error


def read_config(source: Source) -> dict[str, Any]:
    weights = Path(source, WEIGHTS)
    interrupted = Path(source, f"{CONFIG}.pending").exists() and weights.exists()
    if interrupted and (text := (_open(weights).metadata() or {}).get(_CONFIG_COPY)):
        return json.loads(text)
    if (path := _locate(source, CONFIG)) is None:
        raise FileNotFoundError(f"found no {CONFIG} in {source}")
    return _read_json(path)


def _shards(index: Path) -> list[str]:
    files = _read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{index} must have a weight_map from names of weights to names of files")
    return sorted({*files.values()})


def read_header(source: Source) -> dict[str, Stored]:
    """The files stay open, so a save that replaces one meanwhile does not change what is read."""
    paths = {WEIGHTS: _locate(source, WEIGHTS)}
    if paths[WEIGHTS] is None and (index := _locate(source, INDEX)):
        paths = {name: _locate(source, name) for name in _shards(index)}
    stored: dict[str, Stored] = {}
    for name, path in paths.items():
        if path is None:
            raise FileNotFoundError(
                f"found no {name} in {source}. Pickled checkpoints such as pytorch_model.bin are "
                "never loaded, since they can run code: convert them to safetensors."
            )
        file = _open(path)
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            entry = file.get_slice(key)
            shape = tuple(entry.get_shape())
            stored[key] = Stored(shape, entry.get_dtype(), partial(file.get_tensor, key))
    return stored
