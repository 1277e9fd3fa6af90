"""Checks whether two accesses to the same shared or tensor memory region are ordered by happens-before."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from tritonkit.compiler.findings.records import Kind
from tritonkit.compiler.happens_before.hazards import Event, Hazard
from tritonkit.compiler.happens_before.vector_clock import Clock, Engine, Partition, Timestamp


class AccessRecord(NamedTuple):
    event: Event
    is_write: bool
    engine: Engine
    completion: Timestamp
    block: int  # The issuing block.
    overwritten_regions: frozenset[Any] = frozenset()
    """The regions of later asynchronous writes. In their bytes, an access is checked against those writes instead."""


class AccessHistory:
    """The accesses to one region that a later access must be ordered after.

    These are the last write, and the last read since then by each partition and each engine.
    """

    def __init__(self) -> None:
        self._last_write: AccessRecord | None = None
        self._last_reads: dict[Hashable, AccessRecord] = {}

    def add_access(self, access: AccessRecord) -> None:
        if access.is_write:
            self._last_write, self._last_reads = access, {}
        else:
            self._last_reads[access.completion.key] = access

    def mark_overwritten(self, region: Hashable, clock: Clock) -> None:
        """Add `region` to the `overwritten_regions` of the accesses that precede `clock`."""

        def mark_access(access: AccessRecord) -> AccessRecord:
            if region in access.overwritten_regions or not access.completion.precedes(clock):
                return access
            return access._replace(overwritten_regions=access.overwritten_regions | {region})

        self._last_write = self._last_write and mark_access(self._last_write)
        self._last_reads = {key: mark_access(read) for key, read in self._last_reads.items()}

    def iter_accesses(self) -> Iterator[AccessRecord]:
        return filter(None, (self._last_write, *self._last_reads.values()))

    def find_pending_accesses(self, partition: Partition) -> list[AccessRecord]:
        """Return the asynchronous accesses whose completion `partition` has not observed."""
        return [
            access
            for access in self.iter_accesses()
            if access.engine is not Engine.THREADS and not access.completion.precedes(partition.clock)
        ]

    def find_hazards(
        self,
        access: AccessRecord,
        partition: Partition,
        covers_overlap: Callable[[frozenset[Any]], bool],
        *,
        fence_writes: bool,
        fence_reads: bool,
    ) -> Iterator[Hazard]:
        """Yield the races and missing proxy fences between `access` and the recorded accesses.

        `fence_writes` and `fence_reads` say whether a generic-proxy write or read needs a proxy fence before an
        async-proxy access. `covers_overlap` says whether regions cover the bytes that `access` shares with this one.
        """
        for earlier in filter(None, (self._last_write, *(self._last_reads.values() if access.is_write else ()))):
            if earlier.completion.key == access.completion.key and earlier.engine.runs_in_order:
                continue
            if earlier.engine is access.engine is Engine.LAUNCH_CONTROL:  # Responses arrive in order, on any barrier.
                continue
            if earlier.overwritten_regions and covers_overlap(earlier.overwritten_regions):
                continue
            if not earlier.completion.precedes(partition.clock):
                cause = f"the completion of a {earlier.engine.value}"
                if earlier.engine is Engine.THREADS:
                    cause = f"another {'partition' if earlier.block == access.block else 'block'}'s access"
                yield Hazard(
                    Kind.SHARED_RACE, f"this access is not ordered after {cause}", (earlier.event, access.event)
                )
            elif (
                earlier.engine.needs_proxy_fence
                and access.engine.uses_async_proxy
                and (fence_writes if earlier.is_write else fence_reads)
                and not partition.has_fenced(earlier.completion)
            ):
                message = f"missing fence_async_shared between a generic-proxy access and a {access.engine.value}"
                yield Hazard(Kind.MISSING_FENCE, message, (earlier.event, access.event))
