"""Finds, in one launch's records, the accesses by different programs that no release-acquire chain orders.

A granule's shadow word is a sum of hashes: that of its last store, and those of all loads and atomics since. Each
access records the sum that it read, so the records form trees that hold every granule's exact history, and granules
with the same history share their records. Each release takes a ticket from one global counter, and each acquire records
the number of tickets taken so far.

A ticket is taken before its op and the count is read after, so ops that overlap in time seem to acquire each other. An
update that both releases and acquires therefore has an *order key* as the `KEY` of both its records: the value that it
read, and an `UpdateDirection`. Keys increase along a counter's modification order. An op that only releases or only
acquires has one too if every write to its address has one. Other sync records have the key 0.

A clock word holds the number of barriers that a thread has passed in its upper 32 bits, and the number of its
synchronizing ops in its lower 32 bits.
"""

from __future__ import annotations

import enum
import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BARRIER_INCREMENT = 1 << 32
KEY, LINK, ACCESSOR, CLOCK, ADDRESS = range(5)
"""The word indices of a record. `LINK` is the sum an access read, a release's ticket or an acquire's ticket count."""
RECORD_WORDS = 5

THREAD_SHIFT, SITE_SHIFT, PROGRAM_SHIFT = 3, 13, 32  # The fields of `ACCESSOR`. The low bits hold the `RecordKind`.
VALUE_BITS = 12
"""The low bits of a shadow word, which hash the stored value. Bit 0 of a `KEY` is set if the value is unchanged."""

_SOURCES_PER_BATCH = 4096

Array = NDArray[Any]


class RecordKind(enum.IntEnum):
    LOAD = 1
    ATOMIC = 2
    STORE = 3
    ACQUIRE = 4
    RELEASE = 5


class UpdateDirection(enum.IntEnum):
    """The low `DIRECTION_BITS` of an order key. For `DECREASED`, the upper bits hold the complement of the value."""

    UNCHANGED = 1
    INCREASED = 2
    DECREASED = 3


DIRECTION_BITS = 2

_RANK_IN_INTERVAL = np.array(
    [1 + (kind == RecordKind.ACQUIRE) - (kind == RecordKind.RELEASE) for kind in range(len(RecordKind) + 1)]
)
"""The sort rank of each `RecordKind` between two barriers: releases, then accesses, then acquires.

In this order a barrier separates an access from every later release and from every earlier acquire.
"""


class RaceAccess(NamedTuple):
    program: int
    site: int


class UnorderedPair(NamedTuple):
    earlier: RaceAccess
    later: RaceAccess
    address: int
    is_same_value: bool
    occurrence_count: int


class _Records:
    """A subset of a launch's records. Each word is gathered on demand."""

    def __init__(self, words: Array, rows: Array) -> None:
        self._words, self.rows = words, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Array) -> _Records:
        return _Records(self._words, self.rows[selection])

    def __add__(self, other: _Records) -> _Records:
        return _Records(self._words, np.concatenate([self.rows, other.rows]))

    def get_word(self, word_index: int) -> Array:
        return self._words[word_index].take(self.rows)

    @functools.cached_property
    def _accessor(self) -> Array:
        return self.get_word(ACCESSOR)

    @property
    def kind(self) -> Array:
        return self._accessor & (1 << THREAD_SHIFT) - 1

    @property
    def program(self) -> Array:
        return self._accessor >> PROGRAM_SHIFT

    @property
    def site(self) -> Array:
        return (self._accessor & (1 << PROGRAM_SHIFT) - 1) >> SITE_SHIFT

    def list_timestamps(self) -> list[tuple[int, int, int]]:
        """Return the (program, clock, thread) of each record."""
        threads = (self._accessor & (1 << SITE_SHIFT) - 1) >> THREAD_SHIFT
        return list(zip(self.program.tolist(), self.get_word(CLOCK).tolist(), threads.tolist(), strict=True))


def _search_keys(keys: Array, queries: Array) -> Array:
    """Return the index in `keys` of each of `queries`. The index of an absent key is arbitrary."""
    order, query_order = keys.argsort(), queries.argsort()  # Sorted queries are several times faster.
    indices = np.empty_like(query_order)
    indices[query_order] = order.take(keys[order].searchsorted(queries[query_order]), mode="clip")
    return indices


def _find_nearest_ancestors(parents: Array, is_skipped: Array) -> Array:
    """Return, for each node, the node itself or its nearest ancestor for which `is_skipped` is false."""
    nearest = np.where(is_skipped, parents, np.arange(len(parents)))
    while not np.array_equal(ancestors := nearest[nearest], nearest):
        nearest = ancestors
    return nearest


def _find_conflicts(accesses: _Records) -> tuple[_Records, _Records]:
    """Return the earlier and the later access of each pair that must be ordered."""
    sentinel, kinds, keys, links = len(accesses), accesses.kind, accesses.get_word(KEY), accesses.get_word(LINK)
    is_store = kinds == RecordKind.STORE
    sums, previous_sums = (keys - links * is_store) >> VALUE_BITS, links >> VALUE_BITS
    parents = _search_keys(sums, previous_sums)
    parents[sums[parents] != previous_sums] = sentinel
    next_ancestors = np.append(np.where(is_store, sentinel, parents), sentinel)  # A store begins a new history.
    conflicting_ancestors = np.tile(np.arange(sentinel + 1), (RecordKind.STORE + 1, 1))
    for kind in (RecordKind.LOAD, RecordKind.ATOMIC):  # Loads do not conflict with loads, nor atomics with atomics.
        if (is_same_kind := kinds == kind).any():
            conflicting_ancestors[kind] = _find_nearest_ancestors(next_ancestors, np.append(is_same_kind, False))
    later, earlier, pairs = np.arange(sentinel), conflicting_ancestors[kinds, parents], [conflicting_ancestors[:2, :0]]
    while (is_active := earlier != sentinel).any():
        earlier, later = earlier[is_active], later[is_active]
        pairs.append(np.stack([earlier, later]))
        earlier = conflicting_ancestors[kinds[later], next_ancestors[earlier]]
    first, second = np.concatenate(pairs, 1)
    return accesses[first], accesses[second]


def _check_direct_ordering(records: _Records, earlier: _Records, later: _Records) -> Array:
    """Return a mask of the pairs that one release and one acquire order, which is the common case.

    The chain is: the earlier access, a barrier, the next release, an acquire of the same address, a barrier, and the
    later access.
    """
    kinds, intervals = records.kind, records.program << 34 | records.get_word(CLOCK) >> 32 << 2
    order = (intervals | _RANK_IN_INTERVAL[kinds]).argsort()
    ranks, kinds = np.empty_like(order), kinds[order]
    ranks[order] = np.arange(len(order))
    releases, acquires = kinds == RecordKind.RELEASE, kinds == RecordKind.ACQUIRE
    if not releases.any() or not acquires.any():
        return np.zeros(len(earlier), bool)
    earlier_ranks, later_ranks = ranks[earlier.rows], ranks[later.rows]
    following = np.flatnonzero(releases).take(releases.cumsum()[earlier_ranks], mode="clip")
    preceding = np.flatnonzero(acquires).take(acquires.cumsum()[later_ranks] - 1, mode="clip")
    release, acquire = records[order[following]], records[order[preceding]]
    is_bracketed = (
        (following > earlier_ranks)
        & (release.program == earlier.program)
        & (preceding < later_ranks)
        & (acquire.program == later.program)
    )
    return (
        is_bracketed
        & (release.get_word(ADDRESS) == acquire.get_word(ADDRESS))
        & (release.get_word(LINK) < acquire.get_word(LINK))
    )


class _VisibilityTracker:
    """The accesses that are visible to each thread of one program, as bit sets.

    Queries must come in nondecreasing order of barrier count.
    """

    def __init__(self) -> None:
        self._visible_to_all = 0
        self._pending: list[tuple[int, int, int]] = []

    def add_bits(self, clock: int, thread: int, bits: int) -> None:
        heapq.heappush(self._pending, (clock, thread, bits))

    def get_visible_bits(self, clock: int, thread: int) -> int:
        while self._pending and self._pending[0][0] // BARRIER_INCREMENT < clock // BARRIER_INCREMENT:
            self._visible_to_all |= heapq.heappop(self._pending)[2]
        visible = self._visible_to_all
        for pending_clock, pending_thread, bits in self._pending:
            visible |= bits if pending_thread == thread and pending_clock <= clock else 0
        return visible


def _check_transitive_ordering(earlier: _Records, later: _Records, sync_records: _Records) -> Array:
    """Return a mask of the pairs that any chain of releases and acquires orders.

    `sync_records` are replayed in ticket order, with one bit for each earlier access.
    """
    sync_records = sync_records[
        (sync_records.get_word(LINK) * 2 + (sync_records.kind == RecordKind.RELEASE)).argsort(kind="stable")
    ]
    release_flags, addresses = (
        (sync_records.kind == RecordKind.RELEASE).tolist(),
        sync_records.get_word(ADDRESS).tolist(),
    )
    steps = list(zip(sync_records.list_timestamps(), release_flags, addresses, strict=True))
    source_indices: dict[tuple[int, int, int], int] = {}
    batches = defaultdict(list)
    for pair_index, (source, target) in enumerate(zip(earlier.list_timestamps(), later.list_timestamps(), strict=True)):
        batch, bit = divmod(source_indices.setdefault(source, len(source_indices)), _SOURCES_PER_BATCH)
        batches[batch].append((target, source, 1 << bit, pair_index))
    is_ordered = [False] * len(earlier)
    for queries in batches.values():
        releasable: dict[int, _VisibilityTracker] = defaultdict(_VisibilityTracker)
        acquired: dict[int, _VisibilityTracker] = defaultdict(_VisibilityTracker)
        released_by_address: dict[int, int] = defaultdict(int)
        for (program, clock, thread), bit in {query[1:3] for query in queries}:
            releasable[program].add_bits(clock, thread, bit)
        for (program, clock, thread), is_release, address in steps:
            if is_release:
                released_by_address[address] |= releasable[program].get_visible_bits(clock, thread)
            elif released_by_address[address]:
                releasable[program].add_bits(clock, thread, released_by_address[address])
                acquired[program].add_bits(clock, thread, released_by_address[address])
        for (program, clock, thread), _, bit, pair_index in sorted(queries):
            is_ordered[pair_index] = bool(acquired[program].get_visible_bits(clock, thread) & bit)
    return np.array(is_ordered)


def _sort_updates(words: Array, releases: Array, acquires: Array) -> tuple[Array, Array]:
    """Return the indices of the updates whose keys determine their order, in that order, and their earliest tickets.

    Update `i` has the rows `releases[i]` and `acquires[i]` of `words`. The updates of one address that overlap in time
    form a group. A group is omitted unless its values change monotonically, in an order that its tickets allow.
    """
    tickets, counts, keys = words[releases, LINK], words[acquires, LINK], words[releases, KEY]
    offsets = np.unique(words[releases, ADDRESS], return_inverse=True)[1] * (counts.max() + 1)
    starts, ends = offsets + tickets, offsets + counts  # The intervals of different addresses are disjoint.
    by_start, groups = starts.argsort(), np.zeros_like(starts)
    groups[by_start[1:]] = np.cumsum(starts[by_start[1:]] >= np.maximum.accumulate(ends[by_start])[:-1])
    order = np.lexsort((tickets, keys, groups))
    groups, keys, earliest = groups[order], keys[order], np.maximum.accumulate(starts[order])
    directions = keys & (1 << DIRECTION_BITS) - 1
    is_decreased, is_invalid = directions == UpdateDirection.DECREASED, earliest >= ends[order]
    is_repeated = (keys[1:] == keys[:-1]) & (directions[1:] != UpdateDirection.UNCHANGED)
    is_invalid[1:] |= (groups[1:] == groups[:-1]) & (is_repeated | (is_decreased[1:] != is_decreased[:-1]))
    is_kept = ~np.isin(groups, groups[is_invalid])
    return order[is_kept], (earliest - offsets[order])[is_kept]


def _order_monotonic_words(records: Array, is_release: Array) -> Array:
    """Return new `LINK`s, times `len(records) + 1`, under which no acquire observes a release that its key precedes.

    `records` have order keys. An address whose value both increased and decreased keeps its tickets.
    """
    groups, keys, scale = np.unique(records[:, ADDRESS], return_inverse=True)[1], records[:, KEY], len(records) + 1
    directions = keys & (1 << DIRECTION_BITS) - 1
    is_changed, is_decreased = directions != UpdateDirection.UNCHANGED, directions == UpdateDirection.DECREASED
    has_decrease, has_increase = (np.isin(groups, groups[mask]) for mask in (is_decreased, is_changed & ~is_decreased))
    values = np.where(is_decreased, ~keys, keys) >> DIRECTION_BITS
    # An update acquires before it releases. A read follows the releases that left its value unchanged.
    order = np.lexsort(
        (records[:, LINK], is_release == is_changed, is_changed, np.where(has_decrease, -values, values), groups)
    )
    links, is_release, offsets = records[order, LINK], is_release[order], groups[order] * (records[:, LINK].max() + 1)
    release_times = np.maximum.accumulate(offsets + links * is_release) * scale + np.arange(1, scale)
    times = np.where(is_release, release_times, (offsets + links) * scale)
    next_release_times = np.minimum.accumulate(np.where(is_release, times, np.iinfo(times.dtype).max)[::-1])[::-1]
    new_links = np.empty_like(times)
    new_links[order] = np.minimum(times, next_release_times) - offsets * scale
    return np.where(has_decrease & has_increase, records[:, LINK] * scale, new_links)


def _apply_unpaired_keys(words: Array) -> Array:
    """Return `words` with tickets that agree with the keys of each address at which some op lacks one of two records.

    All writes to such an address have keys, so the keys give their exact order if the value changes monotonically.
    Otherwise only the keys of paired records remain.
    """
    records = _Records(words.T, np.arange(len(words)))
    is_sync, is_release, sites = records.kind > RecordKind.STORE, records.kind == RecordKind.RELEASE, records.site
    has_key = is_sync & (words[:, KEY] != 0)
    excess_releases = np.bincount(sites[has_key], np.where(is_release[has_key], 1, -1))
    is_unpaired = has_key & np.isin(sites, np.flatnonzero(excess_releases))
    if not is_unpaired.any():
        return words
    rows = np.flatnonzero(has_key & np.isin(words[:, ADDRESS], words[is_unpaired, ADDRESS]))
    words, links = words.copy(), words[:, LINK] * (len(rows) + 1)
    links[rows] = _order_monotonic_words(words[rows], is_release[rows])
    words[is_sync, LINK], words[is_unpaired, KEY] = np.unique(links[is_sync], return_inverse=True)[1], 0
    return words


def _apply_order_keys(words: Array) -> Array:
    """Return `words` with tickets under which no update acquires a release that its order key shows to be later.

    The sorted updates get the earliest times that they can have had, and synchronize through an address of their own,
    the complement of the real one. An acquire gets one record for each of the two addresses that it can observe.
    """
    kinds = words[:, ACCESSOR] & (1 << THREAD_SHIFT) - 1
    is_release, is_acquire = kinds == RecordKind.RELEASE, kinds == RecordKind.ACQUIRE
    releases, acquires = (
        rows[np.lexsort(words[rows][:, [KEY, ADDRESS, CLOCK, ACCESSOR]].T)]
        for rows in (np.flatnonzero(mask & (words[:, KEY] != 0)) for mask in (is_release, is_acquire))
    )
    if not len(releases) or len(releases) != len(acquires):  # A full log may lack one record of an update.
        return words
    order, earliest_tickets = _sort_updates(words, releases, acquires)
    releases, acquires, words, scale = releases[order], acquires[order], words.copy(), len(order) + 1
    words[is_release | is_acquire, LINK] *= scale
    copies = words.copy()
    copies[:, ADDRESS] = ~words[:, ADDRESS]
    copies[releases, LINK] = copies[acquires, LINK] = earliest_tickets * scale + np.arange(1, scale)
    is_copied = is_acquire & np.isin(words[:, ADDRESS], words[releases, ADDRESS])
    words[releases], is_release[releases] = copies[releases], False
    first_ticket = words[is_release & np.isin(words[:, ADDRESS], words[is_copied, ADDRESS]), LINK].min(initial=1 << 62)
    return np.concatenate([words[~is_copied | (words[:, LINK] > first_ticket)], copies[is_copied]])


def find_unordered_pairs(words: Array, unreleased_sites: Sequence[int] = ()) -> Iterator[UnorderedPair]:
    """Yield one unordered pair of accesses for each pair of sites.

    `words` has one row of signed integers for each record. No release orders the accesses of `unreleased_sites`.
    """
    words = _apply_order_keys(_apply_unpaired_keys(words))
    records = _Records(np.ascontiguousarray(words.T), np.arange(len(words)))
    kinds = records.kind
    accesses = records[np.flatnonzero(kinds <= RecordKind.STORE)]
    if not len(accesses):
        return
    earlier, later = _find_conflicts(accesses)
    is_ordered = _check_direct_ordering(records, earlier, later) & ~np.isin(earlier.site, unreleased_sites)
    is_unordered = (earlier.program != later.program) & ~is_ordered
    if not is_unordered.any():
        return
    earlier, later = earlier[is_unordered], later[is_unordered]
    # Check both directions: an atomic updates the shadow after its own release, so a later access can update it first.
    sources = earlier + later
    sync_records = records[kinds > RecordKind.STORE]
    is_ordered = _check_transitive_ordering(sources, later + earlier, sync_records) & ~np.isin(
        sources.site, unreleased_sites
    )
    is_unordered = ~is_ordered.reshape(2, -1).any(0)
    earlier, later = earlier[is_unordered], later[is_unordered]
    is_same_value = (
        (earlier.kind == RecordKind.STORE) & (later.kind == RecordKind.STORE) & (later.get_word(KEY) & 1 == 1)
    )
    pair_keys = earlier.site << PROGRAM_SHIFT | later.site << 1 | is_same_value
    for row, occurrence_count in zip(*np.unique(pair_keys, return_index=True, return_counts=True)[1:], strict=True):
        first, second = (
            RaceAccess(int(pair_accesses.program[row]), int(pair_accesses.site[row]))
            for pair_accesses in (earlier, later)
        )
        yield UnorderedPair(
            first, second, int(later.get_word(ADDRESS)[row]), bool(is_same_value[row]), int(occurrence_count)
        )
