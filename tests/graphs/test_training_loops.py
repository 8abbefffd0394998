"""Graphs in the loops that embedders are trained in: triplets, gradient caching and checkpoints."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from fastformer.graphs import lanes, sink
from tests.integration.encoders import IDS, INPUTS, MASK, build
from tests.integration.test_foreign_code import lora
from tests.integration.test_graphed import batch, encoder

from .counting import counted, replays

pytestmark = pytest.mark.gpu
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2, "num_hidden_layers": 1}


def with_and_without_graphs(model):
    eager = ff.accelerate(model, skip_padding=True)
    return ff.accelerate(copy.deepcopy(eager), graphs=True), eager


def gradients(model, step):
    model.zero_grad()
    torch.manual_seed(1)
    step(model)
    return [None if one.grad is None else one.grad.clone() for one in model.parameters()]


def check_step(models, step, expected_replays):
    """The step that captures and the one after it both give the eager step's gradients."""
    expected = gradients(models[1], step)
    assert any(grad is not None and grad.any() for grad in expected)
    assert_close(gradients(models[0], step), expected)
    with counted() as counts:
        assert_close(gradients(models[0], step), expected)
    assert counts == {"replays": expected_replays}


def loss_of(model, rows):
    return model(IDS[rows], MASK[rows])[0].sin().sum()


def test_every_forward_of_a_triplet_replays():
    def step(model):
        sum(loss_of(model, rows) for rows in ([0, 1], [2], [0, 1])).backward()

    check_step(with_and_without_graphs(build("Bert", **DROPOUT)), step, 6)


def test_large_gradients_are_summed_inside_the_graphs(monkeypatch):
    monkeypatch.setattr("fastformer.graphs.gradients._LARGE", 256)
    monkeypatch.delattr(sink, "_added")
    model, inputs = encoder(), [batch(5, 3), batch(9)]

    def step(model):
        sum(model(**one).sin().sum() for one in inputs).backward()

    check_step(with_and_without_graphs(model), step, 4)


def test_backward_passes_may_come_apart_and_in_any_order():
    inputs = [batch(9), batch(4, 4), batch(5, 3)]

    def step(model):
        first, second = (model(**one).sin().sum() for one in inputs[:2])
        first.backward()
        third = model(**inputs[2]).sin().sum()  # in the lane that the first has left
        (3 * second + third).backward()

    check_step(with_and_without_graphs(encoder(dropout=0.2)), step, 6)


def test_a_pass_for_the_input_alone_adds_nothing_to_the_next():
    """As adversarial training makes one. The activations also outlast a later forward."""
    inputs = batch(5, 3)

    def step(model):
        x = inputs["src"].clone().requires_grad_()
        loss = model(**inputs | {"src": x}).sin().sum()
        (nudge,) = torch.autograd.grad(loss, x, retain_graph=True)
        (loss + model(**inputs | {"src": x + nudge}).sin().sum()).backward()

    # A repeated backward pass runs its forward graph again.
    check_step(with_and_without_graphs(encoder(dropout=0.2)), step, 6)


def test_passes_for_the_input_alone_keep_no_gradients_of_the_weights():
    inputs, allocated = batch(5, 3), []
    loss = ff.graphed(encoder())(**inputs | {"src": (x := inputs["src"].requires_grad_())}).sum()
    for _ in range(3):
        # Autograd's own thread would let go of the input's gradient a moment after the call.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(loss, x, retain_graph=True)
        allocated.append(torch.cuda.memory_allocated())
    assert len({*allocated}) == 1


def test_forwards_in_two_modes_and_with_other_frozen_weights_share_a_backward():
    inputs = batch(5, 3)

    def step(model):
        losses = [model.train(mode)(**inputs).sin().sum() for mode in (True, False)]
        model.layers[0].linear1.requires_grad_(False)
        losses.append(model(**inputs).sin().sum())
        model.requires_grad_()
        sum(losses).backward()

    check_step(with_and_without_graphs(encoder(dropout=0.2)), step, 6)


def test_forwards_beyond_the_last_lane_run_eagerly(monkeypatch):
    monkeypatch.setattr(lanes, "MOST_LANES", 2)
    inputs = batch(5, 3)

    def step(model):
        sum(model(**inputs).sin().sum() for _ in range(3)).backward()

    check_step(with_and_without_graphs(encoder(dropout=0.2)), step, 4)


def test_a_weight_that_changed_since_the_forward_pass_is_an_error():
    model = ff.graphed(encoder())
    loss = model(**batch(5, 3)).sum()
    with torch.no_grad():
        model.layers[0].linear1.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_second_pass_of_gradient_caching_replays_inside_a_hook():
    def step(model):
        state = torch.cuda.get_rng_state()
        with torch.no_grad():
            first = loss_of(model, [0, 1])

        @torch.enable_grad()
        def second_pass(_):
            torch.cuda.set_rng_state(state)
            again = loss_of(model, [0, 1])
            assert_close(again.detach(), first)
            again.backward()

        loss = first.clone().requires_grad_()
        loss.register_hook(second_pass)
        loss.backward()

    check_step(with_and_without_graphs(build("Bert", **DROPOUT)), step, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_replay(reentrant):
    model = build("Bert", **DROPOUT | {"num_hidden_layers": 2})
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_step(with_and_without_graphs(model), lambda one: loss_of(one, [1, 2]).backward(), 2)


def checkpointed(inputs, reentrant):
    def loss(model):
        x, padding = inputs["src"].clone().requires_grad_(), inputs["src_key_padding_mask"]
        return checkpoint(model, x, None, padding, use_reentrant=reentrant).sin().sum()

    return loss


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("view", [False, True])
def test_a_stack_replays_in_both_runs_of_the_users_checkpoint(reentrant, view):
    graphs, eager = with_and_without_graphs(encoder(dropout=0.2))
    graphs, loss = (
        ff.graphed(copy.deepcopy(eager)) if view else graphs,
        checkpointed(batch(5, 3), reentrant),
    )
    check_step((graphs, eager), lambda model: (loss(model) + loss(model)).backward(), 6)


def test_only_one_run_of_a_checkpoint_may_find_a_graph():
    eager = encoder(dropout=0.2)
    graphs, loss = ff.graphed(copy.deepcopy(eager), max_graphs=1), checkpointed(batch(5, 3), False)
    graphs(**batch(40))
    expected, counts = gradients(eager, lambda model: loss(model).backward()), []
    for _ in range(3):
        with counted() as step:
            assert_close(gradients(graphs, lambda model: loss(model).backward()), expected)
        counts.append(step["replays"])
    assert counts == [0, 2, 3]


def test_torchs_dropout_is_the_same_in_a_capture_a_replay_and_a_call_that_finds_no_graph():
    """LoRA's dropout is torch's, so its mask depends on the filler and on the generator."""
    model = ff.accelerate(lora(build("Bert"), lora_dropout=0.3), skip_padding=True)
    roomy, full = ff.graphed(model.train()), ff.graphed(model, max_graphs=1)
    full(IDS[:1, :3])
    results = []
    for view in (roomy, roomy, full):
        torch.manual_seed(0)
        with counted() as counts:
            out = view(**INPUTS)[0].detach()
        results.append((out, torch.cuda.default_generators[0].get_offset()))
        assert counts["replays"] == (view is roomy)
    assert_close(results[1:], [results[0]] * 2)
    assert replays(lambda: assert_differs(roomy(**INPUTS)[0], results[0][0]))


def assert_differs(first, second):
    assert not torch.allclose(first, second)


def test_cached_parametrisations_run_eagerly():
    model, inputs = encoder(), batch(5, 3)
    torch.nn.utils.parametrizations.weight_norm(model.layers[0].linear1)

    def step(model):
        with torch.nn.utils.parametrize.cached():
            model(**inputs).sin().sum().backward()

    models = with_and_without_graphs(model)
    with pytest.warns(UserWarning, match=r"parametrize\.cached"):
        assert_close(*[gradients(one, step) for one in models])
