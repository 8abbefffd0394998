"""The options that both scripts share, and how a failure is shown."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist


class UsageError(Exception):
    """Something the user can put right. It is shown without a traceback."""


EXPECTED_ERRORS = (UsageError, OSError, ValueError)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def _number(kind: type, low: float, high: float, wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) < high:
            raise argparse.ArgumentTypeError(f"must be {wanted}, got {text}")
        return value

    return number


positive = _number(int, 1, math.inf, "at least 1")
count = _number(int, 0, math.inf, "at least 0")
rate = _number(float, 0, math.inf, "finite and at least 0")
share = _number(float, 0, 1, "at least 0 and below 1")


def add_precision(parser: argparse.ArgumentParser) -> None:
    choices = ("auto", "bf16", "fp32")
    parser.add_argument("--precision", choices=choices, default="auto", help="bf16 where fast")


def add_training_options(parser: argparse.ArgumentParser, warmup: int, save_every: int) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, help="folder for the model and the run's state")
    add("--resume", action="store_true", help="continue the run in --out")
    add("--dropout", type=share, default=0.1, help="dropout rate")
    add("--learning-rate", type=rate, default=2e-3, help="at the end of the warm-up")
    add("--warmup", type=count, default=warmup, help="steps")
    add("--save-every", type=positive, default=save_every, help="steps between checkpoints")
    add("--seed", type=int, default=0, help="for the weights, the batches and dropout")
    add("--no-graphs", action="store_true", help="train without CUDA graphs, in less memory")
    add_precision(parser)


def flags(args: argparse.Namespace, *names: str) -> dict[str, object]:
    """Some options' values, under the names that the user types."""
    return {f"--{name.replace('_', '-')}": getattr(args, name) for name in names}


def main(function: Callable[[], None]) -> None:
    try:
        function()
    except EXPECTED_ERRORS as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError as error:
        sys.exit(f"error: {error}\nUse smaller batches, or train with --no-graphs.")
    except KeyboardInterrupt:
        sys.exit("interrupted: the last checkpoint is intact, and --resume continues from it")
    finally:
        if dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
