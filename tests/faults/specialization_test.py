"""Kernels that Triton warp-specializes automatically on Hopper."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import KernelFailed


@triton.jit
def compute_matmul(a, b, c, K, ROW_COUNT: tl.constexpr, ADD: tl.constexpr):
    if not isinstance(a, tl.tensor_descriptor):
        a = tl.make_tensor_descriptor(a, [ROW_COUNT, K], [K, 1], [ROW_COUNT, 64])
    rhs = tl.make_tensor_descriptor(b, [128, K], [K, 1], [128, 64])
    out = tl.make_tensor_descriptor(c, [ROW_COUNT, 128], [128, 1], [ROW_COUNT, 128])
    first_row, acc = tl.program_id(0) * ROW_COUNT, tl.zeros((ROW_COUNT, 128), tl.float32)
    for k in tl.range(0, K, 64, warp_specialize=True):
        acc = tl.dot(a.load([first_row, k]), rhs.load([0, k]).T, acc)
    if ADD:
        acc += out.load([first_row, 0])
    out.store([first_row, 0], acc.to(tl.float16))


def check_matmul(backend, row_count, add=False, make_descriptor=lambda a: a):
    """Check `compute_matmul`, and return the report and whether the result is correct."""
    a, b, c = (
        backend.randint(-2, 3, n, k, dtype=torch.half) for n, k in [(row_count, 192), (128, 192), (row_count, 128)]
    )
    expected = a.float() @ b.float().T + add * c
    with backend.check() as report, contextlib.suppress(KernelFailed):
        compute_matmul[(1,)](make_descriptor(a), b, c, 192, row_count, add, num_stages=2)
    assert report.unchecked == []
    return report, torch.equal(c.float(), expected)


@pytest.mark.parametrize("row_count", [128, 64], ids=["split", "replicated"])
def test_both_warp_groups_store_the_result(backend, row_count):
    report, is_correct = check_matmul(backend, row_count)
    assert (report.findings, is_correct) == ([], True)
    assert all("partition1" in launch.kernel.compiled.asm["ttgir"] for launch in backend.launches)


def test_replicated_partitions_that_update_in_place_race(cpu):
    report, is_correct = check_matmul(cpu, 64, add=True)
    assert {finding.kind for finding in report.findings} == (set() if is_correct else {"global-race"})


@pytest.mark.skipif(require_supported_version() > (3, 6), reason="a later Triton refuses to compile it")
def test_split_tile_with_an_unsplit_descriptor_is_out_of_bounds(cpu):
    report, _ = check_matmul(cpu, 128, make_descriptor=lambda a: TensorDescriptor.from_tensor(a, [128, 64]))
    assert [finding.kind for finding in report.findings] == ["out-of-bounds"]
