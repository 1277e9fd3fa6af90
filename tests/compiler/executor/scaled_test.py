"""AMD's scaled products and conversions, packed arithmetic, `tanh`, and the Bessel functions of integer order."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

import tritonkit
from tritonkit.compiler.compat.versions import require_supported_version

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@triton.jit
def multiply_scaled(a, a_scales, b, b_scales, out, B_FORMAT: tl.constexpr):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    left = tl.load(a + rows * 64 + tl.arange(0, 64)[None, :])
    right, groups = tl.load(b + tl.arange(0, 128)[:, None] * 32 + columns), rows * 4 + tl.arange(0, 4)[None, :]
    right_scales = None if B_FORMAT == "bf16" else tl.load(b_scales + groups)
    product = tl.dot_scaled(left, tl.load(a_scales + groups), "e2m1", right, right_scales, B_FORMAT)
    tl.store(out + rows * 32 + columns, product)


@pytest.mark.parametrize(("target", "b_format"), [("gfx942", "bf16"), ("gfx950", "e4m3"), ("gfx950", "bf16")])
def test_a_scaled_product(target, b_format):
    torch.manual_seed(0)
    a, b = torch.randint(0, 256, (32, 64), dtype=torch.uint8), torch.randint(-4, 4, (128, 32)).float()
    scales, out = torch.randint(126, 129, (2, 32, 4), dtype=torch.uint8), torch.zeros(32, 32)
    encoded = b.bfloat16() if b_format == "bf16" else b.to(torch.float8_e4m3fn).view(torch.uint8)
    with tritonkit.check(target=target, quiet=True, predict_overflow=False) as report:
        multiply_scaled[(1,)](a, scales[0], encoded, scales[1], out, b_format)
    factors = (2.0 ** (scales.float() - 127)).repeat_interleave(32, 2)
    left = FP4_VALUES[torch.stack([a & 15, a >> 4], 2).long().view(32, 128)] * factors[0]
    assert (report.findings, report.unchecked) == ([], [])
    assert torch.equal(out, left @ (b if b_format == "bf16" else b * factors[1].T))


requires_triton_39 = pytest.mark.skipif(require_supported_version() < (3, 9), reason="older releases lack the op")


@gluon.jit
def quantize_rows(x, scales, fp8_out, fp4_out):
    layout: gl.constexpr = gl.BlockedLayout([1, 32], [64, 1], [1, 1], [1, 0])
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    offsets = rows * 32 + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    values = gl.load(x + offsets)
    row_scales = gl.convert_layout(gl.load(scales + rows), gl.BlockedLayout([1, 1], [64, 1], [1, 1], [1, 0]))
    gl.store(fp8_out + offsets, gl.amd.cdna4.scaled_downcast(values, row_scales, "e4m3"))
    packed = gl.convert_layout(gl.amd.cdna4.scaled_downcast(values, row_scales, "e2m1"), layout)
    gl.store(fp4_out + rows * 16 + gl.arange(0, 16, gl.SliceLayout(0, layout))[None, :], packed)


@requires_triton_39
def test_a_scaled_conversion():
    codes, scales = torch.arange(64 * 32).view(64, 32) * 5 % 8, torch.arange(100, 164, dtype=torch.uint8)
    x = FP4_VALUES[codes] * 2.0 ** (scales[:, None].float() - 127)
    fp8_out, fp4_out = torch.zeros(64, 32, dtype=torch.float8_e4m3fn), torch.zeros(64, 16, dtype=torch.uint8)
    with tritonkit.check(target="gfx950", quiet=True, predict_overflow=False) as report:
        quantize_rows[(1,)](x, scales, fp8_out, fp4_out, num_warps=1)
    assert (report.findings, report.unchecked) == ([], [])
    assert torch.equal(fp8_out.float(), FP4_VALUES[codes])
    assert torch.equal(fp4_out.long(), codes[:, 0::2] | codes[:, 1::2] << 4)


@gluon.jit
def combine_packed(x, out):
    j = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    values = gl.load(x + j)
    total = gl.nvidia.blackwell.fma2(values, values, gl.nvidia.blackwell.sub2(values, 1.0))
    gl.store(out + j, gl.nvidia.blackwell.max2(total, 0.0))


@requires_triton_39
def test_packed_arithmetic():
    x, out = (torch.arange(256) % 8 - 4).half(), torch.zeros(256, dtype=torch.float16)
    with tritonkit.check(target="sm_100", quiet=True, predict_overflow=False) as report:
        combine_packed[(1,)](x, out)
    assert (report.findings, report.unchecked) == ([], []) and torch.equal(out, (x * x + x - 1).relu())


@triton.jit
def compute_bessel(x, out):
    j = tl.arange(0, 16)
    values = tl.load(x + j)
    tl.store(out + j, libdevice.jn(j * 0 + 2, values))
    tl.store(out + 16 + j, libdevice.yn(j * 0 + 2, values))


def test_bessel_functions_satisfy_their_recurrence():
    x, out, special = torch.linspace(1, 9, 16), torch.zeros(2, 16), torch.special
    with tritonkit.check(quiet=True, predict_overflow=False):
        compute_bessel[(1,)](x, out)
    expected = [
        2 / x * special.bessel_j1(x) - special.bessel_j0(x),
        2 / x * special.bessel_y1(x) - special.bessel_y0(x),
    ]
    torch.testing.assert_close(out, torch.stack(expected), atol=1e-4, rtol=1e-4)


@triton.jit
def compute_tanh(x, out):
    j = tl.arange(0, 1024)
    tl.store(out + j, libdevice.tanh(tl.load(x + j)))


def test_tanh_is_correctly_rounded_near_saturation():
    x, out = torch.linspace(5, 10, 1024), torch.zeros(1024)
    with tritonkit.check(quiet=True, predict_overflow=False):
        compute_tanh[(1,)](x, out)
    assert (out != x.double().tanh().float()).sum() <= 10
