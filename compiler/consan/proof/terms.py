"""Integer terms: polynomials over symbols. Equal terms denote equal values, also in different partitions.

A symbol is a leaf, such as a kernel argument, or an uninterpreted function of terms, such as `divsi(K + 63, 64)`. A
boolean is a term with the value 0 or 1.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

# The operands of a leaf are integers that identify it.
ARGUMENT, PROGRAM_ID, PROGRAM_COUNT = "argument", "program_id", "program_count"
UNKNOWN = "unknown"  # Any value. Its operand is a serial number.
COUNTER = "counter"  # A nonnegative count of iterations. Its operands are a serial number and a counter family.
_LEAF_OPERATORS = (ARGUMENT, PROGRAM_ID, PROGRAM_COUNT, UNKNOWN, COUNTER)

IS_NONNEGATIVE, BOTH = "is_nonnegative", "both"
_CACHE_SIZE = 1 << 14


class Symbol(NamedTuple):
    operator: str
    operands: tuple[Term, ...]

    @property
    def term(self) -> Polynomial:
        return Polynomial(0, frozenset([(frozenset([self]), 1)]))

    @property
    def is_boolean(self) -> bool:
        return self.operator in (IS_NONNEGATIVE, BOTH)


Monomial = frozenset[Symbol]


@dataclass(frozen=True, slots=True)
class Polynomial:
    """`constant` plus a nonempty sum of `(monomial, coefficient)` products."""

    constant: int
    products: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Term) -> Term:
        if isinstance(other, int):
            return Polynomial(self.constant + other, self.products)
        coefficients = dict(self.products)
        for monomial, coefficient in other.products:
            coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
        return _build_term(self.constant + other.constant, coefficients)

    def __mul__(self, other: Term) -> Term:
        if isinstance(other, int):
            return _build_term(self.constant * other, {monomial: value * other for monomial, value in self.products})
        coefficients = Counter[Monomial]()
        for left, left_coefficient in (*self.products, (Monomial(), self.constant)):
            for right, right_coefficient in (*other.products, (Monomial(), other.constant)):
                if left & right:  # A monomial has no powers.
                    return Symbol("muli", (self, other)).term
                coefficients[left | right] += left_coefficient * right_coefficient
        return _build_term(coefficients.pop(Monomial()), coefficients)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __rsub__(self, other: int) -> Term:
        return -self + other


type Term = int | Polynomial


def _build_term(constant: int, coefficients: Mapping[Monomial, int]) -> Term:
    products = frozenset([item for item in coefficients.items() if item[1]])
    return Polynomial(constant, products) if products else constant


def get_constant(term: Term) -> int:
    return term if isinstance(term, int) else term.constant


def iter_symbols(term: Term) -> Iterator[Symbol]:
    """Yield the factors of the monomials of `term`."""
    if not isinstance(term, int):
        for monomial, _ in term.products:
            yield from monomial


@functools.lru_cache(_CACHE_SIZE)
def find_leaves(term: Term) -> frozenset[Symbol]:
    leaves: set[Symbol] = set()
    for symbol in iter_symbols(term):
        leaves.update(*([[symbol]] if symbol.operator in _LEAF_OPERATORS else map(find_leaves, symbol.operands)))
    return frozenset(leaves)


def compute_stride(term: Term) -> int:
    """Return the largest number that divides every coefficient of `term`, or 0 if `term` is constant."""
    return 0 if isinstance(term, int) else math.gcd(*(coefficient for _, coefficient in term.products))


def divide_coefficients(term: Term, divisor: int) -> Term:
    """Return `term // divisor`, rounded down. `divisor` must divide the stride of `term`."""
    if isinstance(term, int):
        return term // divisor
    return _build_term(term.constant // divisor, {monomial: value // divisor for monomial, value in term.products})


def normalize_inequality(term: Term) -> Term:
    """Return a term with stride 1 that is nonnegative exactly if `term` is."""
    return divide_coefficients(term, stride) if (stride := compute_stride(term)) > 1 else term


def replace_symbols(term: Term, replace: Callable[[Symbol], Term]) -> Term:
    """Return `term` with `replace` applied to each factor of its monomials."""
    if isinstance(term, int):
        return term
    result: Term = term.constant
    for monomial, coefficient in term.products:
        product: Term = coefficient
        for symbol in monomial:
            product *= replace(symbol)
        result += product
    return result


def substitute_leaves(term: Term, replacements: Mapping[Symbol, Term]) -> Term:
    if isinstance(term, int):
        return term
    relevant = frozenset([(leaf, replacements[leaf]) for leaf in find_leaves(term) if leaf in replacements])
    return _substitute_leaves(term, relevant) if relevant else term


@functools.lru_cache(_CACHE_SIZE)
def _substitute_leaves(term: Polynomial, pairs: frozenset[tuple[Symbol, Term]]) -> Term:
    replacements = dict(pairs)

    def replace(symbol: Symbol) -> Term:
        if symbol in replacements:
            return replacements[symbol]
        return Symbol(symbol.operator, tuple(substitute_leaves(term, replacements) for term in symbol.operands)).term

    return replace_symbols(term, replace)


def build_is_nonnegative(term: Term) -> Term:
    return int(term >= 0) if isinstance(term, int) else Symbol(IS_NONNEGATIVE, (normalize_inequality(term),)).term


def build_conjunction(left: Term, right: Term) -> Term:
    return left * right if isinstance(left, int) or isinstance(right, int) else Symbol(BOTH, (left, right)).term


def build_equality(difference: Term) -> Term:
    return build_conjunction(build_is_nonnegative(difference), build_is_nonnegative(-difference))


def get_equality_difference(conjunction: Symbol) -> Term | None:
    """Return the term that `conjunction` compares with zero, or None if it is not the result of `build_equality`."""
    difference = next(iter_symbols(conjunction.operands[0])).operands[0]
    return difference if build_equality(difference) == conjunction.term else None
