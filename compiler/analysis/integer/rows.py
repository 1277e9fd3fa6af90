"""Recognizes an access to the rows of a matrix, whichever rows those are and however they are aligned.

For a float32 `out`, a `slot` from memory and `column = pid * 128 + arange(0, 128)`, the access to
`out + slot * 3001 + column` under the mask `column < 3001` has rows of 3001 elements, 12,004 bytes apart.
Each aligned run of 128 indices is one *segment* of a row. Two segments are equal or disjoint, and equal segments have
equal masks. That holds unless an offset wraps by 2**32 and lands in the tensor again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element, get_implied_inequalities
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis, UnreachableError
from tritonkit.compiler.analysis.integer.nodes import BasePointer, Constraint, Expression
from tritonkit.compiler.analysis.integer.operators import Operator, get_operator
from tritonkit.compiler.analysis.integer.strides import get_element_terms
from tritonkit.compiler.analysis.integer.translation import get_expression_graph
from tritonkit.compiler.analysis.memory_accesses import PointerAccess


class RowGeometry(NamedTuple):
    """Element `column` of row `row` is at the byte offset `offset + row * row_stride + column * column_stride`."""

    offset: int
    row_stride: int  # 0 if there is only one row.
    column_stride: int
    column_count: int


def _iter_conjuncts(condition: Element) -> Iterator[Element]:
    if (op := condition.value.producer) and get_operator(op) is Operator.AND:
        for operand in condition.get_operands(op):
            yield from _iter_conjuncts(operand)
    else:
        yield condition


def _find_column_mask(
    flow: Flow, intervals: IntervalAnalysis, conjuncts: list[Element]
) -> tuple[Expression, int] | None:
    """Return `column` and `count` if the conjunction of `conjuncts` is equivalent to `0 <= column < count`."""
    evaluator, constraints = intervals.evaluator, list[Constraint]()
    for conjunct in conjuncts:
        if len(inequalities := list(get_implied_inequalities(conjunct, True))) != 1:
            return None
        constraints += get_expression_graph(flow).get_constraints(inequalities)
    lower_bounds = [each for each in constraints if not each.margin and evaluator.find_constant(each.lesser) == 0]
    if len(upper_bounds := [each for each in constraints if each not in lower_bounds]) != 1:
        return None
    column, limit, margin = upper_bounds[0]
    if (last_value := evaluator.find_constant(limit)) is None or any(
        each.greater is not column for each in lower_bounds
    ):
        return None
    return (column, last_value + 1 - margin) if lower_bounds or evaluator.evaluate(column)[0] >= 0 else None


def find_row_geometry(
    flow: Flow, intervals: IntervalAnalysis, access: PointerAccess, dim: int, segment_length: int
) -> RowGeometry | None:
    """Return the rows of which `access` covers whole segments of `segment_length` elements along `dim`, if any."""
    graph = get_expression_graph(flow)
    conjuncts = _iter_conjuncts(Element.from_value(access.mask)) if access.mask else ()
    column_terms: dict[Any, int] | None = {dim: 1}
    column_count = access.pointer.type.shape[dim]
    if column_conjuncts := [conjunct for conjunct in conjuncts if dim in conjunct.dims]:
        try:
            if not (column_mask := _find_column_mask(flow, intervals, column_conjuncts)):
                return None
        except (UnreachableError, RecursionError):
            return None
        column_terms, column_count = get_element_terms(intervals, column_mask[0]), column_mask[1]
    address = get_element_terms(intervals, graph.get_access(access).address)
    if not address or not column_terms or column_terms.get(dim) != 1:
        return None
    invariant_nodes = graph.list_invariant_expressions(dim)
    if any(isinstance(key, Expression) and key not in invariant_nodes for key in address | column_terms):
        return None
    if any(factor % segment_length for key, factor in column_terms.items() if key != dim):
        return None
    column_stride, itemsize = address.get(dim, 0), access.element_type.itemsize
    row_terms = {key: address.get(key, 0) - column_stride * column_terms.get(key, 0) for key in address | column_terms}
    offset = row_terms.pop(None, 0)
    if [row_terms.pop(key) for key in address if isinstance(key, BasePointer)] != [1] or column_stride < itemsize:
        return None
    row_factors = [abs(factor) for factor in row_terms.values() if factor]
    if row_stride := min(row_factors, default=0):
        offset %= row_stride
    row_end = offset + (column_count - 1) * column_stride + itemsize
    if offset < 0 or row_end > (row_stride or math.inf) or any(factor % row_stride for factor in row_factors):
        return None
    return RowGeometry(offset, row_stride, column_stride, column_count)
