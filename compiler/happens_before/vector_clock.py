"""Vector clocks for the partitions of one program and for the asynchronous engines that they issue work to."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tritonkit.compiler.happens_before.order_matrix import OrderDecoder, OrderEncoder

Clock = dict[Hashable, int]

PARTITIONS_PER_BLOCK = 100
"""A partition id is `block * PARTITIONS_PER_BLOCK + index`, where `index` is the partition's index in its block."""

SHARED_FENCE, GLOBAL_FENCE = "fenced in shared memory", "fenced in global memory"
BARRIER_KEY, _INITIALIZATION_KEY = "barrier", "initialized"
EXECUTED = "executed"
"""The component `(EXECUTED, key)` counts events of `key` that have run, but that no release has ordered."""


class Engine(enum.StrEnum):
    """The unit that performs an access. NVIDIA's TMA and tensor cores access shared memory through the async proxy."""

    THREADS = "threads"
    COPY = "cp.async"
    PREFETCH = "pipelined load"  # A load into registers, pending until the iteration that consumes it.
    TMA_LOAD = "TMA load"
    TMA_STORE = "TMA store"
    TMA_WRITE = "TMA write"  # The global write of a TMA store. It completes after the shared memory read.
    WGMMA = "WGMMA"
    TCGEN05 = "tcgen05"
    TDM = "TDM transfer"
    ASYNC_STORE = "st.async"
    LAUNCH_CONTROL = "launch control response"

    @property
    def uses_async_proxy(self) -> bool:
        return self not in (Engine.THREADS, Engine.COPY, Engine.TDM, Engine.ASYNC_STORE)

    @property
    def needs_proxy_fence(self) -> bool:
        """Whether a proxy fence must separate an access by this engine from a later one through the async proxy."""
        return self in (Engine.THREADS, Engine.ASYNC_STORE)

    @property
    def runs_in_order(self) -> bool:
        return self in (Engine.TCGEN05, Engine.TDM)


class Timestamp(NamedTuple):
    """An event happens before every clock whose `key` component is at least `time`."""

    key: Hashable
    time: int

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.key, 0) >= self.time

    def executes_before(self, clock: Clock) -> bool:
        """Return whether the event runs before `clock`. That orders barrier operations, but not memory accesses."""
        return self.precedes(clock) or clock.get((EXECUTED, self.key), 0) >= self.time


def join_clocks(clock: Clock, other: Clock) -> None:
    """Update `clock` in place to the componentwise maximum of `clock` and `other`."""
    for key, time in other.items():
        if time > clock.get(key, 0):
            clock[key] = time


class Partition:
    """The happens-before state of one warp-specialization partition.

    Its warps count as one thread, because Triton inserts barriers between their conflicting accesses.

    A clock has one component for each partition, each engine of a partition and each mbarrier. Each partition also has
    components for its time at the last proxy fence of each kind, and for the number of mbarriers it has initialized.
    """

    def __init__(self, partition_id: int) -> None:
        self.id, self.block = partition_id, partition_id // PARTITIONS_PER_BLOCK
        self.clock: Clock = {partition_id: 1}
        self.fenced_initializations: Clock = {}  # The only components that a relaxed cluster barrier releases.
        self._issue_counts: Counter[Engine] = Counter()
        self._commit_groups: dict[Engine, list[int]] = defaultdict(list)

    @property
    def current_timestamp(self) -> Timestamp:
        return Timestamp(self.id, self.clock[self.id])

    def release_into(self, target: Clock) -> None:
        """Join this partition's clock into `target`. Later events of this partition do not precede `target`."""
        join_clocks(target, self.clock)
        self.clock[self.id] += 1

    def record_execution_in(self, target: Clock) -> None:
        """Make the events that this partition has observed execute before `target`, without releasing them."""
        for key, time in self.clock.items():
            if isinstance(key, tuple) and key[0] == EXECUTED:
                key = key[1]
            if time > target.get(key, 0) and time > target.get((EXECUTED, key), 0):
                target[EXECUTED, key] = time
        self.clock[self.id] += 1

    def apply_proxy_fence(self, space: str = SHARED_FENCE, *, covers_phases: bool = False) -> None:
        """Fence the observed accesses of threads and, with `covers_phases`, those that complete with a phase."""
        keys = [
            key
            for key in self.clock
            if isinstance(key, int) or (covers_phases and isinstance(key, tuple) and key[0] == BARRIER_KEY)
        ]
        self.clock.update({(space, key): self.clock[key] for key in keys})
        self.clock[self.id] += 1

    def record_initialization(self) -> Timestamp:
        key = (_INITIALIZATION_KEY, self.id)
        self.clock[key] = self.clock.get(key, 0) + 1
        return Timestamp(key, self.clock[key])

    def get_initialization_clock(self) -> Clock:
        return {
            key: time for key, time in self.clock.items() if isinstance(key, tuple) and key[0] == _INITIALIZATION_KEY
        }

    def has_fenced(self, timestamp: Timestamp) -> bool:
        return self.clock.get((SHARED_FENCE, timestamp.key), 0) >= timestamp.time

    def get_fenced_clock(self, space: str) -> Clock:
        """Return the clock of the events that precede a proxy fence for `space`, as seen by this partition."""
        return {key[1]: time for key, time in self.clock.items() if isinstance(key, tuple) and key[0] == space}

    def issue_access(self, engine: Engine) -> Timestamp:
        """Issue one access on `engine` and return its completion, which implies that of all earlier ones."""
        self._issue_counts[engine] += 1
        return self.get_last_completion(engine)

    def get_next_completion(self, engine: Engine) -> Timestamp:
        return Timestamp((self.id, engine), self._issue_counts[engine] + 1)

    def get_last_completion(self, engine: Engine) -> Timestamp:
        return Timestamp((self.id, engine), self._issue_counts[engine])

    def commit_group(self, engine: Engine) -> None:
        self._commit_groups[engine].append(self._issue_counts[engine])

    def get_read_stores_clock(self) -> Clock:
        """Return the clock that would hold if a TMA store completed as soon as it had read shared memory."""
        read_count = self._issue_counts[Engine.TMA_WRITE] - len(self._commit_groups[Engine.TMA_STORE])
        return self.clock | {(self.id, Engine.TMA_WRITE): read_count}

    def wait_groups(self, engine: Engine, max_pending: int) -> None:
        """Wait until at most `max_pending` commit groups of `engine` are incomplete."""
        groups = self._commit_groups[engine]
        if (completed_count := len(groups) - max_pending) > 0:
            join_clocks(self.clock, {(self.id, engine): groups[completed_count - 1]})
            del groups[:completed_count]

    def encode_state(self, encoder: OrderEncoder, max_pending: Mapping[Engine, int]) -> Hashable:
        """Add the clocks to `encoder`, and return the rest. `max_pending` bounds each engine's waits."""
        encoder.add_clock(self.clock)
        encoder.add_clock(self.fenced_initializations)
        group_counts = []
        for engine, limit in max_pending.items():
            if self._issue_counts[engine]:
                key = encoder.add_timestamp(self.get_last_completion(engine)).key
                groups = [time for time in self._commit_groups[engine][-limit - 1 :] if time > self.clock.get(key, 0)]
                for time in groups:
                    encoder.add_clock({key: time})
                group_counts.append((engine, len(groups)))
        return tuple(group_counts)

    def decode_state(self, decoder: OrderDecoder, group_counts: Any) -> None:
        self.clock, self.fenced_initializations = decoder.read_clock(), decoder.read_clock()
        self.clock[self.id] = decoder.get_max_time(self.id) + 1
        for engine, group_count in group_counts:
            key = self.id, engine
            decoder.read_timestamp(Timestamp(key, 0))
            self._issue_counts[engine] = decoder.get_max_time(key)
            self._commit_groups[engine] = [decoder.read_clock().get(key, 0) for _ in range(group_count)]
