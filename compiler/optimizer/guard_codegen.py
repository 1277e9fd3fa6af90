"""Compiles the preconditions of assumptions into a guard: a loop-free Python function that runs before each launch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tritonkit.compiler.analysis.integer.codegen import ExpressionWriter
from tritonkit.compiler.analysis.integer.expressions import LaunchConstant, LinearExpression
from tritonkit.compiler.analysis.integer.proofs import GuardConditions
from tritonkit.compiler.compat.codegen import compile_function

LaunchGuard = Callable[[Sequence[Any], Sequence[int]], int]
"""Maps the arguments and the grid to a bit mask, in which bit n is set if assumption n holds."""


class _GuardWriter(ExpressionWriter):
    def emit_input(self, symbol: LaunchConstant) -> str:
        """Return the name of `symbol`, after emitting its range check."""
        name = super().emit_input(symbol)
        self.lines.append("if not {} <= {name} <= {}: return 0".format(*symbol.limits, name=name))
        return name

    def emit_conditions(self, preconditions: Iterable[LinearExpression]) -> frozenset[str]:
        """Return `preconditions` as Python comparisons. Of those that differ only by a constant, keep the strictest."""
        lower_bounds: dict[str, int] = {}
        for precondition in sorted(
            preconditions,
            key=lambda precondition: [
                (symbol.creation_index, coefficient) for symbol, coefficient in precondition.terms
            ],
        ):
            text = self.emit_sum(LinearExpression(0, precondition.terms))  # Also emits the range checks.
            if precondition.compute_limits()[0] < 0:
                lower_bounds[text] = max(lower_bounds.get(text, -precondition.constant), -precondition.constant)
        return frozenset(f"{text} >= {bound}" for text, bound in lower_bounds.items())

    def emit_branches(self, conditions_by_bit: dict[int, frozenset[str]], indent: str) -> None:
        """Emit nested `if` statements, with the most widely shared conditions outermost so that few are repeated."""
        if proven_mask := sum(1 << bit for bit, conditions in conditions_by_bit.items() if not conditions):
            self.lines.append(f"{indent}valid_mask |= {proven_mask}")
        while conditions_by_bit := {bit: conditions for bit, conditions in conditions_by_bit.items() if conditions}:
            bits_by_condition = defaultdict(list)
            for bit, conditions in conditions_by_bit.items():
                for condition in conditions:
                    bits_by_condition[condition].append(bit)
            bits = max(sorted(bits_by_condition.values()), key=len)
            common = frozenset.intersection(*(conditions_by_bit[bit] for bit in bits))
            self.lines.append(f"{indent}if {' and '.join(sorted(common))}:")
            self.emit_branches({bit: conditions_by_bit.pop(bit) - common for bit in bits}, indent + " ")


def compile_launch_guard(preconditions: Sequence[GuardConditions]) -> LaunchGuard:
    """Return the guard for one entry of `preconditions` per assumption. It returns 0 if any size is out of range."""
    writer = _GuardWriter()
    writer.emit_branches({bit: writer.emit_conditions(conditions) for bit, conditions in enumerate(preconditions)}, "")
    return compile_function("arguments, grid", ["valid_mask = 0", *writer.lines, "return valid_mask"], {})
