"""Saving and loading the models of `make_model`.

A checkpoint is `make_model`'s arguments and the weights. Only for a model that needs them, it also
holds the `settings` of single modules, and tables of positions that were changed.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from . import checkpoint, filling, limits
from .outline import are_tied, check_comes_back, outline, refusal
from .parts import sinusoids

FORMAT = "fastformer.EncoderDecoder"
FORMAT_VERSION = 1
_CONSTANT = "constant."  # before the name of a table that is not in the state dict
_SWITCHES = ("norm_first", "tie_weights", "share_embeddings")
_EMBEDDINGS = ("src_embed", "tgt_embed")
_SETTINGS: dict[type[nn.Module], str] = {
    nn.Dropout: "p",
    nn.MultiheadAttention: "dropout",
    nn.LayerNorm: "eps",
    nn.Embedding: "padding_idx",
}

Model = TypeVar("Model", bound=nn.Module)


class _Setting(NamedTuple):
    module: nn.Module
    attribute: str


def _tensor(model: nn.Module, name: str) -> Tensor:
    """Unlike `get_parameter`, it also finds a buffer, or a pruned or parametrised weight."""
    owner, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(owner), attribute)


def _arguments(model: Any) -> dict[str, Any]:
    """Read from the modules, which may have been resized, tied or untied since they were built."""
    try:
        source, target = model.src_embed[0].lut.weight, model.tgt_embed[0].lut.weight
        layer = model.encoder.layers[0]
        return {
            "src_vocab": len(source),
            "tgt_vocab": len(target),
            "layers": len(model.encoder.layers),
            "d_model": target.shape[1],
            "d_ff": len(layer.linear1.weight),
            "heads": int(layer.self_attn.num_heads),
            "dropout": float(layer.self_attn.dropout),
            "norm_first": bool(layer.norm_first),
            "pad_id": int(model.pad_id),
            "tie_weights": are_tied(model.generator.proj.weight, target),
            "share_embeddings": are_tied(source, target),
        }
    except (AttributeError, IndexError, TypeError) as error:
        raise refusal(f"a part of make_model's was replaced ({error})") from error


def _settings(model: nn.Module) -> dict[str, _Setting]:
    """Each setting that a checkpoint can hold, by its full name."""
    return {
        f"{path}.{attribute}": _Setting(module, attribute)
        for path, module in model.named_modules(remove_duplicate=False)
        for kind, attribute in _SETTINGS.items()
        if isinstance(module, kind)
    }


def _changed_settings(model: nn.Module, expected: nn.Module) -> dict[str, object]:
    modules, changed = dict(model.named_modules(remove_duplicate=False)), {}
    for name, (plain, attribute) in _settings(expected).items():
        module, default = modules.get(name.rpartition(".")[0]), getattr(plain, attribute)
        switched_off = type(module) is nn.Identity and attribute == "p"
        if (value := 0.0 if switched_off else getattr(module, attribute, default)) != default:
            changed[name] = value
    return changed


def _apply_settings(model: nn.Module, settings: object) -> None:
    known = _settings(model)
    if not isinstance(settings, dict) or settings.keys() - known.keys():
        raise ValueError(f"settings must name settings of the model's modules, got {settings!r}")
    for name, value in settings.items():
        module, attribute = known[name]
        if attribute == "eps":
            limits.check_number(name, value)
        elif attribute != "padding_idx":
            limits.check_number(name, value, 1)
        elif type(value) is not int or not 0 <= value < len(_tensor(module, "weight")):
            raise ValueError(f"{name} must be in the vocabulary, got {value!r}")
        setattr(module, attribute, value)


def _changed_positions(model: nn.Module, expected: nn.Module) -> dict[str, Tensor]:
    """The tables that loading would not compute again, bit for bit."""
    changed = {}
    _, length, d_model = _tensor(expected, "src_embed.1.pe").shape
    plain = sinusoids(length, d_model, "cpu")
    for side in _EMBEDDINGS:
        embed = getattr(model, side)
        parts = [*embed.children()]
        table = getattr(parts[1], "pe", None) if len(parts) > 1 else None
        if not isinstance(table, Tensor):
            continue  # the comparison with the outline names what stands there instead
        if table.is_meta:
            raise refusal(f"{side}.1.pe holds no values")
        dtype = embed[0].lut.weight.dtype
        if table.dtype != dtype or not table.cpu().equal(plain.to(dtype)):
            changed[f"{side}.1.pe"] = table
    return changed


def _make_room(model: nn.Module, tables: Mapping[str, checkpoint.Stored]) -> None:
    """Put the tables of positions that `tables` names into the state dict, at their lengths."""
    for side in _EMBEDDINGS:
        encoding, table = getattr(model, side)[1], tables.get(f"{side}.1.pe")
        if table is not None:
            length = table.shape[1] if len(table.shape) == 3 else 0
            encoding.register_buffer("pe", encoding.pe.new_empty(1, length, encoding.pe.shape[2]))


def save(model: nn.Module, folder: checkpoint.Source, build: Callable[..., nn.Module]) -> None:
    arguments = _arguments(model)
    try:
        expected = outline(lambda: build(**arguments))
        settings = _changed_settings(model, expected)
        _apply_settings(expected, settings)
    except ValueError as error:
        raise refusal(str(error)) from error
    positions = _changed_positions(model, expected)
    for name, table in positions.items():
        encoding = expected.get_submodule(name.removesuffix(".pe"))
        if table.dim() != 3 or table.shape[::2] != (1, arguments["d_model"]):
            raise refusal(f"{name} has shape {tuple(table.shape)}, not (1, positions, d_model)")
        encoding.pe = torch.empty(table.shape, device="meta")
    check_comes_back(model, expected)
    state, tensors = model.state_dict(), checkpoint.distinct_tensors(model)
    # Each side gets a table of its own, also where the two share one.
    tensors |= {name: table.clone() for name, table in state.items() if name.endswith(".pe")}
    for name in positions.keys() - state.keys():
        tensors[_CONSTANT + name] = positions[name].clone()
    config = {"format": FORMAT, "format_version": FORMAT_VERSION, **arguments}
    checkpoint.save(folder, config | ({"settings": settings} if settings else {}), tensors)


def _read_config(
    folder: checkpoint.Source, build: Callable[..., nn.Module]
) -> tuple[dict[str, Any], object]:
    config = checkpoint.read_config(folder)
    kind, version = config.pop("format", None), config.pop("format_version", None)
    if kind != FORMAT:
        raise ValueError(f"{folder} holds no {FORMAT}: its config's format is {kind!r}")
    if version != FORMAT_VERSION:
        advice = "upgrade fastformer to read it" if type(version) is int else "expected an integer"
        raise ValueError(f"{folder} has format version {version!r}: {advice}")
    settings, names = config.pop("settings", {}), inspect.signature(build).parameters.keys()
    if unknown := sorted(config.keys() - names):
        raise ValueError(f"the config in {folder} has unknown keys: {unknown}")
    if missing := sorted(names - config.keys()):  # no weight would show a wrong number of heads
        raise ValueError(f"the config in {folder} lacks {missing}")
    for name in _SWITCHES:
        if not isinstance(config[name], int | None):
            raise ValueError(f"{name} in {folder} must be true or false, got {config[name]!r}")
    return config, settings


def load(folder: checkpoint.Source, build: Callable[..., Model]) -> Model:
    """`build` is `make_model`."""
    arguments, settings = _read_config(folder, build)
    limits.check_size("layers", arguments["layers"], limits.MAX_LAYERS)
    header = checkpoint.read_header(folder)
    stored = {name.removeprefix(_CONSTANT): entry for name, entry in header.items()}
    filling.check_depth("layers", arguments["layers"], stored, folder)

    def described() -> Model:
        model = build(**arguments)
        _apply_settings(model, settings)
        _make_room(model, stored)
        return model

    filling.check_fit(outline(described), stored, folder)
    with torch.random.fork_rng(devices=[]):
        model = described()
    filling.fill(model, stored, keep_dtypes=True)
    for side in _EMBEDDINGS:
        tokens, positions = getattr(model, side)
        if f"{side}.1.pe" not in stored:
            positions.to(tokens.lut.weight.dtype)
        positions.register_buffer("pe", positions.pe, persistent=f"{side}.1.pe" in header)
    return model.eval()
