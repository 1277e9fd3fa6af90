"""Tests fp8 products with tensor, row and block scales."""

import contextlib

import pytest
import torch

import tritonkit
from tritonkit.kernels.matmul.config import Config, ceil_div
from tritonkit.kernels.matmul.config_selection import Options
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.tests.kernels.products import (
    BF16,
    E4M3,
    assert_matmul_close,
    assert_shared_memory_is_exact,
    make_operands,
    make_small_target,
    run_on_executor,
    skip_unless_gpu_supports,
)

WHOLE = 1 << 20
"""A block extent that covers a whole dimension."""
TENSOR, ROW, ROW_BLOCK, SQUARE_BLOCK = (WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128)


def make_scale(operand, block_shape):
    """Return scales for `operand`, of lines by K, and `operand` multiplied by them."""
    scale = torch.rand(*map(ceil_div, operand.shape, block_shape), device=operand.device) + 0.25
    rows, columns = (torch.arange(size) // extent for size, extent in zip(operand.shape, block_shape, strict=True))
    return scale, operand.float() * scale[rows][:, columns]


def assert_scaled_product_close(result, scaled_a, scaled_b, bias=None):
    expected = scaled_a.double() @ scaled_b.double().T + (0 if bias is None else bias)
    torch.testing.assert_close(result.double(), expected, rtol=2**-8, atol=3e-3 * scaled_a.shape[-1] ** 0.5)


CASES = {
    "rows": ("sm_90", ROW, ROW, (300, 330, 272), Config("hopper", 128, 160, 128, 0)),
    "paired steps": ("sm_90", ROW, ROW, (300, 200, 336), Config("hopper", 64, 96, 128, 0)),
    "256 rows": ("sm_90", ROW, ROW, (200, 600, 272), Config("hopper", 256, 112, 128, 2, True)),
    "rows, split": ("sm_90", TENSOR, ROW, (20, 70, 528), Config("hopper", 64, 32, 256, 0, True, splits=2)),
    "blocks": ("sm_90", ROW_BLOCK, SQUARE_BLOCK, (300, 330, 656), Config("hopper", 256, 128, 128, 2, splits=2)),
    "blocks, swapped": ("sm_90", ROW_BLOCK, SQUARE_BLOCK, (20, 300, 400), Config("hopper", 64, 16, 128, 0, True)),
    "mixed": ("sm_90", SQUARE_BLOCK, ROW, (200, 72, 144), Config("hopper", 64, 64, 128, 0, True)),
    "row blocks": ("sm_90", (128, WHOLE), ROW, (300, 72, 144), Config("hopper", 64, 144, 128, 0, True)),
    "portable rows": ("sm_89", ROW, TENSOR, (20, 72, 300), Config("portable", 16, 64, 128, 0, splits=2)),
    "portable blocks": ("sm_100", ROW_BLOCK, SQUARE_BLOCK, (70, 200, 272), Config("portable", 64, 64, 64, 0)),
}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_config(name, on_gpu):
    target, a_block, b_block, sizes, config = CASES[name]
    if on_gpu:
        skip_unless_gpu_supports(config)
    torch.manual_seed(0)
    a, b = make_operands(*sizes, E4M3, device="cuda" if on_gpu else "cpu")
    (scale_a, scaled_a), (scale_b, scaled_b) = make_scale(a, a_block), make_scale(b.T, b_block)
    bias = torch.randn(sizes[1], device=a.device)
    kwargs = {
        "bias": bias,
        "options": Options(config=config._replace(is_dynamic=True)),
        "scale_a": scale_a,
        "scale_b": scale_b.T,
    }
    with contextlib.nullcontext() if on_gpu else run_on_executor(make_small_target(target)):
        assert_scaled_product_close(multiply(a, b, **kwargs), scaled_a, scaled_b, bias)
        assert_shared_memory_is_exact(a, b, **kwargs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_vectors_and_torch_compile(device):
    torch.manual_seed(0)
    a, b = make_operands(6, 40, 256, E4M3, device=device)
    (scale_a, scaled_a), (scale_b, scaled_b) = make_scale(a, ROW_BLOCK), make_scale(b.T, SQUARE_BLOCK)

    def apply_layer(x, scale):
        return tritonkit.matmul(x, b, scale_a=scale, scale_b=scale_b.T)

    compiled = torch.compile(apply_layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with run_on_executor(make_small_target()) if device == "cpu" else contextlib.nullcontext():
        result = compiled(a.view(2, 3, 256), scale_a.view(2, 3, 2))
        assert_scaled_product_close(result, scaled_a.view(2, 3, 256), scaled_b)
        assert torch.equal(apply_layer(a[0], scale_a[0]), result[0, 0])
        assert torch.equal(apply_layer(a, scale_a.T.contiguous().T), result.view(6, 40))
        two = torch.tensor(2.0, device=device)
        assert_matmul_close(tritonkit.matmul(a, b, scale_a=two, scale_b=two) / 4, a, b)


def test_empty_sum_reads_no_scales():
    a, b = make_operands(4, 8, 0, E4M3)
    with run_on_executor(make_small_target()):
        assert not tritonkit.matmul(a, b, scale_a=torch.ones(4, 0), scale_b=torch.ones(0, 8)).any()


A, B = make_operands(4, 300, 256, E4M3)
ONE = torch.ones(())


@pytest.mark.parametrize(
    ("a", "b", "scale_a", "scale_b", "message"),
    [
        (A, B, ONE, None, "must be given together"),
        (A.to(BF16), B.to(BF16), ONE, ONE, "scales need operands of torch.float8_e4m3fn"),
        (A, B, ONE.half(), ONE, "scale_a must be torch.float32"),
        (A, B, torch.ones(4), ONE, r"scale_a must have one element, or 1 or 4 rows and 1 or 2 columns .* shape \[4\]"),
        (A, B, ONE, torch.ones(3, 2), r"scale_b must have one element, or 1 or 2 rows and 1, 3 or 300 columns"),
        (A[None], B, torch.ones(4, 1), ONE, r"leading dimensions \[1, 4\]"),
        (A, B[None], ONE, ONE, "to be matrices, but they are 2D and 3D"),
        (A, B, ONE, ONE.to("meta"), "scale_b on meta"),
    ],
)
def test_invalid_scales_raise(a, b, scale_a, scale_b, message):
    with pytest.raises(tritonkit.TritonkitError, match=message):
        tritonkit.matmul(a, b, scale_a=scale_a, scale_b=scale_b)


def test_backward_through_scales_raises():
    scale = torch.ones((), device="meta", requires_grad=True)
    result = tritonkit.matmul(A.to("meta"), B.to("meta"), scale_a=scale, scale_b=scale)
    with pytest.raises(tritonkit.TritonkitError, match="no derivative with respect to scales"):
        result.sum().backward()
