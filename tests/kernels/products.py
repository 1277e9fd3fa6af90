"""Helpers for the matmul tests: operands in each layout, a float64 reference, and execution on the CPU executor."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.gsan.options import Options
from tritonkit.kernels.matmul.execution import get_prepared_call
from tritonkit.kernels.matmul.matrices import MatmulDescriptor, MatrixBatch
from tritonkit.kernels.matmul.op import TORCH_ACTIVATIONS
from tritonkit.kernels.matmul.shared_memory import compute_shared_memory
from tritonkit.tools.checker.session import collect_report
from tritonkit.tools.checker.settings import Settings

BF16, FP16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
LAYOUTS = ["NN", "NT", "TN", "TT"]
_ROUNDING_ERRORS = {BF16: 2**-8, FP16: 2**-11, FP32: 2**-20}


def make_operands(m, n, k, dtype=BF16, layout="NT", device="cpu"):
    a, b = (
        torch.randn(shape if letter == "N" else shape[::-1], device=device).to(dtype)
        for shape, letter in zip([(m, k), (k, n)], layout, strict=True)
    )
    return a if layout[0] == "N" else a.T, b if layout[1] == "N" else b.T


def describe_matmul(m, n, k, dtype=BF16, layout="NT", out_dtype=None, **fields):
    """Return a `MatmulDescriptor`, without allocating tensors."""
    a = MatrixBatch((1, m, k), (0, k, 1) if layout[0] == "N" else (0, 1, m), dtype)
    b = MatrixBatch((1, n, k), (0, 1, n) if layout[1] == "N" else (0, k, 1), dtype)
    out = MatrixBatch((1, m, n), (0, n, 1), out_dtype or (BF16 if dtype.itemsize == 1 else dtype))
    return MatmulDescriptor(a, b, out, **{"tf32": dtype == FP32} | fields)


@contextlib.contextmanager
def use_fp32_precision(setting):
    previous, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, setting
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous


def assert_matmul_close(result, a, b, bias=None, activation=None):
    """Assert that each element of `result` is within rounding error of the float64 reference."""
    exact = a.double() @ b.double() + (0 if bias is None else bias.double())
    is_tf32 = a.dtype == FP32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    accumulation_error = (3e-3 if is_tf32 or a.itemsize == 1 else 3e-5) * max(a.shape[-1], 1) ** 0.5
    expected = TORCH_ACTIVATIONS[activation](exact) if activation else exact
    assert result.shape == expected.shape
    rounding = _ROUNDING_ERRORS[result.dtype] * (3 if activation else 1.01)
    torch.testing.assert_close(
        result.double(), expected, rtol=rounding, atol=accumulation_error + rounding * bool(activation)
    )


def assert_shared_memory_is_exact(*args, **kwargs):
    """Assert that the model gives the shared memory of the kernel that `multiply` launches for these arguments."""
    call = get_prepared_call(*args, **kwargs)
    usage = compute_shared_memory(call.descriptor.problem, call.plan.config)
    assert call.plan.matmul_launch.compiled.metadata.shared == usage.total


def skip_unless_gpu_supports(config):
    if config.family not in ("portable", {9: "hopper", 10: "blackwell"}.get(torch.cuda.get_device_capability()[0])):
        pytest.skip(f"needs a {config.family} GPU")


def make_small_target(name="sm_90", **resources):
    """Return a target with few SMs, on which small matmuls take several waves."""
    return dataclasses.replace(TARGETS[name], **{"sm_count": 4} | resources)


@contextlib.contextmanager
def run_on_executor(target, check_values=True, **settings):
    with (
        mock.patch.dict(TARGETS, {target.name: target}),
        collect_report(Settings(target.name, Options(check_values=check_values), use_gpu=False, **settings)) as report,
    ):
        yield report
    assert (report.findings, report.unchecked) == ([], []), report.to_json()
