"""Reductions, scans, shape ops and dots, compared with torch."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def compute_offsets(ROWS: tl.constexpr, COLS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def apply_reductions(x, out, AXIS: tl.constexpr):
    v, i = tl.load(x + compute_offsets(32, 32)), tl.arange(0, 32)
    results = (tl.sum(v, AXIS), tl.max(v, AXIS), tl.min(v, AXIS), tl.argmax(v, AXIS), tl.argmin(v, AXIS))
    for n in tl.static_range(5):
        tl.store(out + n * 32 + i, results[n])


@pytest.mark.parametrize(
    ("dtype", "axis"), [(torch.float32, 0), (torch.float32, 1), (torch.bfloat16, 1), (torch.int8, 0)]
)
def test_reductions(backend, dtype, axis):
    x, out = backend.randint(-4, 5, 32, 32, dtype=dtype), backend.zeros(5, 32)
    with backend.check_clean():
        apply_reductions[(1,)](x, out, axis)
    x = x.float()
    assert torch.equal(out, torch.stack([x.sum(axis), x.amax(axis), x.amin(axis), x.argmax(axis), x.argmin(axis)]))


@triton.jit
def compose_affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def select_larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def apply_scans(x, y, out, REVERSE: tl.constexpr):
    i = compute_offsets(4, 32)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, tl.cumsum(a, 1, REVERSE))
    tl.store(out + 128 + i, tl.cumprod(a, 0, REVERSE))
    tl.store(out + 256 + i, tl.associative_scan((a, b), 1, compose_affine, REVERSE)[1])
    tl.store(out + 384 + i, tl.reduce(b, 1, select_larger_magnitude, keep_dims=True))
    tl.store(out + 512 + i, tl.map_elementwise(select_larger_magnitude, a, b))


@pytest.mark.parametrize("reverse", [False, True])
def test_scans_and_combine_regions(backend, reverse):
    a, b, out = backend.randn(4, 32), backend.randn(4, 32), backend.zeros(5, 4, 32)
    with backend.check_clean():
        apply_scans[(1,)](a, b, out, reverse)
    recurrence, state = torch.empty_like(a), 0
    for t in reversed(range(32)) if reverse else range(32):
        recurrence[:, t] = state = state * a[:, t] + b[:, t]
    sums, products = (
        (a.flip(1).cumsum(1).flip(1), a.flip(0).cumprod(0).flip(0)) if reverse else (a.cumsum(1), a.cumprod(0))
    )
    largest = b.gather(1, b.abs().argmax(1, keepdim=True)).expand(4, 32)
    expected = torch.stack([sums, products, recurrence, largest, a.where(a.abs() > b.abs(), b)])
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


@triton.jit
def apply_shape_ops(x, order, out):
    i = compute_offsets(8, 16)
    v = tl.load(x + i)
    even, odd = tl.split(v.reshape(8, 8, 2))
    results = (
        v.T.reshape(8, 16),
        tl.interleave(odd, even),
        tl.gather(v, tl.load(order + i), 1),
        tl.sort(v),
        tl.flip(v, 1),
    )
    for n in tl.static_range(5):
        tl.store(out + n * 128 + i, results[n])
    tl.store(out + 640 + tl.arange(0, 16), tl.histogram(tl.load(order + tl.arange(0, 128)), 16))


def test_shape_ops(backend):
    x, order, out = backend.randn(8, 16), backend.randint(0, 16, 8, 16), backend.zeros(6, 8, 16)
    with backend.check_clean():
        apply_shape_ops[(1,)](x, order, out)
    expected = [
        x.T.reshape(8, 16),
        x.view(8, 8, 2).flip(2).view(8, 16),
        x.gather(1, order.long()),
        x.sort()[0],
        x.flip(1),
    ]
    assert torch.equal(out[:5], torch.stack(expected))
    assert torch.equal(out[5, 0], order.flatten().bincount(minlength=16).float())


@triton.jit
def matmul(a, b, c, K, PRECISION: tl.constexpr):
    i = tl.arange(0, 64)
    acc = tl.zeros((64, 64), c.dtype.element_ty)
    for k in range(0, K, 64):
        lhs, rhs = tl.load(a + i[:, None] * K + k + i[None, :]), tl.load(b + i[:, None] * K + k + i[None, :])
        acc = tl.dot(lhs, rhs.T, acc, input_precision=PRECISION, out_dtype=c.dtype.element_ty)
    tl.store(c + compute_offsets(64, 64), acc)


@pytest.mark.parametrize(
    ("dtype", "result", "precision"),
    [
        (torch.float16, torch.float16, None),
        (torch.bfloat16, torch.float32, None),
        (torch.float8_e4m3fn, torch.float32, None),
        (torch.float8_e5m2, torch.float32, None),
        (torch.int8, torch.int32, None),
        (torch.float32, torch.float32, "tf32"),
        (torch.float32, torch.float32, "tf32x3"),
        (torch.float64, torch.float64, "ieee"),
    ],
    ids=str,
)
def test_pipelined_dot(backend, dtype, result, precision):
    a, b = (backend.randint(-3, 4, 64, 192).float().to(dtype) for _ in range(2))
    c = backend.zeros(64, 64, dtype=result)
    with backend.check_clean():
        matmul[(1,)](a, b, c, 192, precision, num_stages=2)
    assert torch.equal(c.double(), a.double() @ b.double().T)


@triton.jit
def batched_matmul(a, b, c):
    i = tl.arange(0, 2)[:, None, None] * 256 + compute_offsets(16, 16)[None]
    tl.store(c + i, tl.dot(tl.load(a + i), tl.load(b + i), input_precision="ieee"))


def test_batched_dot(backend):
    a, b, c = (backend.randn(2, 16, 16) for _ in range(3))
    with backend.check_clean():
        batched_matmul[(1,)](a, b, c)
    torch.testing.assert_close(c, a @ b)


@triton.jit
def scaled_matmul(a, scales, b, c):
    lhs, rhs = tl.load(a + compute_offsets(64, 32)), tl.load(b + compute_offsets(64, 64))
    tl.store(
        c + compute_offsets(64, 64),
        tl.dot_scaled(lhs, tl.load(scales + compute_offsets(64, 2)), "e2m1", rhs, None, "bf16"),
    )


def test_scaled_dot(backend):
    a, scales = (
        backend.randint(0, 256, 64, 32, dtype=torch.uint8),
        backend.randint(126, 129, 64, 2, dtype=torch.uint8),
    )
    b, c = backend.randint(-3, 4, 64, 64, dtype=torch.bfloat16), backend.zeros(64, 64)
    with backend.check_clean():
        scaled_matmul[(1,)](a, scales, b, c)
    table = backend.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = table[torch.stack([a & 15, a >> 4], 2).view(64, 64).long()]
    assert torch.equal(c, values * (2.0 ** (scales.float() - 127)).repeat_interleave(32, 1) @ b.float())


@triton.jit
def load_padded_tile(source, x, out):
    tl.store(out + compute_offsets(16, 16), source.load([8, 16]))
    block = tl.make_tensor_descriptor(x, [20, 24], [24, 1], [16, 16])
    tl.store(out + 256 + compute_offsets(16, 16), block.load([8, 16]))


def test_descriptor_loads_pad_out_of_bounds_elements(backend):
    x, out = backend.randn(20, 24), backend.zeros(2, 16, 16)
    with backend.check_clean(expected_kinds=["nan-input"]):
        load_padded_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 16], padding="nan"), x, out)
    expected = torch.stack([torch.nn.functional.pad(x[8:, 16:], (0, 8, 0, 4), value=value) for value in (torch.nan, 0)])
    torch.testing.assert_close(out, expected, equal_nan=True)


@triton.jit
def tiled_matmul(a, b, c, K):
    acc = tl.zeros((128, 128), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(a.load([tl.program_id(0) * 128, k]), b.load([k, 0]), acc)
    c.store([tl.program_id(0) * 128, 0], acc)


def test_cluster_is_one_program(backend):
    a, b = backend.randn(256, 192, dtype=torch.half), backend.randn(192, 128, dtype=torch.half)
    c = backend.zeros(256, 128)
    descriptors = map(TensorDescriptor.from_tensor, (a, b, c), ([128, 64], [64, 128], [128, 128]))
    with backend.check_clean():
        tiled_matmul[(2,)](*descriptors, 192, num_ctas=2)
    torch.testing.assert_close(c, a.float() @ b.float(), atol=1e-2, rtol=1e-3)
