"""A stride that is a multiple of 8 but not of 16 still gives vector accesses and a pipelined loop."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.optimizer.cost_model import count_hot_instructions, get_access_widths
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir

MAX_INSTRUCTION_RATIO = 0.7


@triton.jit
def multiply_tile(a, b, c, stride, K):
    i, accumulator = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        lhs = tl.load(a + i[:, None] * stride + (start + i)[None, :])
        accumulator = tl.dot(lhs, tl.load(b + (start + i)[:, None] * stride + i[None, :]), accumulator)
    tl.store(c + i[:, None] * 64 + i[None, :], accumulator)


def select_variant(optimizer, true_alignment):
    a, c = torch.empty(264, 264, dtype=torch.half), torch.empty(64, 64)
    launch = optimizer.capture_launch(lambda: multiply_tile[(1,)](a, a, c, 264, 256))
    state = optimizer.get_optimizer(launch, true_alignment=true_alignment, launch_facts=False)
    return state.select_variant(launch)


def read_module(variant):
    return mlir.parse_ttgir(variant.compiled.asm["ttgir"], variant.compiled.metadata.target)


@pytest.mark.parametrize("mode", ["on", "off"])
def test_golden_ir(request, mode):
    with optimize_offline("sm_90") as optimizer:
        variant = select_variant(optimizer, mode == "on")
    module = read_module(variant)
    assert any(op.has_trait(Trait.ASYNC_COPY) for op in module.top.walk()) == (mode == "on")
    assert_golden(request, f"alignment_matmul_{mode}", format_golden_ir(module, variant.compiled.metadata.target))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_thresholds(target):
    with optimize_offline(target) as optimizer:
        plain, aligned = (select_variant(optimizer, true_alignment).costs for true_alignment in (False, True))
    assert [set(get_access_widths(costs.loop_instructions)) for costs in (plain, aligned)] == [{2}, {16}]
    assert count_hot_instructions(aligned, plain) <= MAX_INSTRUCTION_RATIO * len(plain.loop_instructions)


@triton.jit
def normalize_row(x, out, width):
    columns = tl.arange(0, 2048)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(x + offsets, columns < width, other=0.0)
    tl.store(out + offsets, row * tl.rsqrt(tl.sum(row * row)), columns < width)


@pytest.mark.parametrize(("mode", "access_width"), [("on", 16), ("off", 4)])
def test_golden_ir_of_a_sum_of_products(request, mode, access_width):
    with optimize_offline("sm_90") as optimizer:
        launch = optimizer.capture_launch(
            lambda: normalize_row[(4,)](torch.empty(4, 1500), torch.empty(4, 1500), 1500, enable_fp_fusion=True)
        )
        state = optimizer.get_optimizer(launch, true_alignment=mode == "on", launch_facts=False, interior_tiles=False)
        variant = state.select_variant(launch)
    assert min(get_access_widths(variant.costs.instructions)) == access_width
    golden_ir = format_golden_ir(read_module(variant), variant.compiled.metadata.target)
    assert_golden(request, f"alignment_sum_{mode}", golden_ir)
