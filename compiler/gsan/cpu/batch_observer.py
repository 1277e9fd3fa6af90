"""Decides whether a launch whose programs run in lockstep is free of violations.

It only detects. At the first possible violation the launch is rolled back and runs serially, which gives the findings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.executor.batch.ops import BATCH_FACTORIES, implements_batched
from tritonkit.compiler.executor.batch.state import Batch, BatchAborted, BlockAccess, ElementAccess
from tritonkit.compiler.executor.executor import execute_batched
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.registry import Function, get_implementation, no_op
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.gsan import barrier_clocks
from tritonkit.compiler.gsan.cpu import instrument, snapshots
from tritonkit.compiler.gsan.cpu.observer import BATCH_CELLS, ShadowMemory, ShadowObserver
from tritonkit.compiler.gsan.cpu.ordering_tracker import OrderingTracker
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.listener import listeners
from tritonkit.compiler.gsan.shadow.cells import KIND, MIXED
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.nodes import Module, Op

# A batch's cell has the index of a program that accessed the granule, above these flags.
_LOADED, _UPDATED_ATOMICALLY, _SHARED = 1, 2, 4
_STORED = _LOADED | _UPDATED_ATOMICALLY  # It conflicts with both, and with itself.
_RACE, _FLAG_BITS = _STORED | _SHARED, 3
_FLAGS_BY_KIND = {AccessKind.LOAD: _LOADED, AccessKind.ATOMIC: _UPDATED_ATOMICALLY, AccessKind.STORE: _STORED}


def _repeat_elements(values: Array, count: int) -> Array:
    """Return `values.repeat(count)`. A copy is several times faster for the usual `count` of 1."""
    return values.repeat(count) if count > 1 else values.copy()


def _encode_owners(checks: Any, batch: Batch) -> Array:
    """Return the cell of each program of `batch` for an access to the site of `checks`."""
    flags = _STORED if checks.entry & MIXED else _FLAGS_BY_KIND[AccessKind(KIND.decode(checks.entry))]
    return (batch.indices << _FLAG_BITS | flags).astype(np.uint32)


def _merge_owners(new: Array, old: Array) -> Array:
    if not np.count_nonzero(old):
        return new
    merged: Array = new | old & _RACE | ((old != 0) & (old ^ new > _RACE)) * np.uint32(_SHARED)
    return merged


def _abort_if_racing(cells: Array) -> None:
    if (cells & _RACE == _RACE).any():
        raise BatchAborted("two programs may race")


def _update_block_cells(checks: Any, shadow: ShadowMemory, access: BlockAccess) -> bool:
    """Update the cells of `access`. Return False if its elements must be recorded too, as when programs share some."""
    program_count = len(access.batch.indices)
    if checks.itemsize != shadow.granule_bytes or not (access.has_batch_axis or program_count == 1):
        return False
    cells = access.view_blocks(shadow.get_words(access.region)[BATCH_CELLS])
    old = cells[access.indices]
    owners = _encode_owners(checks, access.batch).reshape(-1, *[1] * (old.ndim - 1))
    _abort_if_racing(new := _merge_owners(owners, old))
    cells[access.indices] = new
    return program_count == 1 or bool((cells[access.indices] == new).all())


class _BatchTracker(OrderingTracker):
    """Updates the thread cells as if the batch were one program, whose CTAs are the batch's programs."""

    access: ElementAccess

    def _get_accessors(self, site: Site, program: int, count: int, inside: Array | None) -> Sequence[Array]:
        assert isinstance(site.access, PointerAccess)
        thread_ids = self.access.gather_active(self._get_owners(site.access)[0].reshape(site.access.pointer.type.shape))
        return thread_ids, self.access.gather_by_program(self.access.batch.indices.astype(np.uint64)), thread_ids

    def _get_clock(self, program: int, granules_per_element: int) -> Any:
        clocks = _get_clocks(self.access.batch)[self.access.batch.rows]
        return _repeat_elements(self.access.gather_by_program(clocks), granules_per_element)


class BatchShadowObserver(ShadowObserver):
    """The `BatchObserver` of a launch without release-acquire synchronization."""

    def __init__(self, launch_info: LaunchInfo, memory: Memory, site_ops: Sequence[Op]) -> None:
        super().__init__(launch_info, memory, site_ops)
        self.listener = self._tracker = _BatchTracker(launch_info, memory, self)

    def add_violation(self, violation: Violation) -> None:
        raise BatchAborted(violation.kind.name)

    def tracks_programs(self, op: Op) -> bool:
        checks = self._site_checks[op]
        return bool(checks.shadow) or self._tracker.has_thread_cells(checks.site)

    def observe_blocks(self, op: Op, access: BlockAccess) -> bool:
        checks = self._site_checks[op]
        if checks.may_be_misaligned or checks.may_read_poison or self._tracker.has_thread_cells(checks.site):
            return False
        if not self._is_range_inside(checks, access.low, access.high + checks.itemsize):
            return False
        if checks.shadow and not _update_block_cells(checks, checks.shadow, access):
            return False
        if listeners.current:
            listeners.current.on_cpu_access(self._launch_info, checks.site, access.low, access.high)
        return True

    def observe_elements(self, op: Op, access: ElementAccess, stored: Array | None) -> None:
        self._tracker.access = access
        allowed = self.observe_access(op, 0, access.addresses, access.low, access.high, stored)
        if allowed is not None and not allowed.all():
            raise BatchAborted("an access is outside all tensors")

    def _update_shadow(
        self, checks: Any, shadow: ShadowMemory, program: int, addresses: Array, low: int, high: int, stored: Any
    ) -> None:
        """Raise if two programs have accessed a granule, unless all its accesses are loads or all are atomics."""
        access = self._tracker.access
        if not (region := self._memory.find_region(low, high + checks.itemsize)):
            raise BatchAborted("an access spans several storages")
        owners = access.gather_by_program(_encode_owners(checks, access.batch))
        new = _repeat_elements(owners, checks.itemsize // shadow.granule_bytes)
        cells = shadow.get_words(region)[BATCH_CELLS]
        indices = region.to_indices(shadow.split_into_granules(addresses, checks.itemsize), shadow.granule_bytes)
        cells[indices] = new = _merge_owners(new, cells.take(indices))
        if (is_displaced := cells.take(indices) != new).any():  # Programs of this batch share a granule.
            new[is_displaced] |= _SHARED
            cells[indices[is_displaced]] = new[is_displaced]
        _abort_if_racing(new)


def try_batched_check(
    launch: Launch,
    launch_info: LaunchInfo,
    arguments: Sequence[Any],
    memory: Memory,
    module: Module,
    site_ops: Sequence[Op],
) -> bool:
    """Run `launch` in batches and return True if it has no violation. Otherwise leave `memory` unchanged."""
    if launch_info.kernel_info.sync_sites:
        return False
    observer = BatchShadowObserver(launch_info, memory, site_ops)
    try:
        return execute_batched(launch, arguments, memory, observer, module)
    finally:
        vars(observer).clear()  # Breaks the reference cycle with its tracker, which would keep the tensors alive.


def _get_clocks(batch: Batch) -> Array:
    """Return the barrier clock of each program of the whole batch."""
    if "clocks" not in batch.tool_state:
        batch.tool_state["clocks"] = np.full(batch.whole_size, barrier_clocks.get_initial_clock(0), np.uint64)
    return batch.tool_state["clocks"]


@implements_batched(barrier_clocks.ADVANCE_CLOCK_OP)
def _build_clock_advance(op: Op) -> Function:
    amount = np.uint64(op.get_integer("amount"))

    def advance_clocks(batch: Batch) -> None:
        _get_clocks(batch)[batch.rows] += amount

    return advance_clocks


@implements_batched(instrument.REPORT_OP)
def _build_report(_: Op) -> Function:
    def abort_if_violated(_: Batch, is_violated: Any, payload: Any) -> None:
        if is_violated.any():
            raise BatchAborted("a check's condition is violated")

    return abort_if_violated


@implements_batched(instrument.MARK_USED_OP)
def _build_mark_used(op: Op) -> Function:
    def mark_used(batch: Batch, pointer: Any, is_used: Any) -> None:
        """Do nothing: any poison aborts the batch, and the serial run applies the mask."""

    return mark_used


@implements_batched(snapshots.TEST_VALUES_OP)
def _build_value_test(op: Op) -> Function:
    find_elements = snapshots.build_element_finder(op)

    def abort_if_reported(batch: Batch, *operands: Any) -> None:
        if not (elements := find_elements(*operands)):
            return
        if snapshots.may_report(op, elements, "has_snapshots" in batch.tool_state):
            raise BatchAborted("a value may be reported")
        if snapshots.is_upstream_test(op):
            batch.tool_state["has_snapshots"] = np.array(True)

    return abort_if_reported


@implements_batched(instrument.CHECK_ALIGNMENT_OP)
def _build_check_alignment(op: Op) -> Function:
    find_misaligned = instrument.build_misalignment_finder(op)

    def abort_if_misaligned(_: Batch, *operands: Any) -> None:
        if len(find_misaligned(*operands)):
            raise BatchAborted("a vector is misaligned")

    return abort_if_misaligned


BATCH_FACTORIES[instrument.PREPARE_ACCESS_OP] = lambda _: no_op
BATCH_FACTORIES[instrument.READ_PARAMETER_OP] = lambda op: get_implementation(op).factory(op)
