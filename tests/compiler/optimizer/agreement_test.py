"""Optimized and plain kernels give bit-identical results on the executor, for any sizes."""

import itertools
import random
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.kernels import amd_gemm
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tools.bench.workloads import masked

TARGETS = ["gfx942", "gfx950", "sm_90"]
BOUNDARY_VALUES = [
    -(2**31),
    -(2**31) + 1,
    -64,
    -1,
    0,
    1,
    63,
    64,
    128,
    2**30 - 64,
    2**30,
    2**30 + 64,
    2**31 - 64,
    2**31 - 1,
]


def sample_sizes(*choices, count=12):
    """Return `count` combinations of `choices`. Pass multiples of 16, so that Triton compiles each kernel once."""
    return random.Random(0).sample(list(itertools.product(*choices)), count)


def make_half_tensor(*shape):
    return torch.randn(shape).half()


@pytest.mark.parametrize("target", TARGETS)
def test_optimized_matmul_is_bit_identical(target):
    assumption_counts = set()
    with optimize_offline(target) as optimizer:
        for m, n, k in [
            (64, 64, 128),
            (64, 64, 0),
            *sample_sizes([32, 48, 96, 160], [32, 64, 80], [0, 16, 32, 64, 112, 160]),
        ]:
            x, y, out = make_half_tensor(m, k), make_half_tensor(k, n), make_half_tensor(m, n)
            kernel = masked.masked_matmul[(triton.cdiv(m, 32) * triton.cdiv(n, 32),)]
            assumption_counts.add(
                optimizer.assert_same_results(partial(kernel, x, y, out, m, n, k, k, n, n, 32, 32, 32, 2))
            )
            torch.testing.assert_close(out, (x.float() @ y.float()).half(), atol=1e-2, rtol=1e-2)
    assert len(assumption_counts) >= 4 and max(assumption_counts) >= 8


@pytest.mark.parametrize("target", TARGETS)
def test_optimized_attention_is_bit_identical(target):
    assumption_counts = set()
    with optimize_offline(target) as optimizer:
        for queries, keys in [(64, 128), (32, 0), *sample_sizes([16, 32, 80], [16, 32, 64, 112], count=6)]:
            tensors = [make_half_tensor(2, length, 32) for length in (queries, keys, keys, queries)]
            kernel = masked.masked_attention[(triton.cdiv(queries, 32), 2)]
            assumption_counts.add(
                optimizer.assert_same_results(partial(kernel, *tensors, queries, keys, 0.25, 32, 32, 32))
            )
    assert len(assumption_counts) >= 3 and max(assumption_counts) >= 8


def test_optimized_layer_norm_is_bit_identical():
    with optimize_offline("gfx942") as optimizer:
        assumption_counts = [
            optimizer.assert_same_results(masked.build_layer_norm_problem("cpu", 3, n).launch)
            for n in (0, 16, 1024, 1040, 2048, 2049)
        ]
    # Three assumptions say that the loops run, and three that their masks are always true.
    assert assumption_counts == [3, 3, 6, 3, 6, 3]


def test_optimized_tdm_gemm_is_bit_identical():
    with optimize_offline("gfx1250") as optimizer:
        for m, n, k in [(32, 32, 0), (64, 64, 128), (48, 32, 32), (32, 80, 80), (64, 32, 16)]:
            x, y = make_half_tensor(m, k), make_half_tensor(k, n)
            assert optimizer.assert_same_results(partial(amd_gemm.gemm, x, y, (32, 32, 32), depth=3))


@triton.jit(do_not_specialize=["start", "stop", "size", "scale"])
def boundary_masks(out, start: tl.int32, stop: tl.int32, size: tl.int32, scale: tl.int32):
    lane = tl.arange(0, 64)
    out += tl.program_id(0) * 64 + lane
    total = tl.where(lane * scale + tl.program_id(0) < size, 1, 0)
    for first in range(start, stop, 64):
        total += tl.where(first + lane < size, 2, 0) + tl.where(first + lane >= stop, 256, 0)
    for step in range(tl.minimum(tl.cdiv(size, 64), 3)):
        total += tl.where(lane < size - step * 64, 65536, 0)
    tl.store(out, total)


def test_results_are_bit_identical_at_int32_boundaries():
    out, assumption_counts = torch.zeros(2, 64, dtype=torch.int32), []
    with optimize_offline("gfx942") as optimizer:
        for start, length, size in itertools.product(BOUNDARY_VALUES, [-1, 0, 64, 127], BOUNDARY_VALUES):
            stop, scale = max(min(start + length, 2**31 - 65), -(2**31)), BOUNDARY_VALUES[len(assumption_counts) % 13]
            assumption_counts.append(
                optimizer.assert_same_results(partial(boundary_masks[(2,)], out, start, stop, size, scale))
            )
    assert min(assumption_counts) == 0 and max(assumption_counts) >= 5
