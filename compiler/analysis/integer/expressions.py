"""Linear expressions over symbols, in which guards are derived and stated. Their arithmetic never wraps."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tritonkit.compiler.analysis.integer.intervals import Interval, evaluate_at_corners

MAX_SIZE = 1 << 30  # Leaves room to round a size up to any block size in 32 bits.

_creation_counter = itertools.count()


@dataclass(eq=False)
class LaunchConstant:
    """A symbol that the host can compute from the arguments and the grid.

    `template` is a Python expression with a format field for each of `operands`. `limits` holds for every launch in
    which the arguments and grid sizes that it reads are from 0 to `MAX_SIZE`.
    """

    template: str
    operands: tuple[LinearExpression, ...]
    limits: Interval
    creation_index: int = field(default_factory=_creation_counter.__next__)


@dataclass(eq=False)
class BoundedVariable:
    """A symbol that varies within a launch. Its bounds refer only to launch constants and to older variables."""

    lower_bounds: list[LinearExpression]
    upper_bounds: list[LinearExpression]
    creation_index: int = field(default_factory=_creation_counter.__next__)


@dataclass(slots=True, unsafe_hash=True)  # Immutable. `frozen` would triple the cost of the constructor.
class LinearExpression:
    """`constant` plus `symbol * factor` for each pair in `terms`, which are sorted by `creation_index`."""

    constant: int = 0
    terms: tuple[tuple[LaunchConstant | BoundedVariable, int], ...] = ()

    @staticmethod
    def from_symbol(symbol: LaunchConstant | BoundedVariable) -> LinearExpression:
        return LinearExpression(0, ((symbol, 1),))

    def __add__(self, other: LinearExpression | int) -> LinearExpression:
        if isinstance(other, int):
            return LinearExpression(self.constant + other, self.terms)
        if not self.terms or not other.terms:
            return LinearExpression(self.constant + other.constant, self.terms or other.terms)
        factors = dict(self.terms)
        for symbol, factor in other.terms:
            factors[symbol] = factors.get(symbol, 0) + factor
        terms = sorted((term for term in factors.items() if term[1]), key=lambda term: term[0].creation_index)
        return LinearExpression(self.constant + other.constant, tuple(terms))

    def __mul__(self, scale: int) -> LinearExpression:
        terms = [(symbol, factor * scale) for symbol, factor in self.terms if scale]
        return LinearExpression(self.constant * scale, tuple(terms))

    def __neg__(self) -> LinearExpression:
        return self * -1

    def __sub__(self, other: LinearExpression | int) -> LinearExpression:
        return self + -other

    def get_factor(self, variable: BoundedVariable) -> int:
        return dict(self.terms).get(variable, 0)

    def substitute_variable(self, variable: BoundedVariable, replacement: LinearExpression) -> LinearExpression:
        return self + (replacement - LinearExpression.from_symbol(variable)) * self.get_factor(variable)

    def find_newest_variable(self) -> BoundedVariable | None:
        return next((symbol for symbol, _ in reversed(self.terms) if isinstance(symbol, BoundedVariable)), None)

    def compute_limits(self) -> Interval:
        """Return the range over all launches that `LaunchConstant.limits` covers. There must be no variable."""
        low = high = self.constant
        for symbol, factor in self.terms:
            assert isinstance(symbol, LaunchConstant)
            term_low, term_high = evaluate_at_corners(operator.mul, symbol.limits, (factor, factor))
            low, high = low + term_low, high + term_high
        return low, high


class LaunchConstantPool:
    """Interns the launch constants of one kernel. The operands of its methods must contain no variable."""

    def __init__(self, argument_indices: Sequence[int] | None = None) -> None:
        """`argument_indices` maps each parameter to its index in the guard's arguments; by default, its own index."""
        self._argument_indices = argument_indices
        self.parameter_indices: dict[LinearExpression, int] = {}
        self._symbols: dict[tuple[str, tuple[LinearExpression, ...]], LaunchConstant] = {}

    def _intern(self, template: str, limits: Interval, *operands: LinearExpression) -> LinearExpression:
        if limits[0] == limits[1]:
            return LinearExpression(limits[0])
        symbol = self._symbols.setdefault((template, operands), LaunchConstant(template, operands, limits))
        return LinearExpression.from_symbol(symbol)

    def _intern_binary(
        self, template: str, function: Callable[[int, int], int], left: LinearExpression, right: LinearExpression
    ) -> LinearExpression:
        limits = evaluate_at_corners(function, left.compute_limits(), right.compute_limits())
        return self._intern(template, limits, left, right)

    def get_argument(self, parameter_index: int) -> LinearExpression:
        index = self._argument_indices[parameter_index] if self._argument_indices else parameter_index
        argument = self._intern(f"int(arguments[{index}])", (0, MAX_SIZE))
        self.parameter_indices[argument] = parameter_index
        return argument

    def get_program_count(self, axis: int) -> LinearExpression:
        return self._intern(f"int(grid[{axis}])", (1, MAX_SIZE))

    def get_product(self, left: LinearExpression, right: LinearExpression) -> LinearExpression:
        """Return `left * right`. An operand may contain variables if the other one is an integer."""
        if not left.terms or not right.terms:
            return left * right.constant if left.terms else right * left.constant
        return self._intern_binary("{0} * {1}", operator.mul, left, right)

    def get_quotient(self, dividend: LinearExpression, divisor: LinearExpression) -> LinearExpression:
        """Return `dividend // max(divisor, 1)`: a guard evaluates it before it has tested `divisor`."""
        if divisor == LinearExpression(1):
            return dividend
        template = "{0} // {1}" if divisor.compute_limits()[0] > 0 else "{0} // {1} if {1} > 0 else {0}"
        return self._intern_binary(template, lambda a, b: a // max(b, 1), dividend, divisor)

    def get_minimum(self, left: LinearExpression, right: LinearExpression) -> LinearExpression:
        low, high = (left - right).compute_limits()
        if high <= 0 or low >= 0:
            return left if high <= 0 else right
        return self._intern_binary("{0} if {0} < {1} else {1}", min, left, right)

    def get_maximum(self, left: LinearExpression, right: LinearExpression) -> LinearExpression:
        return -self.get_minimum(-left, -right)
