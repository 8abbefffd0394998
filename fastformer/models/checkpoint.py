"""Checkpoints as config.json plus safetensors. Nothing here unpickles."""

import importlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_CONFIG_COPY = "fastformer.config"

Source = str | os.PathLike[str]


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        hint = f"checkpoints need {error.name}: install it, or fastformer's 'checkpoints' extra"
        raise ModuleNotFoundError(hint, name=error.name) from error


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied tensor under its first name only."""
    seen: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        seen.setdefault(id(tensor), (name, tensor))
    return dict(seen.values())


def save(folder: Source, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write both files in full before either replaces an older one.

    Two renames are not one step. If a crash between them would pair new weights with another
    model's config, the copy of the config inside the weights lets `read_config` put that right.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(config, indent=2) + "\n"
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staged = Path(temporary)
        (staged / CONFIG).write_text(text, encoding="utf-8")
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {"format": "pt", _CONFIG_COPY: text}
        _optional("safetensors.torch").save_file(stored, staged / WEIGHTS, metadata)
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
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def read_config(source: Source) -> dict[str, Any]:
    weights = Path(source, WEIGHTS)
    if Path(source, f"{CONFIG}.pending").exists() and weights.exists():
        with _optional("safetensors").safe_open(weights, "pt") as file:
            if text := (file.metadata() or {}).get(_CONFIG_COPY):
                return json.loads(text)
    if (path := _locate(source, CONFIG)) is None:
        raise FileNotFoundError(f"found no {CONFIG} in {source}")
    return _read_json(path)


def read_tensors(source: Source) -> dict[str, Tensor]:
    paths = {WEIGHTS: _locate(source, WEIGHTS)}
    if paths[WEIGHTS] is None and (index := _locate(source, INDEX)):
        paths = {
            name: _locate(source, name) for name in {*_read_json(index)["weight_map"].values()}
        }
    tensors: dict[str, Tensor] = {}
    for name, path in paths.items():
        if path is None:
            raise FileNotFoundError(
                f"found no {name} in {source}. Pickled checkpoints such as pytorch_model.bin are "
                "never loaded, since they can run code: convert them to safetensors."
            )
        try:
            tensors |= _optional("safetensors.torch").load_file(path)
        except _optional("safetensors").SafetensorError as error:
            raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error
    return tensors


def load_into(model: nn.Module, tensors: Mapping[str, Tensor], source: Source) -> None:
    """Fill every tensor of `model`. A tied one may be stored under any of its names."""
    state = model.state_dict(keep_vars=True)
    if unknown := sorted(tensors.keys() - state.keys()):
        raise ValueError(f"{source} has weights that the model has no place for: {unknown[:8]}")
    filled = {id(state[name]) for name in tensors}
    if missing := [name for name, tensor in state.items() if id(tensor) not in filled]:
        raise ValueError(f"{source} lacks {len(missing)} of the model's weights: {missing[:8]}")
    with torch.no_grad():
        for name, tensor in tensors.items():
            if tensor.shape != state[name].shape:
                shapes = (
                    f"{tuple(tensor.shape)}, but the config asks for {tuple(state[name].shape)}"
                )
                raise ValueError(f"{name} in {source} has shape {shapes}")
            state[name].copy_(tensor)
