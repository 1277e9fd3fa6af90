"""Builds the records of happens_before/release_acquire.py. Accesses are queued, and converted many at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.gsan.shadow.cells import GOLDEN_RATIO
from tritonkit.compiler.happens_before.release_acquire import RECORD_WORDS, VALUE_BITS, RecordKind

_SUM_MASK = np.uint64((1 << 64) - (1 << VALUE_BITS))
_MAX_QUEUED_ELEMENTS = 1 << 14


class Accessors(NamedTuple):
    """The elements of one op of one program. A record's `ACCESSOR` is `thread_bits | common_bits`."""

    addresses: Array
    thread_bits: Array
    common_bits: int
    clock: int


class _QueuedAccess(NamedTuple):
    accessors: Accessors
    indices: Array
    values: Array


def _hash_terms(*terms: Any) -> Array:
    value = np.zeros(1, np.uint64)
    for term in (*terms, 0):
        value = (value + term) * np.uint64(GOLDEN_RATIO)
        value ^= value >> 29
    return value


def _concatenate_accessors(ops: Sequence[Accessors]) -> tuple[Array, Array, Array, Array]:
    """Return, for each element of `ops`, the index of its op, its `ACCESSOR`, its `CLOCK` and its `ADDRESS`."""
    addresses, thread_bits, common_bits, clocks = zip(*ops, strict=True)
    op_indices = np.arange(len(ops)).repeat(list(map(len, addresses)))
    accessor_words = np.concatenate(thread_bits) | np.array(common_bits, np.uint64)[op_indices]
    clock_words = np.array(clocks, np.uint64)[op_indices]
    return op_indices, accessor_words, clock_words, np.concatenate(addresses).view(np.uint64)


def _convert_accesses(words: Array, accesses: Sequence[_QueuedAccess]) -> Array:
    """Apply `accesses` in order to the sums in `words`, and return one record for each distinct history.

    Of an access's elements at one granule, only the first counts.
    """
    ops, index_arrays, value_arrays = zip(*accesses, strict=True)
    op_indices, accessor_words, clocks, addresses = _concatenate_accessors(ops)
    indices = np.concatenate(index_arrays)
    order = indices.argsort(kind="stable")
    is_first = np.diff(indices[order], prepend=-1) != 0  # The first access to its granule.
    is_counted = is_first | (np.diff(op_indices[order], prepend=-1) != 0)
    order, is_first = order[is_counted], is_first[is_counted]
    indices, accessor_words, values = indices[order], accessor_words[order], np.concatenate(value_arrays)[order]
    hashes, is_store = _hash_terms(accessor_words, clocks[order]) & _SUM_MASK, accessor_words & 3 == RecordKind.STORE
    initial_sums = words[indices]
    terms = hashes + np.where(is_store, values, initial_sums * is_first)
    totals = terms.cumsum()
    starts = np.maximum.accumulate(np.arange(len(terms)) * (is_first | is_store))  # A store restarts the sum.
    sums = totals - (totals - terms)[starts]
    old = np.where(is_first, initial_sums, np.roll(sums, 1))
    is_last = np.roll(is_first, -1)
    words[indices[is_last]] = sums[is_last]
    keys = (old & _SUM_MASK) + hashes | 2 | ((old & ~_SUM_MASK == values) & (values != 0))
    keys, distinct = np.unique(keys, return_index=True)
    order = order[distinct]
    return np.stack([keys, old[distinct] & _SUM_MASK, accessor_words[distinct], clocks[order], addresses[order]], 1)


class SyncLog:
    def __init__(self) -> None:
        self._records: list[Array] = []
        self._queues: dict[object, tuple[Array, list[_QueuedAccess]]] = {}
        self._sync_ops: list[Accessors] = []
        self._links: list[int] = []  # Of `_sync_ops`.
        self._queued_element_count = 0

    def add_sync_op(self, accessors: Accessors, link: int) -> None:
        self._sync_ops.append(accessors)
        self._links.append(link)

    def add_access(self, shadow_key: object, words: Array, indices: Array, accessors: Accessors, values: Array) -> None:
        """Queue an access to `words[indices]`. `shadow_key` identifies `words`, and `values` hashes the stored data."""
        self._queues.setdefault(shadow_key, (words, []))[1].append(_QueuedAccess(accessors, indices, values))
        self._queued_element_count += len(indices)
        if self._queued_element_count >= _MAX_QUEUED_ELEMENTS:
            self._flush_queues()

    def _flush_queues(self) -> None:
        self._records += (_convert_accesses(*queue) for queue in self._queues.values())
        self._queues, self._queued_element_count = {}, 0

    def get_records(self) -> Array:
        self._flush_queues()
        records = [np.zeros((0, RECORD_WORDS), np.uint64), *self._records]
        if self._sync_ops:
            op_indices, *columns = _concatenate_accessors(self._sync_ops)
            links = np.array(self._links, np.uint64)[op_indices]
            records.append(np.stack([np.zeros_like(links), links, *columns], 1))
        return np.concatenate(records).view(np.int64)
