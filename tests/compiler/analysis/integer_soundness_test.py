"""Every integer query, checked against the values that random kernels compute on the CPU executor.

Each test also counts the nontrivial answers, because a query that never proves anything is trivially sound.
"""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pytest

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis, get_signed_range
from tritonkit.compiler.analysis.integer.strides import (
    Digit,
    ProgramAxis,
    is_tile_access_injective,
    prove_injection,
)
from tritonkit.compiler.analysis.integer.translation import get_expression_graph
from tritonkit.compiler.compat.lattices import get_lattice
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.optimizer.assumptions import (
    AssumptionKind,
    find_assumptions,
    fold_comparisons,
    insert_llvm_assumptions,
)
from tritonkit.compiler.optimizer.guard_codegen import compile_launch_guard
from tritonkit.tests.compiler.analysis.random_kernels import TILE_SHAPE, RandomKernel, Record, get_strides, run_kernel
from tritonkit.tests.compiler.optimizer.offline import convert_assumptions_to_asserts

SEEDS = range(100)
LAUNCHES_PER_KERNEL = 6


class Sample(NamedTuple):
    """One launch of a random kernel."""

    seed: int
    kernel: RandomKernel
    flow: Flow
    arguments: list
    grid: tuple[int, int, int]
    trace: list
    records: dict[object, list[Record]]  # By `test.record` op.

    def __repr__(self):
        return f"seed {self.seed}, arguments {self.arguments[:-1]}, grid {self.grid}"

    def create_analysis(self, program_id=None):
        """Return the analysis of this launch. For some seeds, it is not told the first argument."""
        arguments = [None, *self.arguments[1:]] if self.seed % 8 == 0 else self.arguments
        return IntervalAnalysis(self.flow, arguments, self.grid, program_id)


@pytest.fixture(scope="module")
def samples():
    samples = []
    for seed in SEEDS:
        kernel = RandomKernel(seed)
        flow = Flow(kernel.module)
        for _ in range(LAUNCHES_PER_KERNEL):
            arguments, grid = kernel.choose_launch()
            trace, records = run_kernel(kernel.module, arguments, grid), defaultdict(list)
            for op, record in trace:
                records[op].append(record)
            samples.append(Sample(seed, kernel, flow, arguments, grid, trace, records))
    return samples


def get_enclosing_loops(op):
    return [outer for outer in op.iter_ancestors() if outer.name == "scf.for"][::-1]


def test_generator_emits_every_interpreted_op(samples):
    kernels = dict.fromkeys(sample.kernel for sample in samples)
    op_counts = Counter(op.name for kernel in kernels for op in kernel.module.top.walk())
    names = "extsi extui trunci subi divsi divui remsi remui shli shrsi shrui andi minui maxui select".split()
    assert min(op_counts[f"arith.{name}"] for name in names) >= 50, op_counts


@pytest.mark.parametrize("is_one_program", [False, True])
def test_intervals_contain_every_value(samples, is_one_program):
    bounded_count = 0
    for sample in samples:
        program_id = tuple(size - 1 for size in sample.grid) if is_one_program else None
        analysis = sample.create_analysis(program_id)
        for op in sample.kernel.scalar_records:
            records = [record for record in sample.records[op] if program_id in (None, record.program_id)]
            for value, observed in zip(op.operands, np.array([record.values for record in records]).T, strict=False):
                low, high = analysis.get_interval(Element.from_value(value))
                assert low <= int(observed.min()) <= int(observed.max()) <= high, sample
                bounded_count += (low, high) != get_signed_range(value.type)
    assert bounded_count >= 5000


def test_trip_counts_and_execution_counts_are_upper_bounds(samples):
    outcomes = Counter()
    for sample in samples:
        analysis = sample.create_analysis()
        for op in sample.kernel.scalar_records:
            records = sample.records[op]
            execution_counts = Counter(record.program_id for record in records)
            assert max(execution_counts.values(), default=0) <= analysis.get_execution_count(op), sample
            for depth, loop in enumerate(get_enclosing_loops(op)):
                observed = max((record.iterations[depth] + 1 for record in records), default=0)
                trip_count = analysis.get_trip_count(loop)
                assert observed <= trip_count, sample
                outcomes["empty" if not trip_count else "exact" if observed == trip_count else "loose"] += 1
    assert min(outcomes["empty"], outcomes["exact"]) >= 100, outcomes


def test_offset_ranges_and_bounds_cover_every_active_element(samples):
    outcomes = Counter()
    lattices = [get_lattice((1 << 12, 4, columns), (64, stride, 1), 2) for stride in (4, 8) for columns in (2, 3, 4, 6)]
    for sample in samples:
        analysis = sample.create_analysis()
        for access, _ in sample.kernel.accesses:
            active = [record.values[1][record.values[0] == 1] for record in sample.records[access.op]]
            offsets, offset_range = np.concatenate([np.zeros(0, np.int64), *active]), analysis.get_offset_range(access)
            outcomes["inactive"] += offset_range is None
            if not offsets.size:
                continue
            low, high = int(offsets.min()), int(offsets.max())
            assert offset_range and offset_range[0] <= low <= high <= offset_range[1], sample
            assert not analysis.is_in_bounds(access, 1 << 62 if low < 0 else high + 1), sample
            outcomes["tight"] += analysis.is_in_bounds(access, high + 2)
            for lattice in lattices:
                if analysis.is_in_bounds(access, 1 << 19, lattice):
                    assert np.all(lattice.is_outside_gaps(offsets, 2)), (sample, lattice)
                    outcomes["outside gaps"] += 1
    assert len(outcomes) == 3 and min(outcomes.values()) >= 100, outcomes


def get_axis_index(axis, record, loops):
    """Return the index along `axis` of each element of `record`."""
    if isinstance(axis, int):
        return np.indices(TILE_SHAPE)[axis]
    if isinstance(axis, ProgramAxis):
        return record.program_id[axis.axis]
    return record.iterations[loops.index(axis)]


@pytest.mark.parametrize("is_whole_grid", [False, True])
def test_strides_predict_every_value(samples, is_whole_grid):
    varying_count = 0
    for sample in samples:
        analysis, graph = sample.create_analysis(), get_expression_graph(sample.flow)
        operands = [(access.op, 1) for access, _ in sample.kernel.accesses]
        operands += [
            (op, index) for op in sample.kernel.scalar_records for index in range(op.get_integer("value_count"))
        ]
        for op, index in operands:
            element = Element.from_value(op.operands[index])
            strides = get_strides(sample.flow, analysis, element, sample.grid if is_whole_grid else None)
            if strides is None or any(isinstance(axis, Digit) for axis in strides):
                continue
            loops, bases = list(map(graph.get_induction_variable, get_enclosing_loops(op))), defaultdict(set)
            for record in sample.records[op]:
                base = record.values[index] % 2**32
                for axis, stride in strides.items():
                    base = base - stride % 2**32 * get_axis_index(axis, record, loops)
                bases[None if is_whole_grid else record.program_id].update(np.ravel(base % 2**32).tolist())
            assert all(len(each) == 1 for each in bases.values()), (sample, strides)
            varying_count += bool(bases and strides)
    assert varying_count >= 1000


def has_one_accessor_per_address(touches, is_whole_grid):
    """`touches` has (program id, address, accessor within the program) triples."""
    accessors = {}
    for program_id, address, accessor in touches:
        key = address if is_whole_grid else (program_id, address)
        if accessors.setdefault(key, (program_id, accessor)) != (program_id, accessor):
            return False
    return True


@pytest.mark.parametrize("access_count", [1, 2])
@pytest.mark.parametrize("is_whole_grid", [False, True])
def test_injective_accesses_have_one_accessor_per_address(samples, is_whole_grid, access_count):
    outcomes = Counter()
    for sample in samples:
        analysis = sample.create_analysis()
        for accesses in sample.kernel.accesses:
            if not (records := sample.records[accesses[0].op]):
                continue
            touches = (
                (
                    record.program_id,
                    address,
                    (bool(index and (record.values[1] != record.values[2]).any()), element_index),
                )
                for record in records
                for index in range(access_count)
                for element_index, address in enumerate(record.values[1 + index].ravel().tolist())
                if record.values[0].flat[element_index]
            )
            is_proved = bool(
                prove_injection(sample.flow, analysis, accesses[:access_count], sample.grid if is_whole_grid else None)
            )
            is_true = has_one_accessor_per_address(touches, is_whole_grid)
            assert is_true or not is_proved, sample
            outcomes[is_proved, is_true] += 1
    assert min(outcomes[True, True], outcomes[False, False]) >= 40, outcomes


@pytest.mark.parametrize("row_stride", [3, 4, 64])
def test_injective_tile_accesses_have_one_accessor_per_address(samples, row_stride):
    outcomes = Counter()
    for sample in samples:
        analysis = sample.create_analysis()
        for access in sample.kernel.tile_accesses:
            if not (records := sample.records[access.op]):
                continue
            touches = (
                (
                    record.program_id,
                    (int(record.values[0]) + row) * row_stride + int(record.values[1]) + column,
                    (row, column),
                )
                for record in records
                for row, column in itertools.product(*map(range, TILE_SHAPE))
            )
            is_proved = is_tile_access_injective(sample.flow, analysis, access, [row_stride, 1], sample.grid)
            is_true = has_one_accessor_per_address(touches, is_whole_grid=True)
            assert is_true or not is_proved, sample
            outcomes[is_proved, is_true] += 1
    assert outcomes[False, False] >= 40 and (outcomes[True, True] >= 40) is (row_stride >= TILE_SHAPE[1]), outcomes


def get_recorded_bytes(trace):
    return [[value.tobytes() for value in record.values] for _, record in trace]


def test_assumptions_hold_whenever_their_guard_accepts(samples):
    accepted_kinds = Counter()
    for kernel, launches in itertools.groupby(samples, lambda sample: sample.kernel):
        assumptions = find_assumptions(kernel.module, allows_contraction=False)
        guard = compile_launch_guard([assumption.preconditions for assumption in assumptions])
        for sample in itertools.islice(launches, 3):
            accepted_bits = guard(sample.arguments, sample.grid)
            if accepted := [assumption for bit, assumption in enumerate(assumptions) if accepted_bits >> bit & 1]:
                module = clone_module(kernel.module)
                ops = list(module.top.walk())
                insert_llvm_assumptions(module, ops, accepted)
                fold_comparisons(module, ops, accepted)
                trace = run_kernel(convert_assumptions_to_asserts(module), sample.arguments, sample.grid)
                assert get_recorded_bytes(trace) == get_recorded_bytes(sample.trace), sample
                accepted_kinds.update(assumption.kind for assumption in accepted)
    expected_kinds = set(AssumptionKind) - {AssumptionKind.OFFSETS_IN_RANGE}  # Those need AMD's buffer ops.
    assert min(accepted_kinds[kind] for kind in expected_kinds) >= 60, accepted_kinds
