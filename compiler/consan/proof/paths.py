"""Executes one path of a sliced kernel on terms, from one loop iteration to the next.

Events run on a real `ReplayState`, so the proof and the replay share their rules. A branch whose condition is not known
takes the next of the path's given choices.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import get_branch_senders
from tritonkit.compiler.consan.event_interpreter import HANDLER_FACTORIES, ReplayState, is_predicated
from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX, RESPONSE_BYTES
from tritonkit.compiler.consan.proof.arithmetic import POLYNOMIAL_OPS, Arithmetic
from tritonkit.compiler.consan.proof.constraints import Constraints, CounterRange
from tritonkit.compiler.consan.proof.control_flow import ControlFlow, Position, RingCounter, get_carried_values
from tritonkit.compiler.consan.proof.guards import is_launch_invariant
from tritonkit.compiler.consan.proof.precision import CARRIED_FAMILY, STATIC_LOOP_FAMILY, Precision, RestartProof
from tritonkit.compiler.consan.proof.terms import (
    ARGUMENT,
    COUNTER,
    IS_NONNEGATIVE,
    PROGRAM_COUNT,
    PROGRAM_ID,
    UNKNOWN,
    Polynomial,
    Symbol,
    Term,
    build_is_nonnegative,
    compute_stride,
    find_leaves,
    get_constant,
    get_equality_difference,
    iter_symbols,
    normalize_inequality,
    replace_symbols,
)
from tritonkit.compiler.consan.regions import SHARED_SPACE
from tritonkit.compiler.consan.slicing import Slice
from tritonkit.compiler.executor.registry import get_implementation
from tritonkit.compiler.happens_before.hazards import ANONYMOUS_EVENT
from tritonkit.compiler.happens_before.vector_clock import Engine
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ForOp, MemoryOp, Trait, WarpSpecializeOp
from tritonkit.compiler.ir.types import I1, I64, Kind, Type

_TERM_KINDS = (Kind.INT, Kind.POINTER)
_MAX_PATH_STEPS = 100_000
_MAX_PEELED_ITERATIONS = 16


class PathFailure(Exception):
    """The path has a hazard, or an event with an unknown operand. The path may be infeasible."""


class InfeasiblePath(Exception):
    """The path contradicts an assumption of the proof."""


@dataclass(eq=False)
class Thread:
    """The control state of one partition, which all blocks of a cluster share."""

    position: Position
    values: dict[Value, Any] = field(default_factory=dict)
    iterations: dict[Op, Polynomial] = field(default_factory=dict)
    """The completed iterations of each enclosing loop, outermost first, as `modulus * counter + offset`."""

    def get_offsets(self) -> list[int]:
        return [iteration.constant for iteration in self.iterations.values()]


class ShortLoop(NamedTuple):
    """A loop that ended early on a path. It would have continued if the launch-invariant `term` were nonnegative."""

    depth: int
    term: Term


def _get_assumption(term: Term) -> Polynomial | None:
    """Return `term` without its booleans if a guard can then compute it. Any assumption is sound, as it is tested."""
    term = replace_symbols(term, lambda symbol: 0 if symbol.is_boolean else symbol.term)
    return term if isinstance(term, Polynomial) and is_launch_invariant(term) else None


class SymbolicKernel:
    """A sliced kernel, with everything that its paths share."""

    def __init__(self, slice: Slice, constant_arguments: Mapping[int, int], assumes_ordered_bounds: bool) -> None:
        self.assumes_ordered_bounds = assumes_ordered_bounds
        self._constant_arguments = constant_arguments
        self.slice, self.control_flow, self.precision = slice, ControlFlow(slice), Precision()
        self.precision.widened_values |= self.control_flow.find_unbounded_values()
        self.precision.independent_loops.update(self.control_flow.list_interposed_loops())
        self.arithmetic = Arithmetic(self.precision)
        self.get_step = functools.cache(self._build_step)
        self.unwrapped_terms: set[tuple[Term, int]] = set()
        """The launch-invariant terms that are assumed to fit in their number of bits."""
        self.unwrapped_values: set[Value] = set()
        """The other results of `POLYNOMIAL_OPS` that were computed without wrapping."""
        self.relies_on_constant_memory = False
        self.ordered_loops: set[Op] = set()
        """The parts of split loops whose stop is, or would have to be, assumed to be at least their start."""

    def create_main_thread(self) -> Thread:
        body = self.slice.module.kernel.get_body()
        thread = Thread(body.ops[0])
        for index, parameter in enumerate(body.args):
            if parameter.type.kind in _TERM_KINDS:
                term = self._constant_arguments.get(index, Symbol(ARGUMENT, (index,)).term)
                thread.values[parameter] = build_is_nonnegative(term - 1) if parameter.type == I1 else term
        return thread

    def _build_step(self, op: Op) -> Callable[[Path, Thread, Op], Position | None]:
        """Return the function that runs `op`. It returns the next position, or None for the op that follows."""
        if op in self.control_flow.idempotent_loops:
            return Path.enter_idempotent_loop
        if op.has_trait(Trait.LOOP):
            return Path.enter_loop if op in self.control_flow.loop_depths else Path.assign_unknown_results
        if op.name in _STEPS:
            return _STEPS[op.name]
        if "%" in op.get_string("asm_string") or op.name == "ttg.warp_id":
            raise PathFailure("its control flow depends on a special register, which may differ between its threads")
        if op.successors:
            return Path.take_branch
        if op.name in HANDLER_FACTORIES:
            return self._build_event_step(op)
        if op.name.startswith(EVENT_PREFIX):
            return self._build_view_step(op)
        if op.results and op.result in self.control_flow.constants:
            return lambda *_: None
        is_scalar = all(value.type.kind is Kind.INT for value in (*op.operands, *op.results))
        if op.name.startswith("arith.") and is_scalar and len(op.results) == 1:
            return Path.evaluate_arithmetic
        return Path.load_constant_memory if self._is_constant_load(op) else Path.assign_unknown_results

    def _is_constant_load(self, op: Op) -> bool:
        """Return whether `op` is in a partition, and yields what another partition's load of its address does."""
        return (
            op.name == "tt.load"
            and op.result.type.kind in _TERM_KINDS
            and not op.get_flag("isVolatile")
            and any(outer.has_trait(Trait.WARP_SPECIALIZE) for outer in op.iter_ancestors())
            and not self.slice.find_aliasing_stores(MemoryOp(op).pointer)
        )

    @staticmethod
    def _build_event_step(op: Op) -> Callable[[Path, Thread, Op], None]:
        # The contents of buffers are unknown, so the handler neither stores nor loads values.
        handler = HANDLER_FACTORIES[op.name](Op(op.name, op.operands, properties=op.properties))
        regions = [value for value in op.operands if value.type.kind is Kind.MEMDESC]
        partition_id, predicate = op.get_integer("partition"), op.operands[-1] if is_predicated(op) else None
        engine, is_write = op.get_string("engine"), op.name.endswith((".write", ".atomic", ".transfer"))

        def run_event(path: Path, thread: Thread, _: Op) -> None:
            if predicate and not path.resolve_integer(thread, path.get_value(thread, predicate)):
                return
            operands = [path.get_value(thread, region) for region in regions]
            region = handler(path.replay, path.replay.get_partition(partition_id), *operands)
            if engine == Engine.LAUNCH_CONTROL:
                path.responses[operands[0].start] = path.create_unknown(I64)
            elif is_write and path.responses and operands[0].buffer.space == SHARED_SPACE:
                written = operands[0]
                path.responses = {
                    start: term
                    for start, term in path.responses.items()
                    if not written.start - RESPONSE_BYTES < start < written.end
                }
            if region:
                thread.values[op.result] = region
            elif op.results:
                path.assign_unknown_results(thread, op)

        return run_event

    @staticmethod
    def _build_view_step(op: Op) -> Callable[[Path, Thread, Op], None]:
        select_region = get_implementation(op).factory(op)

        def run_view(path: Path, thread: Thread, _: Op) -> None:
            region, *indices = path.get_values(thread, op.operands)
            thread.values[op.result] = select_region(
                region, *(path.resolve_integer(thread, index) for index in indices)
            )

        return run_view


class Path:
    def __init__(
        self,
        kernel: SymbolicKernel,
        threads: list[Thread],
        constraints: Constraints,
        replay: ReplayState,
        choices: Sequence[bool],
        short_loop: ShortLoop | None,
    ) -> None:
        self.kernel, self.threads, self.constraints, self.replay = kernel, threads, constraints, replay
        self.choices, self.short_loop = list(choices), short_loop
        self.responses: dict[int, Term] = {}
        """The launch control response at each shared memory address that holds one."""
        self._choice_count = 0
        self._entering_threads: set[Thread] = set()  # Those that are at a loop condition, but not through a back edge.
        self._control_flow, self._precision = kernel.control_flow, kernel.precision
        self._serials = itertools.count(-1, -1)  # Those of a stored state are nonnegative.

    def run_iteration(self) -> None:
        """Run until all threads have finished, or one has tested a loop condition and then taken a back edge.

        The thread that has made the least progress runs first, so that partitions stay in the same iteration. Hazards
        follow from the happens-before order, so one schedule stands for all.
        """
        advanced_threads: set[Thread] = set()
        while self.threads:
            for thread in sorted(self.threads, key=Thread.get_offsets):
                if isinstance(thread.position, Block):
                    if thread in advanced_threads and thread not in self._entering_threads:
                        return
                    self._entering_threads.discard(thread)
                    advanced_threads.add(thread)
                if self._run_thread(thread):
                    break
            else:
                raise PathFailure("every partition may be blocked")
            self._require_no_hazard()
        for block in self.replay.blocks.values():
            for barrier in block.barriers.values():
                barrier.check_byte_count()
        self._require_no_hazard()

    def _require_no_hazard(self) -> None:
        for hazard in self.replay.hazards.values():
            raise PathFailure(hazard.message)

    def _run_thread(self, thread: Thread) -> bool:
        """Run `thread` until it blocks, ends or reaches a loop condition. Return whether it made progress."""
        first_position, get_step, next_ops = thread.position, self.kernel.get_step, self._control_flow.next_ops
        position: Position = (
            self._test_loop(thread, first_position.parent) if isinstance(first_position, Block) else first_position
        )
        for _ in range(_MAX_PATH_STEPS):
            if isinstance(position, Block):
                thread.position = position
                return True
            following = get_step(position)(self, thread, position) or next_ops[position]
            if following is position:
                thread.position = position
                return position is not first_position or thread not in self.threads
            position = following
        raise PathFailure("its unstructured control flow has a cycle")

    def get_value(self, thread: Thread, value: Value) -> Any:
        result = self._control_flow.constants.get(value, thread.values.get(value))
        if result is None:
            raise PathFailure(f"a value of type {value.type} is unknown")
        return result

    def get_values(self, thread: Thread, values: Iterable[Value]) -> list[Any]:
        return [self.get_value(thread, value) for value in values]

    def _forward_values(
        self, source: Thread, values: Sequence[Value], target: Thread, targets: Sequence[Value]
    ) -> None:
        constants = self._control_flow.constants
        target.values |= zip(targets, [constants.get(value, source.values.get(value)) for value in values], strict=True)

    def create_unknown(self, type: Type) -> Term:
        term = Symbol(UNKNOWN, (next(self._serials),)).term
        return build_is_nonnegative(term) if type == I1 else term

    def _create_counter(self, family: int, counter_range: CounterRange) -> Term:
        """Return a new counter, multiplied by the modulus of `family`."""
        counter = Symbol(COUNTER, (next(self._serials), family))
        self.constraints.counters[counter] = counter_range
        return counter.term * self._precision.counters.get_modulus(family)

    def _record_inequality(self, thread: Thread, term: Term) -> None:
        if isinstance(term, int):
            return
        leaves = find_leaves(term)
        is_decreasing = any(
            coefficient < 0 and symbol.operator == COUNTER
            for monomial, coefficient in term.products
            for symbol in monomial
        )
        if is_decreasing or self.constraints.compute_minimum(term) < 0 or term in self.constraints.inequalities:
            iterations = [iteration for iteration in thread.iterations.values() if find_leaves(iteration) <= leaves]
            self.constraints.inequalities[term] = self.constraints.inequalities.get(term, frozenset()).union(iterations)

    def _take_choice(self) -> bool:
        if self._choice_count == len(self.choices):
            self.choices.append(False)
        self._choice_count += 1
        return self.choices[self._choice_count - 1]

    def _decide_conjunction(self, thread: Thread, symbol: Symbol) -> bool:
        """Decide `symbol`. An unknown equality forks two paths, since three would also tell greater from less."""
        difference = get_equality_difference(symbol)
        if difference and all(self.constraints.evaluate_inequality(side) is None for side in (difference, -difference)):
            self._precision.request_exact_sign(difference)
            is_equal = -symbol.term not in self.constraints.inequalities and self._take_choice()
            for term in (difference, -difference) if is_equal else (-symbol.term,):
                self._record_inequality(thread, term)
            return is_equal
        return all(self.resolve_integer(thread, operand) for operand in symbol.operands)

    def _decide_nonnegative(self, thread: Thread, term: Term) -> bool:
        term = self.constraints.normalize_query(term)
        result = self.constraints.evaluate_inequality(term)
        if result is None:
            self._precision.request_exact_sign(term)
            result = self._take_choice()
        self._record_inequality(thread, term if result else -1 - term)
        return result

    def _resolve_booleans(self, thread: Thread, term: Term) -> Term:
        def resolve(symbol: Symbol) -> Term:
            if symbol.operator == IS_NONNEGATIVE:
                return int(self._decide_nonnegative(thread, symbol.operands[0]))
            if symbol.is_boolean:
                return int(self._decide_conjunction(thread, symbol))
            return symbol.term

        return replace_symbols(term, resolve)

    def resolve_integer(self, thread: Thread, term: Term) -> int:
        """Return the value of `term` on this path, deciding the booleans in it."""
        if not isinstance(term, int):
            term = self.constraints.replace_exact_counters(self._resolve_booleans(thread, term))
        if not isinstance(term, int):
            raise PathFailure("a buffer index or a phase is unknown")
        return term

    def assign_unknown_results(self, thread: Thread, op: Op) -> None:
        for result in op.results:
            if result.type.kind in _TERM_KINDS and result in self.kernel.slice.live_values:
                thread.values[result] = self.create_unknown(result.type)

    def evaluate_arithmetic(self, thread: Thread, op: Op) -> None:
        operands = self.get_values(thread, op.operands)
        if op.operands[0].type != I1 and all(symbol.is_boolean for term in operands for symbol in iter_symbols(term)):
            operands = [self.resolve_integer(thread, term) for term in operands]
        term = self.kernel.arithmetic.evaluate_op(op, operands, self.constraints)
        if op.name in POLYNOMIAL_OPS and not isinstance(term, int) and op.result.type.bits >= 32:
            if is_launch_invariant(term):
                self.kernel.unwrapped_terms.add((term, op.result.type.bits))
            else:
                self.kernel.unwrapped_values.add(op.result)
        thread.values[op.result] = term

    def read_grid(self, thread: Thread, op: Op) -> None:
        operator = PROGRAM_ID if op.name == "tt.get_program_id" else PROGRAM_COUNT
        thread.values[op.result] = Symbol(operator, (op.get_integer("axis"),)).term

    def add_pointer(self, thread: Thread, op: Op) -> None:
        if op.result.type.kind is Kind.POINTER:
            pointer, offset = self.get_values(thread, op.operands)
            thread.values[op.result] = pointer + offset * op.result.type.pointee.itemsize

    def load_constant_memory(self, thread: Thread, op: Op) -> None:
        self.kernel.relies_on_constant_memory = True
        term = Symbol(f"load {op.result.type}", tuple(self.get_values(thread, op.operands))).term
        thread.values[op.result] = build_is_nonnegative(term) if op.result.type == I1 else term

    def load_response(self, thread: Thread, op: Op) -> None:
        """Load the last response. Any read that could see another one is a race, so every partition gets the same."""
        address = self.get_value(thread, op.operands[0]).start
        thread.values[op.result] = self.responses.get(address) or self.create_unknown(op.result.type)

    def decode_response(self, thread: Thread, op: Op) -> None:
        term = Symbol(f"{op.name} {op.properties}", tuple(self.get_values(thread, op.operands))).term
        thread.values[op.result] = build_is_nonnegative(term) if op.result.type == I1 else term

    def assume_index_is_present(self, thread: Thread, op: Op) -> None:
        """Let a gather or a scatter access every block, since more accesses only add hazards."""
        thread.values[op.result] = 1

    def _decide_condition(self, thread: Thread, op: Op) -> bool:
        return bool(self.resolve_integer(thread, self.get_value(thread, op.operands[0])))

    def select_value(self, thread: Thread, op: Op) -> None:
        if op.result.type.kind in (*_TERM_KINDS, Kind.MEMDESC):
            self._forward_values(thread, [op.operands[2 - self._decide_condition(thread, op)]], thread, op.results)

    def enter_if(self, thread: Thread, op: Op) -> Position | None:
        region = op.regions[not self._decide_condition(thread, op)]
        return region[0].ops[0] if region else None

    def enter_idempotent_loop(self, thread: Thread, op: Op) -> Position | None:
        start, stop = self.get_values(thread, op.operands[:2])
        return op.get_body().ops[0] if self.resolve_integer(thread, build_is_nonnegative(stop - start - 1)) else None

    def take_branch(self, thread: Thread, op: Op) -> Position:
        index = len(op.successors) > 1 and not self._decide_condition(thread, op)
        self._forward_values(thread, get_branch_senders(op)[index].values, thread, op.successors[index].args)
        return op.successors[index].ops[0]

    def wait_for_barrier(self, thread: Thread, op: Op) -> Position | None:
        region, phase, *predicate = self.get_values(thread, op.operands)
        if predicate and not self.resolve_integer(thread, predicate[0]):
            return None
        if compute_stride(phase := self._resolve_booleans(thread, phase)) % 2:
            self._precision.request_divisibility(phase, 2)
            phase = self.resolve_integer(thread, phase)
        barrier = self.replay.get_barrier(op.get_integer("block"), region)
        partition = self.replay.get_partition(op.get_integer("partition"))
        return None if barrier.try_wait(partition, ANONYMOUS_EVENT, get_constant(phase) % 2) else op

    def fork_partitions(self, thread: Thread, op: Op) -> Position:
        view = WarpSpecializeOp(op)
        for block in view.worker_blocks:
            self.threads.append(worker := Thread(block.ops[0]))
            self._forward_values(thread, view.capturing_op.operands, worker, block.args)
        return op.get_body().ops[0]

    def join_partitions(self, thread: Thread, op: Op) -> Position:
        return op if len(self.threads) > 1 else self._leave_op(thread, next(op.iter_ancestors()), op.operands)

    def end_thread(self, thread: Thread, op: Op) -> Position:
        self.threads.remove(thread)
        return op

    def _leave_op(self, thread: Thread, op: Op, results: Sequence[Value]) -> Op:
        self._forward_values(thread, results, thread, op.results)
        if op not in self._control_flow.previous_parts.values():  # Otherwise the next part continues the count.
            thread.iterations.pop(op, None)
        return self._control_flow.next_ops[op]

    def _start_iteration_count(self, thread: Thread, loop: Op) -> Term:
        """Return a term with the value 0. It shares its counter with another partition's loop, if that is exact."""
        depths, independent_loops = self._control_flow.loop_depths, self._precision.independent_loops
        for other_loop, iteration in (item for other in self.threads for item in other.iterations.items()):
            count = self.constraints.replace_exact_counters(iteration)
            is_peer = depths[other_loop] == depths[loop] and independent_loops.isdisjoint((loop, other_loop))
            if is_peer and isinstance(count, int):
                return iteration - count
        bounds = self.get_values(thread, loop.control_operands)
        is_static = bool(bounds) and all(isinstance(bound, int) for bound in bounds)
        family = STATIC_LOOP_FAMILY - depths[loop] if is_static else depths[loop]
        return self._create_counter(family, CounterRange(0, is_exact=True))

    def _require_exact_stop(self, thread: Thread, loop: Op) -> None:
        """Require that the index of `loop` ends at its stop, so that its next part can continue its iteration count."""
        start, stop, step = self.get_values(thread, loop.control_operands)
        assert isinstance(step, int)
        length = stop - start
        is_multiple = not (compute_stride(length) % step or get_constant(length) % step)
        if is_multiple and self.constraints.implies_nonnegative(self.constraints.normalize_query(length)):
            return
        self.kernel.ordered_loops.update([loop] * is_multiple)
        if is_multiple and self.kernel.assumes_ordered_bounds:
            if not self.resolve_integer(thread, build_is_nonnegative(length)):
                raise InfeasiblePath
            return
        self._control_flow.remove_split(loop)
        raise RestartProof

    def enter_loop(self, thread: Thread, op: Op) -> Position:
        previous_part = self._control_flow.previous_parts.get(op)
        if op in self._control_flow.previous_parts.values():
            self._require_exact_stop(thread, op)
        if op.has_trait(Trait.FOR):
            step = self.get_value(thread, ForOp(op).step)
            if op.get_flag("unsignedCmp") or op.operands[0].type.bits < 32:
                raise PathFailure("a loop has unsigned or narrow bounds")
            self._assume_positive(step)
            start, stop = self.get_values(thread, op.operands[:2])
            if len(self.threads) > 1 and thread.iterations.keys() - {previous_part} and isinstance(start, int):
                # A producer-consumer loop nest rarely allows an empty tile, or one with fewer steps than were peeled.
                # Finding that fault would take many states.
                self._assume_positive(stop - max(start - 1, 0))
        iteration = thread.iterations.pop(previous_part) if previous_part else self._start_iteration_count(thread, op)
        assert isinstance(iteration, Polynomial)
        thread.iterations[op] = iteration
        self._entering_threads.add(thread)
        self._forward_values(thread, op.operands[len(op.control_operands) :], thread, get_carried_values(op))
        for value, (sign, increment) in self._control_flow.find_increments(op).items():
            if thread.values[value] is not None and not (previous_part or self._get_ring_counter(thread, value)):
                thread.values[value] += sign * self.get_value(thread, increment) * iteration
        self._assign_wrapping_counters(thread, op)
        return op.get_body()

    def _assume_positive(self, term: Term) -> None:
        """Add `term >= 1` to the guard, if a guard can test it."""
        assumption = _get_assumption(term - 1)
        if assumption and assumption not in self._precision.assumptions and self.constraints.compute_minimum(term) < 1:
            self._precision.assumptions.append(assumption)
            raise RestartProof

    def compute_loop_slack(self, thread: Thread, loop: Op, lookahead: Term = 0) -> Term:
        """Return a term that is nonnegative if the `for` loop runs the iteration `lookahead` after its current one."""
        stop, step = self.get_values(thread, loop.operands[1:3])
        return stop - self._compute_index(thread, loop) - step * lookahead - 1

    def _compute_index(self, thread: Thread, loop: Op) -> Term:
        start, step = self.get_values(thread, [self._control_flow.get_first_part(loop).operands[0], ForOp(loop).step])
        return start + step * thread.iterations[loop]

    def _test_loop(self, thread: Thread, loop: Op) -> Op:
        body = loop.get_body()
        if loop.has_trait(Trait.WHILE):
            return body.ops[0]
        slack, iteration = self.compute_loop_slack(thread, loop), thread.iterations[loop]
        continues = self._decide_nonnegative(thread, slack)
        if isinstance(count := self.constraints.replace_exact_counters(iteration), int):
            # This form outlives the counter, so later loops with the same bounds get the same short trip count.
            slack = self.constraints.normalize_query(self.compute_loop_slack(thread, loop, count - iteration))
            self._record_inequality(thread, slack if continues else -1 - slack)
            if not continues:
                self._record_short_loop(thread, loop, count)
        if not continues:
            if loop in self._control_flow.previous_parts.values():  # Its index equals its stop.
                self._record_inequality(thread, normalize_inequality(self.compute_loop_slack(thread, loop) + 1))
            return self._leave_op(thread, loop, get_carried_values(loop))
        thread.values[body.args[0]] = self._compute_index(thread, loop)
        return body.ops[0]

    def _record_short_loop(self, thread: Thread, loop: Op, trip_count: int) -> None:
        """Record the assumption that `loop` is longer, and at least as long as the peers that have constant bounds."""
        iteration, depth = thread.iterations[loop], self._control_flow.loop_depths[loop]
        for peer in self.threads:
            for peer_loop, peer_iteration in peer.iterations.items():
                bounds = self.get_values(peer, peer_loop.control_operands)
                is_static = bool(bounds) and all(isinstance(bound, int) for bound in bounds)
                if is_static and peer_iteration.products == iteration.products:
                    # A peer that was unrolled by hand has a step above 1, so its length is that of its range.
                    trip_count = max(trip_count, min(bounds[1] - bounds[0], _MAX_PEELED_ITERATIONS) - 1)
        slack = self.constraints.normalize_query(self.compute_loop_slack(thread, loop, trip_count - iteration))
        term = _get_assumption(slack)
        if term and (not self.short_loop or depth >= self.short_loop.depth):
            self.short_loop = ShortLoop(depth, term)

    def test_while_condition(self, thread: Thread, op: Op) -> Position:
        loop = next(op.iter_ancestors())
        if not self._decide_condition(thread, op):
            return self._leave_op(thread, loop, op.operands[1:])
        self._forward_values(thread, op.operands[1:], thread, loop.get_body(1).args)
        return loop.get_body(1).ops[0]

    def yield_values(self, thread: Thread, op: Op) -> Position:
        parent = next(op.iter_ancestors())
        if parent not in self._control_flow.loop_depths:
            return self._leave_op(thread, parent, op.operands)
        self._forward_values(thread, op.operands, thread, carried_values := get_carried_values(parent))
        for value in carried_values:
            if counter := self._get_ring_counter(thread, value):
                thread.values[value] %= counter.period
                self.kernel.unwrapped_values.update(counter.sums)
            elif value in self._precision.widened_values:
                thread.values[value] = self._widen_term(value, thread.values[value])
        thread.iterations[parent] = dataclasses.replace(
            iteration := thread.iterations[parent], constant=iteration.constant + 1
        )
        self._assign_wrapping_counters(thread, parent)
        return parent.get_body()

    def _get_ring_counter(self, thread: Thread, value: Value) -> RingCounter | None:
        """Return the counter that the carried `value` is, if its present value can be reduced to its residue."""
        term = thread.values[value]
        return self._control_flow.ring_counters.get(value) if isinstance(term, int) and term >= 0 else None

    def _assign_wrapping_counters(self, thread: Thread, loop: Op) -> None:
        """Express the wrapping counters of a partition's `loop` by its iteration, so that partitions share them."""
        if loop.has_trait(Trait.FOR) and any(outer.has_trait(Trait.WARP_SPECIALIZE) for outer in loop.iter_ancestors()):
            for value, last in self._control_flow.find_wrapping_counters(loop).items():
                if value in self.kernel.slice.live_values and last.constant is None:
                    operands = self.get_value(thread, last), thread.iterations[loop]
                    thread.values[value] = Symbol("wrapping counter", operands).term

    def _widen_term(self, value: Value, term: Term) -> Term:
        """Return a new symbol for `term` that keeps its sign and residue, unless `term` is a small constant."""
        term, counters = self.constraints.replace_exact_counters(term), self._precision.counters
        threshold, modulus = counters.get_threshold(CARRIED_FAMILY), counters.get_modulus(CARRIED_FAMILY)
        if isinstance(term, int) and abs(term) <= threshold:
            return term
        minimum = self.constraints.compute_minimum(term)
        if value.type == I1 or minimum < 0:
            return self.create_unknown(value.type)
        if compute_stride(term) % modulus:
            self._precision.request_divisibility(term, modulus)
            return self.create_unknown(value.type)
        residue = get_constant(term) % modulus
        min_count = max(-((residue - int(min(minimum, threshold + 1))) // modulus), 0)
        return self._create_counter(CARRIED_FAMILY, CounterRange(min_count, is_exact=False)) + residue


_STEPS: dict[str, Callable[[Path, Thread, Op], Position | None]] = {
    "scf.if": Path.enter_if,
    "scf.yield": Path.yield_values,
    "scf.condition": Path.test_while_condition,
    "arith.select": Path.select_value,
    "tt.addptr": Path.add_pointer,
    "tt.get_program_id": Path.read_grid,
    "tt.get_num_programs": Path.read_grid,
    "tt.return": Path.end_thread,
    "ttg.warp_return": Path.end_thread,
    "ttg.warp_specialize": Path.fork_partitions,
    "ttg.warp_yield": Path.join_partitions,
    "ttng.clc_is_canceled": Path.decode_response,
    "ttng.clc_get_program_id": Path.decode_response,
    EVENT_PREFIX + "response": Path.load_response,
    EVENT_PREFIX + "has_index": Path.assume_index_is_present,
    EVENT_PREFIX + "wait": Path.wait_for_barrier,
}
