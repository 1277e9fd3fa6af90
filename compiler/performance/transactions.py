"""Counts the sectors of global memory and the wavefronts of shared memory that given addresses need."""

from typing import Any

import numpy as np

from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.performance.counts import Counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES, MAX_VECTOR_BYTES, SECTOR_BYTES

INACTIVE = -1
"""The address of a lane that is masked off."""
_BANK_BYTES = 4


def _mark_distinct(sorted_rows: Array) -> Array:
    """Return a mask of the first occurrence of each value in each row, except `INACTIVE`."""
    return np.diff(sorted_rows, axis=-1, prepend=INACTIVE) != 0


def count_global_transactions(addresses: Array, vector_bytes: int, *, is_load: bool) -> Counts:
    """Return the counts of requests in which each lane accesses `vector_bytes`. `addresses` has a row per request."""
    rows = np.sort(addresses, axis=-1)
    tile = np.sort(rows, axis=None)

    def count_units(sorted_addresses: Array, unit_bytes: int) -> Any:
        return _mark_distinct(sorted_addresses // unit_bytes).sum(-1)

    request_bytes = count_units(rows, 1) * vector_bytes
    transferred = tile if is_load else rows  # Stores write through L1.
    return Counts(
        requested_bytes=int(count_units(tile, 1)) * vector_bytes,
        requests=int(np.count_nonzero(request_bytes)),
        sectors=int(count_units(rows, SECTOR_BYTES).sum()),
        min_sectors=int((-(-request_bytes // SECTOR_BYTES)).sum()),
        cache_lines=int(count_units(rows, CACHE_LINE_BYTES).sum()),
        transferred_bytes=int(count_units(transferred, SECTOR_BYTES).sum()) * SECTOR_BYTES,
        transferred_lines=int(count_units(transferred, CACHE_LINE_BYTES).sum()),
    )


def measure_contiguous_bytes(addresses: Array, dim: int, itemsize: int) -> int:
    """Return the size of the widest vectors into which the tensor `addresses` divides along `dim`."""
    rows, length = np.moveaxis(addresses, dim, -1), MAX_VECTOR_BYTES // itemsize
    while length > 1 and (rows.shape[-1] < length or (np.diff(rows.reshape(-1, length)) != itemsize).any()):
        length //= 2
    return length * itemsize


def count_wavefronts(addresses: Array, vector_bytes: int, bank_count: int, *, can_broadcast: bool) -> tuple[int, int]:
    """Return the wavefronts of one shared-memory instruction, with and without its bank conflicts.

    `addresses` has a row per warp. The lanes are served in groups whose vectors cover the banks once, and a group
    takes one wavefront for each distinct word in its most loaded bank. With `can_broadcast`, a group has twice the
    lanes if pairs of neighboring lanes have equal addresses.
    """
    lane_count, slot_bytes = addresses.shape[-1], max(vector_bytes, _BANK_BYTES)
    group_size = slot_count = bank_count * _BANK_BYTES // slot_bytes
    if can_broadcast and any((addresses == addresses[:, np.arange(lane_count) ^ bit]).all() for bit in (1, 2)):
        group_size *= 2
    slots = np.sort(addresses.reshape(-1, min(group_size, lane_count)) // slot_bytes, axis=-1)
    groups, lanes = np.nonzero(_mark_distinct(slots))
    loads = np.bincount(groups * slot_count + slots[groups, lanes] % slot_count, minlength=len(slots) * slot_count)
    wavefronts = loads.reshape(-1, slot_count).max(-1)
    return int(wavefronts.sum()), int(np.count_nonzero(wavefronts))
