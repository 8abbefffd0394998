"""Loading and saving BERT in the Hugging Face format."""

import inspect
import re
from typing import Any, TypeVar

from torch import Tensor, nn

from .. import checkpoint
from .config import BertConfig, as_config

Model = TypeVar("Model", bound="Pretrained")


def _renamed(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The model's share of a checkpoint, under today's names."""
    has_heads = hasattr(model, "bert")
    roots = ("embeddings.", "encoder.") + ("pooler.",) * (has_heads or model.pooler is not None)
    wanted = {}
    for name, tensor in tensors.items():
        name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name.removeprefix("bert."))
        name = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name)
        if name.startswith(roots) and not name.endswith(("position_ids", "token_type_ids")):
            wanted["bert." * has_heads + name] = tensor
        elif has_heads and name.startswith("cls."):
            wanted[name] = tensor
    return wanted


class Pretrained(nn.Module):
    config: BertConfig

    @classmethod
    def from_pretrained(
        cls: type[Model],
        source: checkpoint.Source,
        *,
        add_pooling_layer: bool = True,
        **changes: Any,
    ) -> Model:
        """Load a hub model or a folder, in float32 and in eval mode. `changes` edit the config.

        Every weight must be in the checkpoint. The heads of other tasks in it are passed over.
        """
        if unknown := changes.keys() - vars(BertConfig()).keys():
            raise TypeError(f"BertConfig has no field {sorted(unknown)}")
        if not add_pooling_layer and "add_pooling_layer" not in inspect.signature(cls).parameters:
            raise TypeError(f"{cls.__name__} needs its pooler: add_pooling_layer is BertModel's")
        config = as_config(checkpoint.read_config(source) | changes)
        tensors = checkpoint.read_tensors(source)
        model = cls(config) if add_pooling_layer else cls(config, add_pooling_layer=False)
        checkpoint.load_into(model, _renamed(tensors, model), source)
        return model.eval()

    def save_pretrained(self, folder: checkpoint.Source) -> None:
        """Write config.json and model.safetensors, which transformers loads as they are."""
        tensors = checkpoint.distinct_tensors(self)
        bias = tensors.get("cls.predictions.bias")
        if bias is not None and not self.config.tie_word_embeddings:
            tensors["cls.predictions.decoder.bias"] = bias.clone()  # transformers unties this too
        config = self.config.to_dict() | {
            "architectures": ["BertForPreTraining" if hasattr(self, "bert") else "BertModel"],
            "dtype": str(next(self.parameters()).dtype).removeprefix("torch."),
        }
        config.pop("torch_dtype", None)
        checkpoint.save(folder, config, tensors)
