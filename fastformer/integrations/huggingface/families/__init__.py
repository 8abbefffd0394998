"""One file for each family of transformers' models. Importing it registers the family."""

from . import (  # noqa: F401
    albert,
    bart,
    bert,
    clip,
    deberta_v2,
    dinov2,
    distilbert,
    gemma3,
    llama,
    m2m_100,
    marian,
    modernbert,
    mpnet,
    nomic_bert,
    t5,
    vit,
    whisper,
)
