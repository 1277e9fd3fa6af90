"""The IR ops that the integer analysis interprets. No other module of this package spells their names."""

from __future__ import annotations

import enum

from tritonkit.compiler.ir.nodes import Op


class Operator(enum.Enum):
    CONSTANT = "arith.constant"
    MAKE_RANGE = "tt.make_range"
    PROGRAM_ID = "tt.get_program_id"
    PROGRAM_COUNT = "tt.get_num_programs"
    ADD = "arith.addi"
    ADD_POINTER = "tt.addptr"
    SUBTRACT = "arith.subi"
    MULTIPLY = "arith.muli"
    DIVIDE = "arith.divsi"
    DIVIDE_UNSIGNED = "arith.divui"
    REMAINDER = "arith.remsi"
    REMAINDER_UNSIGNED = "arith.remui"
    MINIMUM = "arith.minsi"
    MINIMUM_UNSIGNED = "arith.minui"
    MAXIMUM = "arith.maxsi"
    MAXIMUM_UNSIGNED = "arith.maxui"
    SHIFT_LEFT = "arith.shli"
    SHIFT_RIGHT = "arith.shrsi"
    SHIFT_RIGHT_UNSIGNED = "arith.shrui"
    AND = "arith.andi"
    OR = "arith.ori"
    SIGN_EXTEND = "arith.extsi"
    ZERO_EXTEND = "arith.extui"
    TRUNCATE = "arith.trunci"
    BITCAST = "tt.bitcast"
    COMPARE = "arith.cmpi"
    SELECT = "arith.select"

    @property
    def is_unsigned(self) -> bool:
        """Whether the op reads its operands as unsigned integers."""
        return self.value.endswith("ui")


_OPERATORS = {operator.value: operator for operator in Operator}


def get_operator(op: Op) -> Operator | None:
    return _OPERATORS.get(op.name)
