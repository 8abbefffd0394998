"""How this folder's runs were made: `python make.py`, with a checkout of 32dc983 and its
examples/ on PYTHONPATH.

Each folder is a copy of a run after its checkpoint at step 2. `*.finished.safetensors` holds the
weights that the same run went on to reach.
"""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
SIZES = "--layers 1 --width 8 --heads 1 --dropout 0 --save-every 2 --precision fp32 --vocab 70"
COMMANDS = {
    "pretrain_bert": [
        *(HERE / "prose.txt", "--held-out", HERE / "prose.txt"),
        *f"--steps 6 --batch 4 --max-length 16 --held-out-batches 1 {SIZES}".split(),
    ],
    "translate": [
        *("train", HERE / "source.txt", HERE / "target.txt"),
        *f"--epochs 2 --batch-tokens 14 --feed-forward 8 {SIZES}".split(),
    ],
}


def make(name: str) -> None:
    script = importlib.import_module(name)
    schedule = script.set_learning_rate

    def copy_at_step_2(optimizer, peak, step, *rest) -> None:
        if step == 2:
            shutil.copytree(out, HERE / name)
        schedule(optimizer, peak, step, *rest)

    with tempfile.TemporaryDirectory() as out:
        sys.argv = [name, *map(str, COMMANDS[name]), "--out", out]
        args = script.parse()
        with mock.patch.object(script, "set_learning_rate", copy_at_step_2):
            script.train(args) if name == "translate" else script.pretrain(args)
        shutil.copy(Path(out, "model.safetensors"), HERE / f"{name}.finished.safetensors")
    (HERE / name / "loss.png").unlink(missing_ok=True)


if __name__ == "__main__":
    for name in COMMANDS:
        make(name)
