"""The nodes of a kernel's expression graph, which all integer queries evaluate.

An expression is one element of an integer or pointer value, as a function of the kernel's arguments, the grid, the
program id, the tensor index and the loop iteration. Every node has the same semantics: it reads its operands as signed
integers, computes its *unwrapped* result with unlimited precision, and wraps that to a signed integer of `bits` bits.
An operand may be narrower or wider than the node, so sign extension needs no node and truncation is a `Sum` of one
term. A pointer is its byte offset from a pointer argument.

    x + (pid << 2) + arange(0, 4)   # x: *f32

    Sum(64 bits: 1 * BasePointer + 4 * Sum(32 bits: 1 * Sum(32 bits: 4 * ProgramId(0)) + 1 * TensorIndex(0)))

Nodes compare by identity, and two elements with the same node are equal wherever both are defined. Nested sums are not
flattened, because a mask bounds intermediate results.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Scope(enum.IntEnum):
    """The largest unit of execution in which an expression is known to have a single value."""

    LAUNCH = enum.auto()
    PROGRAM = enum.auto()
    ELEMENT = enum.auto()  # It may differ between tensor elements and between iterations.


@dataclass(eq=False, repr=False)
class Expression:
    bits: int
    scope: Scope
    is_pointer: bool = field(default=False, kw_only=True)


class Constraint(NamedTuple):
    """`lesser + margin <= greater`: an `Inequality` after translation."""

    lesser: Expression
    greater: Expression
    margin: int


class Unknown(Expression):
    """A value that the analysis does not interpret, such as the result of a load."""


class BasePointer(Expression):
    """A pointer argument. Its offset is 0."""


@dataclass(eq=False, repr=False)
class Constant(Expression):
    value: int


@dataclass(eq=False, repr=False)
class Argument(Expression):
    """The integer argument of the kernel's parameter `index`."""

    index: int


@dataclass(eq=False, repr=False)
class ProgramId(Expression):
    axis: int


@dataclass(eq=False, repr=False)
class ProgramCount(Expression):
    axis: int


@dataclass(eq=False, repr=False)
class TensorIndex(Expression):
    """The index of the element along dimension `dim` of the consumer op, from 0 to `size - 1`."""

    dim: int
    size: int


@dataclass(eq=False, repr=False)
class Unsigned(Expression):
    """The low `bits - 1` bits of `operand` as an unsigned integer. The extra bit keeps the result non-negative."""

    operand: Expression


@dataclass(eq=False, repr=False)
class Sum(Expression):
    """`constant` plus `operand * factor` for each pair in `terms`."""

    constant: int
    terms: tuple[tuple[Expression, int], ...]


@dataclass(eq=False, repr=False)
class Product(Expression):
    """A product of which neither operand is a `Constant`."""

    left: Expression
    right: Expression


@dataclass(eq=False, repr=False)
class Division(Expression):
    """The base of `Quotient` and `Remainder`. The quotient rounds toward zero, or down if `rounds_down`."""

    dividend: Expression
    divisor: Expression
    rounds_down: bool


class Quotient(Division):
    pass


class Remainder(Division):
    pass


@dataclass(eq=False, repr=False)
class Extremum(Expression):
    """The greater operand if `is_maximum`, and otherwise the lesser."""

    left: Expression
    right: Expression
    is_maximum: bool


class Alternative(NamedTuple):
    value: Expression
    constraints: tuple[Constraint, ...]  # These hold whenever the choice takes `value`.


@dataclass(eq=False, repr=False)
class Choice(Expression):
    """The result of a select or of an `scf.if`."""

    alternatives: tuple[Alternative, ...]


@dataclass(eq=False, repr=False)
class InductionVariable(Expression):
    """The index of an `scf.for`. Queries also use this node to identify the loop."""

    start: Expression
    stop: Expression
    step: Expression


@dataclass(eq=False, repr=False)
class Recurrence(Expression):
    """A loop-carried variable: `initial` plus the `increment` of every earlier iteration of `loop`.

    `increment` is None if the update is not an addition to the variable. It may refer to the variable itself, and is
    the only edge that can form a cycle. A constraint on the current iteration says nothing about earlier increments.
    """

    loop: InductionVariable
    initial: Expression
    increment: Expression | None = None
