"""Single elements of tensors, and the inequalities between them that a condition implies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritonkit.compiler.analysis.integer.operators import Operator, get_operator
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, SourceOp, Trait

_NEGATED_PREDICATES = {"slt": "sge", "sle": "sgt", "sgt": "sle", "sge": "slt", "ne": "eq"}


class Element(NamedTuple):
    """The element of `value` that feeds one element of a consumer op.

    `dims` maps each dimension of `value` to a dimension of the consumer, or to None if its size is 1. A mask on
    `r[:, None]` does not constrain `r[None, :]`: both are the value `r`, with `dims` of `(0,)` and `(1,)`.
    """

    value: Value
    dims: tuple[int | None, ...]

    @staticmethod
    def from_value(value: Value, dims: Sequence[int | None] | None = None) -> Element:
        """Return the element of `value`, looking through the ops that only replicate or move elements."""
        dims = range(len(value.type.shape)) if dims is None else dims
        dims = tuple(dim if size > 1 else None for dim, size in zip(dims, value.type.shape, strict=False))
        match op := value.producer:
            case Op() if op.has_trait(Trait.BROADCAST, Trait.LAYOUT_ONLY):
                return Element.from_value(SourceOp(op).source, dims)
            case Op(name="tt.expand_dims"):
                axis = op.get_integer("axis")
                return Element.from_value(SourceOp(op).source, dims[:axis] + dims[axis + 1 :])
            case Op(name="tt.trans"):
                order = op.get_integers("order")
                return Element.from_value(SourceOp(op).source, [dims[order.index(dim)] for dim in range(len(dims))])
        return Element(value, dims)

    def get_operands(self, op: Op) -> list[Element]:
        """Return the elements from which the elementwise `op` computes this one."""
        return [Element.from_value(operand, self.dims) for operand in op.operands]


class Inequality(NamedTuple):
    """`lesser + margin <= greater`, as signed integers."""

    lesser: Element
    greater: Element
    margin: int


def get_implied_inequalities(condition: Element, is_true: bool) -> Iterator[Inequality]:
    """Yield what follows from `condition == is_true`. Those of a single comparison, if any, are equivalent to it."""
    if not (op := condition.value.producer):
        return
    operator = get_operator(op)
    if operator is (Operator.AND if is_true else Operator.OR):
        for operand in condition.get_operands(op):
            yield from get_implied_inequalities(operand, is_true)
    elif operator is Operator.COMPARE and op.operands[0].type.element.bits > 1:
        comparison = COMPARISONS[op.get_integer("predicate")]
        predicate = comparison if is_true else _NEGATED_PREDICATES.get(comparison)
        left, right = condition.get_operands(op)
        if predicate in ("slt", "sle", "eq"):
            yield Inequality(left, right, int(predicate == "slt"))
        if predicate in ("sgt", "sge", "eq"):
            yield Inequality(right, left, int(predicate == "sgt"))


def is_conjunction_of_inequalities(condition: Element) -> bool:
    """Return whether `condition` is equivalent to the inequalities that it implies."""
    if (op := condition.value.producer) and get_operator(op) is Operator.AND:
        return all(map(is_conjunction_of_inequalities, condition.get_operands(op)))
    return any(get_implied_inequalities(condition, True))


def get_branch_inequalities(op: Op) -> Iterator[Inequality]:
    """Yield what the conditions of the `scf.if` ops around `op` imply whenever `op` executes."""
    for inner, outer in itertools.pairwise([op, *op.iter_ancestors()]):
        if outer.has_trait(Trait.IF):
            yield from get_implied_inequalities(
                Element.from_value(ConditionalOp(outer).condition), inner.parent is outer.get_body()
            )
