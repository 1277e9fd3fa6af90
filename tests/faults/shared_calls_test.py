"""Shared memory in functions that are not inlined. See harness.py for the fault markers."""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritonkit.compiler.compat.gluon import copy_async
from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.tests.faults.harness import find_marked_lines
from tritonkit.tests.support.backends import instrument_launch
from tritonkit.tests.support.capturing import capture_launch

LAYOUT = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
SHARED_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(noinline=True)
def copy_row(source, out, FAULT: gl.constexpr):
    i, buffer = gl.arange(0, 512, LAYOUT), gl.allocate_shared_memory(gl.float32, [512], SHARED_LAYOUT)
    copy_async(buffer, source + i)  # no wait
    async_copy.commit_group()
    if FAULT != "no wait":
        async_copy.wait_group(0)
    gl.store(out + i, buffer.load(LAYOUT))  # no wait
    async_copy.wait_group(0)


@gluon.jit
def copy_rows(source, out, FAULT: gl.constexpr):
    """Copy three rows. The first is pending during the calls, in a buffer that their frames must not overlap."""
    i, first_row = gl.arange(0, 512, LAYOUT), gl.allocate_shared_memory(gl.float32, [512], SHARED_LAYOUT)
    copy_async(first_row, source + i)
    async_copy.commit_group()
    copy_row(source + 512, out + 512, FAULT)
    copy_row(source + 1024, out + 1024, FAULT)
    gl.store(out + i, first_row.load(LAYOUT))


@pytest.mark.parametrize("fault", ["", "no wait"])
def test_buffers_of_a_called_function(fault):
    launch, findings = capture_launch(lambda: copy_rows[(1,)](torch.zeros(3, 512), torch.zeros(3, 512), fault)), []
    check_launch(launch, get_checker_future(launch.kernel, Options()), findings.append)
    assert {finding.kind for finding in findings} == ({"shared-race"} if fault else set())
    lines = {access.line for finding in findings for access in finding.accesses}
    assert lines == find_marked_lines(copy_row, fault=fault or "none")


def test_inlining_keeps_the_barriers_that_a_call_executes():
    launch = capture_launch(lambda: copy_rows[(1,)](torch.zeros(3, 512), torch.zeros(3, 512), ""))
    _, caller, callee = re.split(r"\.entry|ret;", launch.kernel.compiled.asm["ptx"])[:3]
    variant = compile_variant(launch.kernel, instrument_launch(launch)[0])
    assert variant.asm["ptx"].count("bar.sync") == caller.count("bar.sync") + 2 * callee.count("bar.sync")


@triton.jit(noinline=True)
def square_matrix(source, out):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    matrix = tl.load(source + offsets)
    tl.store(out + offsets, tl.dot(matrix, matrix))


@triton.jit
def square_matrices(source, out, count):
    for index in range(count):
        square_matrix(source + index * 4096, out + index * 4096)


def test_product_in_a_called_function(cpu):
    source, out = cpu.randint(-2, 3, 2, 64, 64, dtype=torch.half), cpu.zeros(2, 64, 64)
    with cpu.check_clean():
        square_matrices[(1,)](source, out, 2)
    assert torch.equal(out, source.float() @ source.float())
