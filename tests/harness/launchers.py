"""Watching the last Python call before a launch: Triton's launcher, or the extension's function.

Import this before a kernel is first launched.
"""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock

from fastformer.kernels import extension

# Those of our Triton kernels that were ever loaded. Torch has Triton kernels of its own.
TRITON_NAMES = set()

if find_spec("triton"):
    from triton.backends.nvidia.driver import CudaLauncher

    _initialise = CudaLauncher.__init__

    def _keeping_metadata(launcher, source, metadata):
        """A launcher forgets which kernel it was made for."""
        _initialise(launcher, source, metadata)
        launcher.kernel_metadata = metadata
        if hasattr(source, "fn") and source.fn.fn.__module__.startswith("fastformer"):
            TRITON_NAMES.add(metadata.name)

    CudaLauncher.__init__ = _keeping_metadata


@contextmanager
def triton_launches():
    """A list that receives the metadata (name, hash, shared, ...) of each launch of ours."""
    launched, call = [], CudaLauncher.__call__

    def watched(launcher, *args):
        if launcher.kernel_metadata.name in TRITON_NAMES:
            launched.append(launcher.kernel_metadata)
        return call(launcher, *args)

    with mock.patch.object(CudaLauncher, "__call__", watched):
        yield launched


@contextmanager
def extension_calls(names):
    """A list that receives the name of each call to one of these functions of the extension."""
    called, module = [], extension._cuda_build()

    def watched(name, function):
        def call(*args):
            called.append(name)
            return function(*args)

        return call

    with ExitStack() as stack:
        for name in names:
            function = watched(name, getattr(module, name))
            stack.enter_context(mock.patch.object(module, name, function))
        yield called
