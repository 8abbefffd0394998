"""A step that runs as it is once, and is a CUDA graph from then on."""

import threading
from collections.abc import Callable

import torch

from ..compat import graph_obstacle
from ..graphs.capture import CaptureError, Graph, Pool
from ..ops import routing

_thread = threading.local()


class Replayed:
    """The step must leave its results in tensors that were there before it.

    It is handed over with each call, so that its owner and this form no cycle.
    """

    def __init__(self, device: torch.device, capturable: bool) -> None:
        self.device, self.capturable = device, capturable and device.type == "cuda"
        self.forget()

    def forget(self) -> None:
        """For when a tensor that the step uses has moved."""
        self.graph: Graph | None = None
        self.warm = False

    def __call__(self, step: Callable[[], None], worth_a_capture: bool = True) -> None:
        if self.graph is None and self.warm and self.capturable and worth_a_capture:
            self._capture(step)
        if self.graph is None:
            step()  # the first time, this compiles the kernels and allocates what they need
            self.warm = True
        else:
            self.graph()

    def _capture(self, step: Callable[[], None]) -> None:
        if reason := graph_obstacle():
            self.capturable = False
            routing.note("search", "eager", reason)
            return
        # A step keeps nothing in its graph's memory, so a thread's graphs on a stream share a pool.
        pools = vars(_thread).setdefault("pools", {})
        stream = torch.cuda.current_stream(self.device)
        # What autocast caches would be freed long before the graph is.
        low, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        try:
            if stream not in pools:
                pools[stream] = Pool(self.device)
            with torch.autocast("cuda", low, enabled, cache_enabled=False):
                self.graph = pools[stream].capture(step)
        except CaptureError as error:
            pools.pop(stream, None)
            self.capturable = False
            routing.note("search", "eager", f"its capture failed: {error}")
        else:
            routing.note("search", "graph")
