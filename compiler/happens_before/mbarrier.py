"""A happens-before model of an mbarrier.

A wait acquires only the earliest phase that could have released it, given the phases that its partition has already
observed. The result is therefore independent of the order in which the partitions are replayed.

The completion of a transfer or of a cp.async arrival releases only its own accesses (PTX ISA, "Asynchronous Operations"
under "Program Order"). It still runs after its issuer's earlier events, which decides the phase that it is counted in.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from tritonkit.compiler.findings.records import Kind
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.happens_before.hazards import ANONYMOUS_EVENT, Event, FatalHazardError, Hazard
from tritonkit.compiler.happens_before.order_matrix import OrderDecoder, OrderEncoder
from tritonkit.compiler.happens_before.vector_clock import (
    BARRIER_KEY,
    EXECUTED,
    Clock,
    Engine,
    Partition,
    Timestamp,
    join_clocks,
)

_PHASE_OVERRUN_MESSAGE = (
    "the barrier can complete another phase before this wait observes its own phase, which blocks the wait"
)


class _Phase(NamedTuple):
    clock: Clock  # The join of the clocks that were released into the phase.
    signals: dict[Hashable, Timestamp]
    """The last arrival or transfer of each partition and engine. The phase is complete once all have executed."""


class MBarrier:
    """One mbarrier word of shared memory, across all its initializations.

    Its vector clock component counts completed phases.
    """

    def __init__(self, key: Hashable, report_hazard: Callable[[Hazard], None]) -> None:
        self._key, self._report_hazard = (BARRIER_KEY, key), report_hazard
        self._initialization: tuple[Event, Timestamp] | None = None
        self._invalidation: Event | None = None
        self._arrivals_per_phase = self._pending_arrivals = self._pending_bytes = 0
        self._completed_phase_count = 0
        self._first_phase = 0  # The value of `_completed_phase_count` at the last initialization.
        self._phase = _Phase({}, {})
        self._recent_phases: deque[_Phase] = deque(maxlen=2)
        self._uses: dict[Hashable, tuple[Event, Timestamp]] = {}
        self._async_arrivals: dict[Hashable, tuple[Event, Timestamp]] = {}
        self._waits: dict[int, tuple[Event, Timestamp]] = {}
        self._arrivals: tuple[dict[int, Timestamp], ...] = (
            {},
            {},
        )  # By partition id: the previous phase, then the current one.
        self._last_signal: Event | None = None

    def initialize(self, partition: Partition, event: Event, count: int, *, is_strict: bool) -> None:
        """Initialize the barrier to expect `count` arrivals per phase.

        Unless `is_strict`, an idle barrier may be initialized again without an invalidation.
        """
        if self._initialization and is_strict:
            message = "the barrier is initialized again without an invalidation"
            self._report_hazard(Hazard(Kind.BARRIER_MISUSE, message, (self._initialization[0], event)))
        else:
            self._require_idle(partition, event)
        self._initialization, self._invalidation = (event, partition.record_initialization()), None
        self._arrivals_per_phase = self._pending_arrivals = count
        self._pending_bytes, self._first_phase = 0, self._completed_phase_count
        self._phase, self._uses, self._waits = _Phase({}, {}), {}, {}
        self._arrivals = {}, {}
        partition.clock[self._key] = self._completed_phase_count

    def invalidate(self, partition: Partition, event: Event, *, is_strict: bool) -> None:
        """Invalidate the barrier.

        Unless `is_strict`, an asynchronous arrival may stay pending until the word is reused.
        """
        self._record_use(partition, event)
        deferred_arrivals, self._async_arrivals = (
            ({}, self._async_arrivals) if is_strict else (self._async_arrivals, {})
        )
        self.end_lifetime(partition, event)
        self._async_arrivals = deferred_arrivals

    def end_lifetime(self, partition: Partition, event: Event) -> None:
        """Mark the barrier as invalid, because `event` invalidates or overwrites it."""
        self._require_idle(partition, event)
        if self._initialization:
            self.check_byte_count()
            self._initialization, self._invalidation = None, event

    def _require_idle(self, partition: Partition, event: Event) -> None:
        for use, completion in (*self._uses.values(), *self._async_arrivals.values()):
            if not completion.executes_before(partition.clock):
                self._report_hazard(Hazard(Kind.BARRIER_MISUSE, "the barrier may still be in use", (use, event)))
        self._uses, self._async_arrivals = {}, {}

    def check_byte_count(self) -> None:
        """Report a hazard if the barrier has received more transaction bytes than it expects."""
        if self._initialization and self._pending_bytes < 0 and self._last_signal:
            message = f"the barrier receives {format_count(-self._pending_bytes, 'byte')} more than it expects"
            self._report_hazard(Hazard(Kind.BARRIER_MISUSE, message, (self._last_signal,)))

    def arrive(
        self, partition: Partition, event: Event, count: int, expected_bytes: int = 0, after: Timestamp | None = None
    ) -> None:
        """Apply `count` arrivals, and add `expected_bytes` to the pending transaction count.

        With `after`, the arrival is asynchronous and occurs when the work with that timestamp completes.
        """
        self._record_use(partition, event)
        if count > self._pending_arrivals:
            raise FatalHazardError(
                f"{format_count(count, 'arrival')} on a barrier that expects {self._pending_arrivals}", event
            )
        if count and self._completed_phase_count > self._count_observed_phases(partition):
            if self._previous_phase_had_transfer:
                message = "this arrival can precede the previous phase's last transfer, giving it too many arrivals"
                raise FatalHazardError(message, event)
            previous = self._arrivals[0]
            other_arrivals = (timestamp for partition_id, timestamp in previous.items() if partition_id != partition.id)
            if partition.id in previous and not all(
                timestamp.executes_before(partition.clock) for timestamp in other_arrivals
            ):
                raise FatalHazardError(
                    "this arrival can be counted in the previous phase, instead of another partition's", event
                )
        self._arrivals[1][partition.id] = after or partition.current_timestamp
        if after:
            join_clocks(self._phase.clock, {after.key: after.time})
            self._phase.signals[after.key] = after
            self._async_arrivals[after.key] = event, after
        is_copy_arrival = after and after.key == (partition.id, Engine.COPY)
        self._update_phase(partition, event, count, expected_bytes, is_release=not is_copy_arrival)

    @property
    def phase_end(self) -> Timestamp:
        """The timestamp at which the current phase completes."""
        return Timestamp(self._key, self._completed_phase_count + 1)

    def complete_transfer(self, partition: Partition, event: Event, byte_count: int) -> None:
        """Subtract the `byte_count` bytes of a transfer from the pending transaction count."""
        self._record_use(partition, event)
        if self._completed_phase_count > self._count_observed_phases(partition):
            raise FatalHazardError(
                "this transfer's bytes can be counted in the previous phase, which then never completes", event
            )
        completion = self.phase_end
        self._phase.signals[self._key], self._uses[self._key] = completion, (event, completion)
        self._update_phase(partition, event, 0, -byte_count, is_release=False)

    def try_wait(self, partition: Partition, event: Event, parity: int) -> bool:
        """Return whether a wait on `parity` succeeds. If it does, `partition` acquires the phase's clock."""
        self._record_use(partition, event)
        required_count = self._count_required_phases(partition, parity)
        if self._completed_phase_count < required_count:
            return False
        if self._completed_phase_count > required_count and self._last_signal:
            raise FatalHazardError(_PHASE_OVERRUN_MESSAGE, event, self._last_signal)
        if required_count > self._first_phase:
            join_clocks(partition.clock, self._recent_phases[-1].clock)
        partition.clock[self._key] = required_count
        self._waits[partition.id] = event, partition.current_timestamp
        return True

    def describe_blocked_wait(self, partition: Partition, parity: int) -> str:
        """Return the phase that a wait on `parity` is blocked on, and why that phase is incomplete."""
        pending = [format_count(self._pending_arrivals, "arrival")] * bool(self._pending_arrivals)
        pending += [format_count(self._pending_bytes, "byte")] * (self._pending_bytes > 0)
        reason = (
            f"lacks {' and '.join(pending)}"
            if pending
            else f"got {format_count(-self._pending_bytes, 'byte')} too many"
        )
        return f"phase {self._count_required_phases(partition, parity) - 1 - self._first_phase}, which {reason}"

    def encode_state(self, encoder: OrderEncoder, users: Iterable[Partition]) -> Hashable:
        """Add the clocks and timestamps to `encoder`, and return the rest, without events.

        `users` are the partitions that may wait or arrive. A phase that they have all acquired is omitted.
        """
        completed_count = self._completed_phase_count
        encoder.add_phase_count(self._key, completed_count)
        age = completed_count - self._first_phase if self._initialization else 0
        open_count = min(max((completed_count - user.clock.get(self._key, 0) for user in users), default=0), age, 2)
        phases = [self._phase, *(self._recent_phases[-1 - index] for index in range(open_count))]
        for phase in phases:
            encoder.add_clock(phase.clock)
        uses = [
            self._uses,
            self._async_arrivals,
            self._waits,
            {0: self._initialization} if self._initialization else {},
        ]
        timestamp_maps: list[dict[Any, Timestamp]] = [
            *({key: timestamp for key, (_, timestamp) in entries.items()} for entries in uses),  # type: ignore[attr-defined]
            self._arrivals[0] if open_count else {},
            self._arrivals[1],
            *(phase.signals for phase in phases),
        ]
        counts = self._arrivals_per_phase, self._pending_arrivals, self._pending_bytes, min(age, 2 + age % 2)
        return bool(self._invalidation), counts, tuple(map(encoder.add_timestamps, timestamp_maps))

    def decode_state(self, decoder: OrderDecoder, state: Any) -> None:
        is_invalidated, (self._arrivals_per_phase, self._pending_arrivals, self._pending_bytes, age), maps = state
        self._invalidation, self._last_signal = ANONYMOUS_EVENT if is_invalidated else None, ANONYMOUS_EVENT
        self._completed_phase_count, self._first_phase = decoder.PHASE_COUNT, decoder.PHASE_COUNT - age
        timestamp_maps: list[dict[Any, Timestamp]] = list(map(decoder.read_timestamps, maps))
        self._uses, self._async_arrivals, self._waits, initializations = (
            {key: (ANONYMOUS_EVENT, timestamp) for key, timestamp in entries.items()} for entries in timestamp_maps[:4]
        )
        self._initialization, self._arrivals = initializations.get(0), tuple(timestamp_maps[4:6])
        self._phase, *recent_phases = (_Phase(decoder.read_clock(), signals) for signals in timestamp_maps[6:])
        self._recent_phases = deque([_Phase({}, {}), *reversed(recent_phases)], maxlen=2)

    @property
    def _previous_phase_had_transfer(self) -> bool:
        return self._key in self._recent_phases[-1].signals

    def _count_observed_phases(self, partition: Partition) -> int:
        """Return the number of phases that complete before the current event of `partition`."""
        clock = partition.clock
        observed_count = max(clock.get(self._key, 0), clock.get((EXECUTED, self._key), 0), self._first_phase)
        for age, phase in enumerate(reversed(self._recent_phases)):
            if self._completed_phase_count - age > observed_count and all(
                signal.executes_before(partition.clock) for signal in phase.signals.values()
            ):
                return self._completed_phase_count - age
        return observed_count

    def _count_required_phases(self, partition: Partition, parity: int) -> int:
        """Return the number of phases that must complete before a wait on `parity` returns."""
        observed_count = self._count_observed_phases(partition)
        return observed_count + ((observed_count - self._first_phase) % 2 == parity)

    def _record_use(self, partition: Partition, event: Event) -> None:
        if self._invalidation:
            raise FatalHazardError(
                "the barrier is used after it was invalidated or overwritten", self._invalidation, event
            )
        if not self._initialization or not self._initialization[1].precedes(partition.clock):
            raise FatalHazardError("the barrier is used before it is initialized", event)
        self._uses[partition.id] = event, partition.current_timestamp

    def _update_phase(
        self, partition: Partition, event: Event, arrival_count: int, expected_bytes: int, *, is_release: bool
    ) -> None:
        """Update the pending counts, and complete the phase if both reach zero."""
        self._phase.signals[partition.id] = partition.current_timestamp
        if is_release:
            partition.release_into(self._phase.clock)
        else:
            partition.record_execution_in(self._phase.clock)
        self._pending_arrivals -= arrival_count
        self._pending_bytes += expected_bytes
        self._last_signal = event
        if self._pending_arrivals or self._pending_bytes:
            return
        for wait, timestamp in self._waits.values():
            if not timestamp.executes_before(self._phase.clock):
                raise FatalHazardError(_PHASE_OVERRUN_MESSAGE, wait, event)
        self._recent_phases.append(self._phase)
        self._completed_phase_count, self._arrivals = self._completed_phase_count + 1, (self._arrivals[1], {})
        self._pending_arrivals, self._phase, self._waits = self._arrivals_per_phase, _Phase({}, {}), {}
