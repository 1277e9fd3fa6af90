"""Parsing of AMDGCN and SASS into static costs."""

import json
import re

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.isa.costs import Unit
from tritonkit.compiler.isa.machine_code import compute_costs
from tritonkit.compiler.isa.report import IsaReport, VariantEntry
from tritonkit.kernels import amd_gemm
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tests.faults.harness import find_marked_lines
from tritonkit.tools.bench.workloads import problems


def compile_and_compute_costs(target, launch_kernel):
    with optimize_offline(target) as optimizer:
        kernel = optimizer.capture_launch(launch_kernel).kernel
        return compute_costs(kernel, kernel.compiled), kernel.compiled


@triton.jit(noinline=True)
def count_halvings(n):
    count = 0
    while n > 1:  # called
        n, count = n // 2 + (n & 1) * (n & 2), count + 1  # called
    return count


@triton.jit
def nested_loops(x, rows, n):
    i = tl.arange(0, 256)
    for row in range(rows):  # outer
        while tl.load(x + row, volatile=True) < n:  # inner
            tl.store(x + 256 + i, tl.load(x + 512 + i) + row, i != row)  # inner
    tl.store(x, count_halvings(n))


@pytest.mark.parametrize("target", ["gfx942", "gfx1250", "sm_90"])
def test_loops_are_found_with_their_depth(target):
    costs, _ = compile_and_compute_costs(target, lambda: nested_loops[(1,)](torch.zeros(1024, dtype=torch.int32), 3, 5))
    loop_locations = {(loop.depth, loop.line.line) for loop in costs.loops}
    expected_locations = {
        name: {(depth, line) for line in find_marked_lines(nested_loops, count_halvings, fault=name)}
        for name, depth in [("outer", 1), ("inner", 2), ("called", 1)]
    }
    assert loop_locations & expected_locations["inner"] and loop_locations & expected_locations["called"]
    assert {loop.depth for loop in costs.loops} == {1, 2}
    assert len(costs.loop_instructions) < len(costs.instructions)


def test_costs_of_a_tdm_gemm():
    square = torch.empty(128, 128, dtype=torch.half)
    costs, compiled = compile_and_compute_costs("gfx1250", lambda: amd_gemm.gemm(square, square, (64, 64, 64)))
    (loop,) = costs.loops  # The masked stores branch backwards too.
    assert (loop.instruction_mix[Unit.MATRIX], loop.instruction_mix[Unit.GLOBAL]) == (64**3 // (16 * 16 * 32) // 4, 2)
    assert 4 * len(costs.instructions) <= costs.code_bytes < len(compiled.asm["hsaco"])
    assert costs.occupancy == TARGETS["gfx1250"].shared_bytes // compiled.metadata.shared
    readfirstlanes = [instruction for instruction in costs.instructions if instruction.is_readfirstlane]
    assert len(readfirstlanes) == compiled.asm["amdgcn"].count("v_readfirstlane")
    assert all(instruction.line.file == amd_gemm.__file__ for instruction in readfirstlanes)


@triton.jit
def high_register_pressure(x, n):
    i = tl.arange(0, 4096)
    accumulator = tl.load(x + i)  # spills
    for step in range(n):  # spills
        accumulator = accumulator * tl.load(x + i + step) + tl.sum(accumulator)  # spills
    tl.store(x + i, accumulator)  # spills


@pytest.mark.parametrize(("target", "limit"), [("gfx942", {"waves_per_eu": 8}), ("sm_90", {"maxnreg": 64})])
def test_spills_are_traced_to_lines(target, limit):
    costs, compiled = compile_and_compute_costs(
        target, lambda: high_register_pressure[(1,)](torch.zeros(8192), 7, num_warps=1, **limit)
    )
    report = IsaReport(TARGETS[target])
    report.entries.append(VariantEntry("high_register_pressure", "", "", costs, None, [], 0, [], (0, 0), {}, []))
    spills = [
        entry for entry in json.loads(report.to_json())["kernels"][0]["plain"]["traced"] if entry["kind"] == "spill"
    ]
    spill_instructions = re.findall(r"scratch_|\b(?:LDL|STL)", compiled.asm["amdgcn" if target == "gfx942" else "sass"])
    assert costs.spilled_registers and sum(entry["count"] for entry in spills) >= len(spill_instructions) > 0
    assert {entry["file"] for entry in spills} == {__file__}
    assert {entry["line"] for entry in spills if entry["in_loop"]} & find_marked_lines(
        high_register_pressure, fault="spills"
    )
    assert re.search(r"spill in a loop at \S*costs_test.py:\d+", report.to_text())


@triton.jit
def use_stack_array(x, FUNCTION: tl.constexpr):
    values = tl.load(x + tl.arange(0, 32))
    if FUNCTION == "print":
        tl.device_print("values", values)
    tl.store(x + tl.arange(0, 32), tl.sin(values) if FUNCTION == "sin" else values)


@pytest.mark.parametrize(("function", "dtype"), [("sin", torch.float32), ("sin", torch.float64), ("print", torch.int8)])
def test_stack_array_is_not_a_spill(function, dtype):
    x = torch.zeros(32, dtype=dtype)
    costs, compiled = compile_and_compute_costs("sm_90", lambda: use_stack_array[(1,)](x, function))
    assert "__local_depot" in compiled.asm["ptx"]
    assert (costs.spilled_registers, [entry for entry in costs.instructions if entry.is_spill]) == (0, [])


def test_a_far_branch_in_sass_is_followed():
    costs, compiled = compile_and_compute_costs("sm_80", problems.build_matmul_tma_problem("cpu", 512).launch)
    assert sorted(loop.depth for loop in costs.loops) == [1, 2]
    inner_loop_mma_count = sum(loop.instruction_mix[Unit.MATRIX] for loop in costs.loops if loop.depth == 2)
    assert inner_loop_mma_count == compiled.asm["sass"].count("HMMA")
