"""The GPU that Triton is about to compile for."""

from functools import cache

import torch
import triton

_H100_PROCESSORS = 132


@cache
def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def architecture(device: torch.device) -> int:
    """The compute capability, such as 90. For CPU tensors, that of the GPU's stand-in."""
    if device.type == "cuda":
        return _capability(device)
    return int(triton.runtime.driver.active.get_current_target().arch)


@cache
def processors(device: torch.device) -> int:
    """The number of streaming multiprocessors."""
    if device.type != "cuda":
        return _H100_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def dot_precision(dtype: torch.dtype) -> str:
    """Triton would round float32 operands to TF32 by default. Follow torch's setting instead."""
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 else "ieee"
