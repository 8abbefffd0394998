"""Names that whole models pickled by earlier releases hold, for what has moved since.

Classes that still stand under their pickled names must stay there, or gain a line here.
"""

import sys

from .diagnostics import explanation
from .integrations import huggingface, torch_nn
from .integrations.huggingface import encoder, heads, layers
from .integrations.huggingface.heads import seq2seq
from .models.bert import config, modules

sys.modules["fastformer.explanation"] = explanation
sys.modules["fastformer.integrations.huggingface.seq2seq_heads"] = seq2seq
sys.modules["fastformer.models.bert_config"] = config
sys.modules["fastformer.models.bert_modules"] = modules
vars(torch_nn).update(_drop_in=torch_nn.drop_in)
vars(huggingface).update(
    _fast_base=encoder.base_mixin, _fast_layer=layers.layer_mixin, _fast_head=heads.head_mixin
)
