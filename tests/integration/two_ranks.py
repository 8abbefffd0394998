"""Run under torchrun by test_distributed.py. Each rank holds other rows and another token count."""

import copy

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastformer as ff
from tests.integration.seq2seq import build as tiny

SRC = torch.tensor([[5, 6, 7, 8, 2], [9, 4, 2, 0, 0], [3, 2, 0, 0, 0]])
TGT = torch.tensor([[1, 4, 2, 0], [1, 8, 9, 2], [1, 2, 0, 0]])


class Translation(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = ff.models.make_model(
            11, 11, layers=2, d_model=8, d_ff=8, heads=2, dropout=0.2, tie_weights=True
        )

    def layers(self):
        return [*self.model.encoder.layers, *self.model.decoder.layers]

    def forward(self, rows):
        return self.model.loss(SRC[rows], TGT[rows], reduction="sum")


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = ff.models.BertForPreTraining(
            ff.models.BertConfig(11, 8, 2, 2, 8, initializer_range=0.3)
        )

    def layers(self):
        return [*self.model.bert.encoder.layer]

    def forward(self, rows):
        ids = SRC[rows]
        labels = {"labels": ids.masked_fill(ids == 0, -100), "next_sentence_label": ids[:, 0] % 2}
        return self.model(ids, ids != 0, **labels).loss


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=11, intermediate_size=8, **sizes)
        self.model = ff.accelerate(transformers.BertForSequenceClassification(config))

    def layers(self):
        return [*self.model.bert.encoder.layer]

    def forward(self, rows):
        return self.model(SRC[rows], SRC[rows] != 0, labels=SRC[rows, 0] % 2).loss


class Bart(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = ff.accelerate(tiny("Bart").cpu(), skip_padding=True)

    def layers(self):
        return [*self.model.model.encoder.layers, *self.model.model.decoder.layers]

    def forward(self, rows):
        labels = TGT[rows].masked_fill(TGT[rows] == 0, -100)
        return self.model(SRC[rows], SRC[rows] != 0, labels=labels).loss


class T5(Bart):
    def __init__(self):
        nn.Module.__init__(self)
        self.model = ff.accelerate(tiny("T5").cpu(), skip_padding=True)

    def layers(self):
        return [*self.model.encoder.block, *self.model.decoder.block]


def shard(module):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*module.layers(), module):
        fully_shard(part, mesh=mesh)
    return module


def backward(module, rank):
    torch.manual_seed(100 + rank)
    module([slice(0, 2), slice(2, 3)][rank]).backward()


dist.init_process_group("gloo")
WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DDP, graphed": lambda module: nn.parallel.DistributedDataParallel(ff.graphed(module)),
    "FSDP2": shard,
}
for build in (Translation, Bert, Classifier, Bart, T5):
    for name, wrap in WRAPPERS.items():
        torch.manual_seed(0)
        # Masks follow the rows. Graphs add some, and a sharded last layer finishes them all.
        same_rows = name == "DDP" or (name == "FSDP2" and build is not Classifier)
        alone = build().double().train(same_rows)
        wrapped = wrap(copy.deepcopy(alone))
        for _ in range(2):  # the second step accumulates
            backward(wrapped, dist.get_rank())
            backward(alone, 0)
            backward(alone, 1)
        grads = [p.grad.full_tensor() if name == "FSDP2" else p.grad for p in wrapped.parameters()]
        torch.testing.assert_close(grads, [p.grad / 2 for p in alone.parameters()])
        with torch.no_grad():
            path = ff.explain(wrapped, slice(0, 3))[0].path
        assert path == ("transformers" if (build, name) == (T5, "FSDP2") else "packed")
        if dist.get_rank() == 0:
            print(f"{build.__name__} under {name} agrees", flush=True)
dist.destroy_process_group()
