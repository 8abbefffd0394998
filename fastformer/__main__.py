"""What is installed, whether it is right on this machine, and what it gains over stock torch."""

import argparse
import json
import math
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

import torch

from . import __version__, native
from .diagnostics import demo
from .diagnostics.clock import Clock
from .diagnostics.demo import Sizes
from .diagnostics.selfcheck import check_ops
from .kernels import extension, tuned
from .ops import routing

_SIZES = {"cuda": Sizes(64, 256, 512, 3), "cpu": Sizes(16, 48, 128, 2)}
_SERVED_SIZES = Sizes(32, 48, 384, 6)  # MiniLM's layers


def _describe(device: torch.device) -> dict[str, str]:
    triton = next((d.version for d in metadata.distributions(name="triton")), "not installed")
    facts = {
        "Versions": f"fastformer {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton}",
        "GPU": torch.cuda.get_device_name(device) if device.type == "cuda" else "none",
        "CUDA extension": extension.load_error() or "loaded",
        "Native CPU engine": native.load_error() or f"loaded, with {native.instruction_set()}",
    }
    for name, cuda_cpp in (("Triton", False), ("CUDA", True)):
        reason = routing.obstacle(torch.empty(0, device=device), cuda_cpp)
        facts[f"{name} kernels"] = f"not used, since {reason}" if reason else "in use"
    if device.type == "cuda":
        untuned = "none. `python -m fastformer tune` makes one"
        facts["Tuned table"] = str(tuned.table(device.index).path or untuned)
    print(*(f"{name}: {fact}" for name, fact in facts.items()), sep="\n")
    return facts


def _check(device: torch.device) -> bool:
    print("\nOutputs and gradients against float64")
    dtypes = [torch.float32, torch.bfloat16] + [torch.float16] * (device.type == "cuda")
    passed = True
    for name, dtype, path, worst in check_ops(device, dtypes):
        result = f"allowed {worst.allowed:.1e}  {'ok' if worst.ok else 'WRONG ' + worst.name}"
        print(
            f"  {name:24}{str(dtype)[6:]:10}{path:11}error {worst.error:.1e}  {result}", flush=True
        )
        passed &= worst.ok
    verdict = demo.check_training(device, 10)
    print(f"  10 losses of an accelerated nn.Transformer are within {verdict.error:.1e}: ", end="")
    print("ok" if verdict.ok else "WRONG", flush=True)
    return passed and verdict.ok


def _settings(sizes: Sizes) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes._asdict().items())


def _time_serving(sizes: Sizes) -> list[demo.ServingCost]:
    engine = "torch's oneDNN" if native.load_error() else "the native CPU engine"
    print(f"\nServing a frozen nn.TransformerEncoder on {engine}, {_settings(sizes)}")
    print(f"  {'':31}{'stock':>9}{'ours':>12}{'least cosine':>25}")
    rows = []
    for row in demo.serving(sizes):
        times = f"{row.stock_ms:9.1f} ms{row.ms:9.1f} ms{row.stock_ms / row.ms:7.2f}x"
        cosine = f"{row.least_cosine:14.6f}{'' if row.ok else '  WRONG'}"
        print(f"  {row.batch:22}{row.dtype:9}{times}{cosine}", flush=True)
        rows.append(row)
    return rows


def _time_training(clock: Clock, sizes: Sizes) -> dict[str, object]:
    gpu, kernels, steps = clock.device.type == "cuda", [], []
    print(f"\nWith dropout {demo.RATE}, {_settings(sizes)}, in {'bfloat16' if gpu else 'float32'}")
    if gpu:
        print(f"  {'Forward and backward':26}{'stock':>9}{'ours':>12}")
        for name, stock_ms, ms in demo.kernels(clock, sizes):
            print(f"    {name:24}{stock_ms:9.3f} ms{ms:9.3f} ms{stock_ms / ms:7.2f}x", flush=True)
            kernels.append({"name": name, "stock_ms": stock_ms, "ms": ms})
    print("  Training an nn.Transformer on padded batches")
    for step in demo.whole_steps(clock, sizes):
        steps.append(step._asdict())
        kept = "" if step.kept_mib is None else f"{step.kept_mib:9.1f} MiB kept for backward"
        gain = steps[0]["ms"] / step.ms
        print(f"    {step.name:24}{step.ms:9.1f} ms per step{gain:7.2f}x{kept}", flush=True)
    return {"sizes": sizes._asdict(), "kernels": kernels, "steps": steps}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0 and finite, got {text}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m fastformer", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--sizes",
        type=_positive(int),
        nargs=4,
        metavar=tuple(map(str.upper, Sizes._fields)),
        help="of the timed models (default on a GPU: %d %d %d %d)" % _SIZES["cuda"],  # noqa: UP031
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the timings there too")
    parser.add_argument("--check-only", action="store_true", help="leave out the timing")
    purpose = "time the kernels' settings on this GPU, and save the best for later processes"
    commands = parser.add_subparsers(dest="command")
    add = commands.add_parser(
        "tune", help=purpose, description=purpose, allow_abbrev=False
    ).add_argument
    add("--seconds", type=_positive(float), default=300, help="the time budget (default: 300)")
    add("--tokens", type=_positive(int), default=16384, help="in a batch (default: 16384)")
    add("--only", default="", metavar="TEXT", help="tune the choices whose names hold this")
    add("--output", type=Path, metavar="FOLDER", help="save there, and not in the cache folder")
    return parser


def _tune(args: argparse.Namespace, clock: Clock) -> int:
    if reason := routing.triton_obstacle(torch.empty(0, device=clock.device)):
        raise argparse.ArgumentError(None, f"there is nothing to tune, since {reason}")
    from .diagnostics.tuning import tune  # which imports Triton

    try:
        tune(clock, args.seconds, args.tokens, args.only, args.output)
    except KeyboardInterrupt:
        print("\nInterrupted. Every choice that was printed is saved.", file=sys.stderr)
        return 130
    return 0


def _report(args: argparse.Namespace, clock: Clock) -> int:
    sizes = Sizes(*args.sizes or _SIZES[clock.device.type])
    if sizes.length < 3 or sizes.width % sizes.heads:
        raise argparse.ArgumentError(
            None, f"--sizes needs a length from 3 on, and a width that {sizes.heads} heads divide"
        )
    if args.json:
        args.json.open("a").close()  # fails now, and not after a minute
    facts, passed = _describe(clock.device), _check(clock.device)
    timings = {} if args.check_only else _time_training(clock, sizes)
    if clock.device.type == "cpu" and not args.check_only:
        served = _time_serving(sizes if args.sizes else _SERVED_SIZES)
        timings["serving"] = [row._asdict() for row in served]
        passed &= all(row.ok for row in served)
    results = {"machine": facts, "correct": passed, **timings}
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0 if passed else 1


def main(arguments: Sequence[str] | None = None, make_clock: Callable[..., Clock] = Clock) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.command and (args.sizes or args.json):
        parser.error("--sizes and --json belong to the timing, and not to tune")
    if args.check_only and (args.command or args.sizes):
        parser.error("--check-only times nothing, so it takes neither --sizes nor tune")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    try:
        return (_tune if args.command else _report)(args, make_clock(device))
    except (OSError, argparse.ArgumentError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
