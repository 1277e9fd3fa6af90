"""Encodes the clocks and timestamps of a state as a bit matrix, whose size does not grow with time, and back.

The *order matrix* has a row for each timestamp and a column for each clock, and says which timestamps precede which
clocks. That is all that later events observe. Clearing a bit can only add hazards, so the intersection of two matrices
stands for both states.

| | Producer's clock | Consumer's clock | Clock of the barrier's phase |
| The consumer's read of a stage | 0 | 1 | 1 |
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from tritonkit.compiler.happens_before.vector_clock import EXECUTED, SHARED_FENCE, Clock, Timestamp

_ALIAS_KEY = "alias"
_FENCED_GROUP, _EXECUTED_GROUP = 1, 2  # Indices of the bit groups in a row.
_PHASE_COUNT = 3
"""The decoded number of completed phases of every barrier. Older phases than the last two count as unobserved."""


class _AliasedTimestamp(Timestamp):
    """A timestamp that also precedes every clock with the component `alias`."""

    alias: Hashable

    def precedes(self, clock: Clock) -> bool:
        return self.alias in clock or super().precedes(clock)

    def executes_before(self, clock: Clock) -> bool:
        return (EXECUTED, self.alias) in clock or super().executes_before(clock)


class OrderMatrix(NamedTuple):
    clock_count: int
    keys: tuple[Hashable, ...]  # The clock component of each row.
    barrier_keys: frozenset[Hashable]  # Each has two rows: for its last but one, and for its last completed phase.
    rows: tuple[int, ...]
    """Three groups of `clock_count` bits: the timestamp precedes, is fenced in and executes before each clock."""


class OrderEncoder:
    """Collects clocks and timestamps. An `OrderDecoder` must read them in the same order."""

    def __init__(self, sort_indices: Mapping[Hashable, int]) -> None:
        """`sort_indices` must give every key a distinct number, and be the same for states that are compared."""
        self._get_sort_index = sort_indices.__getitem__
        self._clocks, self._timestamps = list[Clock](), list[Timestamp]()
        self._phase_counts: dict[Hashable, int] = {}

    def add_clock(self, clock: Clock) -> None:
        self._clocks.append(clock)

    def add_phase_count(self, key: Hashable, completed_count: int) -> None:
        """Declare the component `key` as a barrier's. This must precede the timestamps of that component."""
        self._phase_counts[key] = completed_count
        self._timestamps += Timestamp(key, completed_count - 1), Timestamp(key, completed_count)

    def has_row(self, timestamp: Timestamp) -> bool:
        return timestamp.key not in self._phase_counts

    def add_timestamp(self, timestamp: Timestamp) -> Timestamp:
        """Return the argument of `read_timestamp`. It has a time only for a barrier's phase, which needs no row."""
        key, time = timestamp
        if key in self._phase_counts:
            return Timestamp(key, _PHASE_COUNT + max(time - self._phase_counts[key], -1))
        self._timestamps.append(timestamp)
        return Timestamp(key, 0)

    def add_timestamps(self, timestamps: Mapping[Any, Timestamp]) -> Hashable:
        if not timestamps:
            return ()
        return tuple(
            [(name, self.add_timestamp(timestamps[name])) for name in sorted(timestamps, key=self._get_sort_index)]
        )

    def compute_matrix(self) -> OrderMatrix:
        clock_count = len(self._clocks)
        columns_by_time: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for index, clock in enumerate(self._clocks):
            bit = 1 << index
            for key, time in clock.items():
                columns = columns_by_time[key]
                columns[time] = columns.get(time, 0) | bit

        def find_columns(key: Hashable, time: int) -> int:
            columns = columns_by_time.get(key)
            return sum([bits for known, bits in columns.items() if known >= time]) if columns else 0

        @functools.cache
        def compute_row(key: Hashable, time: int, alias: Hashable) -> int:
            if time <= 0:
                return (1 << 3 * clock_count) - 1
            preceded = find_columns(key, time) | find_columns(alias, 1)
            executed = preceded | find_columns((EXECUTED, key), time) | find_columns((EXECUTED, alias), 1)
            return preceded | find_columns((SHARED_FENCE, key), time) << clock_count | executed << 2 * clock_count

        keys = tuple([timestamp.key for timestamp in self._timestamps])
        rows = tuple([compute_row(*timestamp, getattr(timestamp, "alias", None)) for timestamp in self._timestamps])
        return OrderMatrix(clock_count, keys, frozenset(self._phase_counts), rows)


def _iter_set_bits(bits: int) -> Iterator[int]:
    while bits:
        bits ^= 1 << (index := bits.bit_length() - 1)
        yield index


@functools.lru_cache(maxsize=8)
def _assign_times(matrix: OrderMatrix) -> tuple[list[Clock], list[Timestamp], Clock]:
    """Return clocks and timestamps that have no more order than `matrix`, and the largest time of each component.

    A clock's time is the number of the component's timestamps that precede it. After an intersection the rows of a
    component may not be nested, so that no time expresses a row exactly. An alias then covers its other columns.
    """
    clocks, max_times = [Clock() for _ in range(matrix.clock_count)], Clock()
    rows_by_key: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for key, row in zip(matrix.keys, matrix.rows, strict=True):
        rows_by_key[key][row] += 1
    timestamps: dict[tuple[Hashable, int], Timestamp] = {}
    for key, rows in rows_by_key.items():
        if key in matrix.barrier_keys:
            phase_rows = enumerate(sorted(rows.elements(), reverse=True), _PHASE_COUNT - 1)
            times = {column: time for time, row in phase_rows for column in _iter_set_bits(row)}
        else:
            times = Counter(column for row in rows for column in _iter_set_bits(row))
        for column, time in times.items():
            group, index = divmod(column, matrix.clock_count)
            if group != _EXECUTED_GROUP or time > times.get(index, 0):
                clocks[index][(key, (SHARED_FENCE, key), (EXECUTED, key))[group]] = time
        max_times[key] = len(rows)
        for row in () if key in matrix.barrier_keys else rows:
            time = 1 + max([time for column, time in times.items() if not row >> column & 1], default=0)
            other_columns = [column for column in _iter_set_bits(row) if times[column] < time]
            timestamps[key, row] = Timestamp(key, time)
            if other_columns:
                timestamps[key, row] = aliased = _AliasedTimestamp(key, time)
                aliased.alias = _ALIAS_KEY, len(timestamps)
                for column in other_columns:
                    group, index = divmod(column, matrix.clock_count)
                    if group != _FENCED_GROUP:
                        clocks[index][(EXECUTED, aliased.alias) if group else aliased.alias] = 1
    pairs = zip(matrix.keys, matrix.rows, strict=True)
    return clocks, [timestamps[key, row] for key, row in pairs if key not in matrix.barrier_keys], max_times


class OrderDecoder:
    PHASE_COUNT = _PHASE_COUNT

    def __init__(self, matrix: OrderMatrix) -> None:
        clocks, timestamps, self._max_times = _assign_times(matrix)
        self._clocks, self._timestamps = iter(clocks), iter(timestamps)

    def read_clock(self) -> Clock:
        return next(self._clocks).copy()

    def read_timestamp(self, encoded: Timestamp) -> Timestamp:
        return encoded if encoded.time else next(self._timestamps)

    def read_timestamps(self, encoded: Any) -> dict[Any, Timestamp]:
        return {name: self.read_timestamp(timestamp) for name, timestamp in encoded}

    def get_max_time(self, key: Hashable) -> int:
        return self._max_times.get(key, 0)
