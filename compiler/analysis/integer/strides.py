"""Strides of addresses in one launch, and proofs that accesses touch no byte twice, or every byte.

An *axis* is a tensor dimension, a program id or the iteration number of a loop. An address is decomposed into a stride
for each axis plus a part that is invariant. The decomposition is exact modulo 2**32 however the arithmetic wraps, which
suffices to tell apart addresses that are less than 2**32 bytes from each other.

A *split index* is a sum of axes that the kernel divides. Its *digits* replace those axes. For `x = pid * 1024 + i`,

    x % 64 + 9216 * (x // 64 % 500) + 64 * (x // 32000)

has three digits, with the *weights* 1, 64 and 32000 in `x`, and the strides 1, 9216 and 64.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element, is_conjunction_of_inequalities
from tritonkit.compiler.analysis.integer.intervals import Interval, IntervalAnalysis, UnreachableError
from tritonkit.compiler.analysis.integer.nodes import (
    BasePointer,
    Constraint,
    Division,
    Expression,
    InductionVariable,
    Product,
    ProgramId,
    Quotient,
    Recurrence,
    Scope,
    Sum,
    TensorIndex,
    Unsigned,
)
from tritonkit.compiler.analysis.integer.translation import AccessExpression, LoopNest, get_expression_graph
from tritonkit.compiler.analysis.memory_accesses import PointerAccess, TileAccess
from tritonkit.compiler.ir.ops import Trait

_MODULUS_BITS = 32


class ProgramAxis(NamedTuple):
    axis: int


class Digit(NamedTuple):
    split_index: int  # In `StrideAnalysis.splits`.
    position: int  # 0 is the least significant.


@dataclass(frozen=True)
class _QuotientTerm:
    """A term that must either cancel out, as in `i // n * n + i % n`, or be the quotient of a split index."""

    dividend: Expression
    divisor: int = field(hash=False)  # It may be a traced integer.
    rounds_down: bool


Axis = int | InductionVariable | ProgramAxis | Digit
type _Terms = dict[Axis | _QuotientTerm | Expression | None, int]
"""The nonzero factor of each axis, quotient and invariant expression. The constant has the key None."""


class _Split(NamedTuple):
    """A split index, whose value is from 0 to `maximum` in each active element."""

    dividend: Expression
    terms: _Terms
    maximum: int
    weights: list[int]  # Ascending from 1. Each divides the next.


class _Spacing(NamedTuple):
    """The least and the greatest distance between the addresses of two different indices along an axis."""

    stride: int
    span: float


class Injection(NamedTuple):
    """A proof that each byte has one *accessor*: a program, a tensor index and one of the distinct `offsets`."""

    offsets: list[int]  # For each access. Their addresses differ only by these constants.
    may_repeat: bool  # Whether two iterations of a loop may access the same byte.


class _NonAffineError(Exception):
    pass


_PROGRAM_AXES = [ProgramAxis(axis) for axis in range(3)]
ANALYSIS_FAILURES = (_NonAffineError, UnreachableError, RecursionError)


def _add_terms(left: _Terms, right: _Terms, scale: int = 1) -> _Terms:
    return {key: total for key in left | right if (total := left.get(key, 0) + scale * right.get(key, 0))}


def _select_axes(terms: _Terms) -> list[Axis]:
    return [key for key in terms if isinstance(key, Axis)]


def _find_scale(terms: _Terms, index: _Terms) -> int | None:
    """Return `scale` if `terms` and `scale * index` have equal factors for all axes of `index`."""
    (scale, remainder), *others = (divmod(terms.get(axis, 0), index[axis]) for axis in _select_axes(index))
    return None if remainder or any(other != (scale, 0) for other in others) else scale


def _are_disjoint(spacings: Iterable[_Spacing], width: float, modulus: int = 1 << _MODULUS_BITS) -> bool:
    """Return whether each stride is at least `width` plus the spans of all axes with a smaller stride."""
    for stride, span in sorted(spacings):
        if stride < width:
            return False
        width += span
    return width <= modulus


def _are_elements_disjoint(spacings: Sequence[_Spacing], offsets: Sequence[int], width: int) -> bool:
    """Return whether elements of `width` bytes are disjoint, if `spacings` repeat them from each of `offsets`.

    An unbounded loop can add any multiple of its stride's lowest set bit, modulo 2**32. The other axes then need
    separate ranges of the bits below that one, and an element is disjoint from all but its own other iterations.
    """
    distances = [second - first for first, second in itertools.pairwise(sorted(offsets)) if first != second]
    if not (moduli := [stride & -stride for stride, span in spacings if span == math.inf]):
        offset_spacings = [_Spacing(min(distances), sum(distances))] if distances else []
        return _are_disjoint([*spacings, *offset_spacings], width)
    bit_ranges = [
        _Spacing(low_bit := stride & -stride, stride and low_bit * (span // stride))
        for stride, span in spacings
        if span != math.inf
    ]
    bit_ranges += [_Spacing(min(each & -each for each in distances), sum(distances))] if distances else []
    return _are_disjoint(bit_ranges, width, min(*moduli, 1 << _MODULUS_BITS))


def _are_adjacent(spacings: Iterable[_Spacing], width: float, size: int) -> bool:
    """Return whether elements of `width`, repeated by `spacings`, fill `size` without a gap or an overlap."""
    for stride, span in sorted(spacings):
        if stride != width:
            return False
        width += span
    return width == size


class StrideAnalysis:
    """Decomposes expressions within one program or, if `grid` is given, across all programs.

    The results hold for the elements that satisfy the constraints of one of `accesses`, or for all if there is none.
    """

    def __init__(
        self,
        intervals: IntervalAnalysis,
        shape: tuple[int, ...],
        grid: Sequence[int] | None,
        accesses: Sequence[AccessExpression] = (),
        invariant_scope: Scope | None = None,
    ) -> None:
        self._intervals, self._evaluator, self._shape, self._grid = intervals, intervals.evaluator, shape, grid
        self._invariant_scope = invariant_scope or (Scope.LAUNCH if grid else Scope.PROGRAM)
        self._constraint_sets = list(dict.fromkeys(access.constraints for access in accesses)) or [()]
        self._terms: dict[Expression, _Terms] = {}
        self.splits: list[_Split] = []
        self.loop_aliases: dict[InductionVariable, InductionVariable] = {}  # Loops that share another's axis.

    def _evaluate_active(self, node: Expression) -> Interval:
        """Return the interval of `node` in the active elements of all accesses."""
        intervals = [self._intervals.get_constrained_evaluator(each).evaluate(node) for each in self._constraint_sets]
        return min(low for low, _ in intervals), max(high for _, high in intervals)

    def split_indices(self, nodes: Iterable[Expression]) -> None:
        """Replace the axes of each index that `nodes` divide with digits, in all later results."""
        for quotient in (key for node in nodes for key in self._get_terms(node) if isinstance(key, _QuotientTerm)):
            low, high = self._evaluate_active(quotient.dividend)
            if low < 0 or high >> _MODULUS_BITS - 1 or quotient.divisor < 0:
                raise _NonAffineError
            split = self._find_split(quotient.dividend) or self._add_split(quotient.dividend, high)
            if quotient.divisor not in split.weights:
                bisect.insort(split.weights, quotient.divisor)
        if any(upper % lower for split in self.splits for lower, upper in itertools.pairwise(split.weights)):
            raise _NonAffineError

    def _find_split(self, dividend: Expression) -> _Split | None:
        """Return the split index that equals `dividend`. Congruent values are equal if both are in [0, 2**31)."""
        for split in self.splits:
            if split.dividend is dividend:
                return split
            if split.terms == self._get_terms(dividend):
                low, high = self._evaluate_active(dividend)
                return split if low >= 0 and high <= split.maximum else None
        return None

    def _add_split(self, dividend: Expression, maximum: int) -> _Split:
        terms = self._get_terms(dividend)
        axes = _select_axes(terms)
        if any(isinstance(key, _QuotientTerm) for key in terms) or not axes:
            raise _NonAffineError
        if any(axis in split.terms for split in self.splits for axis in axes):
            raise _NonAffineError
        if not _are_disjoint(self.get_spacings(terms, axes), 1):  # The digits must determine the axes.
            raise _NonAffineError
        self.splits.append(_Split(dividend, terms, maximum, [1]))
        return self.splits[-1]

    def get_affine_terms(self, node: Expression) -> _Terms:
        """Return the terms of `node`, with digits in place of the quotients and the axes of the split indices."""
        terms = self._get_terms(node)
        quotients = [key for key in terms if isinstance(key, _QuotientTerm)]
        for split_index, split in enumerate(self.splits):
            if (stride := _find_scale(terms, split.terms)) is None:
                raise _NonAffineError
            terms = _add_terms(terms, split.terms, -stride)
            own_quotients = [each for each in quotients if self._find_split(each.dividend) is split]
            for position, weight in enumerate(split.weights):
                factors = {each: terms[each] for each in own_quotients if each.divisor == weight}
                stride = stride * (weight // split.weights[position - 1] if position else 1) + sum(factors.values())
                terms = _add_terms(terms | {Digit(split_index, position): stride}, dict(factors.items()), -1)
        if any(isinstance(key, _QuotientTerm) for key in terms):
            raise _NonAffineError
        return terms

    def _get_terms(self, node: Expression) -> _Terms:
        """Return terms whose sum is congruent to `node` modulo 2**32."""
        if node not in self._terms:
            try:
                self._terms[node] = self._decompose(node)
            except _NonAffineError:
                if node.scope > self._invariant_scope:
                    raise
                self._terms[node] = {node: 1}
        return self._terms[node]

    def _decompose(self, node: Expression) -> _Terms:
        if (constant := self._evaluator.find_constant(node)) is not None:
            return {None: constant} if constant else {}
        if node.bits < _MODULUS_BITS and self._evaluator.may_wrap(node):
            raise _NonAffineError
        match node:
            case Sum():
                terms: _Terms = {None: node.constant} if node.constant else {}
                for operand, factor in node.terms:
                    terms = _add_terms(terms, self._get_terms(operand), factor)
                return terms
            case TensorIndex():
                return {node.dim: 1}
            case ProgramId() if self._grid:
                return {ProgramAxis(node.axis): 1}
            case Unsigned() if node.bits > _MODULUS_BITS:
                return self._get_terms(node.operand)
            case Product():
                for multiplier, multiplicand in itertools.permutations([node.left, node.right]):
                    if (constant := self._evaluator.find_constant(multiplier)) is not None:
                        return _add_terms({}, self._get_terms(multiplicand), constant)
            case Division() if divisor := self._evaluator.find_constant(node.divisor):
                return self._decompose_division(node, divisor)
            case InductionVariable() if (step := self._evaluator.find_constant(node.step)) is not None:
                return _add_terms(self._get_terms(node.start), {self.loop_aliases.get(node, node): step})
            case Recurrence() if node.increment and (step := self._evaluator.find_constant(node.increment)) is not None:
                return _add_terms(self._get_terms(node.initial), {self.loop_aliases.get(node.loop, node.loop): step})
        if equal_operand := self._evaluator.find_equal_operand(node):
            return self._get_terms(equal_operand)
        raise _NonAffineError

    def _decompose_division(self, node: Division, divisor: int) -> _Terms:
        interval = self._evaluator.evaluate_quotient(node)
        if interval and interval[0] == interval[1]:
            quotient = _add_terms({}, {None: interval[0]})
        elif node.scope <= self._invariant_scope:
            raise _NonAffineError
        else:
            quotient = self._decompose_quotient(node.dividend, divisor, node.rounds_down)
        return (
            quotient if isinstance(node, Quotient) else _add_terms(self._get_terms(node.dividend), quotient, -divisor)
        )

    def _decompose_quotient(self, dividend: Expression, divisor: int, rounds_down: bool) -> _Terms:
        """Return the terms of `dividend // divisor`. Those of `x // a // b` and `x % a // b` are quotients of `x`."""
        while equal_operand := not self._evaluator.may_wrap(dividend) and self._evaluator.find_equal_operand(dividend):
            dividend = equal_operand
        if isinstance(dividend, Division) and divisor > 0:
            source, inner = dividend.dividend, self._evaluator.find_constant(dividend.divisor) or 0
            is_nested = inner > 0 and self._evaluate_active(source)[0] >= 0
            if is_nested and isinstance(dividend, Quotient):
                return self._decompose_quotient(source, inner * divisor, True)
            if is_nested and not inner % divisor:
                upper, lower = (self._decompose_quotient(source, each, True) for each in (inner, divisor))
                return _add_terms(lower, upper, -(inner // divisor))
        return {_QuotientTerm(dividend, divisor, rounds_down): 1}

    def _get_last_index(self, axis: Axis) -> float:
        if isinstance(axis, Digit):
            _, _, maximum, weights = self.splits[axis.split_index]
            weight, *greater_weights = weights[axis.position :]
            return (min(maximum, greater_weights[0] - 1) if greater_weights else maximum) // weight
        if isinstance(axis, ProgramAxis):
            return max(self._grid[axis.axis] - 1, 0) if self._grid else 0  # A grid may be empty.
        if isinstance(axis, InductionVariable):
            last_iteration = self._evaluator.get_last_iteration(axis)
            return math.inf if last_iteration is None else last_iteration
        return self._shape[axis] - 1

    def get_axes(self, loops: Iterable[object]) -> set[Axis]:
        """Return the tensor dimensions, program ids, digits, and those of `loops` that are loops."""
        axes: set[Axis] = {*range(len(self._shape)), *(_PROGRAM_AXES if self._grid else ())}
        axes.update(key for key in loops if isinstance(key, InductionVariable))
        for split_index, split in enumerate(self.splits):
            axes.difference_update(split.terms)
            axes.update(Digit(split_index, position) for position in range(len(split.weights)))
        return axes

    def get_spacings(self, terms: _Terms, axes: Iterable[Axis]) -> list[_Spacing]:
        return [
            _Spacing(stride := abs(terms.get(axis, 0)), stride and stride * last_index)
            for axis in axes
            if (last_index := self._get_last_index(axis))
        ]

    def _list_bounded_indices(self, constraints: Sequence[Constraint]) -> list[tuple[_Terms, Interval]]:
        """Return the terms and the bounds of each side of `constraints` that is a sum of axes."""
        evaluator, indices = self._intervals.get_constrained_evaluator(tuple(constraints)), []
        for node in (side for constraint in constraints for side in constraint[:2]):
            with contextlib.suppress(_NonAffineError):
                if _select_axes(terms := self.get_affine_terms(node)):
                    indices.append((terms, evaluator.evaluate(node)))
        return indices

    def get_masked_spacings(self, address: _Terms) -> list[_Spacing]:
        """Return the spacings of `address`, with the axes of `column` merged into a shorter one if `column < width`."""
        spacings, axes = [], self.get_axes(address)
        indices, *other_index_lists = map(self._list_bounded_indices, self._constraint_sets)
        for index in indices:
            terms, (low, high) = index
            if not (merged_axes := set(_select_axes(terms))) <= axes:
                continue
            parts = self.get_spacings(terms, merged_axes)
            is_shorter = _are_disjoint(parts, 1) and high - low < sum(part.span for part in parts)
            is_common = all(index in others for others in other_index_lists)
            if is_shorter and is_common and (scale := _find_scale(address, terms)) is not None:
                spacings += [_Spacing(abs(scale), abs(scale) * (high - low))] if high > low else []
                axes -= merged_axes
        return spacings + self.get_spacings(address, axes)

    def has_complete_digits(self) -> bool:
        """Return whether the digits of each split index take every combination of their values."""
        for dividend, terms, maximum, weights in self.splits:
            (low, high), axes = self._evaluator.evaluate(dividend), _select_axes(terms)
            if low or len(axes) < len(terms) or any(terms[axis] < 0 for axis in axes):
                return False
            if not _are_adjacent(self.get_spacings(terms, axes), 1, high + 1) or (maximum + 1) % weights[-1]:
                return False
        return True

    def get_active_spacings(
        self, address: _Terms, axes: set[Axis], constraints: Iterable[Constraint]
    ) -> list[_Spacing]:
        """Return spacings whose every combination satisfies `constraints`. The length of each of `axes` must be exact.

        A constraint must always hold, or be `column < width` for a `column` that enumerates some axes from 0.
        """
        spacings, axes = [], {axis for axis in axes if self._get_last_index(axis)}
        for lesser, greater, margin in constraints:
            low, high = self._evaluator.evaluate(lesser)
            high = next((split.maximum for split in self.splits if split.dividend is lesser), high)
            if (last_index := self._evaluator.evaluate(greater)[0] - margin) >= high:
                continue
            terms = self.get_affine_terms(lesser)
            terms = {
                key: factor for key, factor in terms.items() if not isinstance(key, Axis) or self._get_last_index(key)
            }
            merged_axes = {key for key, factor in terms.items() if key in axes and isinstance(key, Axis) and factor > 0}
            if len(merged_axes) < len(terms) or low < 0 or last_index < 0 or high >> _MODULUS_BITS - 1:
                raise _NonAffineError
            if not _are_adjacent(self.get_spacings(terms, merged_axes), 1, high + 1):
                raise _NonAffineError
            if not merged_axes or (scale := _find_scale(address, terms)) is None:
                raise _NonAffineError
            spacings += [_Spacing(scale, scale * last_index)] if last_index else []
            axes -= merged_axes
        return spacings + self.get_spacings(address, [axis for axis in axes if axis in address])


def get_element_terms(intervals: IntervalAnalysis, node: Expression) -> dict[Any, int] | None:
    """Return terms whose sum is congruent to `node` modulo 2**32, with one term for each non-affine part.

    A key is a tensor dimension, a loop, an expression, or None for the constant.
    """
    analysis = StrideAnalysis(intervals, (), None, invariant_scope=Scope.ELEMENT)
    try:
        return analysis.get_affine_terms(node)
    except ANALYSIS_FAILURES:
        return None


def _find_loop_aliases(nests: Iterable[LoopNest]) -> dict[InductionVariable, InductionVariable]:
    """Map each loop of `nests` to the first one that has the same bounds and nesting depth."""
    first_loops: dict[tuple[object, ...], InductionVariable] = {}
    return {
        loop: first_loops.setdefault((depth, loop.start, loop.stop, loop.step), loop)
        for nest in nests
        for depth, loop in enumerate(reversed(nest.loops))
        if loop
    }


def prove_injection(
    flow: Flow, intervals: IntervalAnalysis, accesses: Sequence[PointerAccess], grid: Sequence[int] | None = None
) -> Injection | None:
    """Return a proof that each byte of `accesses` has one accessor in a program or, with `grid`, in the whole grid."""
    graph = get_expression_graph(flow)
    translated = [graph.get_access(access) for access in accesses]
    shape, width = accesses[0].pointer.type.shape, max(access.element_type.itemsize for access in accesses)
    if any(access.pointer.type.shape != shape for access in accesses):
        return None
    analysis, nests = StrideAnalysis(intervals, shape, grid, translated), [graph.get_loop_nest(x.op) for x in accesses]
    analysis.loop_aliases = _find_loop_aliases(nests)
    try:
        analysis.split_indices(each.address for each in translated)
        addresses = [dict(analysis.get_affine_terms(each.address)) for each in translated]
        offsets, address = [terms.pop(None, 0) for terms in addresses], addresses[0]
        if any(terms != address for terms in addresses[1:]):
            return None
        spacings = analysis.get_spacings(address, analysis.get_axes(address))
        if not _are_elements_disjoint(spacings, offsets, width):
            spacings = analysis.get_masked_spacings(address)
            if not _are_elements_disjoint(spacings, offsets, width):
                return None
    except ANALYSIS_FAILURES:
        return None
    advancing_loops = {*address, *(key for split in analysis.splits for key in split.terms)}
    may_repeat = any(
        nest.call_sites or any(not loop or analysis.loop_aliases[loop] not in advancing_loops for loop in nest.loops)
        for nest in nests
    )
    return Injection(offsets, may_repeat or any(spacing.span == math.inf for spacing in spacings))


def is_surjective(
    flow: Flow, intervals: IntervalAnalysis, access: PointerAccess, grid: Sequence[int], size: int
) -> bool:
    """Return True only if `access` touches each of the first `size` bytes of its argument, in the whole grid."""
    graph, kernel, evaluator = get_expression_graph(flow), flow.module.kernel, intervals.evaluator
    loop_ops = list(itertools.takewhile(lambda op: op is not kernel, access.op.iter_ancestors()))
    if len(kernel.regions[0]) > 1 or not all(op.has_trait(Trait.FOR) for op in loop_ops):
        return False  # It may be skipped.
    if access.mask and not is_conjunction_of_inequalities(Element.from_value(access.mask)):
        return False
    translated = graph.get_access(access)
    analysis = StrideAnalysis(intervals, access.pointer.type.shape, grid, [translated])
    loops = list(map(graph.get_induction_variable, loop_ops))
    try:
        for loop in loops:
            start, stop, step = map(evaluator.find_constant, (loop.start, loop.stop, loop.step))
            if start is None or stop is None or step is None or not 0 <= start < stop:
                return False
        analysis.split_indices([translated.address])
        address, axes = analysis.get_affine_terms(translated.address), analysis.get_axes(loops)
        if not all(isinstance(key, BasePointer) or (key in axes and factor > 0) for key, factor in address.items()):
            return False
        if not analysis.has_complete_digits():
            return False
        spacings = analysis.get_active_spacings(address, axes, translated.mask_constraints)
    except ANALYSIS_FAILURES:
        return False
    is_dense = _are_adjacent(spacings, access.element_type.itemsize, size)
    return is_dense and size <= 1 << _MODULUS_BITS and intervals.is_in_bounds(access, size)


def is_tile_access_injective(
    flow: Flow, intervals: IntervalAnalysis, access: TileAccess, strides: Sequence[int], grid: Sequence[int]
) -> bool:
    """Return True only if `access` transfers no element twice in the whole grid, even if no tile were clipped.

    `strides` are those of the descriptor, in elements.
    """
    graph, analysis = get_expression_graph(flow), StrideAnalysis(intervals, access.descriptor.type.shape, grid)
    coordinates = [graph.get_expression(Element.from_value(coordinate)) for coordinate in access.coordinates]
    address: _Terms = {}
    try:
        analysis.split_indices(coordinates)
        for dim, (coordinate, stride) in enumerate(zip(coordinates, strides, strict=True)):
            address = _add_terms(address, analysis.get_affine_terms(coordinate) | {dim: 1}, stride)
        return _are_disjoint(analysis.get_spacings(address, analysis.get_axes(address)), 1)
    except ANALYSIS_FAILURES:
        return False
