"""An encoder under each runtime, as a function from a batch of token ids to its outputs."""

import copy
import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

import fastformer as ff

from . import lengths, test_seq2seq
from .workers import in_torch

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


@cache
def sentences_and_labels(task):
    texts, labels = lengths.read_sst2(Path(os.environ["SST2_DATA"]))
    return transformers.AutoTokenizer.from_pretrained(task.repository)(texts).input_ids, labels


def _padded(sentences):
    ids = test_seq2seq.padded(sentences)
    return ids, (ids != 0).long()


def _through_forward(task, model):
    @torch.inference_mode()
    def run(sentences):
        ids, mask = _padded(sentences)
        return task.finish(model(input_ids=ids, attention_mask=mask)[0], mask)

    return run


@in_torch
def stock(task, int8, threads):
    return _through_forward(task, task.model())


@in_torch
def frozen(task, int8, threads):
    return _through_forward(
        task, ff.freeze(copy.deepcopy(task.model()), torch.int8 if int8 else None)
    )


class _FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


@cache
def _exported(task):
    path, names = task.path("plain.onnx"), ["input_ids", "attention_mask"]
    model, example = _FirstOutput(copy.deepcopy(task.model())), _padded([[101, 5, 102], [101, 102]])
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        model.eval(), example, path, input_names=names, dynamic_axes=axes, dynamo=False
    )
    return path


@cache
def _onnx_file(task, int8):
    """With the runtime's own fusions for BERT, and for int8 its dynamic quantisation."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    path, config = task.path(f"{int8}.onnx"), task.model().config
    if int8:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        # Without VNNI its sums saturate, unless the weights keep to 7 bits.
        has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
        settings = {"per_channel": True, "reduce_range": not has_vnni, "extra_options": options}
        quantize_dynamic(_onnx_file(task, False), path, **settings)
        return path
    sizes = config.num_attention_heads, config.hidden_size
    optimize_model(str(_exported(task)), "bert", *sizes).save_model_to_file(str(path))
    return path


def _feed(sentences):
    ids, mask = _padded(sentences)
    return {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}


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


def openvino(task, int8, threads):
    """From the plain ONNX graph. Its int8 is NNCF's, which is calibrated on the sentences."""
    os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
    runtime = pytest.importorskip("openvino")
    core = runtime.Core()
    model = core.read_model(_exported(task))
    if int8:
        nncf = pytest.importorskip("nncf")
        samples = nncf.Dataset([_feed([one]) for one in sentences_and_labels(task)[0][:64]])
        model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=64)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bfloat16 where the CPU has that
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(sentences):
        feed = _feed(sentences)
        out = request.infer(feed, share_inputs=True)[0]
        return task.finish(torch.from_numpy(out), torch.from_numpy(feed["attention_mask"]))

    return run


RUNTIMES = {
    "fastformer": frozen,
    "ONNX Runtime": onnx_runtime,
    "CTranslate2": ctranslate2,
    "OpenVINO": openvino,
    "transformers, float32": stock,
}
