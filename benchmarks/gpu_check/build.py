"""`setup.py build_ext` for this GPU alone, which is quicker than the build for all of them."""

import os
import sys

import torch

if __name__ == "__main__":
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    variables = {"FASTFORMER_REQUIRE_EXTENSION": "1", "FASTFORMER_CUDA_ARCHS": f"{major}{minor}"}
    command = [sys.executable, "setup.py", "build_ext", *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | variables)
