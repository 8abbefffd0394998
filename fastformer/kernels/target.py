"""The GPU that Triton is about to compile for."""

from functools import cache

import torch


@cache
def architecture(device: torch.device) -> int:
    """The compute capability, such as 90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def processors(device: torch.device) -> int:
    """The number of streaming multiprocessors."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def dot_precision(dtype: torch.dtype, device: torch.device) -> str:
    """Whether float32 takes one TF32 matmul or three, following torch's setting."""
    if architecture(device) < 80:  # which has no TF32
        return "ieee"
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 else "tf32x3"
