"""A step that runs as it is once, and is a CUDA graph from then on."""

from collections.abc import Callable

import torch

from ..compat import graph_obstacle
from ..engine.ledger import Ledger, memory_obstacle
from ..graphs.admission import Admission
from ..graphs.cache import AFTER_WARM_UP
from ..graphs.capture import CaptureError, Graph, Pool, uncached_autocast
from ..ops import routing

ANY_STEP = "step"  # what fails to be captured for one search would fail for the next


class StepGraphs:
    """Captures the steps of a model's searches on one stream.

    A step keeps nothing in its graph's memory, so all share a pool, also between threads.
    """

    def __init__(self, device: torch.device, ledger: Ledger, admission: Admission) -> None:
        self.device, self.ledger, self.admission = device, ledger, admission
        self.pool: Pool | None = None
        self.most_rows = 0

    def _obstacle(self) -> str | None:
        if self.ledger.phase == "warm":
            return AFTER_WARM_UP
        reason = memory_obstacle() or self.admission.recent_failure(ANY_STEP) or graph_obstacle()
        if reason is None and self.ledger.phase != "warming":
            return self.admission.budget_obstacle(ANY_STEP)
        return reason

    def make_room(self, rows: int) -> None:
        """A larger step could use none of the pool's blocks, so it starts another."""
        if rows > self.most_rows and self.ledger.phase != "warm":
            self.pool, self.most_rows = None, rows

    def capture(self, step: Callable[[], None]) -> Graph | str:
        if reason := self._obstacle():
            return reason
        self.admission.spend(1)
        try:
            if (pool := self.pool) is None:
                torch.cuda.empty_cache()  # only this returns a dead pool's memory
                pool = self.pool = Pool(self.device)
            with uncached_autocast():
                graph = pool.capture(step)
        except (CaptureError, torch.OutOfMemoryError) as error:
            self.pool = None
            return self.admission.fail(ANY_STEP, f"its capture failed: {error}".splitlines()[0])
        self.admission.succeed(ANY_STEP)
        self.ledger.captures += 1
        return graph


class Replayed:
    """The step must leave its results in tensors that were there before it.

    It is handed over with each call, so that its owner and this form no cycle.
    """

    def __init__(self, graphs: StepGraphs | None) -> None:
        self.graphs = graphs
        self.refusal: str | None = None  # why the present search has got no graph
        self.steps = 0  # of the present search
        self.forget()

    def start(self) -> None:
        """For each search, which may ask for a graph again."""
        self.refusal, self.steps = None, 0

    def forget(self) -> None:
        """For when a tensor that the step uses has moved."""
        self.graph: Graph | None = None
        self.has_run = False

    def __call__(self, step: Callable[[], None], worth_a_capture: bool = True) -> None:
        self.steps += 1
        if self.graph is None and self.has_run and worth_a_capture and self.refusal is None:
            self._capture(step)
        if self.graph is None:
            step()  # the first time, this compiles the kernels and allocates what they need
            self.has_run = True
        else:
            self.graph()

    def _capture(self, step: Callable[[], None]) -> None:
        if self.graphs is None:
            return
        if isinstance(graph := self.graphs.capture(step), str):
            self.refusal = graph
            routing.note("search", "eager", graph)
        else:
            self.graph = graph
            routing.note("search", "graph")
