"""Tests 4-bit weights: quantization, the repacking of checkpoints, and their products."""

import contextlib

import pytest
import torch

import tritonkit
from tritonkit import QuantizedWeight, quantize_weight
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import Options
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.tests.kernels.products import (
    BF16,
    FP16,
    FP32,
    assert_matmul_close,
    assert_shared_memory_is_exact,
    make_small_target,
    run_on_executor,
    skip_unless_gpu_supports,
)

E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with run_on_executor(make_small_target()) if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def pack_int32(codes, order=range(8)):
    """Pack each 8 codes of the last dimension. Field `i` holds code `order[i]`."""
    groups = codes.unflatten(-1, (-1, 8))
    return sum(groups[..., index] << 4 * field for field, index in enumerate(order)).to(torch.int32)


def make_int4_parts(n=24, k=256, group_size=64):
    """Return codes [K, N], and zero points and scales [groups, N], as GPTQ and AWQ orient them."""
    return torch.randint(16, (k, n)), torch.randint(16, (k // group_size, n)), torch.randn(k // group_size, n).half()


@pytest.mark.parametrize("is_reordered", [False, True])
@pytest.mark.parametrize(("checkpoint_format", "zero_offset"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_is_repacked_without_loss(checkpoint_format, zero_offset, is_reordered):
    codes, zero_points, scales = make_int4_parts()
    g_idx = (torch.randperm(256) if is_reordered else torch.arange(256)).int() // 64
    qweight, qzeros = pack_int32(codes.T).T, pack_int32((zero_points - zero_offset) % 16)
    weight = QuantizedWeight.from_gptq(qweight, qzeros, scales, g_idx, checkpoint_format=checkpoint_format)
    assert torch.equal(weight.dequantize(), ((codes - zero_points[g_idx]) * scales[g_idx]).T)
    assert (weight.column_order is not None) is is_reordered


@pytest.mark.parametrize("group_size", [32, 96, 128, 384])
def test_awq_is_repacked_without_loss(group_size):
    codes, zero_points, scales = make_int4_parts(k=384, group_size=group_size)
    order, groups = [0, 2, 4, 6, 1, 3, 5, 7], torch.arange(384) // group_size
    weight = QuantizedWeight.from_awq(pack_int32(codes, order), pack_int32(zero_points, order), scales)
    assert torch.equal(weight.dequantize(), ((codes - zero_points[groups]) * scales[groups]).T)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_compressed_tensors_is_repacked_without_loss(is_symmetric):
    codes, zero_points, scales = make_int4_parts()
    packed_zero_points, g_idx = None if is_symmetric else pack_int32(zero_points).T, torch.randperm(256) // 64
    weight = QuantizedWeight.from_compressed_tensors(pack_int32(codes.T)[:21], scales.T[:21], packed_zero_points, g_idx)
    expected = (codes - (8 if is_symmetric else zero_points[g_idx])) * scales[g_idx]
    assert torch.equal(weight.dequantize(), expected.T[:21])


@pytest.mark.parametrize("block_shape", [(3, 5, 2, 16), (3, 5, 32)], ids=str)
def test_mxfp4_is_repacked_without_loss(block_shape):
    codes, exponents = torch.randint(16, (3, 5, 64)), torch.randint(255, (3, 5, 2))
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).view(block_shape)
    expected = E2M1_VALUES[codes].double() * torch.exp2(exponents.double() - 127).repeat_interleave(32, -1)
    assert torch.equal(QuantizedWeight.from_mxfp4(blocks, exponents.to(torch.uint8)).dequantize(), expected.to(BF16))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("magnitude", [0, 1e-7, 1, 1e4])
def test_int4_error_is_at_most_half_a_step(dtype, magnitude):
    dense = (torch.randn(2, 5, 128) * magnitude).to(dtype)
    dense[0] = dense[0].abs()
    weight = quantize_weight(dense, group_size=64)
    steps = weight.scales[..., :5, 0].mT.float().repeat_interleave(64, -1)
    assert ((weight.dequantize(FP32) - dense).abs() <= 0.5001 * steps).all()
    assert steps.max() <= 2 * dense.abs().max().float() / 14 + 2**-24


def test_mxfp4_rounds_to_nearest_even_and_never_saturates():
    dense = torch.zeros(3, 32)
    dense[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, -3.5, -5])
    dense[1, :2] = torch.tensor([7.9, 1.1]) * 2**-100
    result = quantize_weight(dense, "mxfp4").dequantize(FP32)
    assert result[0, :8].tolist() == [6, 0, 1, 1, 2, 2, -4, -4]
    assert (result[1, :2] * 2.0**100).tolist() == [8, 1]
    assert torch.equal(quantize_weight(result, "mxfp4").dequantize(FP32), result)


def test_weight_is_a_module_whose_state_can_be_converted_and_loaded():
    weight, other = (quantize_weight(torch.randn(8, 128).to(dtype)) for dtype in (BF16, FP16))
    other.load_state_dict(weight.state_dict())
    assert torch.equal(other.dequantize(FP32), weight.dequantize(FP32))
    assert (weight.half().dequantize().dtype, weight.shape) == (FP16, (8, 128))


CASES = {
    "int4": ("sm_90", "int4", 128, BF16, (5, 600, 384), Config("hopper", 128, 16, 256, 0, True)),
    "group sums": ("sm_90", "int4", 64, FP16, (11, 70, 832), Config("hopper", 64, 16, 256, 2, True, splits=2)),
    "mxfp4 sums": ("sm_90", "mxfp4", 32, BF16, (5, 130, 288), Config("hopper", 128, 16, 256, 0, True)),
    "small groups": ("sm_90", "int4", 32, FP16, (20, 70, 544), Config("hopper", 64, 32, 256, 0, True, splits=2)),
    "shallow steps": ("sm_90", "int4", 128, BF16, (150, 130, 256), Config("hopper", 128, 144, 64, 0, True)),
    "mxfp4": ("sm_90", "mxfp4", 32, BF16, (70, 200, 288), Config("hopper", 128, 80, 128, 0, True, True)),
    "portable int4": ("sm_80", "int4", 64, BF16, (5, 130, 192), Config("portable", 16, 128, 64, 0)),
    "portable mxfp4": ("sm_100", "mxfp4", 32, FP16, (70, 72, 288), Config("portable", 64, 128, 64, 0, splits=2)),
}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_config(name, on_gpu):
    """A row of `a` that selects one column must reproduce the dequantized weights exactly."""
    target, format, group_size, dtype, (m, n, k), config = CASES[name]
    if on_gpu:
        skip_unless_gpu_supports(config)
    device = "cuda" if on_gpu else "cpu"
    a, weight = (
        torch.randn(m, k).to(device, dtype),
        quantize_weight(torch.randn(n, k).to(device, dtype), format, group_size=group_size),
    )
    a[0] = torch.arange(k) == k - 3
    kwargs = {"options": Options(config=config._replace(is_dynamic=True)), "scale_b": weight.scales}
    with contextlib.nullcontext() if on_gpu else run_on_executor(make_small_target(target)):
        result = multiply(a, weight.words.T, **kwargs)
        assert_shared_memory_is_exact(a, weight.words.T, **kwargs)
    is_unrounded = config.family == "hopper" and config.columns <= 16
    assert_matmul_close(result, a, weight.dequantize(FP32 if is_unrounded else dtype).T)
    assert torch.equal(result[0], weight.dequantize(dtype)[:, k - 3])


def test_column_major_activations_and_out(device):
    # With powers of two as scales, the reference is the same whether or not the selected tile rounds the weights.
    scales = torch.exp2(-torch.randint(4, (40, 1))).to(BF16)
    a, weight = torch.randn(128, 72).to(device, BF16).T, QuantizedWeight.from_int4(torch.randint(16, (40, 128)), scales)
    weight = weight.to(device)
    out = torch.empty(72, 40, device=device)
    assert tritonkit.matmul(a, weight.T, activation="relu", out_dtype=FP32, out=out) is out
    assert_matmul_close(out, a, weight.dequantize().T, None, "relu")


def test_every_mxfp4_code_and_exponent_is_decoded(device):
    exponents = torch.arange(253, device=device).to(torch.uint8)[:, None]
    blocks = (torch.arange(16, device=device) * 0x11).to(torch.uint8).expand(253, 16)
    weight = QuantizedWeight.from_mxfp4(blocks, exponents)
    a = torch.eye(32, device=device, dtype=BF16)[::2].contiguous()
    assert torch.equal(tritonkit.matmul(a, weight.T), weight.dequantize()[:, ::2].T)


def test_layer_with_reordered_columns_compiles_and_has_gradients(device):
    codes, zero_points, scales = make_int4_parts(k=128, group_size=128 // 2)
    parts = pack_int32(codes.T).T, pack_int32(zero_points), scales.round().exp2() / 32, torch.randperm(128) // 64
    weight = QuantizedWeight.from_gptq(*parts, checkpoint_format="gptq_v2").to(device)
    x, bias = (torch.randn(shape).to(device, FP16).requires_grad_() for shape in [(2, 3, 128), (24,)])

    def apply_layer(x):
        return tritonkit.matmul(x, weight.T, bias=bias)

    compiled = torch.compile(apply_layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    result, dense = compiled(x), weight.dequantize()
    assert_matmul_close(result, x, dense.T, bias)
    x_gradient, bias_gradient = torch.autograd.grad(result, (x, bias), gradient := torch.randn_like(result))
    assert_matmul_close(x_gradient, gradient, dense)
    torch.testing.assert_close(bias_gradient, gradient.sum((0, 1)))
    with torch.no_grad():
        assert torch.equal(apply_layer(x[0, 0]), result[0, 0])


WEIGHT = quantize_weight(torch.ones(8, 128, dtype=BF16))
A, CODES, SCALES = torch.ones(2, 128, dtype=BF16), torch.ones(8, 64, dtype=torch.int32), torch.ones(8, 2).half()
BYTES = CODES.to(torch.uint8)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: tritonkit.matmul(A, WEIGHT), "pass weight.T"),
        (lambda: tritonkit.matmul(A[:, :64], WEIGHT.T), r"cannot be multiplied \(\[2, 64\] and \[128, 8\]\)"),
        (lambda: tritonkit.matmul(A.half(), WEIGHT.T), "a is torch.float16, but the scales .* are torch.bfloat16"),
        (lambda: tritonkit.matmul(A.float(), WEIGHT.T), "a must be torch.float16 or torch.bfloat16"),
        (lambda: tritonkit.matmul(A, WEIGHT.T, scale_a=SCALES), "must be None"),
        (lambda: tritonkit.matmul(A, quantize_weight(A[None]).T), "must be a matrix, but it is 3D"),
        (lambda: tritonkit.matmul(A, QuantizedWeight(WEIGHT.words, WEIGHT.scales[:, :8]).T), "not in the contiguous"),
        (lambda: quantize_weight(A, "nf4"), "format must be int4 or mxfp4"),
        (lambda: quantize_weight(A, group_size=96), "divides K = 128, but is 96"),
        (lambda: quantize_weight(A, "mxfp4", group_size=64), "must be 32 for mxfp4"),
        (lambda: quantize_weight(A / 0), "infinite or NaN"),
        (lambda: quantize_weight(A[0]), "at least 2D"),
        (lambda: QuantizedWeight.from_int4(CODES * 16, SCALES), "codes must be from 0 to 15, but ranges from 16"),
        (lambda: QuantizedWeight.from_int4(CODES, SCALES.float()), "scales must be torch.float16 or"),
        (lambda: QuantizedWeight.from_int4(CODES, SCALES[:4]), "one scale for each group"),
        (lambda: QuantizedWeight.from_int4(CODES, SCALES, CODES), r"zero_points must have shape \[8, 2\]"),
        (lambda: QuantizedWeight.from_gptq(CODES[:, :8], CODES[:2, :1], SCALES.T, CODES[0]), "g_idx must assign 32"),
        (lambda: QuantizedWeight.from_mxfp4(BYTES, BYTES[:, :4] * 255), "scales must be from 0 to 254"),
        (lambda: QuantizedWeight.from_mxfp4(BYTES, BYTES[:, :2]), "one scale for 32 codes"),
        (lambda: QuantizedWeight.from_mxfp4(BYTES, BYTES[None, None]), "blocks must be non-empty and at least 4D"),
    ],
)
def test_invalid_arguments_raise(function, message):
    with pytest.raises(tritonkit.TritonkitError, match=message):
        function()
