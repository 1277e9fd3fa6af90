"""Tests full-precision fp32 products on tensor cores."""

import contextlib

import pytest
import torch

import tritonkit
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import Options, select_config
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.tests.kernels.products import (
    FP32,
    assert_matmul_close,
    assert_shared_memory_is_exact,
    describe_matmul,
    make_operands,
    make_small_target,
    run_on_executor,
    skip_unless_gpu_supports,
)
from tritonkit.tools.bench.workloads.fp32_data import FP32_DISTRIBUTIONS, compute_componentwise_error

CONFIG = Config("hopper", 128, 96, 64, 0, pack_a=True, pack_b=True, is_dynamic=True)
OPTIONS = Options(config=CONFIG)


@pytest.fixture
def check_values():
    return True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, check_values):
    torch.manual_seed(0)
    if request.param == "cuda":
        skip_unless_gpu_supports(CONFIG)
    with run_on_executor(make_small_target(), check_values) if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize(("rows", "columns", "layout"), [(128, 16, "NT"), (64, 32, "NN")])
def test_weight_is_split_in_registers(device, rows, columns, layout):
    a, b = make_operands(40, 200, 300, FP32, layout, device)
    options = Options(config=Config("hopper", rows, columns, 64, 0, swap=True, pack_a=True))
    assert_matmul_close(multiply(a, b, options=options), a, b)
    assert_shared_memory_is_exact(a, b, options=options)


def test_split_batch_with_bias_and_activation(device):
    a, b, bias = (torch.randn(shape, device=device) for shape in [(2, 70, 300), (2, 300, 90), (90,)])
    options = Options(config=CONFIG._replace(splits=2))
    assert_matmul_close(multiply(a, b, bias, "relu", options=options), a, b, bias, "relu")
    assert_shared_memory_is_exact(a, b, bias, "relu", options=options)


@pytest.mark.parametrize("check_values", [False])
def test_identity_reproduces_every_exponent(device):
    """This includes subnormals, and values whose scaled planes overflow."""
    exponent_bits = torch.arange(255, device=device, dtype=torch.int32)[:, None] << 23
    a = (exponent_bits | torch.randint(1 << 23, (255, 256), device=device, dtype=torch.int32)).view(FP32)
    b = torch.eye(96, 256, device=device).T
    assert torch.equal(multiply(a, b, options=OPTIONS), a[:, :96])


@pytest.mark.parametrize("check_values", [False])
def test_sum_that_overflows_when_scaled_is_recomputed(device):
    a, b = (operand.abs() for operand in make_operands(200, 96, 256, FP32, device=device))
    result = multiply(a * 2.0**50, b * 2.0**40, options=OPTIONS)
    assert_matmul_close(result * 2.0**-90, a, b)


@pytest.mark.parametrize("check_values", [False])
def test_infinities_and_nans_are_those_of_ieee_arithmetic(device):
    a, b = make_operands(200, 96, 256, FP32, device=device)
    a[3, 5], a[4, 6], a[4, 7], a[70, 0], b[5, 9] = torch.inf, torch.inf, -torch.inf, torch.nan, 0
    a[199] = 1e30
    expected = (a.double() @ b.double()).float()
    result = multiply(a, b, options=OPTIONS)
    torch.testing.assert_close(result[:199], expected[:199], rtol=1e-5, atol=1e-4, equal_nan=True)
    torch.testing.assert_close(result[199], expected[199], rtol=1e-5, atol=1e26)


@pytest.mark.parametrize(
    ("sizes", "target", "family"),
    [
        ((4096, 4096, 4096), "sm_90", "hopper"),
        ((512, 512, 512), "sm_90", "hopper"),
        ((4096, 4096, 255), "sm_90", "portable"),
        ((1, 4096, 4096), "sm_90", "hopper"),
        ((4096, 4096, 4096), "sm_100", "portable"),
    ],
)
def test_planes_are_selected_for_large_products_on_hopper(sizes, target, family):
    assert select_config(describe_matmul(*sizes, FP32, tf32=False).problem, TARGETS[target]).family == family


@pytest.mark.gpu
@pytest.mark.parametrize("k", [256, 4096])
@pytest.mark.parametrize("distribution", FP32_DISTRIBUTIONS)
def test_error_is_no_larger_than_that_of_cublas(distribution, k):
    skip_unless_gpu_supports(CONFIG)
    torch.manual_seed(0)
    a, b = FP32_DISTRIBUTIONS[distribution](2048, k)
    assert compute_componentwise_error(tritonkit.matmul(a, b), a, b) <= compute_componentwise_error(a @ b, a, b)
