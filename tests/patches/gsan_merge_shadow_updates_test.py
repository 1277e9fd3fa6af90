"""Adjacent elements share one shadow update, and so does a row of a TMA tile."""

import re
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.executor.executor import create_memory, execute_launch
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir
from tritonkit.tests.support.backends import SHADOWED_OPTIONS, instrument_launch
from tritonkit.tests.support.tensors import create_aligned
from tritonkit.tools.bench.workloads import problems

MATRIX_SIZE = 256


@pytest.fixture(autouse=True)
def cuda_alignment(monkeypatch):
    def make_aligned_tensor(device, *shape, dtype=torch.float16):
        return create_aligned(device, *shape, dtype=dtype).normal_()

    monkeypatch.setattr(problems, "make_random_tensor", make_aligned_tensor)


def run_workload(cpu, name):
    with cpu.check_clean():
        problems.PROBLEMS[name]("cpu", MATRIX_SIZE).launch_and_verify()
    return cpu.launches[-1]


class ExecutionCounter(dict):
    def __bool__(self):
        return True  # The executor skips a false observer.

    def observe_access(self, op, *_):
        self[op] = self.get(op, 0) + 1


def count_idle_lane_bits(ptx):
    """Return how many times a probe with few vectors halves its active lanes."""
    match = re.search(r"(\d+); setp.ne.u32 p, u, 0; selp.b32 mask0, 0,", ptx)
    return int(match[1]).bit_count() if match else 0


def count_shadow_updates(launch, options):
    """Return the number of shadow atomics in `launch`: each probe's atomics times its executions by all threads."""
    execution_counts, arguments = ExecutionCounter(), launch.kernel.signature.flatten_arguments(launch.args)
    execute_launch(launch, arguments, create_memory(arguments, include_live_tensors=False), execution_counts)
    original_accesses = [op for op in launch.kernel.module.top.walk() if get_access(op)]
    ops = list(instrument_launch(launch, options)[0].top.walk())
    site_positions = [position for position, op in enumerate(ops) if get_access(op)]
    total = 0
    for position, op in enumerate(ops):
        text = op.get_string("asm_string")
        if atomic_count := len(re.findall(r"global\.max\.u64 programs_old\d+", text)):
            site = min(range(len(site_positions)), key=lambda n: abs(site_positions[n] - position))
            total += execution_counts.get(original_accesses[site], 0) * op.result.type.element_count // op.get_integer(
                "packed_element"
            ) * atomic_count >> count_idle_lane_bits(text)
    return total


@pytest.mark.parametrize("merge", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("name", ["matmul_ptr", "matmul_tma"])
def test_golden_ir(request, cpu, name, merge):
    launch = run_workload(cpu, name)
    module, _ = instrument_launch(launch, replace(SHADOWED_OPTIONS, merge_shadow_updates=merge))
    text = format_golden_ir(module, launch.kernel.compiled.metadata.target)
    assert_golden(request, f"gsan_{name}_merge_{'on' if merge else 'off'}", text)


@pytest.mark.parametrize("read_only", [False, True], ids=["default", "read-only operands too"])
@pytest.mark.parametrize(("name", "threshold"), [("matmul_ptr", 4), ("matmul_tma", 10)])
def test_threshold(cpu, name, threshold, read_only):
    launch = run_workload(cpu, name)
    merge_options = replace(SHADOWED_OPTIONS, shadow_read_only=read_only)
    merged, unmerged = (
        count_shadow_updates(launch, options)
        for options in (merge_options, replace(merge_options, merge_shadow_updates=False))
    )
    assert unmerged == MATRIX_SIZE**2 * (
        1 + read_only * 2 * MATRIX_SIZE // 128
    )  # One for each element stored or loaded.
    assert unmerged >= threshold * merged > 0


def test_a_row_of_a_tile_is_one_update(cpu):
    assert count_shadow_updates(run_workload(cpu, "matmul_tma"), SHADOWED_OPTIONS) == (MATRIX_SIZE // 128) ** 2 * 128


@triton.jit
def fill_strided(out, n, offset, STRIDE: tl.constexpr):
    i = tl.arange(0, 1024)
    tl.store(out + offset + i * STRIDE, 1, i < n)


@pytest.mark.parametrize(
    ("n", "offset", "stride", "granule_bytes"),
    [(1024, 0, 1, 512), (1023, 0, 1, 512), (1024, 3, 1, 64), (1024, 0, 2, 64)],
    ids=["aligned", "mask not aligned", "address not aligned", "not contiguous"],
)
def test_unaligned_or_strided_stores_are_merged_by_row_segment(cpu, n, offset, stride, granule_bytes):
    with cpu.check_clean():
        fill_strided[(1,)](create_aligned("cpu", 2048, dtype=torch.half), n, offset, stride)
    assert [shadow.granule_bytes for shadow in instrument_launch(cpu.launches[0])[1].shadows] == [granule_bytes]
