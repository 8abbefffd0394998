"""One JSON file per device. A case's rows always come from one run, so their ratios are fair."""

import json
import os
import platform
import re
import shutil
import subprocess
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import torch

from .measuring import ON_GPU, SIMULATED

FOLDER = Path(__file__).parent / "results"
SIMULATOR = "simulator"  # the name of its file
# Figures that hold a device's time, which the simulator does not model.
DEVICE_TIMES = {"wall_ms", "gpu_ms", "share_of_matrix_rate", "share_of_copy_rate"}


def file_stem(title: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", title.lower())


def _commit() -> str:
    if commit := os.environ.get("COMMIT"):  # for a copy of the tree that has no history
        return commit
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty"]
    found = subprocess.run(command, cwd=FOLDER.parent, capture_output=True, text=True, check=False)
    return found.stdout.strip() or "unknown"


def environment() -> dict:
    names = ("torch", "triton", "transformers", "liger-kernel", "flash-attn")
    versions = {name: d.version for name in names for d in metadata.distributions(name=name)}
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    device = model[1] if model else platform.machine()
    if SIMULATED:
        device = "Simulated sm_{}{} on {}".format(*torch.cuda.get_device_capability(), device)
    elif ON_GPU:
        device = torch.cuda.get_device_name()
    return {
        "device": device,
        "threads": torch.get_num_threads(),
        "versions": versions | {"python": platform.python_version()},
        "commit": _commit(),
        "run": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


class Results:
    def __init__(self, folder: Path) -> None:
        self.environment = environment()
        name = SIMULATOR if SIMULATED else self.environment["device"] if ON_GPU else "cpu"
        self.path = folder / f"{file_stem(name)}.json"

    def add(self, group: str, case: str, implementation: str, row: dict) -> None:
        """Saved at once, so that a run which is cut short keeps what it measured."""
        if SIMULATED and (times := DEVICE_TIMES & row.keys()):
            raise ValueError(f"the simulator cannot measure {', '.join(sorted(times))}")
        groups = json.loads(self.path.read_text()) if self.path.exists() else {}
        cases = groups.setdefault(group, {})
        if cases.get(case, {}).get("environment") != self.environment:
            cases[case] = {"environment": self.environment, "rows": {}}
        cases[case]["rows"][implementation] = {
            name: float(f"{value:.4g}") if isinstance(value, float) else value
            for name, value in row.items()
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(groups, indent=1) + "\n")
        partial.replace(self.path)
