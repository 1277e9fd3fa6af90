"""Kernels that check a sync log on the GPU, so that the host need not copy the log of a kernel with a simple lock.

They can only prove a launch race-free. If two conflicting accesses are not ordered by a single release and acquire, or
a search limit is reached, the result is inconclusive, and happens_before/release_acquire.py checks the log on the host.

A row is a record's index plus one; row 0 means none. Records are indexed by a chained hash table: `heads` holds each
bucket's first row, and `next_rows` each record's successor.
"""

import triton
import triton.language as tl

from tritonkit.compiler.happens_before import release_acquire
from tritonkit.compiler.happens_before.release_acquire import ACCESSOR, ADDRESS, CLOCK, KEY, LINK, RecordKind

PROGRAM_COUNT, BLOCK_SIZE, BUCKET_COUNT = 128, 128, 1 << 16

_KEY, _LINK, _ACCESSOR, _CLOCK, _ADDRESS = map(tl.constexpr, (KEY, LINK, ACCESSOR, CLOCK, ADDRESS))
_STORE, _ACQUIRE, _RELEASE = (
    tl.constexpr(int(kind)) for kind in (RecordKind.STORE, RecordKind.ACQUIRE, RecordKind.RELEASE)
)
_RECORD_WORDS = tl.constexpr(release_acquire.RECORD_WORDS)
_KIND_MASK = tl.constexpr((1 << release_acquire.THREAD_SHIFT) - 1)
_PROGRAM_SHIFT = tl.constexpr(release_acquire.PROGRAM_SHIFT)
_DECREASED = tl.constexpr(int(release_acquire.UpdateDirection.DECREASED))  # It has all the direction bits.
_VALUE_BITS = tl.constexpr(release_acquire.VALUE_BITS)
_BLOCK_SIZE, _BUCKET_MASK = tl.constexpr(BLOCK_SIZE), tl.constexpr(BUCKET_COUNT - 1)
_MAX_CHAIN_LENGTH = tl.constexpr(64)  # Records visited in one bucket.
_MAX_DEPTH = tl.constexpr(4)  # Earlier accesses to a granule that one access is compared with.


@triton.jit
def _load_word(records: tl.tensor, rows: tl.tensor, word_index: tl.constexpr) -> tl.tensor:
    return tl.load(records + (rows - 1) * _RECORD_WORDS + word_index, rows > 0, 0)


@triton.jit
def _compute_lookup_key(records: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return the sum that an access leaves in its cell, or the program of a release or an acquire."""
    accessor, key = _load_word(records, rows, _ACCESSOR), _load_word(records, rows, _KEY)
    new_sum = tl.where((accessor & _KIND_MASK) == _STORE, key - _load_word(records, rows, _LINK), key) >> _VALUE_BITS
    return tl.where((accessor & _KIND_MASK) <= _STORE, new_sum, accessor >> _PROGRAM_SHIFT)


@triton.jit
def _find_record(
    table: tl.tuple, key: tl.tensor, active: tl.tensor, barrier_epoch: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """Return the row of a record with the lookup key `key`.

    `KIND` selects the first release after `barrier_epoch`, the last acquire before it, or, for `_STORE`, any access.
    """
    records, heads, next_rows = table
    rows, best_rows = tl.load(heads + (key & _BUCKET_MASK), active, 0), tl.zeros_like(key)
    min_distance, step_count = tl.full(key.shape, 1 << 32, tl.int64), 0
    while (tl.max(rows) > 0) & (step_count < _MAX_CHAIN_LENGTH):
        kind = _load_word(records, rows, _ACCESSOR) & _KIND_MASK
        delta = (_load_word(records, rows, _CLOCK) >> 32) - barrier_epoch
        distance = delta if KIND == _RELEASE else -delta if KIND == _ACQUIRE else tl.zeros_like(delta) + 1
        is_closer = (rows > 0) & (_compute_lookup_key(records, rows) == key) & (tl.maximum(kind, _STORE) == KIND)
        is_closer &= (distance > 0) & (distance < min_distance)
        best_rows, min_distance = tl.where(is_closer, rows, best_rows), tl.where(is_closer, distance, min_distance)
        rows, step_count = tl.load(next_rows + rows - 1, rows > 0, 0), step_count + 1
    return best_rows


@triton.jit
def _get_row_block(record_count: tl.tensor, start: tl.tensor) -> tl.tensor:
    rows = start.to(tl.int64) + 1 + tl.arange(0, _BLOCK_SIZE)
    return tl.where(rows <= record_count, rows, 0)


@triton.jit
def index_records(records: tl.tensor, heads: tl.tensor, next_rows: tl.tensor, counter: tl.tensor) -> None:
    """Insert every record into the hash table. `counter` points to the record count."""
    record_count = tl.load(counter)
    for start in range(tl.program_id(0) * _BLOCK_SIZE, record_count, tl.num_programs(0) * _BLOCK_SIZE):
        rows = _get_row_block(record_count, start)
        buckets = _compute_lookup_key(records, rows) & _BUCKET_MASK
        old_heads = tl.atomic_xchg(heads + buckets, rows, rows > 0, sem="relaxed")
        tl.store(next_rows + rows - 1, old_heads, rows > 0)


@triton.jit
def check_ordering(
    records: tl.tensor, heads: tl.tensor, next_rows: tl.tensor, counter: tl.tensor, inconclusive_flag: tl.tensor
) -> None:
    """Set `inconclusive_flag` unless every access is directly ordered after the accesses that it conflicts with."""
    record_count, table = tl.load(counter), (records, heads, next_rows)
    for start in range(tl.program_id(0) * _BLOCK_SIZE, record_count, tl.num_programs(0) * _BLOCK_SIZE):
        rows = _get_row_block(record_count, start)
        accessor, barrier_epoch = _load_word(records, rows, _ACCESSOR), _load_word(records, rows, _CLOCK) >> 32
        old_sum = tl.where((accessor & _KIND_MASK) <= _STORE, _load_word(records, rows, _LINK) >> _VALUE_BITS, 0)
        acquire = _find_record(table, accessor >> _PROGRAM_SHIFT, old_sum != 0, barrier_epoch, _ACQUIRE)
        is_inconclusive = old_sum != old_sum
        for _ in range(_MAX_DEPTH):
            earlier = _find_record(table, old_sum, old_sum != 0, barrier_epoch, _STORE)
            other, other_epoch = _load_word(records, earlier, _ACCESSOR), _load_word(records, earlier, _CLOCK) >> 32
            conflicts = ((accessor & _KIND_MASK) == _STORE) | ((accessor & _KIND_MASK) != (other & _KIND_MASK))
            conflicts &= (earlier > 0) & ((accessor ^ other) >> _PROGRAM_SHIFT != 0)
            release = _find_record(table, other >> _PROGRAM_SHIFT, conflicts, other_epoch, _RELEASE)
            ordered = (release > 0) & (_load_word(records, release, _ADDRESS) == _load_word(records, acquire, _ADDRESS))
            ordered &= _load_word(records, release, _LINK) < _load_word(records, acquire, _LINK)
            release_key, acquire_key = _load_word(records, release, _KEY), _load_word(records, acquire, _KEY)
            is_comparable = ((release_key & _DECREASED) == _DECREASED) == ((acquire_key & _DECREASED) == _DECREASED)
            ordered &= (release_key == 0) | (acquire_key == 0) | (is_comparable & (release_key < acquire_key))
            is_inconclusive |= (conflicts & ~ordered) | ((old_sum != 0) & (earlier == 0))
            old_sum = tl.where((other & _KIND_MASK) == _STORE, 0, _load_word(records, earlier, _LINK) >> _VALUE_BITS)
        tl.atomic_xchg(inconclusive_flag, 1, tl.max((is_inconclusive | (old_sum != 0)).to(tl.int32)) > 0, sem="relaxed")
