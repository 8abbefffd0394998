"""The process that runs one tree's steps. It answers each line of its input with a line of JSON.

An earlier commit runs this file too, and `steps` with it. So both may use only those names of
fastformer and of the simulator that the commit has.
"""

import gc
import json
import os
import sys
from functools import partial

import torch

import fastformer as ff
from tests import simulator

from .. import steps

CASES = {
    "BERT-base fine-tuning, batch 32, SST-2 lengths": steps.fine_tuning,
    "BART-base fine-tuning, batch 32, Multi30k lengths": steps.bart_training,
    "ViT, base size, fine-tuning, 8 images": partial(steps.encoder_training, "ViT"),
    "BERT-base inference, batch 1, length 128": steps.inference,
}


class Commands:
    def package(self) -> str:
        return ff.__file__

    def prepare(self, case: str, batches: int, sizes: dict[str, int]) -> float:
        """Builds the case and warms it up. Returns the launches of a step."""
        torch.manual_seed(0)
        self.step, self.batches = CASES[case]("fastformer, skip_padding", batches, **sizes), batches
        for _ in range(2):  # compiles, and fills the allocator's cache
            self._all_batches()
        gc.collect()  # or the previous case's model would be freed during a turn
        return simulator.trace(self._all_batches).count_of("launch") / batches

    def turn(self) -> float:
        """The host's milliseconds for a step, over one pass through the batches."""
        return 1000 * simulator.host_seconds(self._all_batches) / self.batches

    def _all_batches(self) -> None:
        for _ in range(self.batches):
            self.step()


def main() -> None:
    # Whatever a library prints goes to stderr, so that it cannot be taken for an answer.
    answers, commands = os.fdopen(os.dup(1), "w"), Commands()
    os.dup2(2, 1)
    with simulator.without_values():
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(commands, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
