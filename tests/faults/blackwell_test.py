"""Tensor memory, tcgen05 and compiler-generated pipelines, checked on the executor."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.errors import KernelFailed
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tools.bench.workloads import standard as workloads


@gluon.jit
def accumulate_two_matmuls(a, b, out, FAULT: gl.constexpr):
    row_layout: gl.constexpr = gl.BlockedLayout([1, 128], [32, 1], [4, 1], [0, 1])
    shared_layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    offsets = (
        gl.arange(0, 128, gl.SliceLayout(1, row_layout))[:, None] * 128
        + gl.arange(0, 128, gl.SliceLayout(0, row_layout))[None, :]
    )
    lhs = gl.allocate_shared_memory(gl.float16, [128, 128], shared_layout, gl.load(a + offsets))
    rhs = gl.allocate_shared_memory(gl.float16, [128, 128], shared_layout, gl.load(b + offsets))
    acc = blackwell.allocate_tensor_memory(
        gl.float32, [128, 128], blackwell.TensorMemoryLayout((128, 128), col_stride=1)
    )
    mma_barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(mma_barrier, count=1)
    fence_async_shared()
    blackwell.tcgen05_mma(lhs, rhs, acc, use_acc=FAULT == "uninitialized accumulator")  # uninitialized accumulator
    blackwell.tcgen05_mma(lhs, rhs, acc)  # early result read, operand overwritten
    blackwell.tcgen05_commit(mma_barrier)
    if FAULT == "early result read":
        gl.store(out + offsets, acc.load(row_layout))  # early result read
    if FAULT == "operand overwritten":
        lhs.store(gl.load(b + offsets))  # operand overwritten
    mbarrier.wait(mma_barrier, 0)
    gl.store(out + offsets, acc.load(row_layout))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("", None),
        ("early result read", "shared-race"),
        ("operand overwritten", "shared-race"),
        ("uninitialized accumulator", "uninitialized-read"),
    ],
)
def test_tcgen05(cpu, fault, kind):
    a, b, out = cpu.randn(128, 128, dtype=torch.half), cpu.randn(128, 128, dtype=torch.half), cpu.zeros(128, 128)
    with cpu.check("sm_100") as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        accumulate_two_matmuls[(1,)](a, b, out, fault)
    assert_named_fault(report, fault, kind, accumulate_two_matmuls)
    if not fault:
        torch.testing.assert_close(out, 2 * a.float() @ b.float(), atol=1e-3, rtol=1e-3)


@triton.jit
def compute_persistent_matmul(a, b, c, M, K, FLATTEN: tl.constexpr, SPECIALIZE: tl.constexpr):
    for m in tl.range(tl.program_id(0) * 128, M, 256, flatten=FLATTEN, warp_specialize=SPECIALIZE and FLATTEN):
        acc = tl.zeros((128, 128), tl.float32)
        for k in tl.range(0, K, 64, warp_specialize=SPECIALIZE and not FLATTEN):
            acc = tl.dot(a.load([m, k]), b.load([0, k]).T, acc)
        c.store([m, 0], acc.to(tl.float16))


@pytest.mark.parametrize("k_tile_count", [1, 5])
@pytest.mark.parametrize(
    ("target", "flatten", "specialize"),
    [("sm_90", True, False), ("sm_100", True, False), ("sm_100", True, True), ("sm_100", False, True)],
)
def test_compiler_pipelined_matmul(cpu, target, flatten, specialize, k_tile_count):
    a, b = cpu.randn(640, 64 * k_tile_count, dtype=torch.half), cpu.randn(128, 64 * k_tile_count, dtype=torch.half)
    c = cpu.zeros(640, 128, dtype=torch.half)
    descriptors = map(TensorDescriptor.from_tensor, (a, b, c), ([128, 64], [128, 64], [128, 128]))
    with cpu.check_clean(target):
        compiled = compute_persistent_matmul[(2,)](*descriptors, 640, 64 * k_tile_count, flatten, specialize)
    assert ("ttg.warp_specialize" in compiled.asm["ttgir"]) is specialize
    torch.testing.assert_close(c.float(), a.float() @ b.float().T, atol=1e-1, rtol=1e-2)


@triton.jit
def compute_specialized_attention(q, k, v, out, length):
    query = q.load([tl.program_id(0) * 128, 0])
    row_max, row_sum = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
    acc = tl.zeros((128, 64), tl.float32)
    for n in tl.range(0, length, 64, warp_specialize=True):
        s = tl.dot(query, k.load([n, 0]).T)
        new_row_max = tl.maximum(row_max, tl.max(s, 1))
        p, rescale = tl.exp(s - new_row_max[:, None]), tl.exp(row_max - new_row_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.float16), v.load([n, 0]), acc * rescale[:, None])
        row_max = new_row_max
    out.store([tl.program_id(0) * 128, 0], (acc / row_sum[:, None]).to(tl.float16))


def test_compiler_specialized_attention(cpu):
    q, k, v, out = tensors = [cpu.randn(384, 64, dtype=torch.half) / 2 for _ in range(4)]
    descriptors = map(TensorDescriptor.from_tensor, tensors, ([128, 64], [64, 64], [64, 64], [128, 64]))
    with cpu.check_clean("sm_100"):
        compiled = compute_specialized_attention[(3,)](*descriptors, 384, num_stages=2)
    assert "ttg.warp_specialize" in compiled.asm["ttgir"]
    torch.testing.assert_close(out.float(), (q.float() @ k.float().T).softmax(1) @ v.float(), atol=1e-2, rtol=1e-2)


def test_pipelined_loop_with_zero_iterations_may_prefetch(cpu):
    q = cpu.zeros(128, 64, dtype=torch.half)
    with cpu.check_clean("sm_100", ["nan-origin"]):  # With no keys, the softmax is 0 / 0.
        compiled = workloads.attention[(1, 1)](q, q, q, q.clone(), 0, 64, 128, 64, num_stages=2)
    assert "ttng.tmem_load" in compiled.asm["ttgir"]
