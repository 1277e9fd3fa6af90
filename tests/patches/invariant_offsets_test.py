"""A loop advances the scalar base of an AMD buffer access instead of each of its offsets."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.optimizer.cost_model import count_hot_instructions
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir

MAX_INSTRUCTION_RATIO = 0.6


@triton.jit
def negate_rows(x, out, row_count, n, out_stride):
    i = tl.arange(0, 4096)
    for row in range(row_count):
        tl.store(out + row * out_stride + i, -tl.load(x + row * n + i, i < n), i < n)


def select_variant(optimizer, invariant_offsets):
    x, out = torch.empty(3, 3001), torch.empty(3, 3003)
    launch = optimizer.capture_launch(lambda: negate_rows[(1,)](x, out, 3, 3001, 3003))
    return optimizer.select_variant(launch, invariant_offsets=invariant_offsets)


@pytest.mark.parametrize("mode", ["on", "off"])
def test_golden_ir(request, mode):
    with optimize_offline("gfx942") as optimizer:
        compiled = select_variant(optimizer, mode == "on").compiled
    module = mlir.parse_ttgir(compiled.asm["ttgir"], compiled.metadata.target)
    assert_golden(request, f"invariant_offsets_{mode}", format_golden_ir(module, compiled.metadata.target))


def test_threshold():
    with optimize_offline("gfx942") as optimizer:
        off, on = (select_variant(optimizer, invariant_offsets).costs for invariant_offsets in (False, True))
    assert count_hot_instructions(on, off) <= MAX_INSTRUCTION_RATIO * len(off.loop_instructions)
