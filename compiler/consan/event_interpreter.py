"""The semantics of each `consan.*` event when the executor runs a sliced kernel."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.consan.regions import SHARED_SPACE, Box, Buffer, Region, intersect_boxes
from tritonkit.compiler.consan.windows import get_block_box
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.registry import CallKind, Function, identity, implements
from tritonkit.compiler.executor.scheduler import Coroutine, Wait
from tritonkit.compiler.executor.values import Array, to_dtype
from tritonkit.compiler.findings.records import Kind, Severity
from tritonkit.compiler.happens_before.access_history import AccessHistory, AccessRecord
from tritonkit.compiler.happens_before.hazards import Event, FatalHazardError, Hazard
from tritonkit.compiler.happens_before.mbarrier import MBarrier
from tritonkit.compiler.happens_before.vector_clock import (
    GLOBAL_FENCE,
    Clock,
    Engine,
    Partition,
    Timestamp,
    join_clocks,
)
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import I1

_ACCESS_EVENTS = (EVENT_PREFIX + "read", EVENT_PREFIX + "write", EVENT_PREFIX + "transfer")
_NON_RELEASING_ENGINES = (Engine.COPY, Engine.TMA_LOAD, Engine.ASYNC_STORE, Engine.LAUNCH_CONTROL)
"""A wait for a write by one of these does not acquire the accesses that preceded the write."""
MAX_ACCESSES = 1_000_000  # The limit for one launch.
_EARLY_EXIT_ACCESSES = 20_000  # The limit for a launch that is known to exceed `MAX_ACCESSES`.


class _AtomicHistory(NamedTuple):
    """The `history_tag` of one partition's atomics."""

    partition_id: int


def _are_atomic(*regions: Region) -> bool:
    return all(isinstance(region.history_tag, _AtomicHistory) for region in regions)


def _is_transfer(access: AccessRecord) -> bool:
    return access.is_write and access.engine in _NON_RELEASING_ENGINES


def _reads_unwritten_part(region: Region, block: int, engine: Engine, written: set[Region]) -> bool:
    """Return whether the part of `region` that `block` holds has a byte outside `written`, other than padding."""
    is_padding = region.buffer.is_paddable and engine in (Engine.WGMMA, Engine.TCGEN05)
    if is_padding or not region.has_bytes_outside(written):
        return False
    box = intersect_boxes(region.box, get_block_box(region.buffer.cluster, region.frame[1], block))
    return replace(region, box=box).has_bytes_outside(written)


@dataclass
class AccessBudget:
    """The cost of a replay. `comparison_count` counts the alias matrix entries and regions that were examined."""

    access_count: int = 0
    comparison_count: int = 0
    min_access_count: float = 0
    """A lower bound on the final `access_count`. Above `MAX_ACCESSES`, the replay stops at `_EARLY_EXIT_ACCESSES`."""

    def charge_accesses(self, count: int) -> None:
        self.access_count += count
        if self.access_count > MAX_ACCESSES or (
            self.min_access_count > MAX_ACCESSES and self.access_count > _EARLY_EXIT_ACCESSES
        ):
            raise UnsupportedKernel(
                f"its distinct programs make over {MAX_ACCESSES:,} accesses: check a smaller problem"
            )


@dataclass
class BlockState:
    """The memory state of one block. `barriers` is keyed by address, and the regions by buffer index."""

    barriers: dict[int, MBarrier] = field(default_factory=dict)
    histories: dict[int, dict[Region, AccessHistory]] = field(default_factory=lambda: defaultdict(dict))
    written_regions: dict[int, set[Region]] = field(default_factory=lambda: defaultdict(set))
    remote_accesses: dict[object, tuple[Event, Timestamp]] = field(default_factory=dict)
    """The last access to this block by each partition and engine of the other blocks."""


@dataclass
class ReplayState:
    """The state of one program, which may be a cluster of blocks."""

    buffers: list[Buffer]
    alias_rows: list[list[bool] | None]
    is_strict: bool
    """True for Gluon. Triton's generated code reads ahead, omits some fences, and invalidates early or never."""
    budget: AccessBudget
    hazards: dict[object, Hazard] = field(default_factory=dict)
    partitions: dict[int, Partition] = field(default_factory=dict)
    blocks: dict[int, BlockState] = field(default_factory=lambda: defaultdict(BlockState))
    cluster_arrivals: dict[int, tuple[Event, Clock]] = field(default_factory=dict)  # Not yet waited for.
    blocked_waits: dict[int, tuple[Event, MBarrier, int]] = field(default_factory=dict)
    buffer_contents: dict[int, Array] = field(default_factory=dict)
    unknown_regions: set[Region] = field(default_factory=set)  # Last written with values that are not simulated.

    def get_partition(self, partition_id: int) -> Partition:
        return self.partitions.get(partition_id) or self.partitions.setdefault(partition_id, Partition(partition_id))

    def report_hazard(self, hazard: Hazard) -> None:
        self.hazards.setdefault((hazard.kind, *(event.site for event in hazard.events)), hazard)

    def get_barrier(self, block: int, barrier_region: Region) -> MBarrier:
        return self.get_barrier_at(block, barrier_region.start)

    def get_barrier_at(self, block: int, address: int) -> MBarrier:
        barriers = self.blocks[block].barriers
        return barriers.get(address) or barriers.setdefault(address, MBarrier((block, address), self.report_hazard))

    def record_remote_access(self, partition: Partition, block: int, event: Event, completion: Timestamp) -> None:
        if block != partition.block:
            self.blocks[block].remote_accesses[completion.key] = event, completion

    def check_access(self, partition: Partition, block: int, region: Region, access: AccessRecord) -> None:
        """Report the hazards of `access` to `region` in the memory of `block`, and record the access."""
        self.report_access_hazards(partition, block, region, access)
        is_partial = not region.is_exact and _is_transfer(access)
        self.record_access(partition, block, region.get_separate_key(access.engine) if is_partial else region, access)

    def report_access_hazards(self, partition: Partition, block: int, region: Region, access: AccessRecord) -> None:
        self.budget.charge_accesses(1)
        buffer_index, is_shared = region.buffer.index, region.buffer.space == SHARED_SPACE
        row, block_state = self.alias_rows[buffer_index], self.blocks[block]
        self.budget.comparison_count += len(row or ())
        for alias_index in (
            [buffer_index] if row is None else [alias_index for alias_index, is_alias in enumerate(row) if is_alias]
        ):
            self.budget.comparison_count += len(block_state.histories[alias_index])
            for other, history in block_state.histories[alias_index].items():
                if (other is region or region.overlaps(other)) and not (
                    other.history_tag and _are_atomic(region, other)
                ):
                    fence_reads = is_shared and self.is_strict
                    covers_overlap = functools.partial(region.is_overlap_within, other)
                    for hazard in history.find_hazards(
                        access, partition, covers_overlap, fence_writes=is_shared, fence_reads=fence_reads
                    ):
                        self.report_hazard(hazard)
                    if _is_transfer(access) and region.is_exact and other != region:
                        history.mark_overwritten(region, partition.clock)

    def record_access(self, partition: Partition, block: int, region: Region, access: AccessRecord) -> None:
        self.record_remote_access(partition, block, access.event, access.completion)
        buffer_index, block_state = region.buffer.index, self.blocks[block]
        histories, written = block_state.histories[buffer_index], block_state.written_regions[buffer_index]
        (histories.get(region) or histories.setdefault(region, AccessHistory())).add_access(access)
        if not access.is_write:
            if not self.is_strict or region in written:
                return
            if not any(map(region.overlaps, written)):
                self.report_hazard(
                    Hazard(Kind.UNINITIALIZED_READ, "no element of this region has been written", (access.event,))
                )
            elif _reads_unwritten_part(region, block, access.engine, written):  # A mask may discard those elements.
                message = "only some elements of this region have been written"
                self.report_hazard(Hazard(Kind.UNINITIALIZED_READ, message, (access.event,), Severity.WARNING))
            return
        written.add(region)
        for address, barrier in block_state.barriers.items() if region.buffer.space == SHARED_SPACE else ():
            if region.start <= address < region.end:
                barrier.end_lifetime(partition, access.event)

    def check_reuse(self, partition: Partition, byte_range: range, event: Event, purpose: str) -> None:
        """Report the pending asynchronous accesses to `byte_range` of shared memory, which `event` overwrites."""
        for histories in self.blocks[partition.block].histories.values():
            for region, history in histories.items():
                is_shared = region.buffer.space == SHARED_SPACE
                if is_shared and region.start < byte_range.stop and byte_range.start < region.end:
                    for pending in history.find_pending_accesses(partition):
                        message = f"the compiler reuses the buffer as {purpose} during a pending {pending.engine.value}"
                        self.report_hazard(Hazard(Kind.SHARED_RACE, message, (pending.event, event)))

    def has_known_values(self, region: Region) -> bool:
        return region.buffer.index in self.buffer_contents and not any(
            other.buffer is region.buffer and other.overlaps(region) for other in self.unknown_regions
        )

    def get_region_values(self, region: Region) -> Array:
        """Return a writable view of the simulated contents of `region`."""
        buffer = region.buffer
        if (
            region.frame != (buffer.start, buffer.type)
            or region.dims is None
            or list(region.dims) != sorted(region.dims)
        ):
            raise UnsupportedKernel("its control flow depends on values in a reshaped shared buffer")
        if buffer.index not in self.buffer_contents:
            self.buffer_contents[buffer.index] = np.zeros(buffer.type.shape, to_dtype(buffer.type))
        return self.buffer_contents[buffer.index][tuple(slice(*limits) for limits in region.box)]


EventHandler = Callable[..., Any]
"""Called with the program's `ReplayState`, the issuing `Partition` and the event's operands."""

HANDLER_FACTORIES: dict[str, Callable[[Op], EventHandler]] = {}


def is_predicated(event: Op) -> bool:
    return bool(event.operands) and event.operands[-1].type == I1


def is_unconditional_access(op: Op) -> bool:
    return op.name in _ACCESS_EVENTS and not is_predicated(op)


def register_handler(*names: str) -> Callable[[Callable[[Op], EventHandler]], None]:
    """Return a decorator that registers a handler factory for the events `names`.

    The handler does not receive an event's predicate, and is not called if the predicate is false.
    """

    def register(prepare: Callable[[Op], EventHandler]) -> None:
        HANDLER_FACTORIES.update({EVENT_PREFIX + name: prepare for name in names})

        @implements(*(EVENT_PREFIX + name for name in names), call_kind=CallKind.PROGRAM)
        def _(op: Op) -> Function:
            handler, partition_id, has_predicate = prepare(op), op.get_integer("partition"), is_predicated(op)

            def run_event(program: Program, *operands: Any) -> Any:
                if has_predicate and not operands[-1]:
                    return None
                program.machine.change_count += 1
                replay: ReplayState = program.tool_state
                return handler(replay, replay.get_partition(partition_id), *operands[: len(operands) - has_predicate])

            return run_event

    return register


@register_handler("allocate")
def _prepare_allocate(op: Op) -> EventHandler:
    buffer_index = op.get_integer("buffer")
    get_whole_region = functools.cache(lambda buffer: Region.from_frame(buffer, buffer.start, buffer.end, buffer.type))

    def handle_allocate(replay: ReplayState, _: Partition) -> Region:
        for block in replay.blocks.values():
            block.written_regions[buffer_index].clear()
        return get_whole_region(replay.buffers[buffer_index])

    return handle_allocate


@dataclass(eq=False)
class _InvalidRegion:
    """The result of an index that is out of range. It is a fault only if used: its event's predicate may be false."""

    message: str
    event: Event

    def _select_part(self, *_: Any) -> _InvalidRegion:
        return self

    apply_view = select_stage = _select_part

    def __getattr__(self, _: str) -> NoReturn:
        raise FatalHazardError(self.message, self.event, kind=Kind.OUT_OF_BOUNDS)


@implements(EVENT_PREFIX + "view")
def _prepare_view(op: Op) -> Function:
    return functools.cache(lambda region: region.apply_view(op))


@implements(EVENT_PREFIX + "index")
def _prepare_index(op: Op) -> Function:
    stage_count, rank = op.operands[0].type.shape[0], len(op.result.type.shape)

    @functools.cache
    def select_stage(region: Region, stage_index: int) -> Region | _InvalidRegion:
        if 0 <= stage_index < stage_count:
            return region.select_stage(int(stage_index), rank)
        message = f"index {stage_index} is out of range for a buffer with {stage_count} stages"
        return _InvalidRegion(message, Event(op, "index", region))

    return select_stage


def _get_window(op: Op) -> Box:
    limits = op.get_integers("window")
    return tuple(zip(limits[::2], limits[1::2], strict=True))


def _build_window_selector(op: Op) -> Callable[[Region], Region]:
    box = _get_window(op)
    return functools.cache(lambda region: region.select_window(box)) if box else identity


@implements(EVENT_PREFIX + "has_index")
def _prepare_has_index(op: Op) -> Function:
    """Test whether a window of a gather's indices selects an element from `low` to `high`."""
    window, low, high = tuple(itertools.starmap(slice, _get_window(op))), op.get_integer("low"), op.get_integer("high")
    shape = op.operands[0].type.shape
    return lambda indices: np.broadcast_to((low <= indices) & (indices < high), shape)[window].any()


@implements(EVENT_PREFIX + "response")
def _prepare_response(_: Op) -> Function:
    return lambda _: None


@register_handler("read", "write")
def _prepare_access(op: Op) -> EventHandler:
    engine, is_write = Engine(op.get_string("engine")), op.name == EVENT_PREFIX + "write"
    action = ("store" if is_write else "load") if engine is Engine.THREADS else engine.value
    has_live_result = op.results and not op.get_flag("discarded")
    block, select_window = op.get_integer("block"), _build_window_selector(op)
    step = op.get_string("step")  # The writes of a scatter are all checked, and then all recorded.

    def handle_access(replay: ReplayState, partition: Partition, region: Region, *stored_values: Any) -> Any:
        completion = partition.current_timestamp if engine is Engine.THREADS else partition.issue_access(engine)
        record = AccessRecord(Event(op, action, region), is_write, engine, completion, partition.block)
        if not step:
            replay.check_access(partition, block, select_window(region), record)
        elif step == "check":
            replay.report_access_hazards(partition, block, select_window(region), record)
        else:
            replay.record_access(partition, block, select_window(region).get_separate_key(partition.id), record)
        if stored_values:
            replay.get_region_values(region)[...] = stored_values[0]
            replay.unknown_regions = {each for each in replay.unknown_regions if not region.contains(each)}
        elif is_write:
            replay.unknown_regions.add(region)
        if has_live_result and not replay.has_known_values(region):
            raise UnsupportedKernel("its control flow depends on values that are copied into shared memory")
        return replay.get_region_values(region).reshape(op.result.type.shape).copy() if has_live_result else None

    return handle_access


@register_handler("atomic")
def _prepare_atomic(op: Op) -> EventHandler:
    """An atomic is a read and a write. Each partition's have their own history, as they need no order among them."""
    block, select_window = op.get_integer("block"), _build_window_selector(op)

    def handle_atomic(replay: ReplayState, partition: Partition, region: Region) -> None:
        key = select_window(region).get_separate_key(_AtomicHistory(partition.id))
        event, completion = Event(op, "atomic", region), partition.current_timestamp
        write = AccessRecord(event, True, Engine.THREADS, completion, partition.block)
        replay.report_access_hazards(partition, block, key, write)
        for access in (write._replace(is_write=False), write):
            replay.record_access(partition, block, key, access)
        replay.unknown_regions.add(region)

    return handle_atomic


@register_handler("scratch")
def _prepare_scratch(op: Op) -> EventHandler:
    byte_range, event = range(op.get_integer("start"), op.get_integer("end")), Event(op, "use of scratch memory", None)
    return lambda replay, partition: replay.check_reuse(partition, byte_range, event, "scratch memory")


@register_handler("transfer")
def _prepare_transfer(op: Op) -> EventHandler:
    byte_count, block, barrier_block = op.get_integer("bytes"), op.get_integer("block"), op.get_integer("barrier_block")
    engine, select_window = Engine(op.get_string("engine") or Engine.TMA_LOAD), _build_window_selector(op)
    action = engine.value

    def handle_transfer(replay: ReplayState, partition: Partition, tile: Region, barrier_region: Region) -> None:
        barrier = replay.get_barrier(barrier_block, barrier_region)
        access = AccessRecord(Event(op, action, tile), True, engine, barrier.phase_end, partition.block)
        replay.check_access(partition, block, select_window(tile), access)
        replay.unknown_regions.add(tile)
        barrier.complete_transfer(partition, Event(op, action, barrier_region), byte_count)

    return handle_transfer


@register_handler("overrun")
def _prepare_overrun(op: Op) -> EventHandler:
    def handle_overrun(_: ReplayState, __: Partition, tile: Region) -> None:
        message = "the descriptor's block is larger than the shared memory buffer of the transfer"
        raise FatalHazardError(message, Event(op, "TMA transfer", tile), kind=Kind.OUT_OF_BOUNDS)

    return handle_overrun


@register_handler("commit")
def _prepare_commit(op: Op) -> EventHandler:
    engine = Engine(op.get_string("engine"))
    return lambda _, partition: partition.commit_group(engine)


@register_handler("global_write")
def _prepare_global_write(_: Op) -> EventHandler:
    def handle_global_write(_: ReplayState, partition: Partition) -> None:
        partition.issue_access(Engine.TMA_WRITE)
        partition.commit_group(Engine.TMA_WRITE)

    return handle_global_write


@register_handler("drain")
def _prepare_drain(op: Op) -> EventHandler:
    engine, max_pending = Engine(op.get_string("engine")), op.get_integer("pending")
    return lambda _, partition: partition.wait_groups(engine, max_pending)


@register_handler("fence")
def _prepare_fence(op: Op) -> EventHandler:
    covers_phases = bool(op.get_integer("covers_phases"))
    return lambda _, partition: partition.apply_proxy_fence(covers_phases=covers_phases)


@register_handler("initialize")
def _prepare_barrier_init(op: Op) -> EventHandler:
    count = op.get_integer("count")

    def handle_init(replay: ReplayState, partition: Partition, barrier_region: Region) -> None:
        event = Event(op, "init", barrier_region)
        replay.check_reuse(partition, range(barrier_region.start, barrier_region.end), event, "a barrier")
        barrier = replay.get_barrier(partition.block, barrier_region)
        barrier.initialize(partition, event, count, is_strict=replay.is_strict)

    return handle_init


@register_handler("invalidate")
def _prepare_barrier_invalidate(op: Op) -> EventHandler:
    return lambda replay, partition, barrier_region: replay.get_barrier(partition.block, barrier_region).invalidate(
        partition, Event(op, "invalidate", barrier_region), is_strict=replay.is_strict
    )


@register_handler("arrive")
def _prepare_arrive(op: Op) -> EventHandler:
    engine, block = Engine(op.get_string("engine")), op.get_integer("block")
    count, expected_bytes = op.get_integer("count"), op.get_integer("bytes")

    def handle_arrive(replay: ReplayState, partition: Partition, barrier_region: Region) -> None:
        event = Event(op, "arrive", barrier_region)
        after = None if engine is Engine.THREADS else partition.get_last_completion(engine)
        if not after:
            replay.record_remote_access(partition, block, event, partition.current_timestamp)
        replay.get_barrier(block, barrier_region).arrive(partition, event, count, expected_bytes, after)

    return handle_arrive


@register_handler("fork", "join")
def _prepare_fork_or_join(op: Op) -> EventHandler:
    workers, is_fork = op.get_integers("workers"), op.name == EVENT_PREFIX + "fork"

    def handle_fork_or_join(replay: ReplayState, main: Partition) -> None:
        for worker in map(replay.get_partition, workers):
            (main if is_fork else worker).release_into((worker if is_fork else main).clock)

    return handle_fork_or_join


@register_handler("fence_global")
def _prepare_global_fence(_: Op) -> EventHandler:
    return lambda _, partition: partition.apply_proxy_fence(GLOBAL_FENCE)


@register_handler("fence_initializations")
def _prepare_init_fence(_: Op) -> EventHandler:
    return lambda _, partition: partition.fenced_initializations.update(partition.get_initialization_clock())


@register_handler("publish")
def _prepare_publish(op: Op) -> EventHandler:
    def handle_publish(replay: ReplayState, _: Partition) -> None:
        for source, target in itertools.permutations(map(replay.get_partition, op.get_integers("members")), 2):
            join_clocks(target.clock, source.get_initialization_clock())

    return handle_publish


@register_handler("cluster_arrive")
def _prepare_cluster_arrive(op: Op) -> EventHandler:
    members, is_relaxed, event = (
        op.get_integers("members"),
        op.get_integer("relaxed"),
        Event(op, "cluster arrive", None),
    )

    def handle_cluster_arrive(replay: ReplayState, leader: Partition) -> None:
        if leader.id in replay.cluster_arrivals:
            message = "second arrival on the cluster barrier without a wait in between"
            raise FatalHazardError(message, replay.cluster_arrivals[leader.id][0], event)
        released_clock: Clock = {}
        for member in map(replay.get_partition, members):
            if is_relaxed:
                join_clocks(released_clock, member.fenced_initializations)
            else:
                member.release_into(released_clock)
        replay.cluster_arrivals[leader.id] = event, released_clock

    return handle_cluster_arrive


@register_handler("cluster_wait")
def _prepare_cluster_wait(op: Op) -> EventHandler:
    members = op.get_integers("members")

    def handle_cluster_wait(replay: ReplayState, leader: Partition) -> None:
        if leader.id not in replay.cluster_arrivals:
            message = "every block waits on the cluster barrier, and none has arrived"
            raise FatalHazardError(message, Event(op, "cluster wait", None), kind=Kind.DEADLOCK)
        _, released_clock = replay.cluster_arrivals.pop(leader.id)
        for member in map(replay.get_partition, members):
            join_clocks(member.clock, released_clock)

    return handle_cluster_wait


@register_handler("exit")
def _prepare_exit(_: Op) -> EventHandler:
    def handle_exit(replay: ReplayState, partition: Partition) -> None:
        for event, completion in replay.blocks[partition.block].remote_accesses.values():
            if not completion.executes_before(partition.clock):
                raise FatalHazardError("the target block of this access may have exited", event, kind=Kind.SHARED_RACE)

    return handle_exit


@implements(EVENT_PREFIX + "wait", call_kind=CallKind.COROUTINE)
def _prepare_wait(op: Op) -> Function:
    partition_id, block = op.get_integer("partition"), op.get_integer("block")

    def handle_wait(program: Program, barrier_region: Region, phase: Any, is_enabled: Any = True) -> Coroutine:
        replay: ReplayState = program.tool_state
        event, barrier, parity = (
            Event(op, "wait", barrier_region),
            replay.get_barrier(block, barrier_region),
            int(phase) & 1,
        )
        while is_enabled and not barrier.try_wait(replay.get_partition(partition_id), event, parity):
            replay.blocked_waits[partition_id] = event, barrier, parity
            yield [Wait(program, op)]
        replay.blocked_waits.pop(partition_id, None)

    return handle_wait
