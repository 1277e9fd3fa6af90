"""A sum of products gets vector accesses, and rounds the same products as the plain kernel."""

import functools
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.portable import normalize_amd_ops
from tritonkit.compiler.optimizer import reduced_products, reference
from tritonkit.compiler.optimizer.cost_model import get_access_widths
from tritonkit.compiler.optimizer.fma_operands import find_rounding_pattern
from tritonkit.tests.compiler.optimizer.offline import assert_bit_identical_on_gpu, assert_same_bytes, optimize_offline


@triton.jit
def normalize_rows(x, weight, out, n, ROWS: tl.constexpr):
    i = tl.arange(0, 2048)[None, :]
    offsets = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * n + i
    value = tl.load(x + offsets, i < n, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True))
    tl.store(out + offsets, value * scale * tl.load(weight + i, i < n), i < n)


def make_launcher(dtype, tile_rows, device="cpu", row_count=4):
    x, weight, out = (torch.randn(rows, 1500, device=device) for rows in (row_count, 1, row_count))
    kernel = normalize_rows[(row_count // tile_rows,)]
    return functools.partial(kernel, x.to(dtype), weight, out, 1500, tile_rows, enable_fp_fusion=True)


def select_variant(optimizer, launcher):
    launch = optimizer.capture_launch(launcher)
    state = optimizer.get_optimizer(launch, launch_facts=False, interior_tiles=False)
    return launch, state, state.select_variant(launch)


@pytest.mark.parametrize(
    ("target", "dtype", "tile_rows"),
    [("sm_90", torch.float16, 1), ("sm_90", torch.float32, 2), ("gfx942", torch.float32, 1)],
    ids=str,
)
def test_a_sum_of_squares_gets_vector_accesses(target, dtype, tile_rows):
    with optimize_offline(target) as optimizer:
        launch, state, variant = select_variant(optimizer, make_launcher(dtype, tile_rows))
        assert min(get_access_widths(variant.costs.instructions)) >= 8, variant.rejections
        if target == "sm_90":  # The executor does not run AMD assembly.
            module = state.unaligned.reference.build_aligned_module(variant.divisors, may_alias=False)
            assert_same_bytes(launch, normalize_amd_ops(module))


def test_rounding_the_other_products_is_rejected(monkeypatch):
    def restore_swapped(module, patterns):
        swapped = {key: tuple(pattern[index ^ 1] for index in range(len(pattern))) for key, pattern in patterns.items()}
        reduced_products.restore_reduced_products(module, swapped)

    monkeypatch.setattr(reference, "restore_reduced_products", restore_swapped)
    with optimize_offline("sm_90") as optimizer:
        state = optimizer.get_optimizer(optimizer.capture_launch(make_launcher(torch.float16, 1)))
        module = state.unaligned.reference.build_aligned_module(((3, 4),), may_alias=False)
        reason = state.unaligned.reference.find_rounding_change(reference.compile_module(state.kernel, module))
    assert "arith.addf" in reason


_PTX_PROLOGUE = """
.file 1 "/triton/<op>"
.loc 1 7 0
@%p1 ld.global.b32 { %a }, [ %rd1 + 0 ];
@%p2 ld.global.b32 { %b }, [ %rd1 + 4 ];
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mul.f32 %q, %b, %b; fma.rn.f32 %s, %a, %a, %q", (False, True)),
        ("mul.f32 %q, %a, %a; fma.rn.f32 %s, %b, %b, %q", (True, False)),
        ("mov.b64 %v, {%a, %b}; mov.b64 {%c, %d}, %v; mul.f32 %q, %c, %c; fma.rn.f32 %s, %d, %d, %q", (True, False)),
        ("mul.f32 %p, %a, %a; mul.f32 %q, %b, %b; add.f32 %s, %p, %q", None),
        ("mul.f32 %q, %b, %b; mov.b32 %r, %q; fma.rn.f32 %s, %a, %a, %r", None),
        ("ld.shared.b32 %c, [%a]; mul.f32 %q, %c, %c; fma.rn.f32 %s, %a, %a, %q", None),
        ("selp.f32 %c, %a, %b, %p1; mul.f32 %q, %c, %c; fma.rn.f32 %s, %a, %a, %q", None),
    ],
)
def test_the_rounded_product_is_traced_through_ptx(body, expected):
    compiled = mock.Mock(asm={"ptx": _PTX_PROLOGUE + body.replace("; ", ";\n") + ";"})
    reduction = reduced_products.ReducedProduct(frozenset([7]), Layout(((1,),), (), ()))
    assert find_rounding_pattern(compiled, {}, reduction) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tile_rows"), [(torch.bfloat16, 1), (torch.float32, 1), (torch.float32, 2)], ids=str)
def test_sums_of_squares_are_bit_identical_on_gpu(dtype, tile_rows):
    launcher = make_launcher(dtype, tile_rows, "cuda", row_count=4096)
    assert_bit_identical_on_gpu(launcher, launcher.args[2])
