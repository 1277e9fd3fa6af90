"""Out-of-bounds accesses, each with a fixed variant."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.tests.faults.harness import assert_faults

KIND = "out-of-bounds"
parametrize_buggy = pytest.mark.parametrize("buggy", [False, True], ids=["fixed", "buggy"])


@triton.jit
def copy_shifted(src, dst, n, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(src + i + shift, i < n)  # fault
    tl.store(dst + i, v, i < n)


@parametrize_buggy
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float64])
def test_overrun_by_one_element_into_allocator_padding(backend, buggy, dtype):
    src, dst = backend.randn(1001 - buggy, dtype=dtype), backend.zeros(1001, dtype=dtype)
    with backend.check() as report:
        copy_shifted[(4,)](src, dst, 1001, 0, 256)
    assert_faults(report, KIND, copy_shifted, buggy=buggy)
    assert torch.equal(dst[:1000], src[:1000])
    if buggy:
        (finding,) = report.findings
        (access,) = finding.accesses
        assert (finding.kernel, finding.count) == ("copy_shifted", 1)
        assert (access.op, access.program, access.argument, access.index) == ("load", (3, 0, 0), "src", (1000,))


@pytest.mark.parametrize("shift", [-16, 1 << 40, -(1 << 44)])
def test_load_outside_the_storage_is_suppressed(backend, shift):
    src, dst = backend.randn(64), backend.randn(16)
    with backend.check() as report:
        copy_shifted[(1,)](src, dst, 16, shift, 16)
    assert_faults(report, KIND, copy_shifted)
    assert report.findings[0].count == 16
    assert not dst.any()


def test_load_from_empty_tensor_is_out_of_bounds(backend):
    with backend.check() as report:
        copy_shifted[(1,)](backend.zeros(0), backend.zeros(16), 16, 0, 16)
    assert_faults(report, KIND, copy_shifted)


def test_repeated_findings_are_merged_across_launches(backend):
    src, dst = backend.randn(15), backend.zeros(16)
    with backend.check() as report:
        for _ in range(40):
            copy_shifted[(1,)](src, dst, 16, 0, 16)
    assert [finding.count for finding in report.findings] == [40]
    assert report.launches == 40


@triton.jit
def fill_blocks(dst, BLOCK: tl.constexpr):
    tl.store(dst + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 7)  # fault


def test_partially_out_of_bounds_vector_store(backend):
    dst = backend.zeros(1022)
    with backend.check() as report:
        fill_blocks[(2,)](dst, 512)
    assert_faults(report, KIND, fill_blocks)
    assert (report.findings[0].count, report.findings[0].accesses[0].index) == (2, (1022,))
    assert (dst == 7).all()


def test_store_past_a_view_is_reported_and_executed(backend):
    parent = backend.zeros(16, 32)
    with backend.check() as report:
        fill_blocks[(1,)](parent[4:7], 128)
    assert_faults(report, KIND, fill_blocks)
    assert report.findings[0].accesses[0].index[0] == 3
    assert (parent[4:8] == 7).all()
    assert not parent[8:].any()


def test_store_past_the_storage_does_not_corrupt_adjacent_tensors(backend):
    tensors = [backend.zeros(128) for _ in range(8)]
    with backend.check() as report:
        fill_blocks[(8,)](tensors[0], 128)
    assert report.findings[0].count == 7 * 128
    assert not any(tensor.any() for tensor in tensors[1:])


@triton.jit
def scatter_add(totals, bins, BLOCK: tl.constexpr):
    tl.atomic_add(totals + tl.load(bins + tl.arange(0, BLOCK)), 1)  # fault


@parametrize_buggy
def test_atomic(backend, buggy):
    totals = backend.zeros(10, dtype=torch.int32)
    with backend.check() as report:
        scatter_add[(3,)](totals, backend.tensor([0, 9, 9, 10 if buggy else 3]), 4)
    assert_faults(report, KIND, scatter_add, buggy=buggy)
    assert (totals[0], totals[9]) == (3, 6)


@triton.jit
def acquire_and_release_lock(locks, lock_index):
    spin_count = 0
    while (tl.atomic_cas(locks + lock_index, 0, 1) != 0) & (spin_count < 100000):  # fault
        spin_count += 1
    tl.atomic_xchg(locks + lock_index, 0)  # fault


@parametrize_buggy
def test_out_of_bounds_lock_does_not_hang(backend, buggy):
    with backend.check() as report:
        acquire_and_release_lock[(4,)](backend.zeros(2, dtype=torch.int32), 1 << 28 if buggy else 0)
    assert_faults(report, KIND, acquire_and_release_lock, buggy=buggy)
    assert [finding.count for finding in report.findings] == [4, 4] * buggy


@triton.jit
def compute_pipelined_matmul(a, b, c, K, BUGGY: tl.constexpr):
    i = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        lhs = tl.load(a + i[:, None] * K + k + i[None, :], (k + i < K)[None, :], 0)
        rhs = tl.load(b + (k + i[:, None]) * 64 + i[None, :], BUGGY | (k + i < K)[:, None], 0)  # fault
        acc = tl.dot(lhs, rhs, acc)
    tl.store(c + i[:, None] * 64 + i[None, :], acc)


@parametrize_buggy
def test_async_copy(backend, buggy):
    a, b, c = backend.randn(64, 272, dtype=torch.half), backend.randn(272, 64, dtype=torch.half), backend.zeros(64, 64)
    with backend.check() as report:
        compiled = compute_pipelined_matmul[(1,)](a, b, c, 272, buggy, num_stages=3)
    assert "async_copy_global_to_local" in compiled.asm["ttgir"]
    assert_faults(report, KIND, compute_pipelined_matmul, buggy=buggy)
    assert [finding.count for finding in report.findings] == [48 * 64] * buggy
    torch.testing.assert_close(c, a.float() @ b.float(), atol=1e-2, rtol=1e-3)


@triton.jit
def store_through_table(table, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    target = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(target + i, 1.0, i < n)  # fault


@pytest.mark.parametrize("fault", [None, "overrun", "null", "freed"])
def test_pointer_loaded_from_memory(backend, fault):
    targets = [backend.zeros(100), backend.zeros(99 if fault == "overrun" else 100), backend.zeros(1 << 22)]
    table = backend.tensor(
        [targets[0].data_ptr(), 0 if fault == "null" else targets[1].data_ptr(), targets[2].data_ptr()]
    )
    if fault == "freed":
        targets.pop()
    with backend.check() as report:
        store_through_table[(3,)](table, 100, 128)
    assert_faults(report, KIND, store_through_table, buggy=bool(fault))
    assert (targets[0] == 1).all()


@pytest.mark.gpu
def test_pointer_to_memory_that_torch_does_not_list(gpu):
    pinned = torch.zeros(100, pin_memory=True)
    with gpu.check_clean():
        store_through_table[(1,)](gpu.tensor([pinned.data_ptr()]), 100, 128)
    assert (pinned == 1).all()


@triton.jit
def increment_alternating_buffers(a, b, step_count, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    for _ in range(step_count):
        v = tl.load(a + i)  # fault
        tl.store(b + i, v + 1)  # fault
        a, b = b, a


@parametrize_buggy
def test_pointer_that_alternates_between_arguments(backend, buggy):
    a, b = backend.zeros(64), backend.zeros(60 if buggy else 64)
    with backend.check() as report:
        increment_alternating_buffers[(1,)](a, b, 4, 64)
    assert_faults(report, KIND, increment_alternating_buffers, buggy=buggy)
    assert {finding.accesses[0].argument for finding in report.findings} <= {"b"}
    assert (a[:60] == 4).all()


@triton.jit(noinline=True)
def load_element(p, i):
    if i < 0:
        return 0.0
    return tl.load(p + i)  # fault


@triton.jit
def call_helper(pair, out, i):
    if i == 99:
        return
    tl.store(out, load_element(pair[1], i))


@parametrize_buggy
def test_inside_a_called_function(backend, buggy):
    pair, out = (backend.randn(2), backend.randn(5)), backend.zeros(1)
    with backend.check() as report:
        call_helper[(1,)](pair, out, 5 if buggy else 4)
    assert_faults(report, KIND, load_element, buggy=buggy)
    assert report.findings[0].accesses[0].argument == "pair[1]" if buggy else out == pair[1][4]


@triton.jit
def copy_tiles(src, dst):
    tile = src.load([tl.program_id(0) * 16, 0])  # fault
    dst.store([tl.program_id(0) * 16, 0], tile)  # fault


@parametrize_buggy
def test_descriptor_larger_than_its_tensor(backend, buggy):
    src, dst = backend.randn(40, 32), backend.zeros(40, 32)
    descriptors = [TensorDescriptor(t, [64 if buggy else 40, 32], [32, 1], [16, 32]) for t in (src, dst)]
    with backend.check() as report:
        copy_tiles[(4,)](*descriptors)
    assert_faults(report, KIND, copy_tiles, buggy=buggy)
    assert torch.equal(dst[: 32 if buggy else 40], src[: 32 if buggy else 40])


@triton.jit
def sum_tiles(x, out, row_count):
    descriptor = tl.make_tensor_descriptor(x, [row_count, 32], [32, 1], [16, 32])
    total = tl.zeros((16, 32), tl.float32)
    for row in tl.range(0, row_count, 16, num_stages=2):
        total += descriptor.load([row, 0])  # fault
    tl.store(out, tl.sum(total))


@parametrize_buggy
def test_device_side_descriptor(backend, buggy):
    x, out = backend.randn(48, 32), backend.zeros(1)
    with backend.check() as report:
        sum_tiles[(1,)](x, out, 1 << 12 if buggy else 48)
    assert_faults(report, KIND, sum_tiles, buggy=buggy)
    torch.testing.assert_close(out[0], x.sum(), atol=1e-3, rtol=1e-4)
