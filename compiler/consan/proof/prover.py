"""Proves that no launch of a kernel has a shared memory hazard, by exploring its abstract states to a fixed point."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.consan.proof.abstraction import ScalarState, compute_scalar_state
from tritonkit.compiler.consan.proof.constraints import Constraints
from tritonkit.compiler.consan.proof.control_flow import get_carried_values
from tritonkit.compiler.consan.proof.guards import format_guard
from tritonkit.compiler.consan.proof.overflow import compute_overflow_conditions
from tritonkit.compiler.consan.proof.paths import InfeasiblePath, Path, PathFailure, ShortLoop, SymbolicKernel
from tritonkit.compiler.consan.proof.precision import RestartProof
from tritonkit.compiler.consan.proof.snapshots import Snapshot, SnapshotCodec
from tritonkit.compiler.consan.proof.terms import Term, normalize_inequality
from tritonkit.compiler.consan.regions import Buffer
from tritonkit.compiler.consan.slicing import Slice
from tritonkit.compiler.errors import UnsupportedKernel, describe_error
from tritonkit.compiler.happens_before.hazards import FatalHazardError
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.types import Kind

MAX_PATHS = 5_000  # The limit for one kernel, over all refinements.
_MAX_ASSUMPTIONS = 24


class ProofResult(NamedTuple):
    failure: str
    """Why the proof is inconclusive, or "" if it succeeded."""
    path_count: int
    guard: str = ""
    """The condition under which the proof holds, for `compile_guard`, or "" if there is none."""
    disjoint_pairs: tuple[tuple[int, int], ...] = ()
    """The pairs of tensor arguments that must not overlap, because partitions must load equal values from one."""
    assumed_ops: tuple[Op, ...] = ()
    """The arithmetic on data that must not overflow. No guard can test it, so the kernel itself must."""
    ordered_loops: tuple[Op, ...] = ()
    """The loops whose stop must never be below their start. `guard` does not test that."""


class _State(NamedTuple):
    scalars: ScalarState
    snapshot: Snapshot
    short_loop: ShortLoop | None  # Of the first path that reached the state.


class _Prover:
    def __init__(
        self,
        slice: Slice,
        buffers: list[Buffer],
        is_strict: bool,
        constant_arguments: Mapping[int, int],
        assumes_ordered_bounds: bool,
    ) -> None:
        self._kernel, self._codec = (
            SymbolicKernel(slice, constant_arguments, assumes_ordered_bounds),
            SnapshotCodec(slice, buffers, is_strict),
        )
        self._precision, self._path_count = self._kernel.precision, 0
        self._short_loop: ShortLoop | None = None
        index_ops = (op for op in slice.module.top.walk() if op.name == EVENT_PREFIX + "index")
        # A stage index and its phase together take twice as many values as the buffer has stages.
        self._max_distinct_terms = 2 * max((op.operands[0].type.shape[0] for op in index_ops), default=0) + 6

    def _create_path(self, state: _State | None, choices: Sequence[bool]) -> Path:
        """Return a path that starts at `state`, or at the start of the kernel if that is None."""
        if state:
            threads, constraints = state.scalars.create_threads(self._kernel), state.scalars.create_constraints()
            replay = self._codec.restore_snapshot(state.snapshot)
            path = Path(self._kernel, threads, constraints, replay, choices, state.short_loop)
            path.responses = dict(state.scalars.responses)
            return path
        constraints = Constraints(dict.fromkeys(map(normalize_inequality, self._precision.assumptions), frozenset()))
        threads, replay = [self._kernel.create_main_thread()], self._codec.create_replay()
        return Path(self._kernel, threads, constraints, replay, choices, None)

    def _iter_successors(self, state: _State | None) -> Iterator[_State]:
        """Run every path from `state`, and yield the end states of those that do not finish the kernel."""
        pending_choices = [list[bool]()]
        while pending_choices:
            self._path_count += 1
            if self._path_count > MAX_PATHS:
                raise UnsupportedKernel(f"no fixed point within {MAX_PATHS:,} paths")
            path = self._create_path(state, choices := pending_choices.pop())
            try:
                path.run_iteration()
            except InfeasiblePath:
                path.threads.clear()
            finally:
                self._short_loop = path.short_loop
            pending_choices += [[*path.choices[:index], True] for index in range(len(choices), len(path.choices))]
            if path.threads:
                yield _State(compute_scalar_state(path), self._codec.take_snapshot(path.replay), path.short_loop)

    def _widen_growing_values(self, scalars: ScalarState, terms_by_value: dict[Value, set[Term]]) -> None:
        for thread in scalars.create_threads(self._kernel):
            for value in get_carried_values(thread.position.parent) if isinstance(thread.position, Block) else ():
                is_ring_counter = (
                    value in self._kernel.control_flow.ring_counters
                    and isinstance(thread.values.get(value), int)
                    and thread.values[value] >= 0
                )
                if (
                    value.type.kind is not Kind.MEMDESC
                    and not is_ring_counter
                    and value not in self._precision.widened_values
                ):
                    terms_by_value[value].add(thread.values.get(value, 0))
                    is_induction = value in self._kernel.control_flow.find_increments(thread.position.parent)
                    if len(terms_by_value[value]) > self._max_distinct_terms * (8 if is_induction else 1):
                        self._precision.widened_values.add(value)
                        raise RestartProof

    def _explore_states(self) -> None:
        """Visit states breadth first, so that a failure is found on a short path, until none is new or has less order.

        States that differ only in their order matrices, pending reads and written regions are merged.
        """
        states: dict[Hashable, _State] = {}
        pending_states = OrderedDict[Hashable, _State | None]({None: None})
        terms_by_value: dict[Value, set[Term]] = defaultdict(set)
        while pending_states:
            for state in self._iter_successors(pending_states.popitem(last=False)[1]):
                key = state.scalars, state.snapshot.structure
                if not (previous := states.get(key)):
                    self._widen_growing_values(state.scalars, terms_by_value)
                    states[key] = pending_states[key] = state
                elif (merged := previous.snapshot.merge(state.snapshot)) != previous.snapshot:
                    states[key] = pending_states[key] = previous._replace(snapshot=merged)

    def _refine_precision(self) -> bool:
        """Make the next attempt avoid the failed path, and return whether there is a way to."""
        precision, assumptions = self._precision, self._precision.assumptions
        if precision.adopt_moduli():
            return True
        if self._short_loop and self._short_loop.term not in assumptions and len(assumptions) < _MAX_ASSUMPTIONS:
            assumptions.append(self._short_loop.term)
            return True
        assumptions.clear()
        return precision.adopt_thresholds()

    @np.errstate(all="ignore")
    def prove_kernel(self) -> ProofResult:
        while True:
            try:
                self._explore_states()
                overflow = compute_overflow_conditions(self._kernel.slice, self._kernel.unwrapped_values)
            except RestartProof:
                continue
            except (PathFailure, FatalHazardError) as failure:
                if not self._refine_precision():
                    reason = failure.hazard.message if isinstance(failure, FatalHazardError) else str(failure)
                    return ProofResult(reason, self._path_count)
            except Exception as error:  # The replay checks the kernel instead.
                return ProofResult(describe_error(error), self._path_count)
            else:
                kernel = self._kernel
                if overflow is None:
                    return ProofResult("a loop bound, a predicate or a stage index may overflow", self._path_count)
                guard = format_guard([*self._precision.assumptions, *overflow.margins], kernel.unwrapped_terms)
                pairs = tuple(kernel.slice.required_disjoint_pairs) if kernel.relies_on_constant_memory else ()
                loops = tuple(kernel.ordered_loops) if kernel.assumes_ordered_bounds else ()
                return ProofResult("", self._path_count, guard, pairs, tuple(overflow.assumed_ops), loops)

    @property
    def has_unordered_loops(self) -> bool:
        return bool(self._kernel.ordered_loops)


def prove_kernel(
    slice: Slice, buffers: list[Buffer], is_strict: bool, constant_arguments: Mapping[int, int] | None = None
) -> ProofResult:
    """Try to prove that no program of `slice` has a hazard, whatever its id, its memory and its other arguments.

    `constant_arguments` has the values of some parameters, by index. The guard does not test them.
    """
    create_prover = functools.partial(_Prover, slice, buffers, is_strict, constant_arguments or {})
    result = (prover := create_prover(False)).prove_kernel()
    return create_prover(True).prove_kernel() if result.failure and prover.has_unordered_loops else result
