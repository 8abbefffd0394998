"""Running the example scripts in this process, at tiny sizes."""

import io
import sys
from contextlib import contextmanager
from unittest import mock

import pretrain_bert
import pytest
import safetensors.torch
import torch
import translate
from common import command_line, training

TINY = "--layers 1 --width 32 --heads 2 --save-every 4 --precision fp32"
both_scripts = pytest.mark.parametrize(
    "module", [translate, pretrain_bert], ids=["translate", "pretrain_bert"]
)


def run(module, *arguments, stdin=b""):
    with mock.patch.multiple(
        sys, argv=["example", *map(str, arguments)], stdin=io.TextIOWrapper(io.BytesIO(stdin))
    ):
        args = module.parse()
        command_line.main(lambda: args.run(args) if module is translate else module.pretrain(args))


def command(module, text, out):
    if module is translate:
        sizes = f"--epochs 2 --batch-tokens 80 {TINY}"
        return ["train", text / "de", text / "en", "--out", out, *sizes.split()]
    sizes = f"--steps 9 --batch 4 --held-out-batches 1 {TINY}"
    return [text / "prose", "--held-out", text / "prose", "--out", out, *sizes.split()]


@contextmanager
def before_step(number, action):
    schedule = training.set_learning_rate

    def scheduled(optimizer, peak, step, *rest):
        if step == number:
            action()
        schedule(optimizer, peak, step, *rest)

    with mock.patch.object(training, "set_learning_rate", scheduled):
        yield


def run_until(step, module, *arguments):
    interrupt = mock.Mock(side_effect=KeyboardInterrupt)
    with before_step(step, interrupt), pytest.raises(SystemExit, match="interrupted"):
        run(module, *arguments)


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same_training(ours, theirs):
    """Of weights that differently rounded code arrived at. One step moves a weight by some 1e-3.

    A key's bias has no gradient but rounding noise, which Adam scales up to whole steps.
    """
    assert ours.keys() == theirs.keys()
    for name in ours:
        a, b = ours[name], theirs[name]
        if name.endswith("in_proj_bias"):
            a, b = a.view(3, -1)[::2], b.view(3, -1)[::2]
        if not name.endswith("key.bias"):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            # Against zero, so that a large weight earns no more room than a small one.
            torch.testing.assert_close(
                a - b, torch.zeros_like(b), msg=lambda text, n=name: f"{n}: {text}"
            )
