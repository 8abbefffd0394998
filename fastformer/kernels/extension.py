"""The CUDA extension: loading it, and turning tensors into the addresses and sizes it takes."""

import importlib
import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from .. import compat
from ..reference.rates import dropout_constants
from . import tuned

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "quick_gelu")  # as in csrc/cuda/api.h
MANY_ROWS = 8192
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


@cache
def _cuda_build() -> ModuleType:
    return importlib.import_module("fastformer._C")


@cache
def load_error() -> str | None:
    """Why the extension cannot be imported, if it cannot. Starts no CUDA context."""
    try:
        _cuda_build()
    except ModuleNotFoundError:
        return "the CUDA extension was not built"
    except ImportError as error:
        return f"the CUDA extension does not load: {error}"
    return None


@cache
def device_error(index: int) -> str | None:
    """Why the extension cannot run on a GPU, such as a driver too old for its CUDA runtime."""
    if error := load_error():
        return error
    with torch.cuda.device(index):
        error = _cuda_build().probe(index)
    return _warn_once(error) if error else None


@cache
def _warn_once(error: str) -> str:
    """Once for all GPUs. Unlike an extension that was left out, this one was meant to run."""
    reason = f"the CUDA extension cannot run here: {error}"
    if "driver" in error:
        reason += ". Update the NVIDIA driver: a build with CUDA 13 needs version 580 or later"
    elif "PTX" in error or "kernel image" in error:
        reason += ". Update the NVIDIA driver, or build with this GPU in FASTFORMER_CUDA_ARCHS"
    warnings.warn(f"fastformer falls back to torch's own ops: {reason}", stacklevel=1)
    return reason


def _queue(tensor: Tensor) -> tuple[int, int]:
    """The (device, stream) to launch on."""
    if not tensor.is_cuda:
        raise RuntimeError(f"the CUDA extension needs CUDA tensors, got one on {tensor.device}")
    device = tensor.get_device()
    return device, compat.current_stream(device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor as rows of adjacent elements, and their stride."""
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor, width
    tensor = tensor.reshape(-1, width)
    return (tensor, tensor.stride(0)) if tensor.stride(1) == 1 else (tensor.contiguous(), width)


def height_choice_name(rows: int) -> str:
    return "activation, many rows" if rows >= MANY_ROWS else "activation, few rows"


def activation_height(device: int, rows: int) -> int:
    """A block's rows. Tall ones keep the partial sums small, and short ones fill the GPU."""
    chosen = tuned.choice(device, height_choice_name(rows))
    return chosen[0] if chosen else 128 if rows >= MANY_ROWS else 32


def bias_activation(
    y: Tensor | None,
    x: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    grads: tuple[Tensor, Tensor, Tensor | None] | None = None,
    *,
    places: Tensor | None = None,
) -> None:
    """Fill `y` if it is there. Given `grads` = (dy, dx, d_bias), fill the last two as well.

    `places` is contiguous int64: for each row, the row whose dropout mask it takes.
    """
    module, queue = _cuda_build(), _queue(x)
    width = x.shape[-1]
    rows = x.numel() // width
    x, x_stride = _matrix(x)
    height = activation_height(queue[0], rows)
    problem = (
        queue, _DTYPES[x.dtype], ACTIVATIONS.index(activation), rows, width, height,
        x.data_ptr(), x_stride, _address(bias), _DTYPES[x.dtype if bias is None else bias.dtype],
        _address(seed), _address(places), *dropout_constants(dropout_p), _address(y),
    )  # fmt: skip
    if grads is None:
        module.bias_activation_forward(*problem)
        return
    dy, dx, d_bias = grads
    if dy.dtype != x.dtype:
        raise TypeError(f"the incoming gradient is {dy.dtype}, expected {x.dtype}")
    dy, dy_stride = _matrix(dy)
    partials = None
    if d_bias is not None:
        partials = compat.empty_matrix(-(-rows // height), width, torch.float32)
    module.bias_activation_backward(
        *problem, dy.data_ptr(), dy_stride, dx.data_ptr(), _address(partials), _address(d_bias)
    )


def gated_activation(
    y: Tensor | None,
    x: Tensor,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    grads: tuple[Tensor, Tensor] | None = None,
    *,
    places: Tensor | None = None,
) -> None:
    """Fill `y` if it is there, and given `grads` = (dy, dx), `dx` too. All are contiguous."""
    module, width = _cuda_build(), x.shape[-1]
    problem = (
        _queue(x), _DTYPES[x.dtype], ACTIVATIONS.index(activation), x.numel() // width, width // 2,
        x.data_ptr(), _address(seed), _address(places), *dropout_constants(dropout_p), _address(y),
    )  # fmt: skip
    if grads is None:
        module.gated_activation_forward(*problem)
    elif grads[0].dtype != x.dtype:
        raise TypeError(f"the incoming gradient is {grads[0].dtype}, expected {x.dtype}")
    else:
        module.gated_activation_backward(*problem, *map(_address, grads))


def cached_attention(
    out: Tensor, qkv: Tensor, cache: Tensor, origins: Tensor, step: Tensor,
    scale: float, distances: Tensor | None,
) -> None:  # fmt: skip
    module, queue = _cuda_build(), _queue(qkv)
    rows, positions, _, heads, dim = cache.shape
    reach = 0 if distances is None else distances.shape[1] // 2
    addresses = map(_address, (distances, qkv, cache, origins, step, out))
    module.cached_attention(
        queue, _DTYPES[qkv.dtype], rows, positions, heads, dim, scale, reach, *addresses
    )


def beam_topk(
    outputs: tuple[Tensor, Tensor], logits: Tensor, scores: Tensor,
    k: int, banned: list[int], normalize: bool, normalizers: Tensor | None,
) -> None:  # fmt: skip
    module, queue = _cuda_build(), _queue(logits)
    candidates = scores.new_empty((*scores.shape, k), dtype=torch.int64)
    addresses = map(_address, (logits, scores, normalizers, candidates, *outputs))
    sizes = (*scores.shape, logits.shape[1], k, normalize, *[*banned, -1, -1][:2])
    module.beam_topk(queue, _DTYPES[logits.dtype], *sizes, logits.stride(0), *addresses)
