"""A model under each runtime, as a function from a batch of token ids to its outputs."""

import copy
import zlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

import fastformer as ff

from . import test_seq2seq

_FOLDER = TemporaryDirectory()


class Task(NamedTuple):
    repository: str
    classifies: bool  # or else it embeds, by the mean over the real tokens

    @cache  # noqa: B019
    def model(self):
        auto = (
            transformers.AutoModelForSequenceClassification
            if self.classifies
            else transformers.AutoModel
        )
        return auto.from_pretrained(self.repository).eval()

    def path(self, name: str) -> Path:
        return Path(_FOLDER.name, f"{self.repository.replace('/', '-')}-{name}")

    def finish(self, out: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return out if self.classifies else (out * mask[..., None]).sum(1) / mask.sum(1, True)


def _padded(sentences):
    ids = test_seq2seq.padded(sentences)
    return ids, (ids != 0).long()


def _in_torch(task, model):
    @torch.inference_mode()
    def run(sentences):
        ids, mask = _padded(sentences)
        return task.finish(model(input_ids=ids, attention_mask=mask)[0], mask)

    return run


def stock(task, int8, threads):
    return _in_torch(task, task.model())


def frozen(task, int8, threads):
    return _in_torch(task, ff.freeze(copy.deepcopy(task.model()), torch.int8 if int8 else None))


class _FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


@cache
def _onnx_file(task, int8):
    """With the runtime's own fusions for BERT, and for int8 its dynamic quantisation."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path = task.path(f"{int8}.onnx")
    if int8:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(_onnx_file(task, False), path, per_channel=True, extra_options=options)
        return path
    names, model = ["input_ids", "attention_mask"], copy.deepcopy(task.model())
    axes = dict.fromkeys(names, {0: "batch", 1: "length"})  # noqa: RUF024
    example = _padded([[101, 5, 102], [101, 102]])
    torch.onnx.export(
        _FirstOutput(model).eval(),
        example,
        path,
        input_names=names,
        dynamic_axes=axes,
        dynamo=False,
    )
    sizes = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(str(path), "bert", *sizes).save_model_to_file(str(path))
    return path


def onnx_runtime(task, int8, threads):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Between its turns, its idle threads would take the cores from the others.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(_onnx_file(task, int8), options)

    def run(sentences):
        ids, mask = _padded(sentences)
        (out,) = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
        return task.finish(torch.from_numpy(out), mask)

    return run


def ctranslate2(task, int8, threads):
    runtime, path = pytest.importorskip("ctranslate2"), task.path("ctranslate2")
    if not path.exists():
        runtime.converters.TransformersConverter(task.repository).convert(str(path))
    compute_type = "int8" if int8 else "float32"
    encoder = runtime.Encoder(str(path), compute_type=compute_type, intra_threads=threads)

    @torch.inference_mode()
    def run(sentences):
        out = torch.from_numpy(np.array(encoder.forward_batch(sentences).last_hidden_state))
        if not task.classifies:
            return task.finish(out, _padded(sentences)[1])
        model = task.model()  # its converter leaves the head out
        return model.classifier(model.pre_classifier(out[:, 0]).relu())

    return run


RUNTIMES = {
    "fastformer": frozen,
    "ONNX Runtime": onnx_runtime,
    "CTranslate2": ctranslate2,
    "transformers, float32": stock,
}


def translator(runtime, threads):
    """t5-small with 4 beams. Its outputs are checksums of the translations."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(test_seq2seq.T5)
    if runtime == "CTranslate2":
        search = test_seq2seq.search_of_ctranslate2(tokenizer, Path(_FOLDER.name, "t5"), threads)
    else:
        search = test_seq2seq.search_of_transformers(
            "frozen" if runtime == "fastformer" else "stock"
        )

    def run(sentences):
        texts = tokenizer.batch_decode(search(sentences), skip_special_tokens=True)
        return torch.tensor([zlib.crc32(text.encode()) for text in texts])

    return run
