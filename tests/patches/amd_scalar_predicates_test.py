"""TDM predicates stay in scalar registers, and a loop with a proven nonzero trip count needs no zero-trip branch."""

import itertools
import operator

import numpy as np
import pytest
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.gfx1250 import tdm

from tritonkit.compiler.amd.predicates import make_predicates_scalar
from tritonkit.compiler.ir.printer import to_text
from tritonkit.compiler.optimizer.variant_selector import rewrite_kernel
from tritonkit.kernels.amd_gemm import PREDICATE_DTYPE, gemm
from tritonkit.tests.compiler.optimizer.offline import optimize_offline
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir

RELEASE = triton.__version__.rpartition(".")[0]
HAS_WIDE_PREDICATES = RELEASE != "3.6"  # In 3.6 a predicate is an i1, which lowering extends.
MIN_CODE_REDUCTION = {"3.8": 0.25, "3.9": 0.20}


def make_square_matrix(size):
    return torch.empty(size, size, dtype=torch.half)


def count_readfirstlanes(costs):
    return sum(instruction.is_readfirstlane for instruction in costs.loop_instructions)


@pytest.mark.parametrize("mode", ["on", "off", "on_with_assumptions"])
def test_golden_ir(request, mode):
    with optimize_offline("gfx1250") as optimizer:
        launch = optimizer.capture_launch(lambda: gemm(make_square_matrix(128), make_square_matrix(128), (32, 32, 32)))
        assumptions = optimizer.get_valid_assumptions(launch) if mode == "on_with_assumptions" else []
        module = rewrite_kernel(
            launch.kernel, assumptions, use_llvm_assumptions=True, scalar_predicates=mode != "off"
        ).module
    assert_golden(request, f"amd_gemm_{mode}", format_golden_ir(module, launch.kernel.compiled.metadata.target))


def test_thresholds():
    with optimize_offline("gfx1250") as optimizer:
        launch = optimizer.capture_launch(lambda: gemm(make_square_matrix(1024), make_square_matrix(1024)))
        plain, optimized = optimizer.get_selector(launch).plain.costs, optimizer.select_variant(launch).costs
    assert len(plain.loops) == len(optimized.loops) == 1
    assert optimized.code_bytes < (1 - MIN_CODE_REDUCTION.get(RELEASE, 0)) * plain.code_bytes
    assert optimized.occupancy >= plain.occupancy
    if RELEASE == "3.8":
        assert count_readfirstlanes(plain) > 0
    if HAS_WIDE_PREDICATES:
        assert count_readfirstlanes(optimized) == 0


@pytest.mark.skipif(RELEASE not in ("3.7", "3.8"), reason="only 3.7 and 3.8 emit readfirstlane in this loop")
def test_only_scalar_predicates_option_removes_readfirstlane():
    with optimize_offline("gfx1250") as optimizer:
        launch = optimizer.capture_launch(lambda: gemm(make_square_matrix(128), make_square_matrix(128), (32, 32, 32)))
        counts = {
            (use_scalar_predicates, use_assumptions): count_readfirstlanes(
                optimizer.select_variant(
                    launch, scalar_predicates=use_scalar_predicates, launch_facts=use_assumptions
                ).costs
            )
            for use_scalar_predicates, use_assumptions in itertools.product([True, False], repeat=2)
        }
    assert all((count == 0) == use_scalar_predicates for (use_scalar_predicates, _), count in counts.items()), counts


@gluon.jit
def copy_if(source, target, row, predicate):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    register_layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    tile = gl.allocate_shared_memory(gl.float32, [4, 8], layout, gl.zeros([4, 8], gl.float32, register_layout))
    tdm.async_load(tdm.make_tensor_descriptor(source, (4, 8), (8, 1), (4, 8), layout), [0, 0], tile, pred=predicate)
    tdm.async_wait(0)
    tdm.async_store(tdm.make_tensor_descriptor(target, (64, 8), (8, 1), (4, 8), layout), [4 * row, 0], tile)
    tdm.async_wait(0)


@gluon.jit(do_not_specialize=["x", "y"])
def copy_for_each_comparison(source, target, x: gl.int64, y: gl.int64, SIGNED: gl.constexpr, UNSIGNED: gl.constexpr):
    a, b, c, d = x.to(SIGNED), y.to(SIGNED), x.to(UNSIGNED), y.to(UNSIGNED)
    conditions = (a == b, a != b, a < b, a <= b, a > b, a >= b, c < d, c <= d, c > d, c >= d, (a < b) ^ (c < d))
    for row in gl.static_range(len(conditions)):
        copy_if(source, target, row, conditions[row].to(PREDICATE_DTYPE))


@pytest.mark.parametrize("bits", [32, 64])
def test_predicates_are_exact_at_the_limits(bits):
    sign_bit = 1 << bits - 1
    types = (gl.int32, gl.uint32) if bits == 32 else (gl.int64, gl.uint64)
    comparisons = [operator.lt, operator.le, operator.gt, operator.ge]
    source, target = torch.ones(4, 8), torch.zeros(16, 32)
    with optimize_offline("gfx1250") as optimizer:
        for x, y in itertools.product([-sign_bit, -sign_bit + 1, -2, -1, 0, 1, sign_bit - 2, sign_bit - 1], repeat=2):
            optimizer.assert_same_results(lambda: copy_for_each_comparison[(1,)](source, target, x, y, *types))  # noqa: B023
            signed, unsigned = (
                [compare(*pair) for compare in comparisons]
                for pair in [(x, y), np.mod([x, y], 2 * sign_bit, dtype=object)]
            )
            assert target[:11, 0].tolist() == [x == y, x != y, *signed, *unsigned, signed[0] != unsigned[0]]
        assert make_predicates_scalar(optimizer.launches[0].kernel.read_module()) == 11 * HAS_WIDE_PREDICATES


@gluon.jit
def copy_with_unmatched_predicate(source, target, n, KIND: gl.constexpr):
    if KIND == "not a predicate":
        copy_if(source, target, (n > 3).to(gl.int32), gl.to_tensor(True).to(PREDICATE_DTYPE))
    elif KIND == "floats":
        copy_if(source, target, 0, (gl.load(source) > 0.5).to(PREDICATE_DTYPE))
    elif KIND == "bytes":
        copy_if(source, target, 0, (n.to(gl.int8) > gl.program_id(0).to(gl.int8)).to(PREDICATE_DTYPE))
    else:
        copy_if(source, target, 0, (n & 1).to(PREDICATE_DTYPE))


@pytest.mark.parametrize("kind", ["not a predicate", "floats", "bytes", "already arithmetic"])
def test_unmatched_predicates_are_unchanged(kind):
    with optimize_offline("gfx1250") as optimizer:
        kernel = optimizer.capture_launch(
            lambda: copy_with_unmatched_predicate[(1,)](torch.ones(4, 8), torch.zeros(64, 8), 5, kind)
        ).kernel
    module = kernel.read_module()
    assert make_predicates_scalar(module) == 0
    assert to_text(module) == to_text(kernel.read_module())
