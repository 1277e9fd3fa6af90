"""Groups the programs of a launch into classes with identical events, so that one program per class is replayed.

A program's events depend only on the scalars that flow into the slice's loops, branches and events. A scalar is
evaluable if it is a pure function of the arguments, the program id and read-only memory. NumPy computes each evaluable
scalar for the whole grid at once, as a column, and a program's signature is its row of those columns.

In a persistent kernel each program starts its loop at a different tile, so the resulting classes are then compared
iteration by iteration and merged.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.consan.event_interpreter import is_unconditional_access
from tritonkit.compiler.consan.slicing import Slice, get_control_operands
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.registry import get_implementation
from tritonkit.compiler.executor.values import Array, to_dtype
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, ForOp, MemoryOp, Trait
from tritonkit.compiler.ir.types import Kind

_PURE_OPS = ("arith.", "tt.addptr", "tt.bitcast", "tt.get_program_id", "tt.get_num_programs", "tt.load")
_SCALAR_KINDS = (Kind.INT, Kind.FLOAT, Kind.POINTER)
_MAX_UNROLLED_ITERATIONS = 1 << 21  # The total over all programs. Longer loops are not unrolled.

_Evaluator = Callable[[Value], Any]


class _UnrollLimitExceeded(Exception):
    pass


class ProgramClass(NamedTuple):
    signature: bytes
    representative: tuple[int, int, int]  # The id of the first program with this signature.
    program_count: int


class _SignatureColumns:
    """The scalars that distinguish programs.

    A scalar that depends on the induction variable of one of `unrolled_loops` is evaluated for each iteration.
    """

    def __init__(self, slice: Slice, unrolled_loops: Sequence[Op] = ()) -> None:
        self._slice, self._unrolled_loops = slice, {loop.get_body().args[0]: loop for loop in unrolled_loops}
        self._parameters = slice.module.kernel.get_body().args
        self.is_evaluable = functools.cache(self._is_evaluable)
        forwarded_values = [
            source
            for value in slice.live_values
            if not self.is_evaluable(value)
            for source in slice.flow.get_sources(value)
        ]
        inputs = list(filter(self.is_evaluable, forwarded_values))
        # (loop, bound) pairs for which only the number of iterations below `bound` affects the events.
        self._counted_loops: list[tuple[Op, Value]] = []
        self.unroll_candidates: list[Op] = []
        covered_ops: set[Op] = set()
        for op in slice.module.top.walk():
            if (
                op not in slice.live_ops
                or op in covered_ops
                or (op.name.startswith(_PURE_OPS) and self.is_evaluable(op.results[0]))
            ):
                continue
            if op in unrolled_loops:
                self._counted_loops.append((op, ForOp(op).stop))
            elif (
                self._has_evaluable_trip_count(op)
                and (comparisons := self._find_induction_comparisons(op, forwarded_values)) is not None
            ):
                bounds = [ForOp(op).stop, *(comparison.operands[1] for comparison in comparisons)]
                self._counted_loops += [(op, bound) for bound in bounds]
                covered_ops.update(comparisons)
            else:
                inputs += filter(self.is_evaluable, get_control_operands(op))
                if self._has_program_dependent_start(op) and not any(
                    outer in self.unroll_candidates for outer in op.iter_ancestors()
                ):
                    self.unroll_candidates.append(op)
        self._inputs = list(dict.fromkeys(inputs))

    def _has_evaluable_trip_count(self, op: Op) -> bool:
        return (
            op.has_trait(Trait.FOR)
            and not op.get_flag("unsignedCmp")
            and all(map(self.is_evaluable, get_control_operands(op)))
        )

    def _has_program_dependent_start(self, op: Op) -> bool:
        sources = (
            self._slice.flow.find_data_dependencies([ForOp(op).start]) if self._has_evaluable_trip_count(op) else ()
        )
        return any(value.producer and value.producer.name == "tt.get_program_id" for value in sources)

    def _find_induction_comparisons(self, loop: Op, forwarded_values: list[Value]) -> list[Op] | None:
        """Return the live comparisons of the induction variable of `loop` with an evaluable bound.

        A pipelined loop uses these to detect its last iterations. Return None if the variable has any other live use.
        """
        induction_variable, live_ops = loop.get_body().args[0], self._slice.live_ops
        comparisons = [
            op
            for op in self._slice.flow.users[induction_variable]
            if op in live_ops and induction_variable in get_control_operands(op)
        ]
        predicates = {op.name == "arith.cmpi" and COMPARISONS[op.get_integer("predicate")] for op in comparisons}
        is_only_compared = predicates <= {"slt", "sge"} and all(self.is_evaluable(op.operands[1]) for op in comparisons)
        return comparisons if is_only_compared and induction_variable not in forwarded_values else None

    def _resolve_capture(self, value: Value) -> Value:
        owner = value.owner
        is_capture = not isinstance(owner, Op) and owner.parent.has_trait(Trait.WORKER_PARTITIONS)
        return self._slice.flow.get_sources(value)[0] if is_capture else value

    def _is_evaluable(self, value: Value) -> bool:
        value = self._resolve_capture(value)
        op = value.producer
        if value.type.kind not in _SCALAR_KINDS or not op:
            return value.type.kind in _SCALAR_KINDS and (value in self._parameters or value in self._unrolled_loops)
        if op.has_trait(Trait.LOAD) and self._slice.find_aliasing_stores(MemoryOp(op).pointer):
            return False
        if op.has_trait(Trait.IF):
            return all(map(self.is_evaluable, _get_select_operands(op, value)))
        return op.name.startswith(_PURE_OPS) and all(map(self.is_evaluable, op.operands))

    def _build_evaluator(
        self, arguments: Sequence[Any], grid: Grid, memory: Memory, program_ids: Sequence[Array]
    ) -> _Evaluator:
        """Return a memoized function that evaluates a scalar for all programs.

        `program_ids` holds the x, y and z arrays. If a loop is unrolled they are 1-D, and each iteration becomes a row.
        """

        @functools.cache
        def evaluate(value: Value) -> Any:
            value = self._resolve_capture(value)
            op = value.producer
            if value in self._unrolled_loops:
                return compute_induction_values(self._unrolled_loops[value]).astype(to_dtype(value.type))
            if not op:
                return arguments[self._parameters.index(value)]
            if op.name == "tt.get_program_id":
                return program_ids[op.get_integer("axis")]
            if op.name == "tt.get_num_programs":
                return np.int32(grid[op.get_integer("axis")])
            if op.has_trait(Trait.IF):
                return np.where(*map(evaluate, _get_select_operands(op, value)))
            operands = list(map(evaluate, op.operands))
            return (
                _gather_scalars(memory, to_dtype(value.type), *operands)
                if op.has_trait(Trait.LOAD)
                else get_implementation(op).factory(op)(*operands)
            )

        def compute_induction_values(loop: Op) -> Any:
            """Return the induction values by iteration and program. A finished program repeats its last value."""
            start, stop, step = get_control_operands(loop)
            trip_counts = _compute_trip_counts(evaluate, loop, stop)
            if int(trip_counts.max()) * len(program_ids[0]) > _MAX_UNROLLED_ITERATIONS:
                raise _UnrollLimitExceeded
            return evaluate(start) + evaluate(step) * np.minimum(np.arange(trip_counts.max())[:, None], trip_counts - 1)

        return evaluate

    @np.errstate(all="ignore")
    def evaluate_columns(
        self, arguments: Sequence[Any], grid: Grid, memory: Memory, program_ids: Sequence[Array]
    ) -> list[Array]:
        evaluate = self._build_evaluator(arguments, grid, memory, program_ids)
        columns = [
            *map(evaluate, self._inputs),
            *(_compute_trip_counts(evaluate, *loop_and_bound) for loop_and_bound in self._counted_loops),
        ]
        return [column.astype(np.float64).view(np.int64) if column.dtype.kind in "fV" else column for column in columns]

    @np.errstate(all="ignore")
    def compute_min_access_count(
        self, arguments: Sequence[Any], grid: Grid, memory: Memory, program_ids: Sequence[Array]
    ) -> float:
        evaluate = self._build_evaluator(arguments, grid, memory, program_ids)

        def count_accesses(op: Op) -> Any:
            region_counts = [sum(map(count_accesses, region[0].ops)) for region in op.regions if region]
            if self._has_evaluable_trip_count(op):
                return region_counts[0] * _compute_trip_counts(evaluate, op, ForOp(op).stop).astype(float)
            if op.has_trait(Trait.IF) and self.is_evaluable(ConditionalOp(op).condition):
                return np.where(evaluate(ConditionalOp(op).condition), *[*region_counts, 0][:2])
            return (
                sum(region_counts)
                if op.has_trait(Trait.FUNCTION, Trait.WARP_SPECIALIZE, Trait.WORKER_PARTITIONS)
                else is_unconditional_access(op)
            )

        return float(np.broadcast_to(count_accesses(self._slice.module.kernel), program_ids[0].shape).sum())


class ProgramClassifier:
    def __init__(self, slice: Slice) -> None:
        self._columns = columns = _SignatureColumns(slice)
        self._unrolled_columns = (
            _SignatureColumns(slice, columns.unroll_candidates) if columns.unroll_candidates else None
        )
        memory_reads = [op for op in slice.live_ops if op.has_trait(Trait.LOAD, Trait.ATOMIC)]
        self.reads_memory = bool(memory_reads)
        self.can_classify = all(columns.is_evaluable(op.result) for op in memory_reads if op.results)
        """False if events depend on a load or atomic that is not evaluable, so that every program must be replayed."""

    def classify_programs(
        self, arguments: Sequence[Any], grid: Grid, memory: Memory, *extra_columns: Array
    ) -> list[ProgramClass]:
        """Return the program classes of `grid`, ordered by their first program.

        `arguments` are executor values. The programs of a class also agree in each of `extra_columns`, which are
        indexed by z, y and x.
        """
        program_ids = [np.arange(length, dtype=np.int32).reshape(-1, *[1] * axis) for axis, length in enumerate(grid)]
        columns = [
            np.zeros((1, 1, 1)),
            *self._columns.evaluate_columns(arguments, grid, memory, program_ids),
            *extra_columns,
        ]
        # A grid axis that no column depends on keeps length 1.
        table = np.stack(np.broadcast_arrays(*columns), -1, dtype=np.int64, casting="unsafe")
        rows = np.ascontiguousarray(table.reshape(-1, len(columns))).view(f"V{8 * len(columns)}").ravel()
        signatures, first_indices, row_counts = np.unique(rows, return_index=True, return_counts=True)
        order, programs_per_row = np.argsort(first_indices), grid[0] * grid[1] * grid[2] // len(rows)
        grid_indices = np.unravel_index(first_indices[order], table.shape[:3])
        z, y, x = (axis.tolist() for axis in grid_indices)
        programs = zip(x, y, z, strict=True)
        classes = list(
            map(ProgramClass, map(bytes, signatures[order]), programs, (row_counts[order] * programs_per_row).tolist())
        )
        if self._unrolled_columns:
            with contextlib.suppress(_UnrollLimitExceeded):
                columns = self._unrolled_columns.evaluate_columns(
                    arguments, grid, memory, [*np.array([x, y, z], np.int32)]
                )
                return _merge_classes(classes, [*columns, *(column[grid_indices] for column in extra_columns)])
        return classes

    def compute_min_access_count(
        self, arguments: Sequence[Any], grid: Grid, memory: Memory, programs: Sequence[Grid]
    ) -> float:
        """Return a lower bound on the number of accesses that `programs` make if they terminate.

        Predicated accesses, and those in loops with an unknown trip count, are not counted.
        """
        return self._columns.compute_min_access_count(
            arguments, grid, memory, [*np.array(programs, np.int32).reshape(-1, 3).T]
        )


def _compute_trip_counts(evaluate: _Evaluator, loop: Op, bound: Value) -> Any:
    """Return, for each program, the number of iterations of `loop` whose induction value is below `bound`."""
    start, stop, step, limit = (evaluate(operand).astype(np.int64) for operand in (*get_control_operands(loop), bound))
    return np.maximum(-((start - np.minimum(stop, limit)) // step), 0)


def _merge_classes(classes: list[ProgramClass], columns: list[Array]) -> list[ProgramClass]:
    """Merge the `classes` that agree in all `columns`. Each column is indexed by class, or by iteration and class."""
    blocks = [np.broadcast_arrays(np.atleast_2d(column), np.arange(len(classes)))[0] for column in columns]
    table, row_counts = np.concatenate(blocks, dtype=np.int64, casting="unsafe"), str(list(map(len, blocks))).encode()
    merged: dict[bytes, ProgramClass] = {}
    for program_class, entries in zip(classes, table.T, strict=True):
        signature = hashlib.sha256(row_counts + entries.tobytes()).digest()
        merged_class = merged.get(signature) or ProgramClass(signature, program_class.representative, 0)
        merged[signature] = merged_class._replace(
            program_count=merged_class.program_count + program_class.program_count
        )
    return list(merged.values())


def _get_select_operands(branch: Op, result: Value) -> list[Value]:
    """Return the condition of the `scf.if` op `branch`, and its then and else values for `result`."""
    return [
        ConditionalOp(branch).condition,
        *(branch.get_body(region_index).ops[-1].operands[branch.results.index(result)] for region_index in (0, 1)),
    ]


def _gather_scalars(memory: Memory, dtype: np.dtype[Any], pointer: Any, mask: Any = np.True_, other: Any = 0) -> Array:
    """Load one scalar for each program. An out-of-bounds address reads zero, as under GSan.

    Such an address can occur in a program that would not execute the load.
    """
    addresses, mask = np.broadcast_arrays(np.atleast_1d(pointer), mask)
    values, region_indices = np.zeros(addresses.shape, dtype), memory.find_region_indices(addresses, dtype.itemsize)
    for region_index in np.unique(region_indices[region_indices >= 0]):
        region, is_in_region = memory.regions[region_index], region_indices == region_index
        values[is_in_region] = region.get_elements(dtype)[region.to_indices(addresses[is_in_region], dtype.itemsize)]
    return np.where(mask, values, other).astype(dtype)
