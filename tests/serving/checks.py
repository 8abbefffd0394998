"""Freezing a copy of a model, and holding it to stock's results."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff
from fastformer import api, compat, native
from fastformer.native import extension
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance
from tests.harness.device import DEVICE, ON_GPU

on_the_cpu = pytest.mark.skipif(ON_GPU, reason="is about the CPU's matmuls")
needs_the_engine = pytest.mark.skipif(bool(native.load_error()), reason="needs the native engine")
needs_onednn = pytest.mark.skipif(not compat.onednn_takes(torch.float32), reason="needs oneDNN")


@contextmanager
def without_the_native_engine(warned=True):
    """As on a machine that had no compiler. By default `freeze` has said so already."""
    reason = "the native CPU engine was not built"
    with (
        mock.patch.object(extension, "_imported", lambda: reason),
        mock.patch.object(api, "_said", {reason} if warned else set()),
    ):
        yield


def frozen(stock, dtype=None, **options):
    return ff.freeze(copy.deepcopy(stock.eval()), dtype, **options)


def assert_frozen(function, *args, **kwargs):
    paths = {step.path for step in ff.explain(function, *args, **kwargs)}
    assert "frozen" in paths and not paths & {"unfrozen", "transformers", "torch", "module"}


@torch.no_grad()
def check(ours, stock, call, low=None, *, wholly=True, **inputs):
    """Against stock, whose matmuls are in `low` if that is given."""

    def explicit(module, **inputs):
        wide = next(module.parameters()).dtype == torch.float64
        with torch.autocast(DEVICE.type, low, bool(low) and not wide), sdpa_kernel(SDPBackend.MATH):
            out = call(module, **inputs)
        return {"output": out if wide or not low else out.float()}

    actual = {"output": call(ours, **inputs)}
    assert_within_tolerance(actual, explicit, {"module": stock} | inputs, tolerance.MODEL)
    if wholly:
        assert_frozen(partial(call, ours), **inputs)


def real_states(model, **inputs):
    states = model(**inputs).last_hidden_state
    return states[inputs["attention_mask"] == 1] if "attention_mask" in inputs else states
