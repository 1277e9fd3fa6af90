"""Probes leave FMA contraction as it is, so that a checked kernel computes the same bits."""

import re

import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.gpu.instrument import instrument_kernel
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.plan import plan_instrumentation
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.tests.support.capturing import capture_launch


@triton.jit
def sum_masked_products(x, y, out, row_count):
    columns, mask = tl.arange(0, 512), tl.program_id(0) < row_count
    products = tl.load(x + columns) * tl.load(y + columns)
    tl.store(out, tl.sum(tl.where(mask, products, 0.0)))


def count_uncontracted_additions(compiled):
    return len(re.findall(r"\badd\.f32\b", compiled.asm["ptx"]))


def test_a_product_behind_a_select_stays_contracted():
    launch = capture_launch(lambda: sum_masked_products[(1,)](*torch.ones(3, 512), 2, num_warps=1))
    launch_info = LaunchInfo.from_launch(launch, Options())
    module, _ = instrument_kernel(launch_info.kernel_info, plan_instrumentation(launch_info, Options())[0])
    variant = compile_variant(launch.kernel, module)
    assert count_uncontracted_additions(variant) == count_uncontracted_additions(launch.kernel.compiled) > 0
