"""Tests the limit on the kernels of one weight, and `tritonkit.precompile_matmul`."""

import collections
import random
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

import tritonkit
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.matmul import config_selection, execution, plan
from tritonkit.kernels.matmul.config_selection import Options, select_config
from tritonkit.kernels.matmul.cost_model import estimate_time_us
from tritonkit.kernels.matmul.execution import get_prepared_call
from tritonkit.tests.kernels.products import BF16, E4M3, FP32, describe_matmul

ROW_COUNTS = [1, 2, 16, 1 << 17, *(int(2 ** random.Random(seed).uniform(0, 15)) for seed in range(25))]


@pytest.fixture
def kernels():
    """Records the distinct specializations that are requested from Triton, without compiling them."""
    specializations = set()

    def record_specialization(function, *args, grid, **options):
        _, specialization, _ = function.device_caches[-90][-1](*args)
        specializations.add((function.__name__, str(specialization), str(options)))
        descriptors = collections.defaultdict(lambda: {"block_size": [0] * 3})
        metadata = mock.Mock(tensordesc_meta=descriptors)
        return mock.Mock(asm={}, metadata=metadata)

    with (
        use_virtual_driver(TARGETS["sm_90"]),
        mock.patch.object(JITFunction, "warmup", record_specialization),
        mock.patch.object(plan, "narrow_wgmma"),
        mock.patch.object(config_selection, "_limited_weights", set()),
        mock.patch.dict(execution._call_cache, clear=True),
    ):
        yield specializations


WEIGHTS = {
    "bf16": (BF16, lambda: {"b": torch.empty(2304, 768, dtype=BF16).T}),
    "not transposed": (BF16, lambda: {"b": torch.empty(1024, 1024, dtype=BF16)}),
    "odd sizes": (BF16, lambda: {"b": torch.empty(1003, 1005, dtype=BF16).T}),
    "fp32": (FP32, lambda: {"b": torch.empty(1024, 512).T}),
    "fp8": (
        E4M3,
        lambda: {"b": torch.empty(1024, 512, dtype=E4M3).T, "scale_a": torch.ones(()), "scale_b": torch.ones(4, 8)},
    ),
    "int4": (BF16, lambda: {"b": tritonkit.quantize_weight(torch.ones(1024, 512)).T}),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_six_precompiled_kernels_serve_every_row_count(kernels, name):
    dtype, kwargs = WEIGHTS[name][0], WEIGHTS[name][1]()
    k = 512 if name == "int4" else len(kwargs["b"])
    tritonkit.precompile_matmul(torch.empty(1, k, dtype=dtype), **kwargs)
    precompiled = set(kernels)
    assert 2 <= len(precompiled) <= 6
    if name == "int4":
        kwargs = {"b": kwargs["b"].weight.words.T, "scale_b": kwargs["b"].weight.scales}
    for m in ROW_COUNTS:
        assert get_prepared_call(torch.empty(m, k, dtype=dtype), **kwargs).plan
    assert kernels == precompiled


def test_kernel_limit_costs_little_estimated_time():
    target, slowdowns = TARGETS["sm_90"], []
    for m in ROW_COUNTS:
        problem = describe_matmul(m, 6144, 4096).problem
        limited, unlimited = (
            estimate_time_us(problem, select_config(problem, target, Options(limits_kernel_count=flag)), target)
            for flag in (True, False)
        )
        slowdowns.append(limited / unlimited)
    assert sum(slowdowns) / len(slowdowns) < 1.02


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.ones(8, 8), torch.ones(2, 8, 8), "b must be a matrix"),
        (torch.ones(0, 8), torch.ones(8, 8), "no operand empty"),
        (torch.ones(8, 8).T, torch.ones(8, 8), "rows of a to be contiguous"),
        (torch.ones(8, 4), torch.ones(8, 8), "cannot be multiplied"),
    ],
)
def test_invalid_operands_raise(kernels, a, b, message):
    with pytest.raises(tritonkit.TritonkitError, match=message):
        tritonkit.precompile_matmul(a, b)


@pytest.mark.gpu
def test_no_call_compiles_after_precompilation():
    weight = torch.randn(1536, 1024, device="cuda", dtype=BF16)
    tritonkit.precompile_matmul(weight[:1], weight.T, activation="silu")
    with mock.patch.object(JITFunction, "_do_compile", side_effect=AssertionError("a kernel was compiled")):
        for m in ROW_COUNTS[4:]:
            assert tritonkit.matmul(weight.new_ones(m, 1024), weight.T, activation="silu").shape == (m, 1536)
