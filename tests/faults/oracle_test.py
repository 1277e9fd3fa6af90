"""Compares GSan on random access patterns with an oracle that examines every pair of accesses.

An *access table* has one row per program. Each row is a list of (operation, row of `memory`) pairs.
"""

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan import plan
from tritonkit.compiler.gsan.gpu import launch_parameters
from tritonkit.compiler.runtime.hooks.launch import get_kernel

LOAD, ATOMIC, STORE_ONE, STORE_TWO, NO_ACCESS = range(5)
OPERATIONS_BY_NAME = {"load": LOAD, "atomic": ATOMIC, "store": STORE_ONE}
STEP_COUNT, ROW_COUNT, WIDTH = 3, 3, 512


@triton.jit
def run_accesses(memory, access_table, sink, STEP_COUNT: tl.constexpr, WIDTH: tl.constexpr):
    total = tl.zeros((WIDTH,), tl.int32)
    for step in tl.static_range(STEP_COUNT):
        entry = access_table + (tl.program_id(0) * STEP_COUNT + step) * 2
        operation, pointers = tl.load(entry), memory + tl.load(entry + 1) * WIDTH + tl.arange(0, WIDTH)
        if operation == 0:
            total += tl.load(pointers)
        elif operation == 1:
            tl.atomic_add(pointers, 1, sem="relaxed")
        elif operation < 4:
            tl.store(pointers, operation)
        tl.debug_barrier()
    tl.store(sink + tl.program_id(0), tl.sum(total))


def generate_access_table(generator):
    program_count = generator.randint(2, 5)
    operations = generator.choices(range(NO_ACCESS), k=2) + [NO_ACCESS] * generator.randint(0, 4)
    return [
        [(generator.choice(operations), generator.randrange(ROW_COUNT)) for _ in range(STEP_COUNT)]
        for _ in range(program_count)
    ]


def find_conflicts(access_table):
    """Return (row, set of (program, operation), severity) for each conflict between two programs."""
    accesses = [
        (program, *step) for program, steps in enumerate(access_table) for step in steps if step[0] != NO_ACCESS
    ]
    return {
        (row, frozenset([(p, min(a, STORE_ONE)), (q, min(b, STORE_ONE))]), "error" if a != b else "warning")
        for (p, a, row), (q, b, other_row) in itertools.combinations(accesses, 2)
        if p != q and row == other_row and (a != b or a >= STORE_ONE)
    }


def assert_findings_match_oracle(backend, memory, launch_count):
    """Check `launch_count` random access tables on `memory`, and compare each report with `find_conflicts`."""
    generator, outcomes = random.Random(7), set()
    for _ in range(launch_count):
        access_table = generate_access_table(generator)
        program_count = len(access_table)
        with backend.check() as report:
            run_accesses[(program_count,)](
                memory, backend.tensor(access_table, torch.int32), backend.zeros(program_count), STEP_COUNT, WIDTH
            )
        expected = find_conflicts(access_table)
        expected_severity = min((severity for *_, severity in expected), default=None)  # "error" sorts first.
        assert min((finding.severity for finding in report.findings), default=None) == expected_severity, access_table
        assert report.unchecked == []
        for finding in report.findings:
            accessors = frozenset((access.program[0], OPERATIONS_BY_NAME[access.op]) for access in finding.accesses)
            assert (finding.accesses[0].index[0], accessors) in {conflict[:2] for conflict in expected}, access_table
        outcomes.add(expected_severity)
    assert outcomes == {None, "warning", "error"}


def test_cpu_checker_matches_the_oracle(cpu):
    assert_findings_match_oracle(cpu, cpu.zeros(ROW_COUNT, WIDTH, dtype=torch.int32), 300)


@pytest.mark.parametrize("is_hashed", [False, True], ids=["direct", "hashed"])
@pytest.mark.parametrize(
    ("backend_name", "launch_count"),
    [pytest.param("emulator", 80, id="emulator"), pytest.param("gpu", 300, id="gpu", marks=pytest.mark.gpu)],
)
def test_gpu_shadow_matches_the_oracle(request, monkeypatch, backend_name, launch_count, is_hashed):
    """Only the GPU checker has direct and hashed shadows."""
    backend, memory_shadows = request.getfixturevalue(backend_name), []

    def record_plan(*arguments):
        instrumentation_plan, layouts = plan.plan_instrumentation(*arguments)
        memory_shadows.extend(shadow for shadow in instrumentation_plan.shadows if 0 in shadow.alias_group.members)
        return instrumentation_plan, layouts

    monkeypatch.setattr(launch_parameters, "plan_instrumentation", record_plan)
    # The planner then picks the smaller shadow, which is the hashed one if most rows of `memory` are never accessed.
    monkeypatch.setattr(plan, "_SMALL_SHADOW_BYTES", 0)
    get_kernel.cache_clear()  # With the plans of earlier tests.
    memory = backend.zeros(4096 if is_hashed else ROW_COUNT, WIDTH, dtype=torch.int32)
    assert_findings_match_oracle(backend, memory, launch_count)
    assert {shadow.is_hashed for shadow in memory_shadows} == {is_hashed}
