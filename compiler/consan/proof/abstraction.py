"""Generalizes the scalar state at the end of a path to a hashable value, so that later iterations repeat it.

Each loop counter is shifted so that the slowest partition has a small offset, and loses its exact value above a
threshold. Inequalities about past iterations and dead values are dropped, and symbols are renumbered. Each of these
steps either renames or forgets, so the result covers the path's state.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import find_reachable
from tritonkit.compiler.consan.proof.constraints import Constraints, CounterRange
from tritonkit.compiler.consan.proof.control_flow import Position
from tritonkit.compiler.consan.proof.paths import Path, SymbolicKernel, Thread
from tritonkit.compiler.consan.proof.precision import RestartProof
from tritonkit.compiler.consan.proof.terms import (
    COUNTER,
    IS_NONNEGATIVE,
    PROGRAM_COUNT,
    PROGRAM_ID,
    UNKNOWN,
    Polynomial,
    Symbol,
    Term,
    compute_stride,
    find_leaves,
    get_constant,
    iter_symbols,
    replace_symbols,
    substitute_leaves,
)
from tritonkit.compiler.ir.nodes import Block, Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import I1

_MAX_LEAD = 40
"""The most iterations by which a partition may lead another, or an inequality may anticipate the end of a loop."""


class ThreadState(NamedTuple):
    position: Position
    values: tuple[Any, ...]  # In the order of `ControlFlow.find_live_values`.
    iterations: tuple[tuple[Op, Any], ...]


class ScalarState(NamedTuple):
    threads: tuple[ThreadState, ...]
    inequalities: frozenset[tuple[Term, frozenset[Term]]]
    counters: frozenset[tuple[Symbol, CounterRange]]
    responses: tuple[tuple[int, Term], ...]

    def create_threads(self, kernel: SymbolicKernel) -> list[Thread]:
        return [
            Thread(
                position,
                dict(zip(kernel.control_flow.find_live_values(position), values, strict=True)),
                dict(iterations),
            )
            for position, values, iterations in self.threads
        ]

    def create_constraints(self) -> Constraints:
        return Constraints(dict(self.inequalities), dict(self.counters))


class _Abstraction:
    def __init__(self, path: Path) -> None:
        self._path, self._constraints = path, path.constraints
        self._loops: dict[Symbol, list[tuple[Thread, Op]]] = defaultdict(list)
        """The running loops that each counter counts."""
        for thread in path.threads:
            for loop, iteration in thread.iterations.items():
                self._loops[next(iter(find_leaves(iteration)))].append((thread, loop))
        self._slowest = {counter: self._find_slowest_iteration(loops) for counter, loops in self._loops.items()}
        self._replacements: dict[Symbol, Term] = {
            counter: counter_range.minimum
            for counter, counter_range in self._constraints.counters.items()
            if counter_range.is_exact and counter not in self._loops
        }
        self._ending_counters = set(filter(self._counts_peeled_iterations, self._loops))
        """The counters of loops whose last iteration is known. They stay exact if they are."""

    def _counts_peeled_iterations(self, counter: Symbol) -> bool:
        """Return whether some but not all loops of `counter` are short and have constant bounds.

        Such a loop may run the first iterations of the others. The loop that runs the rest must share their counter.
        """
        slacks = (
            self._constraints.replace_exact_counters(self._path.compute_loop_slack(thread, loop, _MAX_LEAD))
            for thread, loop in self._loops[counter]
            if loop.has_trait(Trait.FOR)
        )
        return (
            self._constraints.counters[counter].is_exact
            and len({isinstance(slack, int) and slack < 0 for slack in slacks}) > 1
        )

    def _find_slowest_iteration(self, loops: list[tuple[Thread, Op]]) -> Polynomial:
        thread, loop = min(loops, key=lambda item: item[0].iterations[item[1]].constant)
        slowest = thread.iterations[loop]
        if any(other.iterations[other_loop].constant > slowest.constant + _MAX_LEAD for other, other_loop in loops):
            self._path.kernel.precision.independent_loops.add(loop)
            raise RestartProof
        return slowest

    def _evaluate_boolean(self, term: Term) -> Term:
        def evaluate(symbol: Symbol) -> Term:
            if symbol.operator != IS_NONNEGATIVE:
                return symbol.term
            result = self._constraints.evaluate_inequality(self._constraints.normalize_query(symbol.operands[0]))
            return symbol.term if result is None else int(result)

        return replace_symbols(term, evaluate)

    def _list_live_values(self, thread: Thread) -> list[Any]:
        pairs = (
            (value, thread.values.get(value))
            for value in self._path.kernel.control_flow.find_live_values(thread.position)
        )
        return [self._evaluate_boolean(term) if term and value.type == I1 else term for value, term in pairs]

    def _bounds_trip_count(self, term: Term, counter: Symbol) -> bool:
        """Return whether `term >= 0` implies that a loop of `counter` runs its current iteration, or ends soon."""

        def implies(other: Term) -> bool:
            difference = self._constraints.normalize_query(other) - term
            return counter not in find_leaves(difference) and self._constraints.compute_minimum(difference) >= 0

        for thread, loop in self._loops[counter]:
            if loop.has_trait(Trait.FOR):
                if implies(self._path.compute_loop_slack(thread, loop)):
                    return True
                if implies(-1 - self._path.compute_loop_slack(thread, loop, _MAX_LEAD)):
                    self._ending_counters.add(counter)
                    return True
        return False

    def _is_between_tiles(self) -> bool:
        """Return whether all partitions are about to repeat the same iteration of an outer loop.

        What a persistent kernel knows about its first tile would otherwise multiply the states of all later ones.
        """
        positions, depths = (
            [thread.position for thread in self._path.threads],
            self._path.kernel.control_flow.loop_depths,
        )
        return (
            len(positions) > 1
            and len({tuple(thread.iterations.values()) for thread in self._path.threads}) == 1
            and all(isinstance(position, Block) and not depths[position.parent] for position in positions)
            and any(depths.values())
        )

    def _iter_relevant_inequalities(self, live_terms: list[Polynomial]) -> Iterator[tuple[Term, list[Term]]]:
        """Yield each inequality that may decide a later branch, with the latest iterations that established it."""

        def get_exposed_operands(symbol: Symbol) -> list[Symbol]:
            is_exposed = symbol.is_boolean or symbol.operator == "divsi"
            return [other for operand in symbol.operands for other in iter_symbols(operand)] if is_exposed else []

        starts = [*self._replacements, *(symbol for term in live_terms for symbol in iter_symbols(term))]
        live_symbols = set(find_reachable(starts, get_exposed_operands))

        is_between_tiles = self._is_between_tiles()

        def can_recur(symbol: Symbol) -> bool:
            if symbol in live_symbols or symbol.operator in (PROGRAM_ID, PROGRAM_COUNT):
                return True
            inputs = [other for operand in symbol.operands for other in iter_symbols(operand)]
            if is_between_tiles and any(leaf.operator == PROGRAM_ID for leaf in find_leaves(symbol.term)):
                return False
            return bool(inputs) and all(map(can_recur, inputs))

        for term, iterations in self._constraints.inequalities.items():
            if not all(map(can_recur, iter_symbols(term))):
                continue
            leaves = find_leaves(term)
            latest_iterations: list[Term] = []
            for counter in leaves & self._slowest.keys():
                if self._bounds_trip_count(term, counter):
                    continue
                slowest = self._slowest[counter]
                leads = [iteration - slowest for iteration in iterations if counter in find_leaves(iteration)]
                if (lead := max(map(get_constant, leads), default=-1)) < 0:
                    break
                latest_iterations.append(slowest + lead)
            else:
                yield term, latest_iterations

    def _rename_leaf(self, leaf: Symbol, serial: int, counters: dict[Symbol, CounterRange]) -> Term:
        """Return the replacement of an unknown or a counter, and add the new counter's range to `counters`."""
        renamed = Symbol(leaf.operator, (serial, *leaf.operands[1:]))
        if leaf not in self._slowest:
            if leaf.operator == COUNTER:
                counters[renamed] = self._constraints.counters[leaf]
            return renamed.term
        modulus, threshold = (
            compute_stride(self._slowest[leaf]),
            self._path.kernel.precision.counters.get_threshold(leaf.operands[1]),
        )
        shift, offset = divmod(self._slowest[leaf].constant, modulus)
        minimum, is_exact = self._constraints.counters[leaf]
        minimum += shift
        is_exact &= modulus * minimum + offset <= threshold or leaf in self._ending_counters
        first_above_threshold = max((threshold - offset) // modulus + 1, 0)
        counters[renamed] = CounterRange(minimum if is_exact else min(minimum, first_above_threshold), is_exact)
        return renamed.term - shift

    def compute_state(self) -> ScalarState:
        threads, replacements = self._path.threads, self._replacements
        value_lists = list(map(self._list_live_values, threads))
        terms = [
            *self._slowest.values(),
            *(term for values in value_lists for term in values if isinstance(term, Polynomial)),
        ]
        responses = sorted(self._path.responses.items())
        terms += [response for _, response in responses if isinstance(response, Polynomial)]
        leaves = dict.fromkeys(leaf for term in terms for leaf in sorted(find_leaves(term)))
        inequalities = list(self._iter_relevant_inequalities(terms))
        counters: dict[Symbol, CounterRange] = {}
        local_leaves = [leaf for leaf in leaves if leaf.operator in (UNKNOWN, COUNTER) and leaf not in replacements]
        replacements |= {leaf: self._rename_leaf(leaf, serial, counters) for serial, leaf in enumerate(local_leaves)}

        def rename(term: Any) -> Any:
            return substitute_leaves(term, replacements) if isinstance(term, Polynomial) else term

        # Among inequalities that differ only in their constant and never expire, the strongest implies the others.
        strongest: dict[object, tuple[Term, frozenset[Term]]] = {}
        for term, iterations in sorted(
            ((rename(term), frozenset(map(rename, iterations))) for term, iterations in inequalities),
            key=lambda item: get_constant(item[0]),
        ):
            if not isinstance(term, int):
                strongest.setdefault(term if iterations else term.products, (term, iterations))
        thread_states = (
            ThreadState(
                thread.position,
                tuple(map(rename, values)),
                tuple((loop, rename(iteration)) for loop, iteration in thread.iterations.items()),
            )
            for thread, values in zip(threads, value_lists, strict=True)
        )
        return ScalarState(
            tuple(thread_states),
            frozenset(strongest.values()),
            frozenset(counters.items()),
            tuple((address, rename(response)) for address, response in responses),
        )


def compute_scalar_state(path: Path) -> ScalarState:
    return _Abstraction(path).compute_state()
