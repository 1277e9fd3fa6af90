"""Where a block does not divide a size, only the last iteration of a loop evaluates its masks."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.optimizer.cost_model import count_hot_instructions
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir

MAX_INSTRUCTION_RATIO = 0.85


@triton.jit
def negate_row(x, out, n):
    for start in range(0, n, 512):
        i = start + tl.arange(0, 512)
        tl.store(out + i, -tl.load(x + i, i < n, other=1.0), i < n)


def select_variant(optimizer, interior_tiles):
    launch = optimizer.capture_launch(lambda: negate_row[(1,)](torch.empty(5001), torch.empty(5001), 5001))
    return optimizer.get_optimizer(launch, interior_tiles=interior_tiles, launch_facts=False).select_variant(launch)


@pytest.mark.parametrize("mode", ["on", "off"])
def test_golden_ir(request, mode):
    with optimize_offline("gfx942") as optimizer:
        compiled = select_variant(optimizer, mode == "on").compiled
    module = mlir.parse_ttgir(compiled.asm["ttgir"], compiled.metadata.target)
    assert_golden(request, f"interior_loop_{mode}", format_golden_ir(module, compiled.metadata.target))


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_thresholds(target):
    with optimize_offline(target) as optimizer:
        plain, split = (select_variant(optimizer, interior_tiles) for interior_tiles in (False, True))
    assert not plain.is_variant and len(split.rewrite.edge_masks) == 1
    assert len(split.interior_costs.loops) < len(split.costs.loops)
    hot_count = count_hot_instructions(split.interior_costs, plain.costs)
    assert hot_count <= MAX_INSTRUCTION_RATIO * len(plain.costs.loop_instructions)
