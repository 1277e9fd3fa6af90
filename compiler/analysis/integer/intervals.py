"""Bounds on integers, pointer offsets and trip counts, given the arguments and the grid of one launch.

An interval is inclusive and covers every element, iteration and program. An expression that may wrap has the full
signed range of its width.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.nodes import (
    Alternative,
    Argument,
    BasePointer,
    Choice,
    Constant,
    Constraint,
    Division,
    Expression,
    Extremum,
    InductionVariable,
    Product,
    ProgramCount,
    ProgramId,
    Quotient,
    Recurrence,
    Remainder,
    Sum,
    TensorIndex,
    Unsigned,
)
from tritonkit.compiler.analysis.integer.translation import LoopNest, get_expression_graph
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.lattices import Lattice
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import Type

type Interval = tuple[int, int]
type _LatticeTerm = tuple[int, int, int]
"""A factor, and the least and the greatest integer that it multiplies."""

_MAX_DEPTH = 128  # Nodes on one path; limited by Python's stack.


class UnreachableError(Exception):
    """The expression has no value in this launch: its loop is empty, or the assumed constraints are unsatisfiable."""


def get_range_of_width(bits: int) -> Interval:
    return -1 << bits - 1, (1 << bits - 1) - 1


def get_signed_range(value_type: Type) -> Interval:
    return get_range_of_width(value_type.element.bits or 64)


def evaluate_at_corners(function: Callable[[int, int], int], left: Interval, right: Interval) -> Interval:
    """Return the range of `function`, which must be monotonic in each operand while the other is fixed."""
    results = [function(a, b) for a in left for b in right]
    return min(results), max(results)


def divide_toward_zero(dividend: int, divisor: int) -> int:
    return dividend // divisor if (dividend < 0) == (divisor < 0) else -(-dividend // divisor)


def _compute_modulo(dividend: Interval, modulus: int) -> Interval:
    """Return the range of Python's `dividend % modulus`, for a positive `modulus`."""
    low, high = dividend
    return (low % modulus, high % modulus) if low // modulus == high // modulus else (0, modulus - 1)


def _get_value(bound: int) -> int:
    """Return the present value of `bound`, which may be traced, without a condition."""
    return getattr(bound, "value", bound)


def _intersect(interval: Interval, limits: Interval) -> Interval:
    """Return the tighter of each two bounds. Either is valid for any launch, so the choice needs no guard.

    Of equal upper bounds it takes that of `limits`, a mask's, which stays the tighter when a size is no multiple.
    """
    return max(interval[0], limits[0], key=_get_value), min(limits[1], interval[1], key=_get_value)


class IntervalEvaluator:
    """Evaluates expressions over intervals, for one launch and under the constraints assumed so far."""

    def __init__(
        self,
        arguments: Sequence[Any],
        grid: Sequence[int],
        program_id: Sequence[int] | None = None,
        unconstrained: IntervalEvaluator | None = None,
    ) -> None:
        self._arguments, self._grid, self._program_id = arguments, grid, program_id
        self._unconstrained = unconstrained
        self._assumed: dict[Expression, Interval] = {}
        self._intervals: dict[Expression, Interval] = {}
        self._open_recurrences: set[Recurrence] = set()  # Those whose increment is being evaluated.

    def assume_constraints(self, constraints: Iterable[Constraint]) -> IntervalEvaluator:
        """Return an evaluator for the elements and iterations in which all `constraints` hold."""
        evaluator = self
        for lesser, greater, margin in constraints:
            lesser_low, lesser_high = evaluator.evaluate(lesser)
            greater_low, greater_high = evaluator.evaluate(greater)
            if lesser_low + margin > greater_high:
                raise UnreachableError
            is_redundant = _get_value(lesser_high + margin) < _get_value(greater_high) + isinstance(greater_high, int)
            if not is_redundant or _get_value(lesser_low + margin) > _get_value(greater_low):
                assumed = evaluator._assumed | {
                    lesser: _intersect((lesser_low, lesser_high), (lesser_low, greater_high - margin)),
                    greater: _intersect((greater_low, greater_high), (lesser_low + margin, greater_high)),
                }
                evaluator = IntervalEvaluator(
                    self._arguments, self._grid, self._program_id, self._unconstrained or self
                )
                evaluator._assumed = assumed
        return evaluator

    def evaluate(self, node: Expression, depth: int = 0) -> Interval:
        """Return the interval of `node`, or raise `UnreachableError`."""
        if interval := self._intervals.get(node):
            return interval
        limit = 1 << node.bits - 1
        if depth > _MAX_DEPTH:
            return -limit, limit - 1
        interval = self.evaluate_unwrapped(node, depth + 1)
        if not interval or interval[0] < -limit or interval[1] >= limit:
            interval = -limit, limit - 1
        if assumed := self._assumed.get(node):
            interval = _intersect(interval, assumed)
        if interval[0] > interval[1]:
            raise UnreachableError
        self._intervals[node] = interval
        return interval

    def evaluate_unwrapped(self, node: Expression, depth: int = 0) -> Interval | None:
        """Return the interval of the result of `node` before it wraps; None if no bound is known."""
        match node:
            case Sum():
                low = high = node.constant
                for operand, factor in node.terms:
                    operand_low, operand_high = self.evaluate(operand, depth)
                    low += factor * (operand_low if factor > 0 else operand_high)
                    high += factor * (operand_high if factor > 0 else operand_low)
                if clamp := self._evaluate_clamp_distance(node, depth):
                    return max(low, clamp[0]), min(high, clamp[1])
                return low, high
            case Constant():
                return node.value, node.value
            case Argument() if (argument := self._arguments[node.index]) is not None:
                return argument, argument
            case BasePointer():
                return 0, 0
            case TensorIndex():
                return 0, node.size - 1
            case ProgramId() if self._program_id:
                return self._program_id[node.axis], self._program_id[node.axis]
            case ProgramId() if (size := self._grid[node.axis]) is not None:
                return 0, size - 1
            case ProgramCount() if (size := self._grid[node.axis]) is not None:
                return size, size
            case Product():
                left, right = self.evaluate(node.left, depth), self.evaluate(node.right, depth)
                return evaluate_at_corners(operator.mul, left, right)
            case Extremum():
                left, right = self.evaluate(node.left, depth), self.evaluate(node.right, depth)
                return evaluate_at_corners(max if node.is_maximum else min, left, right)
            case Unsigned():
                return _compute_modulo(self.evaluate(node.operand, depth), 1 << node.bits - 1)
            case Quotient():
                return self.evaluate_quotient(node, depth)
            case Remainder():
                return self._evaluate_remainder(node, depth)
            case Choice():
                intervals = [self._evaluate_alternative(alternative, depth) for alternative in node.alternatives]
                if not (feasible := [interval for interval in intervals if interval]):
                    raise UnreachableError
                return min(low for low, _ in feasible), max(high for _, high in feasible)
            case InductionVariable():
                return self._evaluate_induction_variable(node, depth)
            case Recurrence():
                return self._evaluate_recurrence(node, depth)
        return None

    def _evaluate_clamp_distance(self, node: Sum, depth: int) -> Interval | None:
        """Return the interval of `node` if it is `min(x, y) - x`, that is `min(0, y - x)`, or likewise with `max`."""
        match node.terms:
            case ((Extremum() as clamped, 1), (x, -1)) if x in (clamped.left, clamped.right):
                y = clamped.right if x is clamped.left else clamped.left
                if not node.constant and max(x.bits, y.bits) <= clamped.bits:
                    difference = evaluate_at_corners(operator.sub, self.evaluate(y, depth), self.evaluate(x, depth))
                    return evaluate_at_corners(max if clamped.is_maximum else min, difference, (0, 0))
        return None

    def may_wrap(self, node: Expression) -> bool:
        """Return False only if `node` equals its unwrapped result. A mask can bound a value that has wrapped."""
        interval, (minimum, maximum) = self.evaluate_unwrapped(node), get_range_of_width(node.bits)
        return not interval or interval[0] < minimum or interval[1] > maximum

    def find_constant(self, node: Expression) -> int | None:
        """Return the value of `node` if it has only one. The offset of a pointer does not determine its value."""
        if node.is_pointer:
            return None
        low, high = self.evaluate(node)
        return low if low == high else None

    def find_equal_operand(self, node: Expression) -> Expression | None:
        """Return the operand that the unwrapped result of `node` always equals, if the intervals show one."""
        match node:
            case Unsigned() if self.evaluate(node.operand)[0] >= 0:
                return node.operand
            case Extremum():
                for lesser, greater in itertools.permutations([node.left, node.right]):
                    if self.evaluate(lesser)[1] <= self.evaluate(greater)[0]:
                        return greater if node.is_maximum else lesser
            case Choice():
                feasible = [each.value for each in node.alternatives if self._evaluate_alternative(each, 0)]
                return feasible[0] if len(feasible) == 1 else None
        return None

    def evaluate_quotient(self, node: Division, depth: int = 0) -> Interval | None:
        """Return the unwrapped interval of `node.dividend` divided by `node.divisor`."""
        dividend, divisor = self.evaluate(node.dividend, depth), self.evaluate(node.divisor, depth)
        # Overflow diagnostics recognize an unbounded value by its full range, so its quotient stays unbounded.
        if divisor[0] <= 0 <= divisor[1] or dividend[1] - dividend[0] + 1 >= 1 << node.bits:
            return None
        return evaluate_at_corners(operator.floordiv if node.rounds_down else divide_toward_zero, dividend, divisor)

    def _evaluate_remainder(self, node: Remainder, depth: int) -> Interval | None:
        low, high = self.evaluate(node.dividend, depth)
        divisor_low, divisor_high = self.evaluate(node.divisor, depth)
        if divisor_low <= 0:
            return None
        if divisor_low == divisor_high and (node.rounds_down or low >= 0):
            return _compute_modulo((low, high), divisor_low)
        if node.rounds_down:
            return 0, divisor_high - 1
        return max(min(low, 0), 1 - divisor_high), min(max(high, 0), divisor_high - 1)  # It has the dividend's sign.

    def _evaluate_alternative(self, alternative: Alternative, depth: int) -> Interval | None:
        """Return the interval of `alternative.value` where it is chosen; None if it never is."""
        depth += 1  # For the additional stack frame.
        low, high = self.evaluate(alternative.value, depth)
        for lesser, greater, margin in alternative.constraints:
            lesser_low, greater_high = self.evaluate(lesser, depth)[0], self.evaluate(greater, depth)[1]
            if lesser_low + margin > greater_high:
                return None
            if lesser is alternative.value:
                high = min(high, greater_high - margin)
            if greater is alternative.value:
                low = max(low, lesser_low + margin)
        return (low, high) if low <= high else None

    def _evaluate_induction_variable(self, loop: InductionVariable, depth: int) -> Interval | None:
        """Return None if the index may wrap or never advance. The interval is inverted if the loop is empty."""
        start, stop = self.evaluate(loop.start, depth), self.evaluate(loop.stop, depth)
        step = self.evaluate(loop.step, depth)
        if step[0] <= 0 or stop[1] + step[1] >= 1 << loop.bits - 1:
            return None
        last = min(stop[1] - 1, self._assumed.get(loop, stop)[1])
        if start[0] == start[1] and step[0] == step[1]:
            last -= (last - start[0]) % step[0]
        return start[0], last

    def get_last_iteration(self, loop: InductionVariable, depth: int = 0) -> int | None:
        """Return an upper bound on the number of iterations before the current one; None if none is known."""
        if not self._evaluate_induction_variable(loop, depth):
            return None
        distance = self.evaluate(loop, depth)[1] - self.evaluate(loop.start, depth)[0]
        return distance // self.evaluate(loop.step, depth)[0]

    def _evaluate_recurrence(self, variable: Recurrence, depth: int) -> Interval | None:
        last_iteration = self.get_last_iteration(variable.loop, depth)
        if last_iteration is None or not variable.increment:
            return None
        # The constraints on the current iteration need not have held in earlier ones.
        unconstrained = self._unconstrained or self
        if variable in unconstrained._open_recurrences:  # The increment depends on the variable.
            return None
        unconstrained._open_recurrences.add(variable)
        try:
            increment = unconstrained.evaluate(variable.increment, depth)
        finally:
            unconstrained._open_recurrences.remove(variable)
        low, high = self.evaluate(variable.initial, depth)
        return low + last_iteration * min(increment[0], 0), high + last_iteration * max(increment[1], 0)

    def split_offset(self, node: Expression, factor: int, lattice: Lattice, depth: int = 0) -> list[_LatticeTerm]:
        """Return `factor * node` as a sum of terms, split until each of them alone could fit in `lattice`."""
        low, high = self.evaluate(node)
        if depth > _MAX_DEPTH or self.may_wrap(node) or lattice.contains_sum([(abs(factor), 0, high - low)], 1):
            return [(factor, low, high)]
        if operand := self.find_equal_operand(node):
            return self.split_offset(operand, factor, lattice, depth + 1)
        match node:
            case Sum():
                terms = [(factor, node.constant, node.constant)]
                for operand, scale in node.terms:
                    terms += self.split_offset(operand, factor * scale, lattice, depth + 1)
                return terms
            case Product():
                for multiplier, multiplicand in itertools.permutations([node.left, node.right]):
                    if (constant := self.find_constant(multiplier)) is not None:
                        return self.split_offset(multiplicand, factor * constant, lattice, depth + 1)
            case Recurrence() if node.increment:
                increment = (self._unconstrained or self).find_constant(node.increment)
                last_iteration = self.get_last_iteration(node.loop)
                if increment is not None and last_iteration is not None:
                    terms = self.split_offset(node.initial, factor, lattice, depth + 1)
                    return [*terms, (factor * increment, 0, last_iteration)]
        return [(factor, low, high)]


class IntervalAnalysis:
    """The interval queries for one launch, or for its program `program_id` alone.

    `arguments` has one entry per kernel parameter. Only those of integer parameters are read; None means any value,
    also in `grid`. Any of these may be a traced integer.
    """

    def __init__(
        self, flow: Flow, arguments: Sequence[Any], grid: Sequence[int], program_id: Sequence[int] | None = None
    ) -> None:
        self._flow, self._graph = flow, get_expression_graph(flow)  # The graph refers to `flow` weakly.
        if len(arguments) != self._graph.parameter_count:
            raise ValueError(f"got {len(arguments)} arguments for {self._graph.parameter_count} kernel parameters")
        self.evaluator = IntervalEvaluator(arguments, grid, program_id)
        self._constrained_evaluators: dict[tuple[Constraint, ...], IntervalEvaluator] = {}

    def get_interval(self, element: Element) -> Interval:
        """Return the signed bounds of `element`. Raise `UnreachableError` if it is found to have no value."""
        return self.evaluator.evaluate(self._graph.get_expression(element))

    def get_interval_before_wrap(self, element: Element) -> Interval | None:
        """Return the bounds of `element` if the op that computes it had unlimited precision; None if unknown."""
        return self.evaluator.evaluate_unwrapped(self._graph.get_expression(element))

    def get_trip_count(self, loop: Op) -> float:
        """Return an upper bound on the iterations of one execution of the `scf.for` op `loop`, or infinity."""
        return self._compute_trip_count(self._graph.get_induction_variable(loop))

    def get_execution_count(self, op: Op) -> float:
        """Return an upper bound on how often one program executes `op`: at least 1, and possibly infinity."""
        return self._compute_execution_count(self._graph.get_loop_nest(op))

    def get_offset_range(self, access: PointerAccess) -> Interval | None:
        """Return the bounds on the byte offsets of the active elements of `access`; None if no element is active."""
        address, _, constraints = self._graph.get_access(access)
        try:
            return self.get_constrained_evaluator(constraints).evaluate(address)
        except UnreachableError:
            return None

    def is_in_bounds(self, access: PointerAccess, size: int, lattice: Lattice | None = None) -> bool:
        """Return True only if every active element lies in the first `size` bytes and outside the gaps of `lattice`.

        The pointer must derive from a single argument, to which `size` and `lattice` refer.
        """
        (address, _, constraints), width = self._graph.get_access(access), access.element_type.itemsize
        try:
            evaluator = self.get_constrained_evaluator(constraints)
            low, high = evaluator.evaluate(address)
            if low < 0 or high + width > size:
                return False
            if not (lattice and lattice.levels):
                return True
            return lattice.contains_sum(evaluator.split_offset(address, 1, lattice), width)
        except UnreachableError:
            return True

    def get_constrained_evaluator(self, constraints: tuple[Constraint, ...]) -> IntervalEvaluator:
        if constraints not in self._constrained_evaluators:
            self._constrained_evaluators[constraints] = self.evaluator.assume_constraints(constraints)
        return self._constrained_evaluators[constraints]

    def _compute_trip_count(self, loop: InductionVariable | None) -> float:
        try:
            last_iteration = self.evaluator.get_last_iteration(loop) if loop else None
        except UnreachableError:
            return 0
        return math.inf if last_iteration is None else last_iteration + 1

    def _compute_execution_count(self, nest: LoopNest) -> float:
        count = max(sum(map(self._compute_execution_count, nest.call_sites)), 1)
        for loop in nest.loops:
            count *= max(self._compute_trip_count(loop), 1)
        return count
