"""Tests the arithmetic that the proof of a kernel's shared memory assumes not to overflow, since it depends on data."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.findings.records import UncheckedItem
from tritonkit.compiler.gsan.checks.interface import Condition, ModuleCopy, Selection
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.types import I64
from tritonkit.compiler.runtime.patching import HandlerStack

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

assumed_op_finders = HandlerStack[Callable[[Kernel], Sequence[Op]]]()
"""A tool with such a proof registers the function that returns its assumed additions, subtractions and products.

It also returns the stores that `gsan/partition_overlaps.py` tests.
"""


def list_assumed_ops(kernel: Kernel) -> Sequence[Op]:
    return find_ops(kernel) if (find_ops := assumed_op_finders.current) else ()


class _Rule(enum.IntEnum):
    OVERFLOW = 0


def _emit_has_overflowed(builder: Builder, op: Op) -> Value:
    (left, right), result = op.operands, op.result
    if result.type.bits < 64:
        left, right, result = (builder.cast("arith.extsi", value, I64) for value in (left, right, result))
        return builder.compare("ne", builder.arith(op.name.removeprefix("arith."), left, right), result)
    if op.name == "arith.muli":  # The high word of the signed product must be the sign of the low word.
        high = builder.emit_value("tt.mulhiui", [left, right], I64)
        for factor, other in ((left, right), (right, left)):
            high = builder.arith("subi", high, builder.arith("andi", builder.arith("shrsi", factor, 63), other))
        return builder.compare("ne", high, builder.arith("shrsi", result, 63))
    if op.name == "arith.subi":
        left, result = result, left
    sign_changes = (builder.arith("xori", addend, result) for addend in (left, right))
    return builder.compare("slt", builder.arith("andi", *sign_changes), 0)


class ControlOverflowCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        return [Selection(op) for op in list_assumed_ops(launch_info.kernel_info.kernel) if op.results]

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[Condition]:
        op = copy.get_op(selection.op)
        builder = Builder(op, after=True)
        yield Condition(_Rule.OVERFLOW, builder, _emit_has_overflowed(builder, op), builder.constant(0, I64))

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> UncheckedItem:
        location = launch_info.kernel_info.format_location(selection.op)
        return launch_info.build_unchecked_item(
            f"shared memory: a loop bound, a predicate or a stage index overflowed at {location}: use wider integers"
        )
