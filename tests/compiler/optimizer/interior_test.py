"""A kernel whose interior tiles run without masks gives identical bits, for any sizes."""

import functools
import random

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.executor.executor import create_memory, execute_launch
from tritonkit.compiler.ir.portable import normalize_amd_ops
from tritonkit.tests.compiler.optimizer.offline import assert_bit_identical_on_gpu, assert_same_bytes, optimize_offline
from tritonkit.tests.faults.harness import find_marked_lines
from tritonkit.tools.bench.workloads import masked


@triton.jit(do_not_specialize=["start", "stop", "size"])
def loop_masks(out, start: tl.int64, stop: tl.int64, size: tl.int64, TYPE: tl.constexpr):
    lane, size, total = tl.arange(0, 64), size.to(TYPE), tl.zeros((64,), tl.int32)
    for first in range(start.to(TYPE), stop.to(TYPE), 64):
        total = total * 3 + tl.where(first + lane < size, 1, 0)  # removed
        total += tl.where(2 * first + lane >= 2 * size, 5, 0)  # removed
        total += tl.where((first - lane).to(tl.int64) >= 0, 7, 0)  # removed
        total += tl.where(first + lane == size, 11, 0)
        total += tl.where(first * lane > size, 13, 0)
        total += tl.where(first + lane < tl.load(out + lane), 17, 0)
    tl.debug_barrier()
    tl.store(out + lane, total)


@triton.jit(do_not_specialize=["start", "stop", "size"])
def program_masks(out, start: tl.int64, stop: tl.int64, size: tl.int64, TYPE: tl.constexpr):
    lane = tl.arange(0, 64)
    i = tl.program_id(0) * 64 + lane
    total = tl.where(start.to(TYPE) + i < size.to(TYPE), 1, 0)  # removed
    total += tl.where((start.to(TYPE) + i).to(tl.int64) <= stop, 2, 0)  # removed
    total += tl.where(lane < size, 4, 0)
    tl.store(out + i, total)


def build_rewrite(optimizer, launch):
    return optimizer.get_optimizer(launch, true_alignment=False).unaligned.build_interior_rewrite([])


def sample_bounds(generator, bits):
    """Return a start, a stop and a size that are near each other, or near a limit of a `bits`-bit integer."""
    limit = 1 << bits - 1
    anchors = [0, 0, 0, 500, -limit, limit, limit // 2, -limit // 2, min(limit, 1 << 36), 1 << 31]
    start = generator.choice(anchors) + generator.randrange(-300, 300)
    size = generator.choice([start, start, *anchors]) + generator.randrange(-100, 400)
    stop = start + generator.randrange(-70, 400)
    return [max(-limit, min(value, limit - margin)) for value, margin in [(start, 1), (stop, 65), (size, 1)]]


@pytest.mark.parametrize("dtype", [tl.int32, tl.int64], ids=str)
@pytest.mark.parametrize("kernel", [loop_masks, program_masks], ids=["loop", "program"])
def test_random_bounds_give_identical_bytes(kernel, dtype):
    generator, out, module = random.Random(0), torch.zeros(256, dtype=torch.int32), None
    with optimize_offline("gfx942") as optimizer:
        for _ in range(200):
            bounds, grid = sample_bounds(generator, dtype.int_bitwidth), (4 if kernel is program_masks else 1,)
            launch = optimizer.capture_launch(functools.partial(kernel[grid], out, *bounds, dtype, num_warps=1))
            if not module:
                rewrite = build_rewrite(optimizer, launch)
                lines = {launch.kernel.get_source_line(op, rewrite.module).line for op in rewrite.edge_masks}
                assert lines == find_marked_lines(kernel, fault="removed")
                module = normalize_amd_ops(rewrite.module)
            assert_same_bytes(launch, module)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [(loop_masks, [8 * (9 + 3 + 1), 0, 0, 0]), (program_masks, [7, 7, 7, 0])],
    ids=["loop", "program"],
)
def test_exactly_the_interior_tiles_run_without_masks(kernel, expected):
    """Make the edge code unobservable, so that the output shows which tiles ran the interior code."""
    out = torch.zeros(256, dtype=torch.int32)
    with optimize_offline("gfx942") as optimizer:
        grid = (4 if kernel is program_masks else 1,)
        launch = optimizer.capture_launch(lambda: kernel[grid](out, 64, 1000, 64 + 3 * 64 + 63, tl.int32, num_warps=1))
        module = normalize_amd_ops(build_rewrite(optimizer, launch).module)
    if kernel is loop_masks:
        edge_loop = [op for op in module.top.walk() if op.name == "scf.for"][1]
        edge_loop.operands[1] = edge_loop.operands[0]
    else:
        del next(op for op in module.top.walk() if op.name == "scf.if").get_body(1).ops[:-1]
    execute_launch(launch, launch.args[:4], create_memory(launch.args[:4], include_live_tensors=False), None, module)
    assert out[::64].tolist() == expected


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_80"])
def test_random_pipelined_matmuls_give_identical_bytes(target):
    generator = random.Random(0)
    with optimize_offline(target) as optimizer:
        for k in [0, 16, *generator.sample(range(32, 320, 16), 4)]:
            x, y, out = (torch.randn(shape).half() for shape in [(48, k), (k, 32), (48, 32)])
            launcher = functools.partial(masked.masked_matmul[(2,)], x, y, out, 48, 32, k, k, 32, 32, 32, 32, 32, 2)
            launch = optimizer.capture_launch(launcher)
            assert_same_bytes(launch, normalize_amd_ops(build_rewrite(optimizer, launch).module))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [loop_masks, program_masks], ids=["loop", "program"])
def test_random_bounds_are_bit_identical_on_gpu(kernel):
    generator, out = random.Random(0), torch.zeros(256, dtype=torch.int32, device="cuda")
    for _ in range(50):
        launcher = kernel[(4 if kernel is program_masks else 1,)]
        assert_bit_identical_on_gpu(functools.partial(launcher, out, *sample_bounds(generator, 32), tl.int32), out)
