"""Tests that bounds probes are omitted exactly where a launch's accesses are proved in bounds."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.partitions import may_repeat
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.support.backends import instrument_launch
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tools.bench.workloads.problems import PROBLEMS


def count_probes_in_loops(launch):
    ops = instrument_launch(launch)[0].top.walk()
    return sum("// bounds" in op.get_string("asm_string") and may_repeat(op) for op in ops)


@pytest.mark.parametrize("name", ["matmul_ptr", "attention"])
def test_pipelined_loops_have_no_bounds_probes(cpu, name):
    with cpu.check_clean():
        PROBLEMS[name]("cpu", 384).launch_and_verify()
    assert count_probes_in_loops(cpu.launches[0]) == 0


@triton.jit
def sum_tiles(x, out, steps, stride, rows, MODE: tl.constexpr):
    r = tl.arange(0, 16)
    tile = x + r[:, None] * 16 + r[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for step in range(steps):
        if MODE == "moving pointer":
            total += tl.load(tile)
            tile += stride
        elif MODE == "masked rows":
            total += tl.load(tile + step * stride, r[:, None] < rows, 0)
        elif MODE == "masked columns":
            total += tl.load(tile + step * stride, r[None, :] < rows, 0)
        else:
            total += tl.load(tile + step * stride * stride)
    tl.store(out, tl.sum(total))


@pytest.mark.parametrize(
    ("mode", "size", "stride", "is_in_bounds"),
    [
        ("moving pointer", 1024, 256, True),
        ("moving pointer", 1023, 256, False),
        ("moving pointer", 1024, -16, False),
        ("masked rows", 896, 256, True),
        ("masked rows", 895, 256, False),
        ("masked columns", 896, 256, False),
        ("wrapping", 1024, 16, True),
        ("wrapping", 1024, 46352, False),
    ],
)
def test_proofs_are_tight_and_sound(backend, mode, size, stride, is_in_bounds):
    with backend.check() as report:
        sum_tiles[(1,)](torch.ones(size, device=backend.device), backend.zeros(1), 4, stride, 8, mode)
    assert bool(report.errors) is not is_in_bounds
    assert [count_probes_in_loops(launch) == 0 for launch in backend.launches] in ([], [is_in_bounds])


@triton.jit(do_not_specialize=["n"])
def double_elements(x, out, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)


def count_probes(run):
    """Return the number of probes, apart from those that test values."""
    texts = (op.get_string("asm_string") for op in instrument_launch(capture_launch(run), Options())[0].top.walk())
    return sum(bool(re.match(r"\{ // (?!snapshot|branch)", text)) for text in texts)


@pytest.mark.parametrize("name", list(PROBLEMS))
def test_most_workloads_need_no_address_probes(name):
    assert bool(count_probes(PROBLEMS[name]("cpu", 256).launch)) is (name == "locked_sum")


@pytest.mark.parametrize(("input_size", "output_size"), [(100, 100), (99, 100), (100, 99), (0, 100)])
def test_probes_are_omitted_only_for_in_bounds_launches(backend, input_size, output_size):
    with backend.check(options=Options()) as report:
        double_elements[(2,)](backend.zeros(100), backend.zeros(100), 100)
        double_elements[(2,)](backend.zeros(input_size), backend.zeros(output_size), 100)
    assert len(report.errors) == (input_size + output_size < 200)
    assert count_probes(
        lambda: double_elements[(2,)](torch.zeros(input_size), torch.zeros(output_size), 100)
    ) == 2 * len(report.errors)


def test_huge_tensor_keeps_its_overflow_probe():
    huge = torch.empty(1 << 32, dtype=torch.int8)
    assert count_probes(lambda: double_elements[(2,)](huge, torch.zeros(100), 100)) == 1
