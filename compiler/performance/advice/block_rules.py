"""The rule about blocks that are too small to give each thread a vector."""

from __future__ import annotations

from dataclasses import replace

from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.performance.advice.memory_rules import find_loop, format_access
from tritonkit.compiler.performance.advice.proposals import AdviceKind, Proposal
from tritonkit.compiler.performance.counts import Counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES, MAX_VECTOR_BYTES, SECTOR_BYTES
from tritonkit.compiler.performance.workload import Entry, Workload

_MAX_SMALL_BLOCK_BYTES = 2  # For each thread of the program.
_MIN_TRAFFIC_FRACTION = 0.75  # The fraction of the kernel's bytes that small blocks must move.
_MIN_GROWTH = 4
_MIN_ITERATIONS = 4  # That a loop keeps. A loop with fewer is no more than the tiles of a row.


def _get_element_count(entry: Entry) -> int:
    assert entry.site and isinstance(entry.site.access, PointerAccess)
    return entry.site.access.pointer.type.element_count


def _get_thread_bytes(entry: Entry) -> float:
    """Return the bytes of one block of the access `entry`, divided by the threads that execute it."""
    assert entry.site
    return _get_element_count(entry) * entry.site.itemsize / (entry.site.warp_count * entry.site.warp_size)


def _has_small_block(entry: Entry) -> bool:
    if not entry.site or not isinstance(entry.site.access, PointerAccess):
        return False
    return not entry.site.access.op.has_trait(Trait.ATOMIC) and _get_thread_bytes(entry) <= _MAX_SMALL_BLOCK_BYTES


def _merge_executions(entry: Entry, factor: float, replica_count: float) -> Entry:
    """Return `entry` with `factor` executions merged into one. `replica_count` threads had computed each element."""
    counts = entry.counts
    merged = counts.scale(1 / factor)._replace(flops=counts.flops, requested_bytes=counts.requested_bytes)
    if entry.site:
        sectors = max(merged.sectors, counts.requested_bytes / SECTOR_BYTES)
        lines = max(merged.cache_lines, counts.requested_bytes / CACHE_LINE_BYTES)
        transfers = {"transferred_bytes": sectors * SECTOR_BYTES, "transferred_lines": lines}
        merged = merged._replace(sectors=sectors, min_sectors=sectors, cache_lines=lines, **transfers)
    elif counts.flops:
        arithmetic: Counts = counts.scale(1 / min(replica_count, factor))
        merged = arithmetic._replace(flops=counts.flops, sync_cycles=merged.sync_cycles)
    return entry._replace(counts=merged)


def _count_mergeable_iterations(workload: Workload, op: Op) -> float:
    """Return how many iterations of the innermost loop around `op` one larger block could replace."""
    loop = find_loop(op)
    if not loop or not loop.has_trait(Trait.FOR) or op in workload.model.recurrent_ops:
        return 1
    return workload.get_mean_execution_count(op) / workload.get_mean_execution_count(loop) / _MIN_ITERATIONS


def propose_larger_blocks(workload: Workload) -> Proposal | None:
    """Propose to merge iterations or programs whose blocks have at most `_MAX_SMALL_BLOCK_BYTES` for each thread."""
    entries, totals = list(filter(_has_small_block, workload.entries)), workload.totals
    small_bytes = sum(entry.counts.requested_bytes for entry in entries)
    if totals.tensor_flops or small_bytes <= _MIN_TRAFFIC_FRACTION * totals.requested_bytes:
        return None
    worst, model = max(entries, key=lambda entry: entry.counts.requested_bytes), workload.model
    site, thread_bytes = worst.site, _get_thread_bytes(worst)
    assert site
    op, replica_count = site.access.op, max(site.itemsize / thread_bytes, 1)
    if (count := _count_mergeable_iterations(workload, op)) >= _MIN_GROWTH:
        loop = find_loop(op)
        merged_ops, change = set(loop.walk() if loop else ()), "in fewer iterations"
    else:
        count = workload.program_count / (model.target.sm_count * workload.programs_per_sm)
        merged_ops, change = set(), "in fewer programs"
    if (factor := min(MAX_VECTOR_BYTES / thread_bytes, count)) < _MIN_GROWTH:
        return None
    changed = workload.map_entries(
        lambda entry: (
            _merge_executions(entry, factor, replica_count) if not merged_ops or entry.op in merged_ops else entry
        )
    )
    message = (
        f"The block of {format_access(workload, site)} has {format_count(_get_element_count(worst), 'element')} for "
        f"{site.warp_count * site.warp_size:,} threads, too few to give each a vector of {MAX_VECTOR_BYTES} bytes. Use "
        f"blocks about {factor:,.0f} times as large, {change}{', or lower `num_warps`' * (site.warp_count > 1)}."
    )
    changed = changed if merged_ops else replace(changed, program_count=workload.program_count / factor)
    return Proposal(AdviceKind.UNVECTORIZED_ACCESS, worst.line, changed, lambda: message)
