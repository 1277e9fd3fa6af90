"""The quantities that the time model takes as input."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Counts(NamedTuple):
    """Event counts of one execution of an op by a program, or a sum of those.

    A request is one global-memory instruction of one warp. For example, 32 lanes that load adjacent fp32 values make
    one request for 4 sectors in 1 cache line. With a stride of 4,096 bytes they need 32 sectors in 32 cache lines,
    while `min_sectors` is still 4.
    """

    requested_bytes: float = 0  # Distinct bytes of global memory.
    requests: float = 0
    sectors: float = 0
    min_sectors: float = 0  # If the bytes of each request were adjacent.
    cache_lines: float = 0
    transferred_bytes: float = 0  # Between the SM and L2. L1 merges the requests of one load that share a sector.
    transferred_lines: float = 0
    shared_wavefronts: float = 0  # Cycles of shared memory. A bank conflict adds one.
    min_shared_wavefronts: float = 0  # Without bank conflicts.
    layout_conversions: float = 0
    spill_bytes: float = 0
    flops: float = 0
    tensor_flops: float = 0  # Those on tensor cores, weighted by their cost relative to fp16.
    instructions: float = 0  # Summed over warps, like the next three.
    special_instructions: float = 0  # For the special function unit: exp2, log2, rsqrt and similar.
    float64_instructions: float = 0
    float32_replacements: float = 0  # The instructions that would compute `float64_instructions` in fp32.
    sync_cycles: float = 0  # The latency of barriers and shuffles.
    round_trips: float = 0  # Waits for global memory that no other load of the program overlaps.
    prefetch_trips: float = 0  # Round trips that overlap computation, divided by the number that are in flight.

    def scale(self, factor: float) -> Counts:
        return Counts(*(value * factor for value in self))


def sum_counts(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))
