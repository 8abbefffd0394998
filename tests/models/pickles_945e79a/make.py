"""Wrote the files beside it, with the package of commit 945e79a on the path. Never rerun it later.

Each holds a whole pickled model that has been called, the arguments of that call, its result, and
the result of the same weights before they were frozen.
"""

import copy
from pathlib import Path

import torch
import transformers
from torch import nn

import fastformer as ff

MASK = (torch.arange(5) < torch.tensor([[5], [2]])).long()
IDS = torch.arange(1, 11).view(2, 5) * MASK
TOKENS = {"input_ids": IDS, "attention_mask": MASK}
BERT = {
    "vocab_size": 11,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 8,
    "initializer_range": 0.3,
}
T5 = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
WAYS = {
    "accelerated": lambda model: ff.accelerate(model, skip_padding=True),
    "graphs": lambda model: ff.accelerate(model, skip_padding=True, graphs=True),
    "fused_loss": lambda model: ff.accelerate(model, fused_loss=True),
    "frozen": ff.freeze,
    "bfloat16": lambda model: ff.freeze(model, torch.bfloat16),
    "float16": lambda model: ff.freeze(model, torch.float16),
    "int8": lambda model: ff.freeze(model, torch.int8),
}


def cases():
    x = torch.randn(2, 5, 8)
    masks = {f"{side}_key_padding_mask": MASK == 0 for side in ("src", "tgt", "memory")}
    t5_config = transformers.T5Config(**T5, decoder_start_token_id=0)
    models = {
        "encoder": (transformers.BertForMaskedLM(transformers.BertConfig(**BERT)), TOKENS),
        "seq2seq": (transformers.T5ForConditionalGeneration(t5_config), TOKENS | {"labels": IDS}),
        "torch": (nn.Transformer(8, 2, 1, 1, 8, batch_first=True), {"src": x, "tgt": x} | masks),
    }
    for kind, (model, inputs) in models.items():
        for way, convert in WAYS.items():
            if (kind, way) != ("torch", "fused_loss"):
                yield f"{kind}_{way}", convert(copy.deepcopy(model)), inputs

    answers = transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT))
    yield "answers_always", ff.accelerate(answers, skip_padding="always"), TOKENS
    yield "view", ff.graphed(ff.accelerate(models["encoder"][0]), max_graphs=3), TOKENS
    made = ff.models.make_model(11, 11, layers=1, d_model=2, d_ff=8, heads=1)
    yield "make_model_frozen", ff.freeze(made), {"src": IDS, "tgt": IDS}
    yield "our_bert_bfloat16", ff.freeze(ff.models.BertModel(BERT), torch.bfloat16), TOKENS


@torch.no_grad()
def result(model, inputs):
    out = model.eval()(**inputs)
    return out if torch.is_tensor(out) else getattr(out, "logits", out[0])


def main():
    torch.manual_seed(0)
    for name, model, inputs in cases():
        exact = result(ff.accelerate(ff.restore(copy.deepcopy(model)), skip_padding=True), inputs)
        saved = (model, inputs, result(model, inputs), exact)
        if name == "seq2seq_frozen":  # as a search on a GPU leaves it
            from fastformer.generation.idle import IdleSearches

            vars(model)["_searches"] = IdleSearches()
        torch.save(saved, Path(__file__).with_name(f"{name}.pt"))


if __name__ == "__main__":
    main()
