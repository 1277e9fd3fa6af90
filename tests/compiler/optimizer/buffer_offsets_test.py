"""Advancing the base of an AMD buffer access, instead of its offsets, accesses the same addresses."""

import functools
import random

import torch
import triton
import triton.language as tl

from tritonkit.compiler.optimizer.assumptions import AssumptionKind
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tests.faults.harness import find_marked_lines


@triton.jit(do_not_specialize=["first", "stop", "stride", "shift"])
def copy_tiles(x, out, first, stop, stride, shift):
    lane = tl.arange(0, 256)
    pointers, fanned = x + lane, lane
    for index in range(first, stop, 2):
        total = tl.load(pointers)  # advances
        total += 2 * tl.load(x + (index.to(tl.int64) * stride + lane))  # advances
        total += 3 * tl.load(x + (4000 - 3 * index + lane))  # advances
        total += 5 * tl.load(x + (index * 8 + lane - shift), index * 8 + lane >= shift, other=0)  # advances
        total += 7 * tl.load(x + (index * index + lane))
        total += 11 * tl.load(x + index * lane)
        total += 13 * tl.load(x + (index % 3 + lane))
        total += 17 * tl.load(x + fanned)
        tl.store(out + (index * 257 + lane), total)  # advances
        pointers += stride
        fanned += lane


def make_launcher(*integers):
    tensors = torch.arange(1 << 14, dtype=torch.int32), torch.zeros(1 << 14, dtype=torch.int32)
    return functools.partial(copy_tiles[(1,)], *tensors, *integers, num_warps=1)


def get_rewritten_lines(optimizer, launcher):
    launch = optimizer.capture_launch(launcher)
    ops = list(optimizer.get_selector(launch).module.top.walk())
    return {
        launch.kernel.get_source_line(ops[assumption.op_index]).line
        for assumption in optimizer.get_valid_assumptions(launch)
        if assumption.kind is AssumptionKind.OFFSETS_IN_RANGE
    }


def test_only_uniformly_advancing_offsets_in_range_are_rewritten():
    with optimize_offline("gfx942") as optimizer:
        in_range, negative, too_large = (
            get_rewritten_lines(optimizer, make_launcher(0, 20, stride, shift))
            for stride, shift in [(5, 0), (5, 1), (1 << 26, 0)]
        )
    assert in_range == find_marked_lines(copy_tiles, fault="advances")
    first_line = min(in_range)
    assert in_range - negative == {first_line + 3} and in_range - too_large == {first_line, first_line + 1}


def test_random_loops_give_identical_bytes():
    generator = random.Random(0)
    with optimize_offline("gfx942") as optimizer:
        for _ in range(30):
            integers = [generator.randrange(limit) for limit in (10, 40, 100, 30)]
            optimizer.assert_same_results(make_launcher(*integers))
