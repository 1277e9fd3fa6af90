"""Reports `float-overflow` where an atomic adds a finite value to a 16-bit float in memory, and the sum is infinite."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.checks.values.descriptions import describe_op, format_number, format_overflow
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.snapshots import NanPolicy, Snapshot, Tracing
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.ops import MemoryOp

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_RMW_FLOAT_ADD = 5  # An `atomic_rmw_op` value.


@cache_per_kernel
def _find_narrow_sums(kernel_info: KernelInfo) -> list[Selection]:
    accesses = (site.access for site in kernel_info.sites if site.access.element_type.bits == 16)
    return [Selection(access.op) for access in accesses if access.op.get_integer("atomic_rmw_op") == _RMW_FLOAT_ADD]


class AtomicSumCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        return _find_narrow_sums(launch_info.kernel_info)

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        atomic = MemoryOp(copy.get_op(selection.op))
        builder = Builder(atomic.op, after=True)
        total = copy.emit_atomic_sum(builder, atomic)
        yield ValueTest(0, builder, total, [atomic.value], atomic.mask, Tracing(nan_policy=NanPolicy.IGNORE))

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding:
        type, access = selection.op.result.type.element, describe_op(launch_info, selection.op, violation.program)
        (addend,) = Snapshot.from_violation(violation).unpack_values([type])
        subject = f"the sum in {access.argument or 'memory'}, to which an atomic adds {format_number(addend)},"
        message = f"{format_overflow(subject, type)}: accumulate in float32"
        kernel_name = launch_info.kernel_info.kernel.name
        return Finding(
            Kind.FLOAT_OVERFLOW, Severity.WARNING, kernel_name, message, (access,), violation.occurrence_count
        )
