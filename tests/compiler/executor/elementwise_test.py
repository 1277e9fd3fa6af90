"""Arithmetic, math and conversions, compared with torch. The same tests run on the GPU to validate the references."""

# ruff: noqa: RUF005  # Triton cannot unpack into a tuple.

import math
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonkit.tools.checker.session import collect_report
from tritonkit.tools.checker.settings import Settings

N = 64
INF, NAN = math.inf, math.nan


@triton.jit
def store_rows(out, results):
    for n in tl.static_range(len(results)):
        tl.store(out + n * 64 + tl.arange(0, 64), results[n])


def check_kernel(backend, kernel, inputs, expected, expected_kinds=(), **tolerances):
    out = backend.zeros(len(expected), N, dtype=expected[0].dtype)
    with backend.check_clean(expected_kinds=expected_kinds):
        kernel[(1,)](*(x.to(backend.device) for x in inputs), out)
    for row, (actual, expected_row) in enumerate(zip(out.cpu(), expected, strict=True)):
        torch.testing.assert_close(
            actual, expected_row.to(actual.dtype), equal_nan=True, msg=f"row {row}: {{}}".format, **tolerances
        )


@triton.jit
def integer_ops(x, y, out):
    a, b = tl.load(x + tl.arange(0, 64)), tl.load(y + tl.arange(0, 64))
    basic = (a + b, a - b, a * b, a // b, a % b, a & b, a | b, a ^ b, ~a, a << (b & 3), a >> (b & 3))
    comparisons = (tl.minimum(a, b), tl.maximum(a, b), tl.abs(a), a < b, a <= b, a > b, a >= b, a == b, a != b)
    store_rows(out, basic + comparisons)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8])
def test_integer_ops(backend, dtype):
    limits = torch.iinfo(dtype)
    a, b = (torch.randint(limits.min + 1, limits.max, (N,), dtype=dtype) for _ in range(2))
    b[:20], b[20] = (b[:20] % 7) + 1, a[20]
    b[b == 0] = 3
    expected = [a + b, a - b, a * b, a.div(b, rounding_mode="trunc"), a.fmod(b), a & b, a | b, a ^ b, ~a]
    expected += [a << (b & 3), a >> (b & 3), a.minimum(b), a.maximum(b), a.abs()]
    check_kernel(backend, integer_ops, [a, b], [*expected, a < b, a <= b, a > b, a >= b, a == b, a != b])


@triton.jit
def unsigned_ops(x, y, out):
    a, b = tl.load(x + tl.arange(0, 64)).to(tl.uint32), tl.load(y + tl.arange(0, 64)).to(tl.uint32)
    wide = (a.to(tl.uint64) << 32) + b
    store_rows(
        out,
        (
            a // b,
            a % b,
            a >> 5,
            tl.maximum(a, b),
            a < b,
            tl.umulhi(a, b),
            tl.umulhi(wide, wide) >> 1,
            (a < b) + (a < 9),
        ),
    )


def test_unsigned_ops(backend):
    a, b = torch.randint(1, 2**32, (2, N))
    high = torch.tensor([x * y >> 32 for x, y in zip(a.tolist(), b.tolist(), strict=True)])
    square = torch.tensor([((x << 32) + y) ** 2 >> 65 for x, y in zip(a.tolist(), b.tolist(), strict=True)])
    check_kernel(
        backend, unsigned_ops, [a, b], [a // b, a % b, a >> 5, a.maximum(b), a < b, high, square, (a < b) ^ (a < 9)]
    )


@triton.jit
def float_ops(x, y, out):
    a, b = tl.load(x + tl.arange(0, 64)), tl.load(y + tl.arange(0, 64))
    extremes = (tl.minimum(a, b), tl.maximum(a, b, tl.PropagateNan.ALL), tl.clamp(a, -1, 2, tl.PropagateNan.ALL))
    store_rows(
        out,
        (a + b, a - b, a * b, a / b, -a, tl.abs(a), a < b, a >= b, a == b, a != b, tl.where(a > 0, a, b)) + extremes,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_float_ops(backend, dtype):
    a, b = torch.randn(2, N).to(dtype)
    a[:4], b[4:7] = torch.tensor([INF, -INF, NAN, 0]), torch.tensor([NAN, 0, a[6]])
    expected = [a + b, a - b, a * b, a / b, -a, a.abs(), a < b, a >= b, a == b, a != b, a.where(a > 0, b)]
    check_kernel(backend, float_ops, [a, b], [*expected, a.fmin(b), a.maximum(b), a.clamp(-1, 2)], ["nan-origin"])


@triton.jit
def compute_rational_function(x, y, out):
    j = tl.arange(0, 8192)
    a, b = tl.load(x + j), tl.load(y + j)
    tl.store(out + j, (0 - a) * b / (a + b))


def test_large_fp16_tensors_are_rounded_after_each_op():
    a, b = torch.rand(2, 8192).half() + 1
    with collect_report(Settings(use_gpu=False)):
        compute_rational_function[(1,)](a, b, out := torch.zeros_like(a))
    assert torch.equal(out, -(a * b) / (a + b))


@triton.jit
def subtract_products(x, out):
    j = tl.arange(0, 64)
    a, b, c = tl.load(x + j), tl.load(x + 64 + j), tl.load(x + 128 + j)
    tl.store(out + j, c - a * b)
    tl.store(out + 64 + j, a * c - b)


@pytest.mark.parametrize(
    ("dtype", "is_fused"), [(torch.float16, True), (torch.bfloat16, True), (torch.bfloat16, False)]
)
def test_16_bit_products_are_contracted(backend, dtype, is_fused):
    x, out = backend.randn(3, N, dtype=dtype), backend.zeros(2, N, dtype=dtype)
    with backend.check_clean():
        subtract_products[(1,)](x, out, enable_fp_fusion=is_fused)
    a, b, c = x.double() if is_fused else x
    assert torch.equal(out, torch.stack([c - a * b, a * c - b]).to(dtype))


@triton.jit
def math_ops(x, out):
    a = tl.load(x + tl.arange(0, 64))
    p = tl.abs(a) + 0.5
    exponential = (tl.exp(a), tl.exp2(a), tl.log(p), tl.log2(p), tl.sqrt(p), tl.rsqrt(p), tl.sigmoid(a))
    store_rows(
        out,
        exponential + (tl.sin(a), tl.cos(a), tl.erf(a), tl.floor(a), tl.ceil(a), tl.fma(a, p, a), a % p, tl.fdiv(a, p)),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_math_ops(backend, dtype):
    a = torch.randn(N, dtype=dtype) * 2
    p = a.abs() + 0.5
    expected = [a.exp(), a.exp2(), p.log(), p.log2(), p.sqrt(), p.rsqrt(), a.sigmoid(), a.sin(), a.cos(), a.erf()]
    check_kernel(
        backend, math_ops, [a], [*expected, a.floor(), a.ceil(), a * p + a, a.fmod(p), a / p], atol=1e-5, rtol=1e-5
    )


@triton.jit
def libdevice_ops(x, out):
    a = tl.load(x + tl.arange(0, 64))
    p, bits = tl.abs(a) + 0.5, a.to(tl.int32, bitcast=True)
    transcendental = (
        libdevice.tanh(a),
        libdevice.pow(p, a),
        libdevice.log1p(p),
        libdevice.atan2(a, p),
        libdevice.erfc(a),
    )
    special = (libdevice.tgamma(a), libdevice.normcdf(a), libdevice.round(a * 4), libdevice.fast_expf(a))
    exact = (libdevice.popc(bits), libdevice.clz(bits), libdevice.float2int_rd(a * 9), libdevice.isnan(a))
    fast = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=f,f", [a], tl.float32, True, 1)
    store_rows(
        out,
        transcendental
        + special
        + exact
        + (fast, tl.sqrt_rn(p), tl.div_rn(a, p), libdevice.add_rz(p, 16777216.0) - 16777216),
    )


def test_libdevice(backend):
    a = torch.randn(N)
    a[:2] = torch.tensor([0.125, -0.625])
    p, bits = a.abs() + 0.5, [word % 2**32 for word in a.view(torch.int32).tolist()]
    expected = [a.tanh(), p**a, p.log1p(), a.atan2(p), a.erfc(), torch.tensor([math.gamma(x) for x in a.tolist()])]
    expected += [torch.special.ndtr(a), (a.abs() * 4 + 0.5).floor() * a.sign(), a.exp()]
    expected += [torch.tensor([word.bit_count() for word in bits]), torch.tensor([32 - w.bit_length() for w in bits])]
    expected += [(a * 9).floor(), a.isnan(), a.exp2(), p.sqrt(), a / p, p // 2 * 2]
    check_kernel(backend, libdevice_ops, [a], expected, atol=1e-5, rtol=1e-4)


@triton.jit
def compute_exact_results(x, out):
    a = tl.load(x + tl.arange(0, 64))
    large_remainder = libdevice.remainder(a * 0 + 2.0**80, a * 0 + 3)
    store_rows(
        out, (tl.fma(a, a, -(a * a)), libdevice.sinpi(tl.floor(a)), libdevice.cospi(tl.floor(a) + 0.5), large_remainder)
    )


def test_float64_results_that_must_be_exact(backend):
    a = torch.randn(N, dtype=torch.float64)
    errors = a.new_tensor([float(Fraction(value) ** 2 - Fraction(value * value)) for value in a.tolist()])
    x, out = a.to(backend.device), backend.zeros(4, N, dtype=torch.float64)
    with backend.check_clean():
        compute_exact_results[(1,)](x, out)
    assert out.tolist() == [errors.tolist(), [0] * N, [0] * N, [1] * N]


@triton.jit
def convert(x, out, ROUNDING: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


FP8_E4M3, FP8_E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def run_conversion(backend, x, dtype, rounding=None):
    out = backend.zeros(N, dtype=dtype)
    with backend.check_clean():
        convert[(1,)](x.to(backend.device), out, rounding)
    return out.cpu()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *[(FP32, target) for target in (FP8_E4M3, FP8_E5M2, FP16, BF16, FP64, torch.int8, torch.int64, torch.bool)],
        *[(source, FP32) for source in (FP8_E4M3, FP8_E5M2, BF16, FP64, torch.int16, torch.uint8, torch.bool)],
        *[
            (FP16, FP8_E4M3),
            (BF16, FP8_E5M2),
            (FP8_E4M3, BF16),
            (FP16, BF16),
            (torch.int32, BF16),
            (torch.int64, torch.int8),
        ],
    ],
    ids=str,
)
def test_conversion(backend, source, target):
    x = (torch.randn(N) * 30).clamp(-120, 120).to(source)
    assert run_conversion(backend, x, target).double().tolist() == x.to(target).double().tolist()


def test_conversions_saturate(backend):
    x = torch.tensor([1e6, -1e12, 3.0, INF]).repeat(16)
    assert run_conversion(backend, x, FP8_E4M3)[:4].tolist() == [448, -448, 3, 448]
    assert run_conversion(backend, x, torch.int32)[:4].tolist() == [10**6, -(2**31), 3, 2**31 - 1]


@pytest.mark.parametrize("source", [FP32, FP16, FP64], ids=str)
def test_conversions_to_8_bits_saturate_at_16_and_truncate(backend, source):
    x = torch.tensor([200.0, 300.0, -3.0, -200.0, 40000.0, -40000.0, INF, 127.0]).repeat(8).to(source)
    assert run_conversion(backend, x, torch.int8)[:8].tolist() == [-56, 44, -3, 56, -1, 0, -1, 127]
    assert run_conversion(backend, x, torch.uint8)[:8].tolist() == [200, 44, 0, 0, 64, 0, 255, 127]


def test_rounding_toward_zero(backend):
    x = torch.randn(N)
    assert torch.equal(run_conversion(backend, x, BF16, "rtz").float(), (x.view(torch.int32) & -65536).view(FP32))


@triton.jit
def store_special_constants(unused, out):
    constants = (float("-inf"), float("nan"), -0.0, 1e-45, 3.4028234663852886e38, 0.1)
    for n in tl.static_range(6):
        tl.store(out + n * 64 + tl.arange(0, 64), tl.full((64,), constants[n], tl.float32))
    tl.store(out + 384 + tl.arange(0, 64), tl.full((64,), float("-inf"), tl.bfloat16))


def test_special_constants(backend):
    values = [-INF, NAN, -0.0, 1e-45, 3.4028234663852886e38, 0.1, -INF]
    check_kernel(
        backend,
        store_special_constants,
        [torch.zeros(1)],
        [torch.full((N,), value) for value in values],
        atol=0,
        rtol=0,
    )


@triton.jit
def generate_random(seed, out):
    store_rows(out, (tl.randint(seed, tl.arange(0, 64)) >> 1,))


def test_philox_gives_the_published_value(backend):
    out = backend.zeros(N, dtype=torch.int64)
    with backend.check_clean():
        generate_random[(1,)](0, out)
    assert out[0] == 0x6627E8D5 >> 1  # Philox4x32-10 of a zero counter and key, from Random123's test vectors.
