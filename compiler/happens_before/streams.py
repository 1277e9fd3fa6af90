"""Vector clocks for CUDA streams, and the history of the uses of each storage."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from weakref import ref

from tritonkit.compiler.happens_before.vector_clock import Clock, Timestamp, join_clocks

MAX_USES = 256  # The limit on unmerged reads, and on unmerged writes, for each storage and stream.
_PAGE_BITS = 22


class StreamClocks:
    """The vector clocks of all streams and events, and of the host.

    Work that the host has synchronized with happens before all work that it enqueues afterwards.
    """

    def __init__(self) -> None:
        self._stream_clocks: dict[Hashable, Clock] = defaultdict(dict)
        self._event_clocks: dict[int, Clock] = {}
        self._host_clock: Clock = {}

    @property
    def stream_count(self) -> int:
        return len(self._stream_clocks)

    def enqueue_work(self, stream: Hashable) -> Timestamp:
        clock = self._stream_clocks[stream]
        clock[stream] = time = clock.get(stream, 0) + 1
        return tuple.__new__(Timestamp, (stream, time))  # Twice as fast as the constructor.

    def get_latest_work(self, stream: Hashable) -> Timestamp:
        return Timestamp(stream, self._stream_clocks[stream].get(stream, 0))

    def has_completed(self, timestamp: Timestamp) -> bool:
        """Return whether the host has synchronized with the work at `timestamp`."""
        return timestamp.precedes(self._host_clock)

    def is_ordered_before(self, timestamp: Timestamp, stream: Hashable) -> bool:
        """Return whether the work at `timestamp` happens before the next work on `stream`."""
        return timestamp.precedes(self._stream_clocks[stream]) or timestamp.precedes(self._host_clock)

    def record_event(self, event: int, stream: Hashable) -> None:
        self._event_clocks[event] = dict(self._stream_clocks[stream])

    def destroy_event(self, event: int) -> None:
        self._event_clocks.pop(event, None)

    def wait_event(self, event: int, stream: Hashable) -> None:
        join_clocks(self._stream_clocks[stream], self._event_clocks.get(event, {}))

    def synchronize_event(self, event: int) -> None:
        join_clocks(self._host_clock, self._event_clocks.get(event, {}))

    def synchronize_stream(self, stream: Hashable) -> None:
        join_clocks(self._host_clock, self._stream_clocks[stream])

    def synchronize_all(self) -> None:
        for stream in list(self._stream_clocks):
            self.synchronize_stream(stream)


class UseHistory[Use]:
    """The possibly incomplete reads and writes of one allocation, queued by stream."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.is_free_deferred = False  # The allocator waits for these uses before it reuses the memory.
        self.predecessors: list[UseHistory[Use]] = []  # The histories of earlier allocations of the same memory.
        self._queues: dict[tuple[Hashable, bool], deque[tuple[Timestamp, Use]]] = {}

    def add_use(
        self,
        streams: StreamClocks,
        timestamp: Timestamp,
        is_write: bool,
        use: Use,
        merge_uses: Callable[[Use, Use], Use],
    ) -> None:
        """Append `use` to its stream's queue. Beyond `MAX_USES`, `merge_uses` combines the two oldest uses."""
        queue = self._queues.setdefault((timestamp.key, is_write), deque())
        while queue and streams.has_completed(queue[0][0]):
            queue.popleft()
        queue.append((timestamp, use))
        if len(queue) > MAX_USES + 1:
            (_, oldest), (use_timestamp, second_oldest) = queue.popleft(), queue[0]
            queue[0] = use_timestamp, merge_uses(oldest, second_oldest)

    def find_unordered_uses(self, streams: StreamClocks, stream: Hashable, is_write: bool) -> Iterator[Iterator[Use]]:
        """Yield, for each other stream, the uses that race with a new use on `stream`, latest first."""
        for (_, is_earlier_write), queue in self._queues.items():
            if (is_write or is_earlier_write) and not streams.is_ordered_before(queue[-1][0], stream):
                yield (
                    use
                    for use_timestamp, use in reversed(queue)
                    if not streams.is_ordered_before(use_timestamp, stream)
                )


class AllocationHistories[Use]:
    """The use history of each allocation, keyed by a weak reference that outlives its storage."""

    def __init__(self, *, tracks_reuse: bool) -> None:
        """`tracks_reuse` is false for host memory, whose allocator reuses addresses without regard to streams."""
        self._tracks_reuse = tracks_reuse
        self._histories: dict[int, tuple[ref[Any], UseHistory[Use]]] = {}
        self._keys_by_page: dict[int, set[int]] = defaultdict(set)

    def get_history(self, storage: ref[Any], start: int, end: int) -> UseHistory[Use]:
        """Return the history of `storage`. A new history inherits those of freed storages that it overlaps."""
        if id(storage) not in self._histories:
            history, pages = UseHistory[Use](start, end), _get_page_indices(start, end)
            for key in set().union(*(self._keys_by_page[page] for page in pages)):
                other_storage, other_history = self._histories[key]
                if other_storage() is None and other_history.start < end and start < other_history.end:
                    self._remove_history(key)
                    history.predecessors += [other_history] * (
                        self._tracks_reuse and not other_history.is_free_deferred
                    )
            self._histories[id(storage)] = storage, history
            for page in pages:
                self._keys_by_page[page].add(id(storage))
        return self._histories[id(storage)][1]

    def _remove_history(self, key: int) -> None:
        _, history = self._histories.pop(key)
        history.predecessors = []
        for page in _get_page_indices(history.start, history.end):
            self._keys_by_page[page].remove(key)


def _get_page_indices(start: int, end: int) -> range:
    return range(start >> _PAGE_BITS, (end >> _PAGE_BITS) + 1)
