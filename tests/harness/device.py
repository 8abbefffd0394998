"""The device that the tests run on: a GPU, real or simulated, or else the CPU."""

import torch

from tests import simulator

ON_GPU = torch.cuda.is_available()
SIMULATED = ON_GPU and simulator.ACTIVE
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
