"""The training loop. A script supplies its model, its loss and its measurements as a `Task`."""

import argparse
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .command_line import UsageError, flags
from .place import Place
from .run import Run


class Task(ABC):
    model: nn.Module  # it has `save_pretrained`
    module: nn.Module  # the model, or a module around it, whose `forward` gives the loss
    optimizer: torch.optim.Optimizer
    steps: int

    @abstractmethod
    def loss(self, module: nn.Module, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's loss, through the wrapped `module`, and the values to show beside the bar.

        The batch must follow from `step` alone, so that a resumed run sees the same data.
        """

    @abstractmethod
    def measure(self, step: int, means: dict[str, float]) -> Any:
        """A checkpoint's entry in the history, or None. `means` are of the values shown."""

    def report(self, history: list[Any], folder: Path) -> None:  # noqa: B027 (it is optional)
        """Write whatever else goes beside the model."""


def padded(rows: list[list[int]], value: int = 0) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + [value] * (longest - len(row)) for row in rows])


def adjustable_settings(args: argparse.Namespace, place: Place, *names: str) -> dict[str, object]:
    """What changes a run's results, but need not end it: the loop's own, and the options named."""
    return flags(args, "learning_rate", "warmup", "dropout", *names) | {
        "--precision": place.precision(args.precision),
        "process count": place.ranks,
    }


def set_learning_rate(
    optimizer: torch.optim.Optimizer, peak: float, step: int, warmup: int, total: int
) -> None:
    """Linear warm-up, then linear decay to zero."""
    warmup = min(warmup, total // 2)
    rate = peak * min((step + 1) / max(warmup, 1), (total - step) / (total - warmup))
    for group in optimizer.param_groups:
        group["lr"] = rate


def fit(task: Task, run: Run, args: argparse.Namespace) -> None:
    place, model, optimizer, first = run.place, task.model, task.optimizer, run.record.step
    run.restore(model, optimizer)
    if first >= task.steps:
        place.say(f"nothing to train: the run is at step {first}, and {task.steps} are asked for")
        place.on_leader(_export, task, run)  # it may have died between its state and its model
    module = place.wrap(task.module, graphs=not args.no_graphs)
    recent: dict[str, list[Tensor]] = {}
    steps = range(first, task.steps)
    hidden = not (place.leads and steps)
    with tqdm(steps, initial=first, total=task.steps, unit="step", disable=hidden) as bar:
        for step in bar:
            # A seed per step and rank: resuming repeats the same run, and ranks drop differently.
            torch.manual_seed(hash((args.seed, step, place.rank)))
            set_learning_rate(optimizer, args.learning_rate, step, args.warmup, task.steps)
            with place.autocast(args.precision):
                loss, shown = task.loss(module, step)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            for name, value in shown.items():
                recent.setdefault(name, []).append(value.detach())
            if step % 10 == 0:  # reading a value waits for the GPU
                bar.set_postfix({name: f"{value.item():.3f}" for name, value in shown.items()})
            if (step + 1) % args.save_every == 0 or step + 1 == task.steps:
                means = {name: torch.stack(v).nanmean().item() for name, v in recent.items()}
                place.on_leader(_checkpoint, task, run, step + 1, means, args.precision)
                recent.clear()
    place.say(f"the model is in {run.folder}")


def _checkpoint(task: Task, run: Run, step: int, means: dict[str, float], precision: str) -> None:
    if not all(parameter.isfinite().all() for parameter in task.model.parameters()):
        raise UsageError(f"the weights are not finite at step {step}: lower --learning-rate")
    task.model.eval()
    with torch.no_grad(), run.place.autocast(precision):
        entry = task.measure(step, means)
    task.model.train()
    run.record.progress["step"] = step
    if entry is not None:
        run.record.progress["history"].append(entry)
    try:
        run.save(task.model, task.optimizer)
        _export(task, run)
    except UsageError as error:
        raise UsageError(f"{error}. --resume continues from the last checkpoint") from None


def _export(task: Task, run: Run) -> None:
    run.export(task.model)
    task.report(run.record.progress["history"], run.folder)
