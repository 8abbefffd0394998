"""`python -m fastformer tune`: time each choice on this GPU, check the winners, and save them."""

import os
import tempfile
from argparse import ArgumentError
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from tqdm import tqdm

from ...kernels import tuned
from ...ops import routing
from ..clock import Clock
from . import attention, ladders, rows
from .session import Experiment, Finding, Session


def experiments(device: torch.device) -> list[Experiment]:
    """What matters most comes first, and a hand-off after the tiles that it competes with."""
    common, rare = attention.contests(device)
    return [
        *common,
        *rows.contests(device),
        *ladders.for_layer_norm(),
        *ladders.for_attention(64),
        *rare,
        *ladders.for_attention(128),
        *ladders.for_attention(256),
    ]


def _earlier_choices(folder: Path, device: torch.device) -> dict[str, tuned.Choice]:
    """A run that is short, or narrowed by `only`, adds to the table that is there."""
    table, _ = tuned.look_in(folder, tuned.identity(device.index))
    return dict(table.choices)


def _line(name: str, finding: Finding) -> str:
    gain = finding.default_seconds / finding.seconds
    times = f"{1e6 * finding.default_seconds:8.1f} to {1e6 * finding.seconds:8.1f} us"
    return f"{name:56}{times} {gain:5.2f}x  {finding.remark}"


def _run(session: Session, chosen: Sequence[Experiment], seconds: float, folder: Path) -> int:
    """Returns how many were decided. Each is saved at once, so an interruption loses no other."""
    end, decided = session.clock.now() + seconds, 0
    for index, experiment in enumerate(tqdm(chosen, "Tuning", unit="choice", leave=False)):
        now = session.clock.now()
        if now >= end:
            break
        # Twice an even share, since most finish early and the first matter most.
        deadline = now + (end - now) * min(1, 2 / (len(chosen) - index))
        try:
            finding = experiment.run(session, deadline)
        except torch.OutOfMemoryError:
            tqdm.write(f"{experiment.name}: the GPU's memory is too small. Try fewer --tokens.")
            continue
        if finding is not None:
            session.choices[experiment.name] = finding.choice
            tuned.save(folder, session.device.index, session.choices)
            tqdm.write(_line(experiment.name, finding))
            decided += 1
    return decided


def tune(
    clock: Clock, seconds: float, tokens: int, only: str = "", folder: Path | None = None
) -> None:
    device, folder = clock.device, folder or tuned.cache_folder()
    with routing.backend("auto"), torch.cuda.device(device):
        known = experiments(device)
        if not (chosen := [one for one in known if only.lower() in one.name.lower()]):
            names = "".join(f"\n  {one.name}" for one in known)
            raise ArgumentError(None, f"no choice has {only!r} in its name. These exist:{names}")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fails now, and not after the first contest
        print(f"Tuning {len(chosen)} choices on {torch.cuda.get_device_name(device)}.")
        print("Each line gives the default's time, the winner's, and the gain.", flush=True)
        workers = min(len(os.sched_getaffinity(0)) - 2, 8)
        with closing(Session(clock, tokens, _earlier_choices(folder, device), workers)) as session:
            decided = _run(session, chosen, seconds, folder)
    if left := len(chosen) - decided:
        print(f"{left} were left as they were: time ran out, or no other candidate fits this GPU.")
    if decided:
        print(f"Saved {folder / tuned.file_name(tuned.identity(device.index))}")
