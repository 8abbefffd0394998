"""How this folder's runs were made: `python -m tests.examples.runs_945e79a.make` at commit 945e79a.

They hold version 2 of the training state, and are otherwise like those of ../runs_32dc983.
"""

import importlib
import shutil
import tempfile
from pathlib import Path

from ..runs_32dc983.make import COMMANDS
from ..scripts import run, run_until

HERE = Path(__file__).parent


def make(name: str) -> None:
    script = importlib.import_module(name)
    with tempfile.TemporaryDirectory() as out:
        run_until(2, script, *COMMANDS[name], "--out", out)
        shutil.copytree(out, HERE / name, ignore=shutil.ignore_patterns("loss.png", ".lock"))
        run(script, *COMMANDS[name], "--out", out, "--resume")
        shutil.copy(Path(out, "model.safetensors"), HERE / f"{name}.finished.safetensors")


if __name__ == "__main__":
    for name in COMMANDS:
        make(name)
