"""What lowering makes of a stack, and how a back end declines what it lacks."""

import pytest
import torch
from torch import Tensor, nn

import fastformer as ff
from fastformer.engine import plan
from fastformer.engine.backends import kernels, native, packed_ops, torch_ops
from fastformer.engine.backends.table import Implementation, unsupported
from fastformer.engine.lower import Variant, lower
from fastformer.engine.plan import Activate, AddNorm, Attend, Call, Project, Rotate, Select
from fastformer.engine.stack import unguarded
from fastformer.generation.cache import uncached_reason
from fastformer.integrations.huggingface import encoder, seq2seq_stacks
from tests.harness.compare import check_call
from tests.integration import encoders, seq2seq

BACKENDS = (kernels.BACKEND, native.BACKEND, packed_ops.BACKEND, torch_ops.BACKEND)


def spec_of(family, **changes):
    if family in seq2seq.CONFIGS:
        decoder = ff.accelerate(seq2seq.build(family, **changes)).base_model.decoder
        return seq2seq_stacks.stack_of(decoder).spec
    return encoder.stack_of(ff.accelerate(encoders.build(family, **changes))).spec


def leaves(value):
    return [x for part in value for x in leaves(part)] if isinstance(value, tuple) else [value]


@pytest.mark.parametrize("family", [*encoders.CONFIGS, *seq2seq.CONFIGS])
def test_a_plan_is_plain_data_that_models_of_one_shape_share(family):
    first, second = (lower(spec_of(family), Variant()).plan for _ in range(2))
    assert first == second and hash(first) == hash(second)
    assert not any(isinstance(leaf, Tensor | nn.Module) for leaf in leaves(first))
    assert not any(isinstance(op, Call) for op in first.ops)


def test_the_ops_of_a_bert_layer():
    whole, narrowed = (lower(spec_of("Bert"), Variant(rows=rows)).plan for rows in (False, True))
    layer = [Project, Attend, Project, AddNorm, Project, Activate, Project, AddNorm]
    assert [*map(type, whole.ops)] == 2 * layer
    assert [*map(type, narrowed.ops)] == [*layer, *layer[:2], Select, *layer[2:]]
    joined, attention = whole.ops[:2]
    assert len(joined.linears) == 3
    assert (attention.heads, attention.kv_heads, attention.head_dim) == (2, 2, 8)


def test_t5s_heads_need_not_divide_its_width():
    ops = lower(spec_of("T5"), Variant()).plan.ops
    assert {(op.heads, op.head_dim) for op in ops if isinstance(op, Attend)} == {(3, 4)}


@pytest.mark.parametrize(
    "variant", [Variant(rows=True), Variant(states=True), Variant(checkpoints=True)]
)
def test_no_request_moves_a_dropout_site(variant):
    def sites(variant):
        dropouts = [getattr(op, "dropout", None) for op in lower(spec, variant).plan.ops]
        return [(one.rate, one.site) for one in dropouts if one is not None]

    spec = spec_of("Bert", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.2)
    assert sites(variant) == sites(Variant()) == [*zip(2 * [0.2, 0.1, 0.1], range(6))]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_a_back_end_declines_an_option_that_is_new_to_it(backend):
    attention = Attend("", 0, heads=4, kv_heads=4, head_dim=8, scale=1.0)
    assert unsupported(attention, backend.table) is None
    grouped, without = attention._replace(kv_heads=2), {Attend: Implementation(print)}
    assert unsupported(grouped, backend.table) is None
    assert unsupported(grouped, without) == "its Attend op has no kv_heads option"
    dropping = unsupported(attention._replace(dropout=plan.Dropout(0.1, 0, False)), backend.table)
    assert dropping == ("its Attend op has no dropout option" if backend.pack else None)
    for kind, implementation in backend.table.items():
        assert {*implementation.options} <= {*kind._field_defaults, "kv_heads"}


def test_torchs_ops_take_every_op_and_option():
    for kind in plan.Op.__args__:
        assert {*torch_ops.TABLE[kind].options} - {"kv_heads"} == {*kind._field_defaults}


def test_a_plan_that_no_back_end_takes_raises(monkeypatch):
    monkeypatch.setitem(torch_ops.TABLE, Attend, Implementation(torch_ops.TABLE[Attend].run))
    spec = spec_of("Bert")
    first = spec.layers[0].sublayers[0]
    grouped = first._replace(branch=first.branch._replace(kv_heads=1))
    spec = spec._replace(layers=(spec.layers[0]._replace(sublayers=(grouped,)),))
    with pytest.raises(NotImplementedError, match="Attend op has no kv_heads option"):
        unguarded(nn.Module(), spec).bind(Variant(), None)


@pytest.mark.parametrize("change, lacking", [({"window": 2}, "window"), ({"rotary": 0}, "Rotate")])
def test_the_cached_step_declines_a_window_and_rotary_positions(change, lacking):
    spec = spec_of("Bart")
    assert uncached_reason(unguarded(nn.Module(), spec).bind(Variant(), None)) is None
    first, *others = spec.layers[0].sublayers
    changed = first._replace(branch=first.branch._replace(**change))
    spec = spec._replace(layers=(spec.layers[0]._replace(sublayers=(changed, *others)),))
    assert lacking in uncached_reason(unguarded(nn.Module(), spec).bind(Variant(), None))


@pytest.mark.gpu
@pytest.mark.parametrize("lacking", ["window", "Rotate"])
def test_explain_gives_the_reason_and_the_result_stays_right(lacking, monkeypatch):
    if lacking == "Rotate":
        monkeypatch.delitem(kernels.TABLE, Rotate)
    else:
        monkeypatch.setitem(kernels.TABLE, Attend, Implementation(kernels.TABLE[Attend].run))
    ours, stock = encoders.pair("ModernBert", options={})
    check_call(ours, stock, input_ids=encoders.IDS)
    with torch.no_grad():
        declined = [step for step in ff.explain(ours, encoders.IDS) if step.path == "unfused"]
    assert len(declined) == (3 if lacking == "Rotate" else 1)
    assert all(lacking in step.reason and step.module.startswith("layers.") for step in declined)
