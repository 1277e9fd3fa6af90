"""All checks, and the steps through which both backends apply them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.checks.assertions import AssertionCheck
from tritonkit.compiler.gsan.checks.control_overflow import ControlOverflowCheck, list_assumed_ops
from tritonkit.compiler.gsan.checks.interface import Check, Condition, ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.checks.shared_indices import SharedIndexCheck
from tritonkit.compiler.gsan.checks.tma_rules import TmaRuleCheck
from tritonkit.compiler.gsan.checks.values.argument_hints import ArgumentHintCheck
from tritonkit.compiler.gsan.checks.values.assumptions import AssumptionCheck
from tritonkit.compiler.gsan.checks.values.atomic_sums import AtomicSumCheck
from tritonkit.compiler.gsan.checks.values.indices import IndexRangeCheck
from tritonkit.compiler.gsan.checks.values.layouts import LayoutCheck
from tritonkit.compiler.gsan.checks.values.nonfinite import NonFiniteCheck
from tritonkit.compiler.gsan.checks.values.undefined import UndefinedValueCheck
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.nodes import Module, Op

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_VALUE_CHECKS: list[Check] = [
    AssumptionCheck(),
    ArgumentHintCheck(),
    NonFiniteCheck(),
    AtomicSumCheck(),
    UndefinedValueCheck(),
    IndexRangeCheck(),
    LayoutCheck(),
]
CHECKS: list[Check] = [AssertionCheck(), *_VALUE_CHECKS, TmaRuleCheck(), ControlOverflowCheck(), SharedIndexCheck()]
MAX_RULES = 1 << 14  # For each check.


class CheckedOp(NamedTuple):
    check: Check
    op_index: int  # In the module's walk order, which identifies the op in every copy of the module.
    detail: tuple[int, ...]

    def __repr__(self) -> str:
        """Return a text that is equal in every process."""
        return f"{type(self.check).__name__}({self.op_index}, {self.detail})"

    def __reduce__(self) -> tuple[Callable[..., CheckedOp], tuple[object, ...]]:
        return _restore_checked_op, (type(self.check), *self[1:])


def _restore_checked_op(check_type: type, op_index: int, detail: tuple[int, ...]) -> CheckedOp:
    return CheckedOp(next(check for check in CHECKS if type(check) is check_type), op_index, detail)


@cache_per_kernel
def _index_ops(module: Module) -> dict[Op, int]:
    return {op: index for index, op in enumerate(module.top.walk())}


def select_checked_ops(launch_info: LaunchInfo, *, check_values: bool) -> tuple[CheckedOp, ...]:
    return tuple(
        CheckedOp(check, _index_ops(launch_info.kernel_info.module)[op], detail)
        for check in CHECKS
        if check_values or check not in _VALUE_CHECKS
        for op, detail in check.select_ops(launch_info)
    )


def index_assumed_ops(kernel: Kernel) -> list[int]:
    """Return the one input of `select_checked_ops` that depends on the tool, for the key of a stored result."""
    return [_index_ops(kernel.module)[op] for op in list_assumed_ops(kernel)]


def _get_selection(module: Module, checked_op: CheckedOp) -> Selection:
    return Selection(list(_index_ops(module))[checked_op.op_index], checked_op.detail)


def emit_conditions(checked_ops: Sequence[CheckedOp], copy: ModuleCopy) -> Iterator[tuple[int, Condition | ValueTest]]:
    """Yield each test, after the `Violation.site_index` of its reports."""
    for index, checked_op in enumerate(checked_ops):
        for test in checked_op.check.emit_conditions(_get_selection(copy.kernel_info.module, checked_op), copy):
            if max(index, test.rule) >= MAX_RULES:
                raise UnsupportedKernel(f"it has over {MAX_RULES:,} operations to test: unroll less")
            yield index * MAX_RULES + test.rule, test


def diagnose_condition(launch_info: LaunchInfo, violation: Violation) -> Finding | UncheckedItem | None:
    index, rule = divmod(violation.site_index, MAX_RULES)
    checked_op = launch_info.checked_ops[index]
    selection = _get_selection(launch_info.kernel_info.module, checked_op)
    return checked_op.check.diagnose_violation(launch_info, selection, rule, violation)
