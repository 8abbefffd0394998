"""The steps whose cost to the host is measured and counted: base sizes, bf16, inputs on the GPU."""

import gc
import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from tests import simulator

from . import lengths

WORDS = 8000


def _prepared(model, name):
    if name.startswith("fastformer, frozen"):
        ff.freeze(model, **{"graphs": False} if "no graphs" in name else {})
    elif name.startswith("fastformer"):
        options = {option: option in name for option in ("skip_padding", "graphs", "fused_loss")}
        ff.accelerate(model, **options)
    return model


def _training(model, loss, batches):
    """In bfloat16, or on a GPU without that in float16 with a gradient scaler."""
    has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
    scaler = torch.amp.GradScaler(enabled=not has_bfloat16)
    optimizer, batches = (
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True),
        itertools.cycle(batches),
    )

    def step():
        with torch.autocast("cuda", torch.bfloat16 if has_bfloat16 else torch.float16):
            value = loss(next(batches))
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step.gradient_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    return step


def _bert(head, name, layers, device="cuda"):
    import transformers

    config = transformers.BertConfig(num_hidden_layers=layers, attn_implementation="sdpa")
    with torch.device(device):
        return _prepared(getattr(transformers, head)(config), name)


def fine_tuning(name, count, layers=12, corpus="sst2", lora=None, checkpoints=False, compiler=None):
    """BERT with fused AdamW under autocast, over `count` batches of 32 with a corpus's lengths."""
    model = _bert("BertForSequenceClassification", name, layers)
    if lora:
        import peft

        config = peft.LoraConfig(task_type="SEQ_CLS", r=16, lora_dropout=0.1, target_modules=lora)
        model = peft.get_peft_model(model, config)
    if checkpoints:
        model.gradient_checkpointing_enable()
    forward = torch.compile(model, dynamic=True, backend=compiler) if compiler else model
    batches = [
        {key: batch[key].cuda() for key in ("input_ids", "attention_mask")}
        | {"labels": batch["next_sentence_label"].cuda()}
        for batch in lengths.bert_batches(corpus, 32, count)
    ]
    return _training(model, lambda batch: forward(**batch).loss, batches)


def _embedder(name, count, layers, corpus):
    """BERT with mean pooling, and `count` times three batches of ids and masks."""
    model = _bert("BertModel", name, layers)
    sides = iter(lengths.bert_batches(corpus, 32, 3 * count))
    batches = [
        [(side["input_ids"].cuda(), side["attention_mask"].cuda()) for side in triplet]
        for triplet in zip(sides, sides, sides)
    ]

    def embed(ids, mask):
        return (model(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return model, embed, batches


def triplets(name, count, layers=12, corpus="sst2"):
    """The same for an embedder: three forward passes, and one backward pass."""
    model, embed, batches = _embedder(name, count, layers, corpus)
    return _training(
        model, lambda batch: F.triplet_margin_loss(*itertools.starmap(embed, batch)), batches
    )


def gradient_caching(name, count, layers=12, corpus="sst2"):
    """Triplets that are embedded without gradients, and then one by one inside a backward hook."""
    model, embed, batches = _embedder(name, count, layers, corpus)

    def loss(batch):
        state, low = torch.cuda.get_rng_state(), torch.get_autocast_dtype("cuda")
        with torch.no_grad():
            vectors = [embed(*side).requires_grad_() for side in batch]
        value = F.triplet_margin_loss(*vectors)
        grads = torch.autograd.grad(value, vectors)

        @torch.enable_grad()
        def second_pass(scale):
            torch.cuda.set_rng_state(state)
            for side, grad in zip(batch, grads):
                with torch.autocast("cuda", low):
                    again = embed(*side)
                again.backward(grad * scale)

        value = value.detach().requires_grad_()
        value.register_hook(second_pass)
        return value

    return _training(model, loss, batches)


def masked_lm(name, count, layers=12):
    """The same for BERT's masked-LM head, over batches of 64 with WikiText's lengths."""
    model = _bert("BertForMaskedLM", name, layers)
    batches = [
        {key: batch[key].cuda() for key in ("input_ids", "attention_mask", "labels")}
        for batch in lengths.bert_batches("wikitext", 64, count)
    ]
    return _training(model, lambda batch: model(**batch).loss, batches)


def _decoder(width, inner, heads, kv_heads, head_dim):
    """A published model's layers, with BERT's depth and vocabulary."""
    return {
        "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": head_dim, "num_hidden_layers": 12,
        "vocab_size": 30522, "pad_token_id": 0, "use_cache": False,
    }  # fmt: skip


ENCODERS = {  # each at its base size, which for ELECTRA is not the config's default
    "ModernBert": {},
    "MPNet": {},
    "Electra": {
        "embedding_size": 768, "hidden_size": 768, "num_attention_heads": 12,
        "intermediate_size": 3072,
    },
    "Camembert": {},
    "Albert": {  # with BERT's vocabulary, from which the batches draw
        "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072,
        "vocab_size": 30522,
    },
    "NomicBert": {},
    "Gte": {},
    "DebertaV2": {  # deberta-v3-base
        "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "relative_attention": True, "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"], "share_att_key": True, "norm_rel_ebd": "layer_norm",
        "position_biased_input": False, "pooler_hidden_size": 768,
    },
    "Llama": _decoder(576, 1536, heads=9, kv_heads=3, head_dim=64),  # SmolLM2-135M
    "Qwen2": _decoder(896, 4864, heads=14, kv_heads=2, head_dim=64),  # Qwen2.5-0.5B
    "Qwen3": _decoder(1024, 3072, heads=16, kv_heads=8, head_dim=128),  # Qwen3-Embedding-0.6B
    "Gemma3Text": _decoder(768, 1152, heads=3, kv_heads=1, head_dim=256)  # EmbeddingGemma
    | {"use_bidirectional_attention": True, "sliding_window": 512},
    "CLIPText": {"max_position_embeddings": 512},
    "SiglipText": {"max_position_embeddings": 512},
    "CLIPVision": {},
    "SiglipVision": {},
    "ViT": {},
    "Dinov2": {"image_size": 224},
    "Dinov2WithRegisters": {"image_size": 224, "patch_size": 14},
}  # fmt: skip
ON_IMAGES = ("ViT", "Dinov2", "Dinov2WithRegisters", "CLIPVision", "SiglipVision")
TOWERS = ("CLIPText", "SiglipText", "CLIPVision", "SiglipVision")  # which have no head of their own


def encoder(family, head=None, **changes):
    """With random weights, and by default as a classifier."""
    import transformers

    head = "Model" if family in TOWERS else head
    head = head or (
        "ForImageClassification" if family in ON_IMAGES else "ForSequenceClassification"
    )
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip("this version of transformers lacks the family")
    config = getattr(transformers, f"{family}Config")(**ENCODERS[family] | changes)
    return getattr(transformers, family + head)(config)


def encoder_batches(family, batch, count, order="shuffled", corpus="sst2"):
    """With a corpus's lengths, or of 224 x 224 pixels."""
    if family in ON_IMAGES:
        return [{"pixel_values": torch.randn(batch, 3, 224, 224)} for _ in range(count)]
    batches = lengths.bert_batches(corpus, batch, count, order)
    return [{key: batch[key] for key in ("input_ids", "attention_mask")} for batch in batches]


def encoder_training(family, name, count, layers=None, corpus="sst2"):
    """Fine-tuned like BERT, over batches of 32 texts or of 8 images."""
    from transformers.initialization import no_init_weights

    # A truncated normal draws until its values fit, which without values is for ever.
    with torch.device("cuda"), no_init_weights(), mock.patch("torch.nn.init.trunc_normal_"):
        model = _prepared(encoder(family, **{"num_hidden_layers": layers} if layers else {}), name)
    size = 8 if family in ON_IMAGES else 32
    batches = [
        {key: x.cuda() for key, x in (batch | {"labels": torch.arange(size) % 2}).items()}
        for batch in encoder_batches(family, size, count, corpus=corpus)
    ]
    if family in TOWERS:  # its pooled output stands in for the logits
        return _training(
            model, lambda x: F.cross_entropy(model(**x).pooler_output, x["labels"]), batches
        )
    return _training(model, lambda batch: model(**batch).loss, batches)


def inference(name, count, layers=12, head="BertModel", length=128, device="cuda"):
    """One sentence with its mask. The weights are bf16 on a GPU, and float32 on the CPU."""
    model = _bert(head, name, layers, device).eval()
    model = model.bfloat16() if device == "cuda" else model
    ids = torch.randint(3, 1000, (1, length)).to(device)
    mask = torch.ones_like(ids)
    return torch.inference_mode()(lambda: model(ids, mask))


def served_bert(name, layers=12):
    """In bf16, loaded as a server would, so that nothing else is left in the allocator's cache."""
    model = _bert("BertModel", "stock", layers, "meta").bfloat16().to_empty(device="cuda")
    for indices in model.buffers():  # leftover memory would point outside the embeddings
        indices.zero_()
    return _prepared(model, name)


class _Translator(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 512), nn.Linear(512, WORDS)
        self.transformer = nn.Transformer(512, 8, layers, layers, batch_first=True)

    def forward(self, src, tgt):
        given, source = tgt[:, :-1], src == 0
        future = torch.ones(given.shape[1], given.shape[1], dtype=torch.bool, device=src.device)
        hidden = self.transformer(
            self.embed(src),
            self.embed(given),
            tgt_mask=future.triu(1),
            src_key_padding_mask=source,
            tgt_key_padding_mask=given == 0,
            memory_key_padding_mask=source,
            tgt_is_causal=True,
        )
        logits = self.head(hidden).flatten(0, 1)
        return F.cross_entropy(logits, tgt[:, 1:].flatten(), ignore_index=0)


def translation(name, count, layers=6):
    """`nn.Transformer`, trained like BERT, over batches of 32 with Multi30k's lengths."""
    with torch.device("cuda"):
        model = _prepared(_Translator(layers), name)
    batches = [
        [ids.cuda() for ids in pair] for pair in lengths.translation_batches(32, count, WORDS)
    ]
    return _training(model, lambda batch: model(*batch), batches)


def bart_base(layers=6, words=50265, width=768):
    """With the settings of facebook/bart-base, and random weights. Id 0 is the padding."""
    import transformers

    shape = {"layers": layers, "attention_heads": max(width // 64, 1), "ffn_dim": 4 * width}
    sides = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in shape.items()}
    config = transformers.BartConfig(
        vocab_size=words, d_model=width, attention_dropout=0.1, activation_dropout=0.1,
        pad_token_id=0, bos_token_id=1, attn_implementation="sdpa", **sides,
    )  # fmt: skip
    return transformers.BartForConditionalGeneration(config)


def labelled(src, tgt):
    labels = tgt[:, 1:].masked_fill(tgt[:, 1:] == 0, -100)
    return {"input_ids": src, "attention_mask": (src != 0).long(), "labels": labels}


def bart_training(name, count, layers=6):
    """BART, trained like BERT, over batches of 32 with Multi30k's lengths."""
    with torch.device("cuda"):
        model = _prepared(bart_base(layers), name)
    pairs = lengths.translation_batches(32, count, WORDS)
    batches = [labelled(src.cuda(), tgt.cuda()) for src, tgt in pairs]
    return _training(model, lambda batch: model(**batch).loss, batches)


def bart_search(name, tokens, layers=6, **options):
    """A whole call of `generate` for 16 sentences, in bf16, that makes exactly so many tokens.

    Without values a score is whatever its memory held before. Where that would likely change the
    work, the search still pays for reading it, and then goes on regardless.
    """
    with torch.device("cuda"):
        model = _prepared(bart_base(layers).bfloat16().eval(), name)
    src = lengths.translation_batches(16, 1, WORDS)[0][0].cuda()
    options |= {"attention_mask": src != 0, "min_new_tokens": tokens, "max_new_tokens": tokens}
    if name == "stock":  # its beam search would stop early
        fix_beam_steps(model, tokens)
        return lambda: model.generate(src, **options)

    patch = finite_scores()

    def search():
        with patch:
            return model.generate(src, **options)

    return search


def fix_beam_steps(model, tokens):
    """Stock's beam search still reads whether it has finished, and then makes so many tokens."""
    theirs, made = model._beam_search_has_unfinished_sequences, itertools.count(1)

    def goes_on(*state):
        bool(theirs(*state))
        return next(made) % tokens != 0

    model._beam_search_has_unfinished_sequences = goes_on


def finite_scores():
    """For searches without values. After a NaN, the loop of transformers would start over."""
    # Not at the top: an earlier commit imports this file too, and its inner names may differ.
    from fastformer.generation.search import Search

    run, finite = Search.run, torch.zeros(1, 1).cuda()  # a small copy does carry its values
    return mock.patch.object(
        Search, "run", lambda *given, **named: run(*given, **named)._replace(scores=finite)
    )


@contextmanager
def fresh_allocator():
    """A block in which every new tensor has to reserve memory, whatever ran before.

    One live tensor keeps its whole segment from being released, so the segments' gaps are filled.
    """
    gc.collect()
    torch.cuda.empty_cache()
    stream = torch.cuda.current_stream()
    gaps = [
        (block["size"], segment["segment_type"])
        for segment in torch.cuda.memory_snapshot()
        if (segment["device"], segment["stream"]) == (stream.device_index, stream.cuda_stream)
        and segment["segment_pool_id"] == (0, 0)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    # The allocator would serve a small request from its small segments alone.
    sizes = [size for size, kind in gaps if (kind == "large") == (size > 2**20)]
    plugs = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes)]
    torch.cuda.reset_peak_memory_stats()
    yield
    plugs.clear()


def reserved_mib(build, count):
    """The allocator's peak over `count` steps from a fresh start, captures included."""
    with fresh_allocator():
        before, step = torch.cuda.memory_reserved(), build()
        for _ in range(count):
            step()
        return (torch.cuda.max_memory_reserved() - before) / 2**20


def moved_by_the_loss(function, tokens, words):
    """Bytes, with every operand read once and every result written once, and the peak in MiB.

    Our kernel's second sweep over a row is not counted. It adds the logits' size if it misses L2.
    """
    with torch.device("cuda"):
        shapes = ((tokens, 768), (words, 768), (words,))
        hidden, weight, bias = leaves = [torch.empty(shape, requires_grad=True) for shape in shapes]
    target, before = torch.randint(words, (tokens,)).cuda(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with simulator.without_values(), simulator.tracing() as events:
        with torch.autocast("cuda", torch.bfloat16):
            loss = function(hidden, weight, target, bias)
        torch.autograd.grad(loss, leaves)
    moved = sum(event.bytes for event in events)
    if "cross_entropy_rows" in events.names("launch"):  # it did not execute, so it counted nothing
        moved += 2 * tokens * words * torch.bfloat16.itemsize
    return moved, (torch.cuda.max_memory_allocated() - before) / 2**20
