"""Evaluates scalar `arith` ops on terms. An op without a rule becomes an uninterpreted function of its operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from tritonkit.compiler.consan.proof.constraints import Constraints
from tritonkit.compiler.consan.proof.precision import Precision
from tritonkit.compiler.consan.proof.terms import (
    Symbol,
    Term,
    build_conjunction,
    build_equality,
    build_is_nonnegative,
    compute_stride,
    divide_coefficients,
    get_constant,
)
from tritonkit.compiler.executor.registry import get_implementation
from tritonkit.compiler.executor.values import to_dtype, to_scalar
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import I1

POLYNOMIAL_OPS: dict[str, Callable[[Term, Term], Term]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
"""On operands of 32 bits or more, these ops are evaluated without wrapping. The guard excludes their overflow."""

_BOOLEAN_OPS: dict[str, Callable[[Term, Term], Term]] = {
    "arith.andi": build_conjunction,
    "arith.ori": lambda left, right: 1 - build_conjunction(1 - left, 1 - right),
    "arith.xori": lambda left, right: left + right - 2 * build_conjunction(left, right),
}
_BITWISE_OPS = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}


_COMPARISONS_BY_DIFFERENCE: dict[str, Callable[[Term], Term]] = {
    "eq": build_equality,
    "ne": lambda difference: 1 - build_equality(difference),
    "ge": build_is_nonnegative,
    "gt": lambda difference: build_is_nonnegative(difference - 1),
    "le": lambda difference: build_is_nonnegative(-difference),
    "lt": lambda difference: build_is_nonnegative(-difference - 1),
}


def build_application(op: Op, operands: Sequence[Term]) -> Term:
    """Return the result of `op` as an uninterpreted function. Only `divsi`, `maxsi` and the like keep a plain name."""
    name = op.name.removeprefix("arith.")
    if op.name == "arith.cmpi" or op.result.type != op.operands[0].type or not name.endswith("si"):
        name += f" {op.get_integer('predicate')} {op.operands[0].type} {op.result.type}"
    term = Symbol(name, tuple(operands)).term
    return build_is_nonnegative(term) if op.result.type == I1 else term


class Arithmetic:
    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._fold_constants = functools.cache(self._fold_constants_uncached)

    @staticmethod
    def _fold_constants_uncached(op: Op, *operands: int) -> int:
        scalars = (
            to_scalar(value, to_dtype(operand.type)) for value, operand in zip(operands, op.operands, strict=True)
        )
        return int(get_implementation(op).factory(op)(*scalars))

    def evaluate_op(self, op: Op, operands: Sequence[Term], constraints: Constraints) -> Term:
        if all(isinstance(operand, int) for operand in operands):
            return self._fold_constants(op, *operands)
        if op.operands[0].type == I1:
            if op.name in _BOOLEAN_OPS:
                return _BOOLEAN_OPS[op.name](*operands)
            result = operands[0] if op.name == "arith.extui" else None
        else:
            result = self._apply_integer_rule(op, operands, constraints) if op.operands[0].type.bits >= 32 else None
        if result is None and all(isinstance(term, int) for term in map(constraints.replace_exact_counters, operands)):
            return self._fold_constants(op, *map(constraints.replace_exact_counters, operands))
        return build_application(op, operands) if result is None else result

    def _apply_integer_rule(self, op: Op, operands: Sequence[Term], constraints: Constraints) -> Term | None:
        def are_nonnegative() -> bool:
            return all(constraints.compute_minimum(operand) >= 0 for operand in operands)

        name, left, right = op.name, operands[0], operands[-1]
        if name in POLYNOMIAL_OPS:
            return POLYNOMIAL_OPS[name](left, right)
        if name == "arith.cmpi":
            predicate = COMPARISONS[op.get_integer("predicate")]
            is_signed = not predicate.startswith("u") or are_nonnegative()
            return _COMPARISONS_BY_DIFFERENCE[predicate[-2:]](left - right) if is_signed else None
        if name == "arith.extsi" or (name == "arith.extui" and are_nonnegative()):
            return left
        if name == "arith.trunci" and op.result.type == I1:
            return self._compute_residue(left, 2, constraints)
        if name in ("arith.minsi", "arith.maxsi") and isinstance(difference := left - right, int):
            return left if (difference < 0) == (name == "arith.minsi") else right
        if name == "arith.minsi":
            for lesser, greater in ((left, right), (right, left)):
                if constraints.compute_minimum(greater - lesser) >= 0:
                    return lesser
        if name in _BITWISE_OPS and isinstance(left, int):
            left, right = right, left
        if not isinstance(right, int) or right <= 0:
            return None
        if name in _BITWISE_OPS:
            low_bits = self._compute_residue(left, 1 << right.bit_length(), constraints)
            if low_bits is None:
                return None
            return _BITWISE_OPS[name](low_bits, right) + (0 if name == "arith.andi" else left - low_bits)
        if name.startswith(("arith.div", "arith.rem", "arith.shr")):
            divisor = 1 << min(right, 64) if name.startswith("arith.shr") else right
            residue = self._compute_residue(left, divisor, constraints)
            if residue is None or not ((residue == 0 and name.endswith("si")) or are_nonnegative()):
                return None
            if name.startswith("arith.rem"):
                return residue
            is_divisible = compute_stride(left) % divisor == 0
            return divide_coefficients(left if is_divisible else constraints.replace_exact_counters(left), divisor)
        return None

    def _compute_residue(self, term: Term, modulus: int, constraints: Constraints) -> int | None:
        if compute_stride(term) % modulus:
            self._precision.request_divisibility(term, modulus)
            term = constraints.replace_exact_counters(term)
            return term % modulus if isinstance(term, int) else None
        return get_constant(term) % modulus
