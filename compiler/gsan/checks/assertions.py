"""Reports a failed `tl.device_assert`. The op is kept, and destroys the CUDA context as in an unchecked run."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks.interface import Condition, ModuleCopy, Selection
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.types import I64

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo


class _Rule(enum.IntEnum):
    FAILED = 0


@cache_per_kernel
def _find_assertions(module: Module) -> list[Selection]:
    return [Selection(op) for op in module.top.walk() if op.name == "tt.assert"]


class AssertionCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        return _find_assertions(launch_info.kernel_info.module)

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[Condition]:
        op = copy.get_op(selection.op)
        builder, (predicate,) = Builder(op), op.operands
        has_failed = builder.arith("xori", predicate, 1)
        yield Condition(_Rule.FAILED, builder, has_failed, builder.constant(0, I64), may_trap=True)

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding:
        op = selection.op
        access = launch_info.describe_access(op, "assert", violation.program)
        message = f"a device assertion failed: {op.get_string('message')}"
        return Finding(Kind.ASSERTION_FAILURE, Severity.ERROR, launch_info.kernel_info.kernel.name, message, (access,))
