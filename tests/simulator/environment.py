"""The environment variables that put a new process on the simulator."""

import os

from .build import CACHE, HERE, ROOT, build
from .toolchain import obstacle, package

# Exact bounds for each tensor, race detection, and warps and blocks in reverse.
STRICT = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "SIMULATED_GPU_RACES": "1",
    "SIMULATED_GPU_ORDER": "reverse",
}
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _prepended(name: str, *paths: object) -> str:
    entries = [*map(str, paths), *os.environ.get(name, "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def require_support() -> None:
    if reason := obstacle():
        raise SystemExit(f"The simulated GPU cannot run here: {reason}.")


def environment(**settings: str) -> dict[str, str]:
    """This process's variables, with `settings` and the simulator, which is built if need be."""
    require_support()
    libraries = build()
    # Inductor's pool of compilers takes longer to start than tests' few kernels take to compile.
    variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ, **settings}
    # Triton's key does not say whether a binary holds machine code, so each kind has its folder.
    compiled = CACHE / ("assembled" if variables.get("SIMULATED_GPU_ASSEMBLE") == "1" else "ptx")
    if any("expandable_segments" in variables.get(name, "") for name in _ALLOCATOR_SETTINGS):
        variables["LD_LIBRARY_PATH"] = _prepended("LD_LIBRARY_PATH", libraries.nvml.parent)
    return variables | {
        "LD_PRELOAD": _prepended("LD_PRELOAD", libraries.driver),
        # ROOT makes a worktree import its own package, whichever one is installed.
        "PYTHONPATH": _prepended("PYTHONPATH", HERE / "site", ROOT),
        # TorchScript's fuser would hand the driver machine code, and the simulator runs only PTX.
        "PYTORCH_TENSOREXPR": "0",
        "SIMULATED_GPU_TORCH": str(libraries.torch_values),
        "SIMULATED_GPU_EXTENSION": str(libraries.extension),
        "SIMULATED_GPU_PTXAS": str(package("triton") / "backends/nvidia/bin/ptxas"),
        "TRITON_LIBCUDA_PATH": str(libraries.driver.parent),
        "TRITON_PTXAS_PATH": str(HERE / "ptxas"),
        "TRITON_PTXAS_BLACKWELL_PATH": str(HERE / "ptxas"),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor"),
    }
