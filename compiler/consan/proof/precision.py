"""The parameters of the abstraction. A proof starts with the coarsest ones, and refines them when it fails."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tritonkit.compiler.consan.proof.terms import COUNTER, Term, iter_symbols
from tritonkit.compiler.ir.nodes import Op, Value

# Counters of one family have the same precision. The family of a loop's iteration count is the loop's nesting depth.
CARRIED_FAMILY = -1  # Of loop-carried values.
STATIC_LOOP_FAMILY = -2  # Minus the depth: of loops with constant bounds.

_MAX_THRESHOLD = _MAX_MODULUS = 64


class RestartProof(Exception):
    """The precision has changed, so the states that were visited are obsolete."""


@dataclass
class CounterPrecision:
    """A count is exact up to its family's threshold. Above it, only its residue modulo the family's modulus is kept."""

    thresholds: dict[Term, int] = field(default_factory=dict)
    moduli: dict[Term, int] = field(default_factory=dict)

    def get_threshold(self, family: Term) -> int:
        return self.thresholds.get(family, 0)

    def get_modulus(self, family: Term) -> int:
        return self.moduli.get(family, 1)


def _update_mapping(current: dict[Term, int], requested: dict[Term, int]) -> bool:
    has_changed = not requested.items() <= current.items()
    current |= requested
    return has_changed


@dataclass
class Precision:
    counters: CounterPrecision = field(default_factory=CounterPrecision)
    requested_counters: CounterPrecision = field(default_factory=CounterPrecision)
    """The precision that would have avoided an unknown value. It is adopted only if the proof fails."""
    widened_values: set[Value] = field(default_factory=set)
    """The loop-carried values that take too many values to enumerate."""
    independent_loops: set[Op] = field(default_factory=set)
    """The loops that do not advance together with those of other partitions."""
    assumptions: list[Term] = field(default_factory=list)
    """Terms over the launch's arguments and grid that are assumed to be nonnegative."""

    def _list_counter_coefficients(self, term: Term) -> list[tuple[Term, int]]:
        """Return the (family, coefficient) pairs of `term` if it is linear in counters only, else an empty list."""
        if isinstance(term, int) or any(symbol.operator != COUNTER for symbol in iter_symbols(term)):
            return []
        return [(symbol.operands[1], coefficient) for monomial, coefficient in term.products for symbol in monomial]

    def request_divisibility(self, term: Term, divisor: int) -> None:
        """Request the moduli with which the residue of `term` modulo `divisor` is known."""
        for family, coefficient in self._list_counter_coefficients(term):
            required = self.counters.get_modulus(family) * divisor // math.gcd(coefficient, divisor)
            if (modulus := math.lcm(required, self.requested_counters.get_modulus(family))) <= _MAX_MODULUS:
                self.requested_counters.moduli[family] = modulus

    def request_exact_sign(self, term: Term) -> None:
        """Request the thresholds with which the sign of `term` is known."""
        for family, coefficient in self._list_counter_coefficients(term):
            assert not isinstance(term, int)
            threshold = (abs(term.constant) // abs(coefficient) + 1) * self.counters.get_modulus(family)
            if self.requested_counters.get_threshold(family) < threshold <= _MAX_THRESHOLD:
                self.requested_counters.thresholds[family] = threshold

    def adopt_moduli(self) -> bool:
        """Adopt the requested moduli, and return whether any changed."""
        return _update_mapping(self.counters.moduli, self.requested_counters.moduli)

    def adopt_thresholds(self) -> bool:
        return _update_mapping(self.counters.thresholds, self.requested_counters.thresholds)
