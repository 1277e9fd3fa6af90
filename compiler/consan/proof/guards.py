"""Guards: the conditions on a launch's scalar arguments and grid under which a proof holds, as Python source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tritonkit.compiler.analysis.integer.codegen import ExpressionWriter
from tritonkit.compiler.analysis.integer.expressions import LaunchConstant, LinearExpression
from tritonkit.compiler.analysis.integer.intervals import divide_toward_zero
from tritonkit.compiler.analysis.integer.tracing import UNKNOWN_LIMITS
from tritonkit.compiler.compat.codegen import compile_function
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.consan.proof.terms import (
    ARGUMENT,
    BOTH,
    IS_NONNEGATIVE,
    PROGRAM_COUNT,
    Term,
    get_constant,
    iter_symbols,
)

type Guard = Callable[[Sequence[Any], Grid], bool]

_FORMATS = {
    ARGUMENT: "arguments[{}]",
    PROGRAM_COUNT: "grid[{}]",
    IS_NONNEGATIVE: "{} >= 0",
    BOTH: "{} and {}",
    "divsi": "divide({}, {})",
    "remsi": "remainder({}, {})",
    "minsi": "min({}, {})",
    "maxsi": "max({}, {})",
    "absi": "abs({})",
}


def _divide_or_zero(dividend: int, divisor: int) -> int:
    return divide_toward_zero(dividend, divisor) if divisor else 0


_GLOBALS = {
    "divide": _divide_or_zero,
    "remainder": lambda dividend, divisor: dividend - divisor * _divide_or_zero(dividend, divisor),
}


@functools.lru_cache(1 << 12)
def is_launch_invariant(term: Term) -> bool:
    """Return whether a guard can compute `term` from the arguments and the grid."""
    return all(
        symbol.operator in _FORMATS and all(map(is_launch_invariant, symbol.operands)) for symbol in iter_symbols(term)
    )


@functools.lru_cache(1 << 12)
def _build_constant(template: str, *operands: LinearExpression) -> LinearExpression:
    return LinearExpression.from_symbol(LaunchConstant(template, operands, UNKNOWN_LIMITS))


def _convert_term(term: Term) -> LinearExpression:
    """Return the launch-invariant `term` as an expression whose symbols are its monomials."""
    total = LinearExpression(get_constant(term))
    for monomial, coefficient in () if isinstance(term, int) else term.products:
        factors = (_build_constant(_FORMATS[each.operator], *map(_convert_term, each.operands)) for each in monomial)
        total += functools.reduce(functools.partial(_build_constant, "{} * {}"), factors) * coefficient
    return total


def format_guard(nonnegative_terms: Iterable[Term], unwrapped_terms: Iterable[tuple[Term, int]]) -> str:
    """Return the source of a guard, or "" if there is no condition. `unwrapped_terms` pairs terms with their widths."""
    writer = ExpressionWriter()
    conditions = {f"{writer.emit_sum(_convert_term(term))} >= 0" for term in nonnegative_terms}
    for term, bits in unwrapped_terms:
        conditions.add(f"{-(1 << bits - 1)} <= {writer.emit_sum(_convert_term(term))} < {1 << bits - 1}")
    return "\n".join([*writer.lines, f"return {' and '.join(sorted(conditions))}"]) if conditions else ""


def compile_guard(source: str) -> Guard:
    """Compile the result of `format_guard`, which holds only numbers and fixed names, and no text from the kernel."""
    return compile_function("arguments, grid", source.splitlines() or ["return True"], dict(_GLOBALS))
