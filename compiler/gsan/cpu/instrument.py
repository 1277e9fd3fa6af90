"""The GSan pass for the CPU, and the executor's implementations of the `gsan.*` ops that it inserts.

The ops maintain barrier clocks, and perform the checks that the observer cannot derive from an access's addresses.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.analysis.partitions import find_partition, get_partitions
from tritonkit.compiler.analysis.spin_loops import PollKind, emit_changed_memory
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.executor.contraction import contract_products, has_contractions
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.ops.tiles import TensorMap
from tritonkit.compiler.executor.registry import CallKind, Function, implements
from tritonkit.compiler.executor.values import broadcast_value, broadcast_values
from tritonkit.compiler.gsan import barrier_clocks, tiles
from tritonkit.compiler.gsan.alignment import get_required_alignment
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, ValueTest
from tritonkit.compiler.gsan.checks.registry import CheckedOp, emit_conditions
from tritonkit.compiler.gsan.checks.values.used_elements import emit_used_mask
from tritonkit.compiler.gsan.cpu.snapshots import emit_value_test
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo, Site
from tritonkit.compiler.gsan.overflow.widening import AddressWidener
from tritonkit.compiler.gsan.shadow.threads import find_thread_race_sites
from tritonkit.compiler.gsan.violations import Violation, ViolationKind
from tritonkit.compiler.gsan.widths import get_access_widths
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import MemoryOp
from tritonkit.compiler.ir.portable import normalize_amd_ops
from tritonkit.compiler.ir.types import Type

PREPARE_ACCESS_OP = "gsan.prepare_access"  # Passes the clock and the mask of the next access to the tracker.
_RECORD_CHANGES = "gsan.record_changes"  # Records the elements that a retried update changed.
_CONFIRM_RELEASES = "gsan.confirm_releases"  # Logs a conditional release at the addresses that it changed.
MARK_USED_OP = "gsan.mark_used"  # Passes the addresses of the next load whose elements are used to the observer.
REPORT_OP = "gsan.report"
READ_PARAMETER_OP = "gsan.read_parameter"
CHECK_ALIGNMENT_OP = "gsan.check_alignment"


class InstrumentedModule(NamedTuple):
    module: Module
    site_ops: list[Op]  # The op of each site in `module`.


def _emit_parameter_read(builder: Builder, argument_index: int, type: Type) -> Value:
    return builder.emit_value(READ_PARAMETER_OP, [], type, index=str(argument_index))


def _emit_alignment_check(kernel_info: KernelInfo, site: Site, access: PointerAccess) -> None:
    """Check the vector alignment of `access`, the copy of `site`. The observer checks that of single elements."""
    widths = get_access_widths(kernel_info)
    if (vector_size := get_required_alignment(kernel_info, widths, site) // access.element_type.itemsize) > 1:
        assert isinstance(site.access, PointerAccess)
        dim = widths.get_layout(site.access).get_contiguous_registers()[0]
        operands = [access.pointer, *filter(None, [access.mask])]
        Builder(access.op).emit_op(
            CHECK_ALIGNMENT_OP, operands, site=str(site.index), dim=str(dim), vector=str(vector_size)
        )


@cache_per_kernel
def has_barrier_clocks(kernel_info: KernelInfo, alias_groups: tuple[AliasGroup, ...]) -> bool:
    race_sites_by_group = [find_thread_race_sites(kernel_info, alias_group) for alias_group in alias_groups]
    return barrier_clocks.needs_barrier_clocks(kernel_info, race_sites_by_group)


@cache_per_kernel
def instrument_for_cpu(
    kernel_info: KernelInfo,
    alias_groups: tuple[AliasGroup, ...],
    widened_sites: tuple[int, ...],
    alignment_sites: tuple[int, ...],
    checked_ops: tuple[CheckedOp, ...],
    discarding_sites: tuple[int, ...],
    *,
    ignore_barriers: bool = False,
) -> InstrumentedModule:
    """Return the module for the executor to run: the original one if no op is inserted or contracted.

    `discarding_sites` are the loads that may read poison, and whose elements are only partly used. With
    `ignore_barriers`, the clocks never advance, so accesses that a barrier orders count as races too.
    """
    race_sites_by_group = [find_thread_race_sites(kernel_info, alias_group) for alias_group in alias_groups]
    clocked_sites = {race_site.site_index for race_sites in race_sites_by_group for race_site in race_sites}
    if alias_groups and kernel_info.sync_sites:
        clocked_sites = {site.index for site in kernel_info.sites}
    retried_sites = [
        index
        for alias_group in alias_groups
        for index in alias_group.site_indices
        if kernel_info.sites[index].poll_kind is PollKind.RETRIED_UPDATE
    ]
    edited_sites = clocked_sites or widened_sites or alignment_sites or retried_sites or discarding_sites
    if not (edited_sites or checked_ops or has_contractions(kernel_info.kernel)):
        return InstrumentedModule(kernel_info.module, [site.access.op for site in kernel_info.sites])
    copy_info = KernelInfo(
        kernel_info.kernel, normalize_amd_ops(kernel_info.kernel.read_module()), kernel_info.raw_pointer_positions
    )
    original_ops = list(copy_info.module.top.walk())
    needs_clocks = not ignore_barriers and has_barrier_clocks(kernel_info, alias_groups)
    markers = barrier_clocks.insert_clock_markers(copy_info) if needs_clocks else []
    widener = AddressWidener(copy_info.flow)
    descriptors = tiles.DescriptorResolver(copy_info.flow, _emit_parameter_read)
    copy = ModuleCopy(kernel_info, original_ops, descriptors, is_compiled=False)
    for site_index, test in emit_conditions(checked_ops, copy):
        if isinstance(test, ValueTest):
            emit_value_test(site_index, test)
        else:
            test.builder.emit_op(REPORT_OP, [test.is_violated, test.payload], site=str(site_index))
    for site in copy_info.sites:
        access = site.access
        if isinstance(access, PointerAccess):
            if site.index in alignment_sites:
                _emit_alignment_check(kernel_info, kernel_info.sites[site.index], access)
            if site.index in widened_sites:
                marked = widener.emit_marked_addresses(access.op, access.pointer)
                MemoryOp(access.op).pointer = Builder(access.op).cast(
                    "tt.int_to_ptr", marked, access.pointer.type.element
                )
            if site.index in discarding_sites and (
                used := emit_used_mask(builder := Builder(access.op), copy, site.index, None)
            ):
                builder.emit_op(MARK_USED_OP, [MemoryOp(access.op).pointer, used], site=str(site.index))
            is_conditional_release = bool(alias_groups) and site.index in kernel_info.conditional_releases
            if is_conditional_release or site.index in retried_sites:
                after, pointer = Builder(access.op, after=True), MemoryOp(access.op).pointer
                changed = emit_changed_memory(after, access.op)
                if site.index in retried_sites:
                    operands = [pointer, after.and_optional(changed, access.mask)]
                    after.emit_op(_RECORD_CHANGES, operands, site=str(site.index))
                if is_conditional_release:
                    after.emit_op(_CONFIRM_RELEASES, [pointer, changed])
        if site.index in clocked_sites:
            markers.append(Builder(access.op).emit_op(PREPARE_ACCESS_OP, [access.mask] if access.mask else []))
    partition_indices = {region[0]: index for index, region in enumerate(get_partitions(copy_info.module))}
    for marker in markers:
        partition = find_partition(marker, copy_info.module)
        marker.properties["partition"] = str(partition_indices.get(partition, 0) if partition else 0)
    contract_products(kernel_info.kernel, copy_info.module)
    return InstrumentedModule(copy_info.module, [site.access.op for site in copy_info.sites])


def _get_observer(program: Program) -> Any:
    return program.machine.observer


def _get_clocks(program: Program) -> dict[int, int]:
    """Return how far the clock of each partition of `program` has advanced."""
    program.tool_state = program.tool_state or {}
    clocks: dict[int, int] = program.tool_state
    return clocks


@implements(barrier_clocks.ADVANCE_CLOCK_OP, call_kind=CallKind.PROGRAM)
def _build_clock_advance(op: Op) -> Function:
    partition, amount = op.get_integer("partition"), op.get_integer("amount")

    def advance_clock(program: Program) -> None:
        clocks = _get_clocks(program)
        clocks[partition] = clocks.get(partition, 0) + amount

    return advance_clock


@implements(PREPARE_ACCESS_OP, call_kind=CallKind.PROGRAM)
def _build_prepare_access(op: Op) -> Function:
    partition = op.get_integer("partition")

    def prepare_access(program: Program, mask: Any = None) -> None:
        clock = barrier_clocks.get_initial_clock(partition) + _get_clocks(program).get(partition, 0)
        _get_observer(program).listener.next_accesses[program.index] = clock, mask

    return prepare_access


@implements(_RECORD_CHANGES, call_kind=CallKind.PROGRAM)
def _build_record_changes(op: Op) -> Function:
    site_index, shape = op.get_integer("site"), op.operands[0].type.shape

    def record_changes(program: Program, pointer: Any, changed: Any) -> None:
        if changed.any():
            next_accesses = _get_observer(program).listener.next_accesses
            next_accesses[program.index] = next_accesses.get(program.index, (0,))[0], changed
            addresses = np.asarray(broadcast_value(pointer, shape))[broadcast_value(changed, shape)].reshape(-1)
            _get_observer(program).record_changes(site_index, program.index, addresses)

    return record_changes


@implements(_CONFIRM_RELEASES, call_kind=CallKind.PROGRAM)
def _build_confirm_releases(op: Op) -> Function:
    shape = op.operands[0].type.shape

    def confirm_releases(program: Program, pointer: Any, changed: Any) -> None:
        addresses = (
            np.asarray(broadcast_value(pointer, shape))[broadcast_value(changed, shape)]
            if shape
            else np.array([pointer] if changed else ())
        )
        _get_observer(program).listener.confirm_releases(program.index, addresses)

    return confirm_releases


@implements(MARK_USED_OP, call_kind=CallKind.PROGRAM)
def _build_mark_used(op: Op) -> Function:
    site_index, shape = op.get_integer("site"), op.operands[0].type.shape

    def mark_used(program: Program, pointer: Any, is_used: Any) -> None:
        addresses = np.asarray(broadcast_value(pointer, shape))[broadcast_value(is_used, shape)]
        _get_observer(program).used_addresses[program.index, site_index] = addresses

    return mark_used


@implements(REPORT_OP, call_kind=CallKind.PROGRAM)
def _build_report(op: Op) -> Function:
    site_index, shape = op.get_integer("site"), op.operands[0].type.shape

    def report_violation(program: Program, is_violated: Any, payload: Any) -> None:
        if is_violated.any():
            payloads = np.asarray(broadcast_value(payload, shape))[broadcast_value(is_violated, shape)]
            violation = Violation(
                ViolationKind.CONDITION, site_index, program.index, int(payloads[0]), (), len(payloads)
            )
            _get_observer(program).add_violation(violation)

    return report_violation


@implements(READ_PARAMETER_OP, call_kind=CallKind.PROGRAM)
def _build_read_parameter(op: Op) -> Function:
    argument_index = op.get_integer("index")

    def read_parameter(program: Program) -> Any:
        value = program.machine.parameters[argument_index]
        return np.int64(value.base) if isinstance(value, TensorMap) else value

    return read_parameter


def build_misalignment_finder(op: Op) -> Function:
    """Return a function from the operands of the alignment check `op` to the addresses of its misaligned vectors."""
    dim, vector_size = map(op.get_integer, ("dim", "vector"))
    shape, itemsize = op.operands[0].type.shape, op.operands[0].type.pointee.itemsize
    first_elements = (..., slice(None, None, vector_size), *[slice(None)] * (len(shape) - dim - 1))

    def find_misaligned(pointer: Any, mask: Any = np.True_) -> Any:
        pointer, mask = broadcast_values([pointer, mask], [shape, shape])
        starts = pointer[first_elements][mask[first_elements]]
        return starts[(starts % (vector_size * itemsize) != 0) & (starts % itemsize == 0)]

    return find_misaligned


@implements(CHECK_ALIGNMENT_OP, call_kind=CallKind.PROGRAM)
def _build_check_alignment(op: Op) -> Function:
    site_index, vector_size, find_misaligned = (
        op.get_integer("site"),
        op.get_integer("vector"),
        build_misalignment_finder(op),
    )

    def check_alignment(program: Program, *operands: Any) -> None:
        if len(misaligned_starts := find_misaligned(*operands)):
            violation = Violation(
                ViolationKind.MISALIGNED,
                site_index,
                program.index,
                int(misaligned_starts[0]),
                (),
                len(misaligned_starts) * vector_size,
            )
            _get_observer(program).add_violation(violation)

    return check_alignment
