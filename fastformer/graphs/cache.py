"""Finding or capturing the graph for a call, and replaying it."""

import threading
from collections.abc import Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

from .. import compat
from ..engine.ledger import Ledger, memory_obstacle
from ..engine.run import Pass
from ..engine.state import note_eager
from ..ops import routing
from .admission import Admission
from .autograd import EagerActivations, ReplayedActivations, attach
from .capture import CaptureError, numeric_modes
from .eager import run_eagerly
from .fingerprint import Fingerprint, fingerprint
from .inputs import capacities_for
from .job import Job, Operand
from .lanes import MOST_LANES, Key, Lane, Lanes
from .obstacles import drops_in_torch, obstacle
from .program import Program, Trained
from .sink import Sink

AFTER_WARM_UP = "warm_up did not meet such a call"
_CAPTURES_PER_GRAPH = 8  # a growing pool drops its graphs, so each may be captured several times
# Where memory is the bound:
_SHARE_OF_MEMORY = 1 / 16  # of the GPU's
_BYTES_PER_GRAPH = 2**21  # an allowance for what the driver keeps, which torch does not see
_BUDGET = 512


@cache
def _most_bytes(device: torch.device) -> float:
    return _SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory


def _form(operand: Operand) -> Hashable:
    """All that a graph bakes in of an input, but for its sizes."""
    (x, layout), tables = operand, operand.layout.rotary
    masks = (layout.keys.padding is None, layout.keys.causal, layout.places is None)
    rotary = None if tables is None else (tables.dtype, tables.shape[1:])
    return (
        x.dtype,
        x.shape[1:],
        masks,
        rotary,
        None if layout.buckets is None else len(layout.buckets),
    )


class _Call:
    """A job that a graph can stand in for."""

    def __init__(self, job: Job, state: Fingerprint) -> None:
        self.job, self.state = job, state
        self.trained: Trained | None = None
        requires_grad: tuple[bool, ...] = ()
        if torch.is_grad_enabled():
            inputs = tuple([operand.x.requires_grad for operand in job.operands])
            parameters = {id(one): one for one in state.parameters if one.requires_grad}
            if parameters or any(inputs):
                self.trained = Trained(inputs, [*parameters.values()])
                requires_grad = (*inputs, *[one.requires_grad for one in state.parameters])
        self.settings: Hashable = (state.settings, numeric_modes(job.like))
        if job.ends is not None:
            self.settings = (self.settings, job.ends.settings)
        self.kind = (self.settings, requires_grad, *map(_form, job.operands))
        self.capacities = capacities_for(job)

    @property
    def size(self) -> Hashable:
        """A failed capture is remembered under this, since a key is lost when graphs are freed."""
        return self.kind, self.capacities

    @property
    def ledger(self) -> Ledger:
        return self.job.passes[-1].stack.state.ledger


def _call_for(job: Job) -> _Call | str:
    ends = () if job.ends is None else job.ends.modules
    state = obstacle(job) or fingerprint([one.bound for one in job.passes], ends)
    if isinstance(state, str):
        return state
    call = _Call(job, state)
    if call.trained is not None and (reason := routing.triton_obstacle(job.like)):
        return reason  # gradients leave a graph through a kernel
    return call


class GraphCache:
    """A stack's graphs, or a view's. Threads take turns at starting a replay.

    Pickles name this class, so it has to keep its name and its module.
    """

    def __init__(self, max_graphs: int | None) -> None:
        """Without `max_graphs`, their memory is the bound. A key counts once for all its lanes."""
        self.max_graphs, self.lock = max_graphs, threading.RLock()
        self.admission = Admission(_CAPTURES_PER_GRAPH * max_graphs if max_graphs else _BUDGET)
        self.places: dict[Hashable, Lanes] = {}  # by the stacks and the stream

    def __len__(self) -> int:
        with self.lock:
            return sum(len(lanes.held()) for lanes in self.places.values())

    def __reduce__(self) -> tuple[object, ...]:
        return GraphCache, (self.max_graphs,)  # a copy of the model captures its own graphs

    def replay(self, passes: Sequence[Pass]) -> Tensor | None:
        results = self.run(Job(passes, passes[-1].x))
        return None if results is None else results[0]

    def run(self, job: Job) -> list[Tensor] | None:
        """The job's results, or None if the caller is to run it as it would without graphs."""
        stack = job.passes[-1].stack
        if isinstance(call := _call_for(job), str):
            if not stack.is_frozen:  # `freeze` captures graphs unasked
                stack.warn("graphs", call)
            note_eager(stack.module, call)
            return None
        with self.lock:
            results = self._replay(call)
        if not isinstance(results, str):
            routing.note("graph", "replayed", module=stack.module)
            call.ledger.count_replay()
            return results
        note_eager(stack.module, results)
        if call.trained is not None and compat.in_checkpoint():
            activations = EagerActivations(job, call.trained)
            sink, inputs = (
                Sink(call.trained.parameters, job.like.device),
                call.trained.inputs_of(job),
            )
            return [attach(activations.out.detach(), activations, sink, inputs)]
        return run_eagerly(job.on(job.operands, job.seeds, {})) if drops_in_torch(job) else None

    def _lanes_for(self, call: _Call) -> Lanes:
        stacks, device = [one.stack for one in call.job.passes], call.job.like.device
        place = (*[id(one.state) for one in stacks], device, compat.current_stream(device.index))
        if place not in self.places:
            self.places[place] = Lanes(device, self.lock)
        lanes = self.places[place]
        for stack in () if lanes.placements else stacks:  # it is new, or has been released
            stack.state.ledger.add(lanes)
        return lanes

    def _replay(self, call: _Call) -> list[Tensor] | str:
        """The results, or why there is no graph just now."""
        lanes, is_warm = self._lanes_for(call), call.ledger.phase == "warm"
        placement = lanes.placement(call.state.addresses, call.state.parameters)
        key = Key((call.kind, placement), call.capacities)
        self.admission.count((lanes, key))
        if not is_warm:
            lanes.count_call()
        if (lane := lanes.free_lane()) is None:
            return f"{MOST_LANES} earlier calls still wait for their backward pass"
        lane.recent_tokens = max(lane.recent_tokens, key.tokens)
        program: Program | str | None = lane.programs.get(key)
        if program is None and is_warm:
            program = lane.larger_program(key) or AFTER_WARM_UP
        elif program is None:
            program = self._refusal(call, lanes, key) or self._make_room((lanes, key))
            program = program or self._capture(call, lanes, lane, key)
        if isinstance(program, str):
            return program
        results = program.run(call.job)
        if call.trained is None:
            return results
        activations = ReplayedActivations(program, call.job, call.trained, call.state.parameters)
        sink = lanes.sink_for(call.trained.parameters)
        lane.occupy(activations, sink)
        return [attach(results[0], activations, sink, call.trained.inputs_of(call.job))]

    def _refusal(self, call: _Call, lanes: Lanes, key: Key) -> str | None:
        """Why nothing may be captured for this call, if nothing may."""
        admission, entry = self.admission, (lanes, key)
        failure = admission.recent_failure(call.settings) or admission.recent_failure(call.size)
        if reason := memory_obstacle() or failure or compat.graph_obstacle():
            return reason
        if lanes.too_many_tokens is not None and key.tokens >= lanes.too_many_tokens:
            return "a graph for so large a batch would hold too much memory"
        return None if call.ledger.phase == "warming" else admission.budget_obstacle(entry)

    def _make_room(self, entry: tuple[Lanes, Key]) -> str | None:
        """Evict a graph if need be. Returns a reason if none may go."""
        held = [(own, key) for own in self.places.values() for key in own.held()]
        if entry in held or not self._is_full(len(held), entry[0].device):
            return None
        if (rarest := self.admission.to_evict(entry, held)) is None:
            return "there is no room for another graph, and such a call is not frequent enough"
        rarest[0].evict(rarest[1])
        return None

    def _spare_bytes(self, device: torch.device) -> float:
        reserved = [one.reserved_bytes() for one in self.places.values() if one.device == device]
        return _most_bytes(device) - sum(reserved)

    def _is_full(self, graphs: int, device: torch.device) -> bool:
        if self.max_graphs is not None:
            return graphs >= self.max_graphs
        return graphs * _BYTES_PER_GRAPH >= self._spare_bytes(device)

    def _capture(self, call: _Call, lanes: Lanes, lane: Lane, key: Key) -> Program | str:
        self.admission.spend(1 / len(lanes.lanes))  # each lane has to capture for itself
        try:
            with torch.inference_mode(False), torch.no_grad():
                pool = lane.pool_for(key.tokens, training=call.trained is not None)
                program = Program(call.job, key.capacities, pool, lane.buffers)
                program.capture(call.job, call.trained, call.state.buffers)
        except Exception as error:  # if the call itself is at fault, the eager run says so
            if isinstance(error, CaptureError | torch.OutOfMemoryError):  # the pool is in doubt
                lane.clear()
            reason = f"its capture failed: {error}".splitlines()[0]
            failed = call.settings if isinstance(error, CaptureError) else call.size
            self.admission.fail(failed, reason)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return reason
        self.admission.succeed(call.settings)
        self.admission.succeed(call.size)
        call.ledger.captures += 1
        lane.programs[key], lane.reserved = program, pool.reserved_bytes()
        if self.max_graphs is None and lane.reserved > _most_bytes(lanes.device):
            lanes.too_many_tokens = key.tokens  # the program serves this one call
            lanes.lanes[lanes.lanes.index(lane)] = Lane(lanes.device)
        return program
