"""A barrier that Triton allocates in the bytes of a buffer that is still in use."""

import pytest
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.compat.gluon import copy_async


@gluon.jit
def initialize_barrier_after_copy(x, WAITS: gl.constexpr):
    offsets = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    buffer = gl.allocate_shared_memory(gl.float32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    copy_async(buffer, x + offsets)
    async_copy.commit_group()
    async_copy.wait_group(1 - WAITS)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())  # It reuses the bytes of `buffer`.
    mbarrier.init(barrier, count=1)
    async_copy.wait_group(0)
    mbarrier.invalidate(barrier)


@pytest.mark.parametrize(("waits", "kinds"), [(1, []), (0, ["shared-race"])])
def test_barrier_initialization_races_with_a_pending_copy(cpu, waits, kinds):
    with cpu.check() as report:
        initialize_barrier_after_copy[(1,)](cpu.zeros(128), waits)
    assert [finding.kind for finding in report.findings] == kinds
