"""What is known about the symbols on one path: inequalities, and the range of each counter."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tritonkit.compiler.consan.proof.terms import (
    COUNTER,
    PROGRAM_COUNT,
    PROGRAM_ID,
    Symbol,
    Term,
    find_leaves,
    iter_symbols,
    normalize_inequality,
    replace_symbols,
)


class CounterRange(NamedTuple):
    minimum: int
    is_exact: bool  # Whether the counter equals `minimum`.


@dataclass
class Constraints:
    inequalities: dict[Term, frozenset[Term]] = field(default_factory=dict)
    """Each nonnegative term, with the loop iterations in which it was last established."""
    counters: dict[Symbol, CounterRange] = field(default_factory=dict)

    def replace_exact_counters(self, term: Term) -> Term:
        exact_values = {
            symbol: counter.minimum
            for symbol in iter_symbols(term)
            if (counter := self.counters.get(symbol)) and counter.is_exact
        }
        return replace_symbols(term, lambda symbol: exact_values.get(symbol, symbol.term)) if exact_values else term

    def _compute_symbol_range(self, symbol: Symbol) -> tuple[float, float]:
        if symbol.is_boolean:
            return 0, 1
        if symbol.operator == COUNTER:
            minimum, is_exact = self.counters[symbol]
            return minimum, minimum if is_exact else math.inf
        minimum_by_operator = {PROGRAM_ID: 0, PROGRAM_COUNT: 1}
        if symbol.operator in minimum_by_operator:
            return minimum_by_operator[symbol.operator], math.inf
        if symbol.operator in ("maxsi", "minsi"):
            return (max if symbol.operator == "maxsi" else min)(map(self.compute_minimum, symbol.operands)), math.inf
        products = symbol.term.products
        minimums = (
            -term.constant for term in self.inequalities if not isinstance(term, int) and term.products == products
        )
        return max(minimums, default=-math.inf), math.inf

    def compute_minimum(self, term: Term) -> float:
        """Return a lower bound of `term` from the ranges of its symbols."""
        term = self.replace_exact_counters(term)
        if isinstance(term, int):
            return term
        for monomial, coefficient in term.products:
            if coefficient < 0 and len(monomial) == 1 and (symbol := next(iter(monomial))).operator == "minsi":
                return max(self.compute_minimum(term + (each - symbol.term) * coefficient) for each in symbol.operands)
        total: float = term.constant
        for monomial, coefficient in term.products:
            lows, highs = zip(*map(self._compute_symbol_range, monomial), strict=True)
            if (len(monomial) > 1 and min(lows) < 0) or (coefficient < 0 and math.inf in highs):
                return -math.inf
            total += coefficient * math.prod(lows if coefficient > 0 else highs)
        return total

    def normalize_query(self, term: Term) -> Term:
        """Return a term that is nonnegative exactly if `term` is, in the form in which inequalities are stored.

        A rounded-up trip count is expanded, so that `i < cdiv(K, 64)` and `64 * i < K` have the same form.
        """
        term = normalize_inequality(term)
        for monomial, sign in () if isinstance(term, int) else term.products:
            quotient, *other_factors = monomial
            if quotient.operator != "divsi" or other_factors or abs(sign) != 1:
                continue
            dividend, divisor = quotient.operands
            # `term` states that `quotient >= bound` if `sign` is 1, else that `quotient < bound`.
            bound = quotient.term - term if sign > 0 else term + quotient.term + 1
            if isinstance(divisor, int) and divisor > 0 and self.compute_minimum(bound) >= 1:
                excess = dividend - divisor * bound
                return normalize_inequality(excess if sign > 0 else -1 - excess)
        return term

    def implies_nonnegative(self, term: Term) -> bool:
        """Return whether the ranges and at most one inequality imply that the normalized `term` is nonnegative."""
        if term in self.inequalities or self.compute_minimum(term) >= 0:
            return True
        leaves, exact_term = find_leaves(term), normalize_inequality(self.replace_exact_counters(term))
        return any(
            self.compute_minimum(exact_term - normalize_inequality(self.replace_exact_counters(known))) >= 0
            for known in self.inequalities
            if not leaves.isdisjoint(find_leaves(known))
        )

    def evaluate_inequality(self, term: Term) -> bool | None:
        """Return whether the normalized `term` is nonnegative, or None if that is not known."""
        if self.implies_nonnegative(term):
            return True
        return False if self.implies_nonnegative(-1 - term) else None
