"""Integers that record the comparisons made on them, so that a result can be reused for other values.

A function that runs on `TracedInteger` inputs takes the branches that their present values select. Its `Trace` then
holds a condition for each branch. Any other inputs that satisfy all conditions take the same branches, and so give the
same result, with each traced integer in it recomputed from its expression.

    size = trace.create_input("size", 100)
    (size + 63) // 64 <= 2    # True, and the trace holds `(size + 63) // 64 <= 2`.

An operation that has no symbolic form, such as `int(size)`, *pins* the integer: it adds the condition `size == 100`. A
traced integer is not hashable, because a cache would skip the conditions and retain the integer.

A *soft condition* is one that the result is correct without. Where it fails, the function may find a better result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.integer.expressions import LaunchConstant, LinearExpression

UNKNOWN_LIMITS = -(1 << 256), 1 << 256


class Condition(NamedTuple):
    """`low <= expression <= high`, in which None is no bound. With neither bound, it is `expression != 0`."""

    expression: LinearExpression
    low: int | None = None
    high: int | None = None


class Trace:
    """The conditions of one execution."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self.soft_conditions: list[Condition] = []
        self.calls: list[tuple[Callable[..., object], tuple[Any, ...], object]] = []  # Function, arguments, result.
        self._symbols: dict[tuple[str, tuple[LinearExpression, ...]], LinearExpression] = {}

    def create_input(self, name: str, value: int) -> Any:
        return self.apply(name, value)

    def apply(self, template: str, value: int, *operands: LinearExpression) -> TracedInteger:
        """Return the integer `value`, which is the Python expression `template` formatted with `operands`."""
        if (key := (template, operands)) not in self._symbols:
            self._symbols[key] = LinearExpression.from_symbol(LaunchConstant(template, operands, UNKNOWN_LIMITS))
        return TracedInteger(self, self._symbols[key], value)


def normalize_expression(expression: LinearExpression) -> tuple[LinearExpression, int]:
    """Return `key` and `factor` such that `expression` is `key * factor` plus a constant.

    `key` has no constant and no common factor, and its first factor is positive.
    """
    terms = expression.terms
    factor = math.gcd(*[coefficient for _, coefficient in terms]) * (1 if terms[0][1] > 0 else -1)
    if factor != 1:
        terms = tuple([(symbol, coefficient // factor) for symbol, coefficient in terms])
    return LinearExpression(0, terms), factor


def _get_expression(integer: TracedInteger | int) -> LinearExpression:
    return integer.expression if isinstance(integer, TracedInteger) else LinearExpression(int(integer))


def _define_nonlinear(template: str, function: Callable[[Any, Any], Any], *, is_reflected: bool = False) -> Any:
    def apply(self: TracedInteger, other: Any) -> Any:
        left, right = (other, self) if is_reflected else (self, other)
        if isinstance(other, float):
            return function(other, int(self)) if is_reflected else function(int(self), other)
        value = function(get_present_value(left), get_present_value(right))
        return self.trace.apply(template, value, _get_expression(left), _get_expression(right))

    return apply


class TracedInteger:
    __slots__ = ("expression", "trace", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, expression: LinearExpression, value: int) -> None:
        self.trace, self.expression, self.value = trace, expression, value

    def _derive(self, expression: LinearExpression, value: int) -> Any:
        return TracedInteger(self.trace, expression, value) if expression.terms else value

    def __index__(self) -> int:
        self.trace.conditions.append(Condition(self.expression, self.value, self.value))
        return self.value

    def __format__(self, format_spec: str) -> str:
        return format(int(self), format_spec)

    def __repr__(self) -> str:
        return repr(int(self))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int):
            return TracedInteger(self.trace, self.expression + other, self.value + other) if other else self
        if isinstance(other, float):
            return other if math.isinf(other) else int(self) + other
        return self._derive(self.expression + _get_expression(other), self.value + get_present_value(other))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int):
            return self if other == 1 else self._derive(self.expression * other, self.value * other)
        if not isinstance(other, TracedInteger):
            return other if isinstance(other, float) and math.isinf(other) and self > 0 else int(self) * other
        # Without their constants and factors, the products of two symbols are one symbol and can cancel out.
        (left, left_factor), (right, right_factor) = map(normalize_expression, (self.expression, other.expression))
        left_constant, right_constant = self.expression.constant, other.expression.constant
        operands = sorted((left, right), key=lambda key: key.terms[0][0].creation_index)
        product = self.trace.apply("{0} * {1}", 0, *operands).expression * (left_factor * right_factor)
        linear_part = self.expression * right_constant + (other.expression - right_constant) * left_constant
        return self._derive(product + linear_part, self.value * other.value)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    _divide = _define_nonlinear("{0} // {1}", operator.floordiv)
    _reduce = _define_nonlinear("{0} % {1}", operator.mod)
    __rfloordiv__ = _define_nonlinear("{0} // {1}", operator.floordiv, is_reflected=True)
    __rmod__ = _define_nonlinear("{0} % {1}", operator.mod, is_reflected=True)
    __and__ = __rand__ = _define_nonlinear("{0} & {1}", operator.and_)
    __rlshift__ = _define_nonlinear("{0} << {1}", operator.lshift, is_reflected=True)

    def _has_common_factor(self, divisor: Any) -> bool:
        return isinstance(divisor, int) and not any(factor % divisor for _, factor in self.expression.terms)

    def __floordiv__(self, divisor: Any) -> Any:
        if not self._has_common_factor(divisor):
            return self._divide(divisor)
        terms = tuple((symbol, factor // divisor) for symbol, factor in self.expression.terms)
        return self._derive(LinearExpression(self.expression.constant // divisor, terms), self.value // divisor)

    def __mod__(self, divisor: Any) -> Any:
        return self.value % divisor if self._has_common_factor(divisor) else self._reduce(divisor)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Any) -> tuple[Any, Any]:
        return dividend // self, dividend % self

    def __rshift__(self, count: int) -> Any:
        return self // (1 << count)

    def __lshift__(self, count: int) -> Any:
        return self * (1 << count)

    def bit_length(self) -> Any:
        return self.trace.apply("({0}).bit_length()", self.value.bit_length(), self.expression)

    def __bool__(self) -> bool:
        if self.value:
            self.trace.conditions.append(Condition(self.expression))
        return bool(self.value or int(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | float | TracedInteger) and not self - other

    def __ge__(self, other: Any) -> bool:
        return _is_at_least(self - other, 0)

    def __gt__(self, other: Any) -> bool:
        return _is_at_least(self - other, 1) if not isinstance(other, float) else bool(self - other > 0)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other


def _is_at_least(value: Any, minimum: int) -> bool:
    if not isinstance(value, TracedInteger):
        return bool(value >= minimum)
    low, high = (minimum, None) if value.value >= minimum else (None, minimum - 1)
    value.trace.conditions.append(Condition(value.expression, low, high))
    return low is not None


def get_present_value(value: Any) -> Any:
    """Return `value` with a plain integer for each traced one, also in tuples. This adds no condition."""
    if isinstance(value, TracedInteger):
        return value.value
    if not isinstance(value, tuple):
        return value
    return getattr(type(value), "_make", tuple)(map(get_present_value, value))


def forget_traced(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return `values` with None for each traced integer. What holds without knowing those needs no condition."""
    return tuple(None if isinstance(value, TracedInteger) else value for value in values)


def _find_trace(value: Any) -> Trace | None:
    if isinstance(value, tuple):
        return next(filter(None, map(_find_trace, value)), None)
    return value.trace if isinstance(value, TracedInteger) else None


def call_untraced[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call the pure `function` on plain integers, and add the condition that it returns this result.

    This is for a function, such as a sort, that reaches one result by many paths.
    """
    result = function(*get_present_value(arguments))
    if trace := _find_trace(arguments):
        trace.calls.append((function, arguments, result))
    return result


def attempt_proof(prove: Callable[..., bool], *arguments: Any) -> bool:
    """Return `prove(*arguments)`, with conditions only if it is True. Having no proof is correct for any input.

    The last comparison of a failed proof, which usually decided it, becomes a soft condition. `prove` must keep no
    state between calls.
    """
    if not (trace := _find_trace(arguments)):
        return prove(*arguments)
    start = len(trace.conditions)
    if not (is_proved := prove(*arguments)):
        trace.soft_conditions += trace.conditions[start:][-1:]
        del trace.conditions[start:]
    return is_proved


def add_soft_nonzero_condition(value: Any) -> None:
    """Add the soft condition that `value` is not 0, if it is traced and is not 0."""
    if isinstance(value, TracedInteger) and value.value:
        value.trace.soft_conditions.append(Condition(value.expression))
