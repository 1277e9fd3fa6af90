"""Finds the programs in which conflict candidates overlap, and groups those programs by which accesses overlap.

It runs only the code that computes the candidates' addresses. That slice omits the kernel's inner loops and all its
synchronization, so every program of a large launch can be run.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.consan.event_interpreter import MAX_ACCESSES, is_predicated
from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.consan.global_memory.conflict_candidates import AccessClass
from tritonkit.compiler.consan.global_memory.events import GlobalAccessSite, add_global_events, estimate_cost
from tritonkit.compiler.consan.inlining import inline_calls
from tritonkit.compiler.consan.sliced_kernel import ExecutionContext, SlicedKernel
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor.executor import Deadlock, iter_program_ids
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.registry import CallKind, Function, implements
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.portable import normalize_amd_ops

_MAX_BATCH_COST = 4096
_ADDRESS_BITS = 48  # The bits above hold the program's index in its batch.


def _sum_weights_below(points: Array, weights: Array, limits: Array) -> Array:
    """Return, for each of `limits`, the sum of the `weights` of the `points` below it."""
    order = np.argsort(points, kind="stable")
    totals: Array = np.insert(np.cumsum(weights[order]), 0, 0)
    return totals[np.searchsorted(points[order], limits)]


class _AccessBatch:
    """The accesses of several programs. Each is identified by its program, its site and the site's execution count."""

    def __init__(self, sites: list[GlobalAccessSite]) -> None:
        self.sites, self.program_count, self.cost = sites, 0, 0
        self.execution_counts: Counter[tuple[int, int]] = Counter()
        self.accesses: list[tuple[int, int, int]] = []
        self.ranges: list[Array] = []

    def compute_overlap_hashes(self) -> Array:
        """Return each program's sum of weight products over its overlapping candidate pairs.

        The weight of an access is a pseudorandom function of its site and execution count.
        """
        hashes = np.zeros(self.program_count, np.uint64)
        if not self.ranges:
            return hashes
        programs, sites, execution_counts = np.array(self.accesses).T
        weights = np.zeros(len(sites), np.uint64)
        for site in np.unique(sites):
            weights[sites == site] = np.random.PCG64(site).random_raw(execution_counts.max() + 1)[
                execution_counts[sites == site]
            ]
        access_indices = np.repeat(np.arange(len(sites)), [ranges.shape[1] for ranges in self.ranges])
        starts, ends = np.concatenate(self.ranges, axis=1)
        shifts = (programs[access_indices] - (starts >> _ADDRESS_BITS)) << _ADDRESS_BITS
        starts, ends, weights = starts + shifts, ends + shifts, weights[access_indices]
        for access_class, candidates in {site.access_class: site.candidates for site in self.sites}.items():
            in_class = np.array([site.access_class == access_class for site in self.sites])[sites][access_indices]
            is_candidate = np.array([site.access_class in candidates for site in self.sites])[sites][access_indices]
            started_weight = _sum_weights_below(starts[is_candidate], weights[is_candidate], ends[in_class])
            ended_weight = _sum_weights_below(ends[is_candidate], weights[is_candidate], starts[in_class] + 1)
            # Exclude the overlap of an access with itself.
            overlap_weight = started_weight - ended_weight - weights[in_class] * np.uint64(access_class in candidates)
            np.add.at(hashes, programs[access_indices[in_class]], overlap_weight * weights[in_class])
        return hashes


def _build_limit_error() -> UnsupportedKernel:
    return UnsupportedKernel(f"the check would replay over {MAX_ACCESSES:,} global accesses: check a smaller problem")


@implements(EVENT_PREFIX + "footprint", call_kind=CallKind.PROGRAM)
def _prepare_footprint(op: Op) -> Function:
    site_index, has_predicate = op.get_integer("site"), is_predicated(op)

    def record_footprint(program: Program, *operands: Any) -> None:
        batch: _AccessBatch = program.tool_state
        batch.execution_counts[program.index, site_index] += 1
        if not has_predicate or operands[-1]:
            ranges = batch.sites[site_index].compute_ranges(*operands[: len(operands) - has_predicate])
            batch.accesses.append((program.index, site_index, batch.execution_counts[program.index, site_index]))
            batch.ranges.append(ranges)
            batch.cost += estimate_cost(batch.sites[site_index], ranges)
            if batch.cost > MAX_ACCESSES:
                raise _build_limit_error()

    return record_footprint


class FootprintAnalysis:
    def __init__(self, kernel: Kernel, candidates: dict[AccessClass, list[AccessClass]]) -> None:
        module = inline_calls(normalize_amd_ops(kernel.read_module()))
        self._sites = add_global_events(kernel, module, candidates, has_ordering=False)
        self.sliced_kernel = SlicedKernel(kernel, module, has_ordering=False)

    def compute_overlap_hashes(self, arguments: Sequence[Any], grid: Grid) -> Array | None:
        """Return one hash for each program, indexed by z, y and x, or None if the addresses depend on synchronization.

        A hash is zero if no conflict candidates overlap in the program. Programs with equal hashes have the same
        overlapping pairs of accesses.
        """
        if self.sliced_kernel.slice.writes_memory or self.sliced_kernel.slice.uses_buffers:
            return None
        context, program_count = ExecutionContext(self.sliced_kernel, arguments, grid), math.prod(grid)
        batch, batch_hashes, total_cost = _AccessBatch(self._sites), [], 0
        for completed_count, program_id in enumerate(iter_program_ids(grid), start=1):
            try:
                context.run_single_program(program_id, batch.program_count, batch)
            except Deadlock:
                return None
            batch.program_count, batch.cost = batch.program_count + 1, batch.cost + 1
            if batch.cost >= _MAX_BATCH_COST or completed_count == program_count:
                total_cost += batch.cost
                # Stop early if the cost, extrapolated to the whole grid, exceeds the limit.
                if total_cost > MAX_ACCESSES // 32 and total_cost * program_count > MAX_ACCESSES * completed_count:
                    raise _build_limit_error()
                batch_hashes.append(batch.compute_overlap_hashes())
                batch = _AccessBatch(self._sites)
        return np.concatenate(batch_hashes).reshape(grid[::-1])
