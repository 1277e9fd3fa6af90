"""Bounds the magnitudes of a slice's integers by terms over the arguments and the grid, so a guard tests overflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import find_reachable
from tritonkit.compiler.consan.proof.terms import ARGUMENT, PROGRAM_COUNT, Symbol, Term, get_constant
from tritonkit.compiler.consan.slicing import Slice
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import Trait

ASSUMED_MAGNITUDE = 1 << 20
"""The bound that a guard assumes for a loaded value, and for a trip count that depends on one.

It only selects between the proof and the replay: the kernel tests each op whose bound relies on it for overflow.
"""

_UNBOUNDED = 1 << 64
_ADDITIVE_OPS = ("arith.addi", "arith.subi")
_MULTIPLICATIVE_OPS = ("arith.muli", "arith.shli")
_BITWISE_OPS = ("arith.andi", "arith.ori", "arith.xori")
_PROGRAM_ID_OPS = ("tt.get_program_id", "tt.get_num_programs")


def _build_maximum(bounds: Iterable[Term]) -> Term:
    """Return an upper bound of all `bounds`. Only those that differ in more than their constant are compared."""
    constants: dict[Term, int] = {}
    for bound in bounds:
        variable_part = bound - get_constant(bound)
        constants[variable_part] = max(constants.get(variable_part, 0), get_constant(bound))
    floor = constants.pop(0, 0)
    terms = [variable_part + constant for variable_part, constant in constants.items()]
    terms += [floor] * (floor > max(constants.values(), default=-1))
    return functools.reduce(lambda left, right: Symbol("maxsi", (left, right)).term, terms)


def _divide_bound(bound: Term, divisor: int) -> Term:
    return bound // divisor if isinstance(bound, int) else Symbol("divsi", (bound, divisor)).term


def _get_constant_operand(op: Op, index: int) -> int | None:
    constant = op.operands[index].constant
    return constant if isinstance(constant, int) else None


class _MagnitudeAnalysis:
    def __init__(self, slice: Slice) -> None:
        self._flow, self._parameters = slice.flow, slice.module.kernel.get_body().args
        loops = [op for op in slice.module.kernel.walk() if op.has_trait(Trait.LOOP)]
        self._loops = {value: loop for loop in loops for value in loop.get_body().args}
        self._find_dependencies = functools.cache(
            lambda value: dict.fromkeys(find_reachable(self._list_inputs(value), self._list_inputs))
        )
        self.compute_bound = functools.cache(self._compute_bound)

    def _list_inputs(self, value: Value) -> list[Value]:
        """Return the values whose magnitudes bound that of `value`."""
        if value.type.bits < 32:
            return []
        if (loop := self._loops.get(value)) and loop.has_trait(Trait.FOR) and value is loop.get_body().args[0]:
            return loop.operands[:2]
        if sources := self._flow.get_sources(value):
            return sources
        op = value.producer
        if not op or not op.name.startswith("arith.") or op.name.startswith("arith.fp"):
            return []
        if op.name.startswith("arith.rem"):
            return op.operands[1:]
        if op.name == "arith.andi" and (masks := [mask for mask in op.operands if (mask.constant or -1) > 0]):
            return masks
        return op.operands[:1] if op.name.startswith(("arith.div", "arith.ceildiv", "arith.shr")) else op.operands

    def _list_bound_inputs(self, value: Value) -> list[Value]:
        """Return the inputs of `value`, and the limits of the loop that carries it."""
        loop = self._loops.get(value)
        return [*self._list_inputs(value), *(loop.operands[:2] if loop and loop.has_trait(Trait.FOR) else ())]

    def _has_assumed_bound(self, value: Value) -> bool:
        """Return whether the bound of `value` may be false even if those of its inputs are true."""
        if isinstance(value.constant, int) or value.type.bits < 32 or value in self._parameters:
            return False
        if loop := self._loops.get(value):
            return not self._has_bounded_limits(loop)
        name, inputs = value.producer.name if value.producer else "", self._list_inputs(value)
        if name.endswith("ui") or name in _BITWISE_OPS:  # These can increase the magnitude of a negative operand.
            return any(other.type.bits >= 32 and (other.constant is None or other.constant < 0) for other in inputs)
        return not inputs and name not in (*_PROGRAM_ID_OPS, "ttng.clc_get_program_id")

    def depends_on_assumption(self, value: Value) -> bool:
        return any(map(self._has_assumed_bound, find_reachable([value], self._list_bound_inputs)))

    def _compute_bound(self, value: Value) -> Term:
        if isinstance(value.constant, int):
            return abs(value.constant)
        if value.type.bits < 32:
            return (1 << value.type.bits) - 1
        if value in self._parameters:
            return Symbol("absi", (Symbol(ARGUMENT, (self._parameters.index(value),)).term,)).term
        if value in (dependencies := self._find_dependencies(value)):
            return self._compute_cycle_bound(
                [other for other in dependencies if value in self._find_dependencies(other)]
            )
        op, bounds = value.producer, list(map(self.compute_bound, self._list_inputs(value)))
        name = op.name if op else ""
        if op and name in _PROGRAM_ID_OPS:
            return Symbol(PROGRAM_COUNT, (op.get_integer("axis"),)).term
        if name == "ttng.clc_get_program_id":
            return _build_maximum(Symbol(PROGRAM_COUNT, (axis,)).term for axis in range(3))
        if not bounds:
            return ASSUMED_MAGNITUDE
        if name in (*_ADDITIVE_OPS, "arith.ori", "arith.xori"):
            return sum(bounds)
        if name == "arith.muli":
            return math.prod(bounds)
        if name == "arith.shli":
            return bounds[0] * (1 << min(bounds[1], 64) if isinstance(bounds[1], int) else _UNBOUNDED)
        if op and name in ("arith.divsi", "arith.ceildivsi") and (divisor := _get_constant_operand(op, 1)):
            return _divide_bound(bounds[0], abs(divisor)) + 1
        if op and name == "arith.shrsi" and (shift := _get_constant_operand(op, 1)):
            return _divide_bound(bounds[0], 1 << shift % 64) + 1
        return _build_maximum(bounds)

    def _compute_cycle_bound(self, cycle: list[Value]) -> Term:
        """Return a bound of the loop-carried values `cycle`, each of which depends on all."""
        initial_bounds, increments, scale = list[Term](), list[Term](), 1
        for value in cycle:
            name, inputs = value.producer.name if value.producer else "", self._list_inputs(value)
            external_bounds = [self.compute_bound(other) for other in inputs if other not in cycle]
            if name in _ADDITIVE_OPS and not external_bounds:
                if not self._is_halved(value):
                    return _UNBOUNDED
                scale = 2  # A midpoint, as in a binary search, is bounded by its operands. Their sum is not.
            if name in _MULTIPLICATIVE_OPS:
                return _UNBOUNDED
            (increments if name in _ADDITIVE_OPS else initial_bounds).extend(external_bounds)
        loops = dict.fromkeys(self._loops[value] for value in cycle if value in self._loops)
        count = math.prod(self._compute_trip_count_bound(loop) for loop in loops) if loops else _UNBOUNDED
        if self.depends_on_assumption(cycle[0]):
            limit = ASSUMED_MAGNITUDE
            count = min(count, limit) if isinstance(count, int) else Symbol("minsi", (count, limit)).term
        return scale * (_build_maximum(initial_bounds) + count * sum(increments))

    def _is_halved(self, value: Value) -> bool:
        """Return whether every use of `value` divides it by a constant of at least 2."""
        users = self._flow.users[value]
        return all(op.name == "arith.divsi" and (_get_constant_operand(op, 1) or 0) >= 2 for op in users)

    def _has_bounded_limits(self, loop: Op) -> bool:
        """Return whether `loop` is a `for` loop with no loop-carried limit, whose bound might need its trip count."""
        dependencies = {other for limit in loop.operands[:2] for other in (limit, *self._find_dependencies(limit))}
        return loop.has_trait(Trait.FOR) and not any(other in self._find_dependencies(other) for other in dependencies)

    def _compute_trip_count_bound(self, loop: Op) -> Term:
        if not self._has_bounded_limits(loop):
            return ASSUMED_MAGNITUDE
        distance = sum(map(self.compute_bound, loop.operands[:2]))
        return _divide_bound(distance, abs(_get_constant_operand(loop, 2) or 1)) + 1


class OverflowConditions(NamedTuple):
    """No value overflows if all `margins` are nonnegative and none of `assumed_ops` overflows."""

    margins: list[Term]
    assumed_ops: list[Op]


def compute_overflow_conditions(slice: Slice, values: Collection[Value]) -> OverflowConditions | None:
    """Return the conditions under which none of `values` overflows, or None if no launch satisfies them."""
    analysis, margins = _MagnitudeAnalysis(slice), dict[Term, int]()
    for value in values:
        margin = (1 << value.type.bits - 1) - 1 - analysis.compute_bound(value)
        constant = get_constant(margin)
        if constant < 0:
            return None
        margins[margin - constant] = min(margins.get(margin - constant, constant), constant)
    return OverflowConditions(
        [variable_part + constant for variable_part, constant in margins.items() if variable_part],
        [value.producer for value in values if value.producer and analysis.depends_on_assumption(value)],
    )
