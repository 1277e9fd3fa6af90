"""Reads of uninitialized memory that `torch.empty` allocated."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.tests.faults.harness import assert_named_fault

KIND = "uninitialized-read"


@triton.jit
def fill_prefix(out, n):
    j = tl.arange(0, 1024)
    tl.store(out + j, 1, j < n)


@triton.jit
def copy_prefix(x, out, n):
    j = tl.arange(0, 1024)
    tl.store(out + j, tl.load(x + j, j < n), j < n)  # uninitialized


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("initialized_count", [1000, 800])
@pytest.mark.parametrize("uses_torch_fill", [False, True])
def test_uninitialized_tail(backend, dtype, initialized_count, uses_torch_fill):
    with backend.check() as report:
        x = torch.empty(1024, dtype=dtype, device=backend.device)
        x[:initialized_count].fill_(1) if uses_torch_fill else fill_prefix[(1,)](x, initialized_count)
        copy_prefix[(1,)](x, torch.empty_like(x), 1000)
    assert_named_fault(report, "uninitialized" * (initialized_count < 1000), KIND, copy_prefix)
    for finding in report.findings:
        assert (finding.severity, finding.count) == ("warning", 200)
        assert 800 <= finding.accesses[0].index[0] < 1000


@pytest.mark.parametrize("initialized_count", [1000, 800])
def test_a_tensor_of_several_gigabytes(backend, initialized_count):
    with backend.check() as report:
        tail = torch.empty(3 << 28, device=backend.device)[-1024:]
        fill_prefix[(1,)](tail, initialized_count)
        copy_prefix[(1,)](tail, out := backend.zeros(1024), 1000)
    assert_named_fault(report, "uninitialized" * (initialized_count < 1000), KIND, copy_prefix)
    assert (out[:initialized_count] == 1).all()


def test_write_that_bypasses_torch_initializes_memory(cpu):
    with cpu.check_clean():
        x = torch.empty(1024)
        x.numpy()[:] = 3
        copy_prefix[(1,)](x, out := x.new_empty(1024), 1024)
    assert (out == 3).all()


def test_tensor_allocated_on_another_thread(backend):
    tensors = []
    with backend.check() as report:
        thread = threading.Thread(target=lambda: tensors.append(torch.empty(1024, device=backend.device)))
        thread.start()
        thread.join()
        copy_prefix[(1,)](tensors[0], backend.zeros(1024), 1024)
    assert_named_fault(report, "uninitialized", KIND, copy_prefix)


@triton.jit
def increment_total(total, EXCHANGE: tl.constexpr):
    if EXCHANGE:
        tl.atomic_xchg(total, 1.0)
    tl.atomic_add(total, 1.0)  # not zeroed


@pytest.mark.parametrize("exchange", [False, True])
def test_atomic_add_to_uninitialized_memory(backend, exchange):
    with backend.check() as report:
        increment_total[(1,)](torch.empty(1, device=backend.device), exchange)
    assert_named_fault(report, "not zeroed" * (not exchange), KIND, increment_total)


@triton.jit
def sum_tile(descriptor, out):
    tl.store(out, tl.sum(descriptor.load([0, 0])))  # uninitialized


@pytest.mark.parametrize("initialized_row_count", [16, 15])
def test_a_descriptor_load(backend, initialized_row_count):
    with backend.check() as report:
        x = torch.empty(32, 32, device=backend.device)
        x[:initialized_row_count] = 1
        sum_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 32]), backend.zeros(1))
    assert_named_fault(report, "uninitialized" * (initialized_row_count < 16), KIND, sum_tile)


@triton.jit
def sum_triangles(x, out, count, shift):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros([32, 32], tl.float32)
    for index in tl.range(count, num_stages=2):
        tile = tl.load(x + index * 1024 + rows * 32 + columns)  # uninitialized
        total += tl.where(rows <= columns + shift * 4, tile.to(tl.float32).T, 0.0)
    tl.store(out + rows * 32 + columns, total)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("shift", "fault"), [(0, ""), (2, "uninitialized")])
def test_discarded_elements_may_be_uninitialized(backend, dtype, shift, fault):
    with backend.check() as report:
        x = torch.empty(3, 32, 32, dtype=dtype, device=backend.device)
        for row in range(32):
            x[:, row, : row + 1] = 1
        sum_triangles[(1,)](x, backend.zeros(32, 32), 3, shift)
    assert_named_fault(report, fault, KIND, sum_triangles)
