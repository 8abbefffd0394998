"""t5-small and whisper-tiny under each runtime, as a function from a batch to its texts."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import transformers

import fastformer as ff

from .test_seq2seq import T5, padded
from .workers import in_torch

WHISPER = "openai/whisper-tiny"
_FOLDER = TemporaryDirectory()
_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_MOST_TOKENS = 64


def _through_generate(repository, prepare):
    kind = transformers.AutoModelForSeq2SeqLM
    kind = transformers.AutoModelForSpeechSeq2Seq if repository == WHISPER else kind
    model = prepare(kind.from_pretrained(repository))
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)

    @torch.inference_mode()
    def run(batch, beams):
        options = {"num_beams": beams, "max_new_tokens": _MOST_TOKENS}
        options |= {"early_stopping": True} if beams > 1 else {}  # as CTranslate2 stops
        if repository == WHISPER:
            features = torch.from_numpy(np.stack(batch))
            tokens = model.generate(features, language="en", task="transcribe", **options)
        else:
            ids = padded(batch)
            tokens = model.generate(ids, attention_mask=ids != 0, **options)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return run


@in_torch
def stock(repository, int8, threads):
    return _through_generate(repository, lambda model: model)


@in_torch
def frozen(repository, int8, threads):
    return _through_generate(
        repository, lambda model: ff.freeze(model, torch.int8 if int8 else None)
    )


def ctranslate2(repository, int8, threads):
    runtime = pytest.importorskip("ctranslate2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    path = Path(_FOLDER.name, repository.replace("/", "-"))
    if not path.exists():
        runtime.converters.TransformersConverter(repository).convert(str(path))
    kind = runtime.models.Whisper if repository == WHISPER else runtime.Translator
    model = kind(str(path), compute_type="int8" if int8 else "float32", intra_threads=threads)

    def run(batch, beams):
        if repository == WHISPER:
            features, prompts = runtime.StorageView.from_array(np.stack(batch)), [_PROMPT]
            found = model.generate(
                features, prompts * len(batch), beam_size=beams, max_length=2 * _MOST_TOKENS
            )
            tokens = [result.sequences_ids[0] for result in found]
        else:
            pieces = [*map(tokenizer.convert_ids_to_tokens, batch)]
            found = model.translate_batch(pieces, beam_size=beams, max_decoding_length=_MOST_TOKENS)
            tokens = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in found]
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return run


RUNTIMES = {"fastformer": frozen, "CTranslate2": ctranslate2, "transformers, float32": stock}
MODELS = {"t5-small": T5, "whisper-tiny": WHISPER}
