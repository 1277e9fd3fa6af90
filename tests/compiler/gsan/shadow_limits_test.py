"""Launches whose shadow cannot be allocated, or overflows."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan import plan
from tritonkit.compiler.gsan.gpu.device import CudaDevice
from tritonkit.compiler.gsan.gpu.pool import ShadowPool
from tritonkit.tests.support.emulated_gpu import EmulatedGpu


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def probed_backend(request):
    return request.getfixturevalue(request.param)


@triton.jit
def fill_rows(out, row_indices, count, BLOCK: tl.constexpr):
    for index in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        tl.store(out + tl.load(row_indices + index) * BLOCK + tl.arange(0, BLOCK), 1)


def test_bounds_are_checked_if_shadow_allocation_fails(probed_backend):
    with (
        mock.patch.object(ShadowPool, "begin_epoch", side_effect=torch.OutOfMemoryError),
        probed_backend.check() as report,
    ):
        fill_rows[(2,)](probed_backend.zeros(2, 16), probed_backend.tensor([0, 2]), probed_backend.tensor([2]), 16)
    assert [finding.kind for finding in report.findings] == ["out-of-bounds"]
    assert ["of shadow: free GPU memory" in item.reason for item in report.unchecked] == [True]


def test_full_shadow_table_is_unchecked(probed_backend):
    with (
        mock.patch.multiple(plan, _SMALL_SHADOW_BYTES=0, _MAX_UNBOUNDED_SLOTS=256),
        mock.patch.object(CudaDevice, "get_free_bytes", return_value=0),
        mock.patch.object(EmulatedGpu, "get_free_bytes", return_value=0),
        probed_backend.check() as report,
    ):
        fill_rows[(2,)](
            probed_backend.zeros(1024, 512), probed_backend.tensor(range(128)), probed_backend.tensor([128]), 512
        )
    assert ["shadow table" in item.reason for item in report.unchecked] == [True]
