"""Time candidate tiles for each row of this GPU's attention table, and print the winners.

    python -m benchmarks.sweep [--seconds 420] [--rehearse]

Candidates compile in parallel and are then timed one at a time, each kernel on its own. Every row's
timings are saved as they come. Copy a winner into `tiles.py`, and run `make compile-check`.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from .measuring import DEVICE, ON_GPU, REAL_GPU, gpu_ms
from .results import FOLDER, Results

KERNELS = ("forward", "query", "key_value")


def candidates(kernel: str, length: int) -> list[tuple[int, ...]]:
    """A program owns 16 or 32 rows per warp, or half that at a wide head."""
    short = length <= 32
    shapes = [(16, 1), (16, 2), (32, 2), (64, 4)] if short else [(64, 4), (128, 4), (128, 8)]
    grid = itertools.product(
        shapes, (16, 32) if short else (32, 64, 128), (1,) if short else (2, 3)
    )
    return [
        (other, own, warps, stages) if kernel == "key_value" else (own, other, warps, stages)
        for (own, warps), other, stages in grid
    ]


def measure(dim: int, length: int, tokens: int, timed: bool, job: tuple[str, tuple]) -> float:
    """One kernel's milliseconds with padding and dropout. Infinite if the tile does not fit."""
    from triton.runtime.errors import OutOfResources

    from fastformer.kernels.attention import ROW_TERMS, Problem, launch, tiles

    (kernel, tile), batch, heads = job, tokens // length, 12 if REAL_GPU else 1
    q, k, v, out, d_out, *grads = (
        torch.randn(batch, length, heads, dim, dtype=torch.bfloat16, device=DEVICE).transpose(1, 2)
        for _ in range(8)
    )
    kept = torch.linspace(length // 2, length, batch, device=DEVICE)
    padding, seed = (
        torch.arange(length, device=DEVICE) >= kept[:, None],
        torch.tensor([1], device=DEVICE),
    )
    strides = q.stride()
    problem = Problem(
        q.device, q.dtype, q.shape, v.shape, (strides,) * 3,
        sentences=None, padding_stride=length, mask_strides=None,
        dropout_p=0.1, causal=False, scale=dim**-0.5,
    )  # fmt: skip
    stats = torch.ones(batch, heads, 2, length, device=DEVICE)
    row_terms = torch.ones(batch, heads, length, ROW_TERMS, device=DEVICE)
    with mock.patch.object(tiles, "choose", lambda *a, **k: tiles.Plan(*[tiles.Tile(*tile)] * 3)):
        forward = launch.forward_launch(problem, strides)
        query, key_value = launch.backward_launches(problem, *[strides] * 5)
    own = {
        "forward": partial(forward, out, stats),
        "query": partial(query, grads[0], None, None, out, stats, d_out, row_terms),
        "key_value": partial(key_value, *grads[1:], d_out, row_terms),
    }
    step = partial(own[kernel], q, k, v, None, None, padding, None, seed, None)
    try:
        step()
    except OutOfResources:
        return float("inf")
    milliseconds = gpu_ms(step, 10, 0.5) if timed else 0.0
    return milliseconds if REAL_GPU else 0.0  # the simulator's time means nothing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=360, help="start no row after this")
    parser.add_argument("--rehearse", action="store_true", help="one tiny row, to test this script")
    parser.add_argument("--results", type=Path, default=FOLDER)
    args, start = parser.parse_args(), time.monotonic()
    if not (ON_GPU if args.rehearse else REAL_GPU):
        parser.error("there is no GPU to time, and the simulator can only --rehearse")
    path = args.results / "sweeps" / Results(args.results).path.name
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [(64, 512), (64, 2048), (64, 128), (64, 32), (128, 2048), (128, 32)]
    timings = {}
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")
    ) as pool:
        for dim, length in rows[3:4] if args.rehearse else rows:
            if time.monotonic() - start > args.seconds:
                break
            jobs = [
                (k, tile)
                for k in KERNELS
                for tile in candidates(k, length)[: 1 if args.rehearse else None]
            ]
            if REAL_GPU:
                list(pool.map(partial(measure, dim, length, 2 * length, False), jobs))
            tokens = length if args.rehearse else 32768
            times = {job: measure(dim, length, tokens, True, job) for job in jobs}
            best = [min((job for job in jobs if job[0] == k), key=times.get) for k in KERNELS]
            print(
                f"({dim}, {length}): Plan({', '.join(f'Tile{tile}' for _, tile in best)}),",
                flush=True,
            )
            timings[f"dim {dim}, length {length}"] = {
                f"{k} {t}": round(ms, 4) for (k, t), ms in times.items() if ms < float("inf")
            }
            path.write_text(json.dumps(timings, indent=1) + "\n")


if __name__ == "__main__":
    main()
