"""BERT, with the arguments, outputs and checkpoints of transformers."""

from .config import BertConfig
from .model import BertForPreTraining, BertModel, BertOutput, PreTrainingOutput

__all__ = ["BertConfig", "BertForPreTraining", "BertModel", "BertOutput", "PreTrainingOutput"]
