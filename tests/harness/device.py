"""Picks the GPU, or installs its stand-ins. Import this before anything imports Triton."""

import torch

from fastformer.kernels import extension

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

if not ON_GPU:
    from . import host_build, strict_interpreter

    strict_interpreter.install()
    extension.host_build = host_build.module()
