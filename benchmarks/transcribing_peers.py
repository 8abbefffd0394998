"""whisper-tiny under each runtime, as a function from recordings to their timed text."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import transformers

import fastformer as ff

from .workers import in_torch

_FOLDER = TemporaryDirectory()


def _through_the_pipeline(repository, prepare):
    transcriber = transformers.pipeline("automatic-speech-recognition", repository, device="cpu")
    prepare(transcriber.model)

    def run(batch, beams, words):
        # Word times leave a model on eager attention, which would slow stock's next call.
        transcriber.model.set_attn_implementation("sdpa")
        options = {"language": "en", "task": "transcribe", "num_beams": beams}
        options |= {"early_stopping": True} if beams > 1 else {}  # as CTranslate2 stops
        with torch.inference_mode():
            found = transcriber(
                batch, return_timestamps="word" if words else True, generate_kwargs=options
            )
        return [(one["text"], [chunk["timestamp"] for chunk in one["chunks"]]) for one in found]

    return run


@in_torch
def stock(repository, int8, threads):
    return _through_the_pipeline(repository, lambda model: model)


@in_torch
def frozen(repository, int8, threads):
    return _through_the_pipeline(
        repository, lambda model: ff.freeze(model, torch.int8 if int8 else None)
    )


def faster_whisper(repository, int8, threads):
    """With the pipeline's settings: one temperature, no thresholds and no previous text."""
    runtime, path = pytest.importorskip("faster_whisper"), Path(_FOLDER.name, "model")
    if not path.exists():
        converter = pytest.importorskip("ctranslate2").converters.TransformersConverter
        files = ["tokenizer.json", "preprocessor_config.json"]
        converter(repository, copy_files=files).convert(str(path))
    precision = "int8" if int8 else "float32"
    model = runtime.WhisperModel(str(path), "cpu", compute_type=precision, cpu_threads=threads)
    options = {"language": "en", "temperature": 0, "condition_on_previous_text": False}
    for name in ("log_prob", "no_speech", "compression_ratio"):
        options[f"{name}_threshold"] = None

    def transcribe(audio, beams, words):
        segments = [*model.transcribe(audio, beam_size=beams, word_timestamps=words, **options)[0]]
        timed = [word for one in segments for word in one.words] if words else segments
        return "".join(one.text for one in segments), [(one.start, one.end) for one in timed]

    return lambda batch, beams, words: [transcribe(audio, beams, words) for audio in batch]


RUNTIMES = {"fastformer": frozen, "faster-whisper": faster_whisper, "transformers": stock}
