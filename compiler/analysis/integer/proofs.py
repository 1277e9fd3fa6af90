"""Derives guards: conditions on the arguments and the grid under which inequalities hold throughout a launch.

Each expression is *linearized* into a linear expression that is congruent to it modulo 2**bits. Sums and products
preserve congruence even when they wrap. Where the value itself matters, the guard requires that the linear expression
fits in `bits` bits. Variables are then eliminated, newest first, by substituting their bounds.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element, Inequality
from tritonkit.compiler.analysis.integer.expressions import BoundedVariable, LaunchConstantPool, LinearExpression
from tritonkit.compiler.analysis.integer.intervals import get_range_of_width
from tritonkit.compiler.analysis.integer.nodes import (
    Alternative,
    Argument,
    Choice,
    Constant,
    Constraint,
    Division,
    Expression,
    Extremum,
    InductionVariable,
    Product,
    ProgramCount,
    ProgramId,
    Quotient,
    Recurrence,
    Scope,
    Sum,
    TensorIndex,
    Unsigned,
)
from tritonkit.compiler.analysis.integer.translation import get_expression_graph

GuardConditions = frozenset[LinearExpression]
"""Expressions of launch constants that must be non-negative. They include every argument assumed to be in range."""

_MAX_ELIMINATION_STEPS = 2000
_MAX_DEPTH = 64  # Nodes on one path; limited by Python's stack.
_ZERO = LinearExpression()


class _UnprovableError(Exception):
    pass


def derive_guard(
    flow: Flow, pool: LaunchConstantPool, goals: Iterable[Inequality], premises: Iterable[Inequality]
) -> GuardConditions | None:
    """Return conditions under which all `goals` hold wherever all `premises` do; None if none are found."""
    graph = get_expression_graph(flow)
    goal_constraints, premise_constraints = graph.get_constraints(goals), graph.get_constraints(premises)
    if not (conditions := _prove_goals(pool, goal_constraints, premise_constraints)):
        return conditions
    # A premise has conditions of its own, so omit each one that the proof does not benefit from.
    for premise in premise_constraints:
        other_premises = tuple(other for other in premise_constraints if other != premise)
        other_conditions = _prove_goals(pool, goal_constraints, other_premises)
        if other_conditions is not None and other_conditions <= conditions:
            conditions, premise_constraints = other_conditions, other_premises
    return conditions


def _prove_goals(
    pool: LaunchConstantPool, goals: Iterable[Constraint], premises: Iterable[Constraint]
) -> GuardConditions | None:
    prover = _Prover(pool)
    for premise in premises:
        with prover.suppress_failure():
            prover.assume_constraint(premise)
    try:
        for goal in goals:
            prover.require_nonnegative(prover.get_slack(goal))
    except _UnprovableError:
        return None
    return frozenset(prover.conditions)


def is_launch_constant(flow: Flow, element: Element) -> bool:
    """Return whether `element` depends on the arguments or the grid, and on nothing that varies within a launch."""
    try:
        linear = _Prover(LaunchConstantPool()).linearize(get_expression_graph(flow).get_expression(element))
    except _UnprovableError:
        return False
    return bool(linear.terms) and not linear.find_newest_variable()


def _create_variable(lower_bounds: list[LinearExpression], upper_bounds: list[LinearExpression]) -> LinearExpression:
    return LinearExpression.from_symbol(BoundedVariable(lower_bounds, upper_bounds))


def _has_variable(*expressions: LinearExpression) -> bool:
    return any(expression.find_newest_variable() for expression in expressions)


class _Prover:
    def __init__(self, pool: LaunchConstantPool) -> None:
        self._pool = pool
        self.conditions: set[LinearExpression] = set()
        self._linearized: dict[Expression, LinearExpression] = {}
        self._iterations: dict[InductionVariable, LinearExpression] = {}
        self._step_count = self._depth = 0

    @contextlib.contextmanager
    def suppress_failure(self) -> Iterator[None]:
        """Run an optional part of a proof. If it fails, discard its conditions and the results that rely on them."""
        state = set(self.conditions), dict(self._linearized), dict(self._iterations)
        try:
            yield
        except _UnprovableError:
            self.conditions, self._linearized, self._iterations = state

    def get_slack(self, constraint: Constraint) -> LinearExpression:
        """Return an expression that is non-negative exactly if `constraint` holds."""
        return self._get_exact(constraint.greater) - self._get_exact(constraint.lesser) - constraint.margin

    def assume_constraint(self, constraint: Constraint) -> None:
        """Record `constraint` as a bound of its newest variable."""
        slack = self.get_slack(constraint)
        if variable := slack.find_newest_variable():
            factor = slack.get_factor(variable)
            bound = self._bound_quotient(slack.substitute_variable(variable, _ZERO), abs(factor))
            if factor < 0:
                variable.upper_bounds.append(bound)
            else:
                variable.lower_bounds.append(-bound)

    def require_nonnegative(self, expression: LinearExpression) -> None:
        lower_bound = self._compute_lower_bound(expression)
        low, high = lower_bound.compute_limits()
        if high < 0:
            raise _UnprovableError
        if low < 0:
            self.conditions.add(lower_bound)

    def _compute_upper_bound(self, expression: LinearExpression) -> LinearExpression:
        """Return an upper bound of `expression` that contains no variable."""
        self._step_count += 1
        if self._step_count > _MAX_ELIMINATION_STEPS:
            raise _UnprovableError
        if not (variable := expression.find_newest_variable()):
            return expression
        bounds = variable.upper_bounds if expression.get_factor(variable) > 0 else variable.lower_bounds
        candidates = (self._compute_upper_bound(expression.substitute_variable(variable, bound)) for bound in bounds)
        return functools.reduce(self._pool.get_minimum, candidates)

    def _compute_lower_bound(self, expression: LinearExpression) -> LinearExpression:
        return -self._compute_upper_bound(-expression)

    def _bound_quotient(self, dividend: LinearExpression, divisor: int) -> LinearExpression:
        """Return an upper bound of `dividend // divisor`. It is exact if `divisor` divides every variable's factor."""
        divisible_terms = [(symbol, factor // divisor) for symbol, factor in dividend.terms if not factor % divisor]
        exact_part = LinearExpression(0, tuple(divisible_terms))
        remaining_part = self._compute_upper_bound(dividend - exact_part * divisor)
        return exact_part + self._pool.get_quotient(remaining_part, LinearExpression(divisor))

    def _get_exact(self, node: Expression, minimum: int | None = None) -> LinearExpression:
        """Return a linear expression that equals `node`, and require that it is at least `minimum`."""
        linear, (low, high) = self.linearize(node), get_range_of_width(node.bits)
        self.require_nonnegative(linear - (low if minimum is None else minimum))
        self.require_nonnegative(-linear + high)
        return linear

    def _get_congruent(self, node: Expression, bits: int) -> LinearExpression:
        """Return a linear expression that is congruent to `node` modulo 2**bits."""
        return self.linearize(node) if node.bits >= bits else self._get_exact(node)

    def linearize(self, node: Expression) -> LinearExpression:
        """Return a linear expression that is congruent to `node` modulo `2**node.bits`."""
        if node not in self._linearized:
            if node.is_pointer or self._depth > _MAX_DEPTH:
                raise _UnprovableError
            self._depth += 1
            try:
                linear = self._linearize_node(node)
            finally:
                self._depth -= 1
            self._linearized[node] = linear
        return self._linearized[node]

    def _linearize_node(self, node: Expression) -> LinearExpression:
        match node:
            case Constant():
                return LinearExpression(node.value)
            case Argument():
                return self._require_in_range(self._pool.get_argument(node.index))
            case ProgramCount():
                return self._require_in_range(self._pool.get_program_count(node.axis))
            case ProgramId():
                return _create_variable([_ZERO], [self._require_in_range(self._pool.get_program_count(node.axis)) - 1])
            case TensorIndex():
                return _create_variable([_ZERO], [LinearExpression(node.size - 1)])
            case Unsigned():
                return self._get_exact(node.operand, 0)
            case Sum():
                terms = [self._get_congruent(operand, node.bits) * factor for operand, factor in node.terms]
                return sum(terms, LinearExpression(node.constant))
            case Product():
                left, right = self._get_congruent(node.left, node.bits), self._get_congruent(node.right, node.bits)
                return self._multiply(left, right)
            case Division():
                return self._linearize_division(node)
            case Extremum():
                sign = -1 if node.is_maximum else 1
                return self._get_minimum(self._get_exact(node.left) * sign, self._get_exact(node.right) * sign) * sign
            case Choice():
                lows, highs = zip(*map(self._bound_alternative, node.alternatives), strict=True)
                low = functools.reduce(self._pool.get_minimum, lows)
                return _create_variable([low], [functools.reduce(self._pool.get_maximum, highs)])
            case InductionVariable():
                return self._linearize_induction_variable(node)
            case Recurrence() if node.increment and node.increment.scope is Scope.LAUNCH:
                initial, iteration = self._get_congruent(node.initial, node.bits), self._get_iteration(node.loop)
                return initial + self._multiply(iteration, self.linearize(node.increment))
        raise _UnprovableError

    def _require_in_range(self, launch_input: LinearExpression) -> LinearExpression:
        """Add `launch_input` to the conditions, so that the guard tests it against the limits of its symbol."""
        self.conditions.add(launch_input)
        return launch_input

    def _multiply(self, left: LinearExpression, right: LinearExpression) -> LinearExpression:
        if not (left.terms and right.terms and _has_variable(left, right)):
            return self._pool.get_product(left, right)
        self.require_nonnegative(left)
        self.require_nonnegative(right)
        low = self._pool.get_product(self._compute_lower_bound(left), self._compute_lower_bound(right))
        high = self._pool.get_product(self._compute_upper_bound(left), self._compute_upper_bound(right))
        return _create_variable([low], [high])

    def _linearize_division(self, node: Division) -> LinearExpression:
        # Both rounding modes agree on a non-negative dividend and a positive divisor.
        dividend, divisor = self._get_exact(node.dividend, 0), self._get_exact(node.divisor, 1)
        if not _has_variable(dividend, divisor):
            quotient = self._pool.get_quotient(dividend, divisor)
            return quotient if isinstance(node, Quotient) else dividend - self._pool.get_product(quotient, divisor)
        max_dividend = self._compute_upper_bound(dividend)
        if isinstance(node, Quotient):
            return _create_variable(
                [_ZERO], [self._pool.get_quotient(max_dividend, self._compute_lower_bound(divisor))]
            )
        return _create_variable([_ZERO], [max_dividend, divisor - 1])

    def _get_minimum(self, left: LinearExpression, right: LinearExpression) -> LinearExpression:
        low = self._pool.get_minimum(self._compute_lower_bound(left), self._compute_lower_bound(right))
        return _create_variable([low], [left, right]) if _has_variable(left, right) else low

    def _bound_alternative(self, alternative: Alternative) -> tuple[LinearExpression, LinearExpression]:
        """Return variable-free bounds of `alternative.value` that hold where it is chosen."""
        value = self._get_exact(alternative.value)
        low, high = self._compute_lower_bound(value), self._compute_upper_bound(value)
        for lesser, greater, margin in alternative.constraints:
            with self.suppress_failure():
                if lesser is alternative.value:
                    high = self._pool.get_minimum(high, self._compute_upper_bound(self._get_exact(greater) - margin))
                elif greater is alternative.value:
                    low = self._pool.get_maximum(low, self._compute_lower_bound(self._get_exact(lesser) + margin))
        return low, high

    def _get_loop_bounds(self, loop: InductionVariable) -> tuple[LinearExpression, LinearExpression, LinearExpression]:
        """Return the start, stop and step of `loop`, and require that its index advances without wrapping."""
        start, stop, step = self._get_exact(loop.start), self._get_exact(loop.stop), self._get_exact(loop.step, 1)
        self.require_nonnegative(-stop - step + get_range_of_width(loop.bits)[1])
        return start, stop, step

    def _get_iteration(self, loop: InductionVariable) -> LinearExpression:
        """Return the variable that counts the iterations of `loop` before the current one."""
        if loop not in self._iterations:
            start, stop, step = self._get_loop_bounds(loop)
            if step.terms:
                max_distance = self._compute_upper_bound(stop - start - 1)
                # If the distance is negative, the loop is empty and the bound applies to no iteration.
                last_iteration = self._pool.get_quotient(max_distance, self._compute_lower_bound(step))
            else:
                last_iteration = self._bound_quotient(stop - start - 1, step.constant)
            self._iterations[loop] = _create_variable([_ZERO], [last_iteration])
        return self._iterations[loop]

    def _linearize_induction_variable(self, loop: InductionVariable) -> LinearExpression:
        start, stop, step = self._get_loop_bounds(loop)
        if step.terms:
            return _create_variable([start], [stop - 1])
        index = start + self._get_iteration(loop) * step.constant
        return _create_variable([start], [stop - 1, index]) if _has_variable(start) else index
