"""Runs the slices of a kernel on the executor, to count the executions of its blocks and to measure its accesses.

The control-flow slice runs for every program, up to a limit, so that one slow program is found. The address slice runs
for a few. Neither writes memory: an atomic returns 0, and a compare-and-swap succeeds. A long loop is truncated, and
its iterations are weighted to make up for the rest.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import AccessKind, get_access
from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.executor.executor import convert_arguments, create_memory, run_programs
from tritonkit.compiler.executor.machine import Machine, Program
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.registry import CallKind, Function, implements, no_op, register_functions
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import ForOp, Trait
from tritonkit.compiler.performance import slicing
from tritonkit.compiler.performance.accesses import AccessSite
from tritonkit.compiler.performance.counts import Counts, sum_counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES

MAX_COUNTED_PROGRAMS = 32_768
MAX_SAMPLED_PROGRAMS = 32
MAX_WHILE_ITERATIONS = 16_384  # Per program.
MAX_COPIED_BYTES = 1 << 30  # A larger storage on a GPU is not copied to the host, and reads as zeros.
_ALWAYS_MEASURED_COUNT, _MEASUREMENT_PERIOD = 8, 17  # The period is prime, so that it samples every alignment.


class _IterationLimits(NamedTuple):
    per_loop: int
    per_launch: int  # After this many iterations no further program starts, and each loop runs one iteration.


_CONTROL_LIMITS, _ADDRESS_LIMITS = _IterationLimits(1024, 50_000), _IterationLimits(128, 512)


@dataclass
class _AccessClass:
    """The executions of one access that have the same number of active elements. Only some are measured."""

    execution_count: int = 0
    weight: float = 0
    measurements: list[Counts] = field(default_factory=list)


class _Recorder:
    """The `tool_state` of the programs of one slice."""

    def __init__(
        self, limits: _IterationLimits, block_count: int, sites: dict[int, AccessSite], misalignments: Sequence[int]
    ) -> None:
        self._limits, self._block_count, self._sites, self._misalignments = limits, block_count, sites, misalignments
        self._iteration_count, self.is_truncated = 0, False
        self.loop_weights: dict[Op | None, float] = {None: 1}
        self.access_classes = defaultdict[int, defaultdict[int, _AccessClass]](lambda: defaultdict(_AccessClass))
        self.contiguous_bytes: dict[int, int] = {}

    @property
    def is_exhausted(self) -> bool:
        return self._iteration_count >= self._limits.per_launch

    def start_program(self) -> None:
        self.block_counts, self._while_counts = [0.0] * self._block_count, Counter[Op]()

    def limit_for(self, op: Op, outer: Op | None, trip_count: int, is_invariant: bool) -> int:
        """Return how many of `trip_count` iterations to run, and set their weight."""
        executed_count = min(trip_count, 1 if is_invariant or self.is_exhausted else self._limits.per_loop)
        self._iteration_count += executed_count * (not is_invariant)
        self.loop_weights[op] = self.loop_weights[outer] * trip_count / max(executed_count, 1)
        return executed_count

    def limit_while(self, op: Op, is_polling: bool) -> bool:
        """Return whether a `while` loop whose condition is true may run another iteration."""
        self._iteration_count += not is_polling
        self._while_counts[op] += 1
        if is_polling:
            return self._while_counts[op] % 2 == 1
        self.is_truncated |= self._while_counts[op] > MAX_WHILE_ITERATIONS
        return self._while_counts[op] <= MAX_WHILE_ITERATIONS

    def record_access(self, op_index: int, weight: float, pointer: Any, mask: Any) -> None:
        site = self._sites[op_index]
        active_count = -1 if mask is None else int(np.count_nonzero(mask))
        access_class = self.access_classes[op_index][active_count]
        access_class.weight += weight
        if (
            access_class.execution_count < _ALWAYS_MEASURED_COUNT
            or not access_class.execution_count % _MEASUREMENT_PERIOD
        ):
            if pointer is not None and (origin := max(site.origins, default=-1)) >= 0:
                pointer = pointer - self._misalignments[origin]
            access_class.measurements.append(site.measure_access(pointer, mask))
            if active_count and not access_class.execution_count:
                contiguous_bytes = site.measure_contiguity(pointer)
                self.contiguous_bytes[op_index] = max(self.contiguous_bytes.get(op_index, 0), contiguous_bytes)
        access_class.execution_count += 1


def _find_weighted_loop(op: Op) -> Op | None:
    """Return the op that limits the innermost `for` loop around `op`, or None."""
    return next((ForOp(outer).stop.producer for outer in op.iter_ancestors() if outer.has_trait(Trait.FOR)), None)


register_functions({slicing.REMOVED_OP: no_op})


@implements(slicing.COUNT_BLOCK_OP, call_kind=CallKind.PROGRAM)
def _build_block_counter(op: Op) -> Function:
    index, loop = op.get_integer("block"), _find_weighted_loop(op)

    def count_block(program: Program) -> None:
        program.tool_state.block_counts[index] += program.tool_state.loop_weights[loop]

    return count_block


@implements(slicing.RECORD_ACCESS_OP, call_kind=CallKind.PROGRAM)
def _build_access_recorder(op: Op) -> Function:
    index, loop, has_pointer = op.get_integer("op"), _find_weighted_loop(op), op.get_flag("has_pointer")

    def record_access(program: Program, *operands: Any) -> None:
        pointer, mask = operands[0] if has_pointer else None, next(iter(operands[has_pointer:]), None)
        program.tool_state.record_access(index, program.tool_state.loop_weights[loop], pointer, mask)

    return record_access


@implements(slicing.LIMIT_FOR_OP, call_kind=CallKind.PROGRAM)
def _build_for_limiter(op: Op) -> Function:
    outer, is_invariant = _find_weighted_loop(op), op.get_flag("is_invariant")

    def limit_stop(program: Program, start: Any, stop: Any, step: Any) -> Any:
        trip_count = len(range(start, stop, step))
        executed_count = program.tool_state.limit_for(op, outer, trip_count, is_invariant)
        return stop if executed_count == trip_count else type(stop)(int(start) + executed_count * int(step))

    return limit_stop


@implements(slicing.LIMIT_WHILE_OP, call_kind=CallKind.PROGRAM)
def _build_while_limiter(op: Op) -> Function:
    is_polling = op.get_flag("is_polling")

    def limit_condition(program: Program, condition: Any) -> Any:
        program.machine.change_count += 1  # The loop will end, so the executor must not take it for a deadlock.
        return np.bool_(condition and program.tool_state.limit_while(op, is_polling))

    return limit_condition


@dataclass
class _ReadOnlyObserver:
    """Suppresses every write, and every read of memory that is not mapped."""

    memory: Memory

    def observe_access(
        self, op: Op, program_index: int, addresses: Array, low: int, high: int, stored: Array | None
    ) -> Array | None:
        access = get_access(op)
        if not access or access.kind is not AccessKind.LOAD:
            return np.zeros(len(addresses), bool)
        itemsize = access.element_type.itemsize
        if self.memory.find_region(low, high + itemsize):
            return None
        return self.memory.find_region_indices(addresses, itemsize) >= 0


@cache_per_kernel
def get_slice(kernel: Kernel, *, records_accesses: bool) -> slicing.Slice:
    return slicing.build_slice(kernel.module, records_accesses=records_accesses)


@cache_per_kernel
def _translate_slice(kernel_slice: slicing.Slice) -> Callable[..., Any]:
    return translate_module(kernel_slice.module)


def _iter_spread_indices(count: int) -> Iterator[int]:
    """Yield a permutation of `range(count)` of which every prefix is spread evenly, by the golden ratio."""
    stride = next(stride for stride in itertools.count(int(count * 0.618) or 1) if math.gcd(stride, count) == 1)
    return (index * stride % count for index in range(count))


def _is_mappable(argument: Any) -> bool:
    if (tensor := get_base_tensor(argument)) is None:
        return False
    storage = tensor.untyped_storage()
    return storage.device.type == "cpu" or storage.nbytes() <= MAX_COPIED_BYTES


def _get_misalignment(argument: Any) -> int:
    """Return the offset of a CPU storage in its cache line. On a GPU, the storage would start at a multiple of 512."""
    tensor = get_base_tensor(argument)
    if tensor is None or (storage := tensor.untyped_storage()).device.type != "cpu":
        return 0
    return storage.data_ptr() % CACHE_LINE_BYTES


@dataclass(frozen=True)
class Sample:
    block_counts: Array  # A row for each counted program, in launch order, and a column for each block.
    accesses: dict[int, Counts]  # By op index: the mean of one execution.
    contiguous_bytes: dict[int, int]  # By op index: the widest vector that the addresses would permit.
    is_truncated: bool  # Whether a `while` loop exceeded `MAX_WHILE_ITERATIONS`.


class LaunchSampler:
    def __init__(self, kernel: Kernel, sites: dict[int, AccessSite], grid: Grid, arguments: Sequence[Any]) -> None:
        self._kernel, self._sites, self._grid = kernel, sites, grid
        self._block_count = len(slicing.list_blocks(kernel.module))
        self._misalignments = list(map(_get_misalignment, arguments))
        memory = create_memory(list(filter(_is_mappable, arguments)), include_live_tensors=False)
        self._machine = Machine(grid, memory, _ReadOnlyObserver(memory), convert_arguments(kernel.module, arguments))

    def _run_program(self, kernel_slice: slicing.Slice, recorder: _Recorder, index: int) -> list[float]:
        (z, remainder), machine = divmod(index, self._grid[0] * self._grid[1]), self._machine
        program = Program(machine, index, (remainder % self._grid[0], remainder // self._grid[0], z))
        program.tool_state = recorder
        recorder.start_program()
        run_programs(self._kernel.name, machine, [_translate_slice(kernel_slice)(program, *machine.parameters)])
        return recorder.block_counts

    def _run_programs(self, kernel_slice: slicing.Slice, recorder: _Recorder, indices: Iterable[int]) -> dict[int, Any]:
        """Run programs until the iteration limit is reached. Return the block counts of each, by its index."""
        available = itertools.takewhile(lambda _: not recorder.is_exhausted, indices)
        return {index: self._run_program(kernel_slice, recorder, index) for index in available}

    def sample_launch(self) -> Sample:
        control_slice, address_slice = (get_slice(self._kernel, records_accesses=flag) for flag in (False, True))
        program_count = math.prod(self._grid)
        counter = _Recorder(_CONTROL_LIMITS, self._block_count, {}, ())
        counted_count = MAX_COUNTED_PROGRAMS if control_slice.depends_on_program else 1
        rows = self._run_programs(
            control_slice, counter, itertools.islice(_iter_spread_indices(program_count), counted_count)
        )
        indices = sorted(rows)
        block_counts = np.array([rows[index] for index in indices])

        recorder = _Recorder(_ADDRESS_LIMITS, self._block_count, self._sites, self._misalignments)
        sampled_indices = itertools.islice(_iter_spread_indices(program_count), MAX_SAMPLED_PROGRAMS)
        covered = np.sum(list(self._run_programs(address_slice, recorder, sampled_indices).values()), 0)
        for block in np.flatnonzero(block_counts.any(0)):
            if not covered[block]:
                covered += self._run_program(address_slice, recorder, indices[block_counts[:, block].argmax()])
        accesses = {index: _average_classes(classes.values()) for index, classes in recorder.access_classes.items()}
        return Sample(block_counts, accesses, recorder.contiguous_bytes, counter.is_truncated)


def _average_classes(classes: Iterable[_AccessClass]) -> Counts:
    classes = list(classes)
    total_weight = sum(access_class.weight for access_class in classes)
    return sum_counts(
        sum_counts(entry.measurements).scale(entry.weight / total_weight / len(entry.measurements)) for entry in classes
    )
