"""Selection of the variant that a launch runs."""

import dataclasses
import functools
import re

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import tritonkit
from tritonkit.compiler.compat import subprocess_compile
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.isa.machine_code import compute_costs
from tritonkit.compiler.optimizer import variant_selector
from tritonkit.compiler.optimizer.assumptions import AssumptionKind, find_assumptions, fold_comparisons
from tritonkit.compiler.optimizer.cost_model import count_hot_instructions, get_rejection_reason
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver, use_virtual_driver
from tritonkit.tests.compiler.optimizer.offline import IMMEDIATE, assert_bit_identical_on_gpu, optimize_offline
from tritonkit.tests.faults.harness import find_marked_lines
from tritonkit.tools.bench.workloads import masked, problems


@triton.jit
def negate(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, -tl.load(x + i, i < n), i < n)


def make_negate_launcher(n, program_count=None, block=256, device="cpu"):
    x = torch.ones(n, device=device)
    return lambda: negate[(triton.cdiv(n, block) if program_count is None else program_count,)](x, n, block)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_variant_is_selected_only_if_its_assumptions_hold(target):
    with optimize_offline(target) as optimizer:
        launches = [
            optimizer.capture_launch(make_negate_launcher(*case))
            for case in [(1024,), (1008,), (4096,), (1024, 5), (1024, 0)]
        ]
        variants = list(map(optimizer.select_variant, launches))
    assert [variant.rewrite is not None for variant in variants] == [True, False, True, False, False]
    assert variants[0] is variants[2]
    assert len(variants[0].costs.instructions) < len(variants[1].costs.instructions)


def test_launch_facts_false_disables_assumptions():
    with optimize_offline("gfx942") as optimizer:
        assert (
            optimizer.select_variant(optimizer.capture_launch(make_negate_launcher(1024)), launch_facts=False).rewrite
            is None
        )


@triton.jit
def idioms(x, lengths, M, N):
    lane, row = tl.arange(0, 64), tl.program_id(0)
    total = tl.load(x + lane, row * 64 + lane < M)  # holds
    total += tl.load(x + lane, lane < tl.load(lengths + row))
    total += tl.where(row * 64 + lane + 1 < M, 1.0, total)
    total += tl.where(row * 64 + lane >= N, total, 3.0)  # holds
    for start in range(row * 64, N, 64):  # holds
        total += tl.load(x + start + lane, start + lane < N + 64)  # holds
    for start in range(0, (row + 1) * 64, 32):  # holds
        total += tl.load(x + start + lane, start + lane // 2 < M)  # holds
    for tile in range(row, N // 64, tl.num_programs(0)):  # holds
        total += tl.load(x + tile * 64 + lane, tile * 64 + lane < N)  # holds
    remaining, offsets = N, lane
    for _ in range(tl.cdiv(N, 64)):  # holds
        total += tl.load(x + offsets, offsets < N)  # holds
        total += tl.load(x + offsets, lane < remaining)  # holds
        total += tl.load(x + offsets, offsets + 64 < N)
        remaining, offsets = remaining - 64, offsets + 64
    tl.store(x + row * 64 + lane, total)


def test_common_idioms_are_proven_and_near_misses_are_not():
    with optimize_offline("gfx942") as optimizer:
        launch = optimizer.capture_launch(
            lambda: idioms[(4,)](torch.ones(1024), torch.ones(4, dtype=torch.int32), 256, 512)
        )
        ops = list(optimizer.get_selector(launch).module.top.walk())
        assumptions = optimizer.get_valid_assumptions(launch, invariant_offsets=False)
        lines = {launch.kernel.get_source_line(ops[assumption.op_index]).line for assumption in assumptions}
    assert {assumption.kind for assumption in assumptions} == set(AssumptionKind) - {AssumptionKind.OFFSETS_IN_RANGE}
    assert lines == find_marked_lines(idioms, fault="holds")


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_every_mask_of_a_pipelined_matmul_is_removed(target):
    with optimize_offline(target) as optimizer:
        launch = optimizer.capture_launch(masked.build_matmul_problem("cpu", 1024, 256, 512).launch)
        variant = optimizer.select_variant(launch)
        plain = optimizer.get_selector(launch).plain
    assert not [op for op in variant.rewrite.module.top.walk() if op.name == "arith.cmpi" and op.result.type.shape]
    assert count_hot_instructions(variant.costs, plain.costs) <= 0.9 * len(plain.costs.loop_instructions)


@triton.jit(do_not_specialize=["n"])
def thresholds(x, n):
    for step in tl.static_range(4):
        i = step * 256 + tl.arange(0, 256)
        tl.store(x + i, -tl.load(x + i, i < n), i < n)


def test_at_the_variant_limit_a_launch_gets_the_best_valid_variant(monkeypatch):
    monkeypatch.setattr(variant_selector, "MAX_VARIANTS", 2)
    with optimize_offline("gfx942") as optimizer:
        launches = [
            optimizer.capture_launch(functools.partial(thresholds[(1,)], torch.ones(1024), n))
            for n in (512, 1024, 768, 256)
        ]
        first_half, all_elements, three_quarters, one_quarter = map(optimizer.select_variant, launches)
        assert len(optimizer.get_selector(launches[0]).variants) == 2
    assert (len(first_half.rewrite.assumptions), len(all_elements.rewrite.assumptions)) == (2, 4)
    assert three_quarters is first_half
    assert one_quarter.rewrite is None and one_quarter.rejections == ("the kernel has reached the limit of 2 variants",)


@pytest.mark.parametrize(
    ("child_script", "reason"),
    [("import os; os.abort()", "status -6"), ("import time; time.sleep(60)", "did not finish")],
)
def test_a_compiler_crash_or_timeout_falls_back_to_the_plain_kernel(monkeypatch, tmp_path, child_script, reason):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        subprocess_compile,
        "_CHILD_SCRIPT",
        subprocess_compile._CHILD_SCRIPT.partition("import triton")[0] + child_script,
    )
    monkeypatch.setattr(subprocess_compile, "_TIMEOUT_SECONDS", 0.2 if "sleep" in child_script else 60)
    with optimize_offline("gfx942") as optimizer:
        variant = optimizer.select_variant(optimizer.capture_launch(make_negate_launcher(1024)))
    assert variant.rewrite is None and reason in variant.rejections[0]


def test_a_cached_variant_needs_no_subprocess(monkeypatch):
    for _ in range(2):
        with optimize_offline("gfx942") as optimizer:
            assert optimizer.select_variant(optimizer.capture_launch(make_negate_launcher(1024))).rewrite
        monkeypatch.setattr(subprocess_compile, "_CHILD_SCRIPT", "raise SystemExit(1)")


def test_each_cost_regression_rejects_a_variant():
    with optimize_offline("gfx942") as optimizer:
        launch = optimizer.capture_launch(masked.build_layer_norm_problem("cpu", 2, 2048).launch)
        plain, optimized = optimizer.get_selector(launch).plain.costs, optimizer.select_variant(launch).costs
    assert get_rejection_reason(plain, optimized) is None
    assert "no fewer" in get_rejection_reason(plain, plain)
    assert "loops would grow" in get_rejection_reason(optimized, plain)
    assert "occupancy" in get_rejection_reason(plain, dataclasses.replace(optimized, occupancy=plain.occupancy - 1))
    assert "spilled" in get_rejection_reason(plain, dataclasses.replace(optimized, spilled_registers=1))


def test_a_variant_that_needs_more_registers_keeps_the_plain_occupancy():
    target = dataclasses.replace(TARGETS["gfx942"], shared_bytes=1 << 20)  # So that registers limit the occupancy.
    with optimize_offline(target) as optimizer:
        launch = optimizer.capture_launch(masked.build_matmul_problem("cpu", 1024, 256, 512).launch)
        plain, variant = optimizer.get_selector(launch).plain, optimizer.select_variant(launch)
    assert variant.rewrite and variant.costs.occupancy >= plain.costs.occupancy


@triton.jit
def masked_product(x, y, out, n, KIND: tl.constexpr):
    i = tl.arange(0, 128)
    product = tl.load(x + i) * tl.load(y + i)
    if KIND == "where":
        product = tl.where(i < n, product, 0.0)
    elif KIND == "negated":
        product = tl.where(i < n, -product, 1.0)
    elif KIND == "factor":
        product *= (i < n).to(product.dtype)
    elif n > 64:
        product *= tl.load(x + i)
    tl.store(out + i, product + tl.load(out + i))


FMA_PATTERN = r"[FH]FMA|v_(pk_)?(fma|mad|mac)\w*_f"
MULTIPLY_PATTERN = r"[FH]MUL|v_(pk_)?mul_f"
PRODUCT_CASES = [
    *((kind, torch.float32) for kind in ("where", "negated", "factor", "branch")),
    ("where", torch.float16),
]


def capture_masked_product(optimizer, kind, dtype):
    x = torch.ones(128, dtype=dtype)
    return optimizer.capture_launch(lambda: masked_product[(1,)](x, x, x, 128, kind, enable_fp_fusion=True))


def count_instructions(costs, pattern):
    return sum(bool(re.match(pattern, instruction.name)) for instruction in costs.instructions)


def compile_with_unprotected_fold(kernel):
    """Return the costs of `kernel` with its comparison folded, ignoring FMA contraction."""
    module = kernel.read_module()
    (assumption,) = find_assumptions(module, allows_contraction=False)
    fold_comparisons(module, list(module.top.walk()), [assumption])
    return compute_costs(kernel, compile_variant(kernel, module))


@pytest.mark.parametrize(
    ("target", "kind", "dtype"),
    [
        *(("sm_90", kind, torch.float32) for kind in ("where", "negated", "branch")),
        *(("gfx942", "where", dtype) for dtype in (torch.float32, torch.float16)),
    ],
    ids=str,
)
def test_a_product_is_fenced_when_its_mask_is_removed(target, kind, dtype):
    with optimize_offline(target) as optimizer:
        launch = capture_masked_product(optimizer, kind, dtype)
        plain, variant = optimizer.get_selector(launch).plain, optimizer.select_variant(launch)
        unprotected = compile_with_unprotected_fold(launch.kernel)
    assert variant.rewrite is not None, variant.rejections
    assert [assumption.kind for assumption in variant.rewrite.assumptions] == [AssumptionKind.ALWAYS_TRUE]
    plain_fma_count = count_instructions(plain.costs, FMA_PATTERN)
    assert plain_fma_count == 0 or kind == "negated"  # Triton 3.6 negates by `0 - product`, which is an FMA.
    assert count_instructions(variant.costs, FMA_PATTERN) == plain_fma_count
    assert count_instructions(unprotected, FMA_PATTERN) == 1


@pytest.mark.parametrize(
    ("target", "kind", "dtype"),
    [("sm_90", "factor", torch.float32), ("gfx942", "factor", torch.float32), ("sm_90", "where", torch.float16)],
    ids=str,
)
def test_a_mask_is_kept_when_its_product_cannot_be_fenced(target, kind, dtype):
    with optimize_offline(target) as optimizer:
        launch = capture_masked_product(optimizer, kind, dtype)
        selector, variant = optimizer.get_selector(launch), optimizer.select_variant(launch)
        unprotected = compile_with_unprotected_fold(launch.kernel)
    assert selector.assumptions == []
    assert (variant.rewrite, variant.rejections) == (None, ())
    # Removing the mask would contract the multiplication that rounds the product.
    assert count_instructions(variant.costs, MULTIPLY_PATTERN) == 1
    assert count_instructions(unprotected, MULTIPLY_PATTERN) == 0


@gluon.jit
def gluon_masked_product(x, y, out, n, KIND: tl.constexpr):
    i = gl.arange(0, 256, gl.BlockedLayout([1], [64], [4], [0]))
    gl.store(out + i, gl.where(i < n, gl.load(x + i) * gl.load(y + i), 0.0) + gl.load(out + i))


@pytest.mark.parametrize("kernel", [masked_product, gluon_masked_product], ids=["triton", "gluon"])
def test_an_assumption_that_changes_contraction_is_rejected_in_machine_code(monkeypatch, kernel):
    monkeypatch.setattr(variant_selector, "fence_products", lambda *_: None)
    x = torch.ones(256)
    with optimize_offline("gfx942") as optimizer:
        launch = optimizer.capture_launch(lambda: kernel[(1,)](x, x, x, 256, "where", enable_fp_fusion=True))
        variant = optimizer.select_variant(launch)
    assert not variant.is_variant and "arith.addf on line" in variant.rejections[0]


def test_optimize_launches_the_variant_only_inside_its_block(monkeypatch):
    launched_hashes = []
    monkeypatch.setattr(
        VirtualDriver, "launcher_cls", lambda _, __, metadata: lambda *_: launched_hashes.append(metadata.hash)
    )
    with use_virtual_driver(TARGETS["gfx950"]):
        plain = make_negate_launcher(1024, block=512)()
        with tritonkit.optimize(interior_tiles=False, **IMMEDIATE):
            assert make_negate_launcher(1024, block=512)() is plain
            make_negate_launcher(1008, block=512)()
        make_negate_launcher(1024, block=512)()
    assert [hash == plain.metadata.hash for hash in launched_hashes] == [True, False, True, True]


def test_check_sees_launches_in_either_nesting_order_with_optimize():
    x = torch.ones(1000)
    with tritonkit.check("gfx942", quiet=True) as outer, tritonkit.optimize():
        negate[(4,)](x, 1024, 256)
    with tritonkit.optimize(), tritonkit.check("gfx942", quiet=True) as inner:
        negate[(4,)](x, 1024, 256)
    assert {finding.kind.value for finding in outer.errors} == {finding.kind.value for finding in inner.errors}
    assert outer.errors and inner.errors


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build_problem", "sizes"),
    [
        (masked.build_matmul_problem, [(1024, 256, 512), (1024, 256, 0), (1008, 256, 528), (1000, 264, 522)]),
        (masked.build_attention_problem, [(2, 256, 512), (2, 240, 528), (2, 250, 1002)]),
        (masked.build_layer_norm_problem, [(8, 4096), (8, 4112), (8, 5000)]),
        (problems.build_matmul_tma_problem, [(1024,)]),
        (problems.build_matmul_specialized_problem, [(1024,)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_workloads_are_bit_identical_on_gpu(build_problem, sizes):
    for size in sizes:
        problem = build_problem("cuda", *size)
        assert_bit_identical_on_gpu(problem.launch, problem.output)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype"), PRODUCT_CASES, ids=str)
def test_masked_products_are_bit_identical_on_gpu(kind, dtype):
    x, y, out = (torch.randn(128, device="cuda", dtype=dtype) for _ in range(3))
    assert_bit_identical_on_gpu(lambda: masked_product[(1,)](x, y, out, 128, kind, enable_fp_fusion=True), out)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_variant():
    x, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    negate[(4,)](x, 1024, 256)
    with tritonkit.optimize(measure=False), torch.cuda.graph(graph):
        negate[(4,)](x, 1024, 256)
    graph.replay()
    assert torch.equal(x, torch.ones_like(x))


@pytest.mark.gpu
def test_torch_compile_results_are_correct_under_optimize():
    x = torch.randn(64, 4096, device="cuda")
    with tritonkit.optimize(**IMMEDIATE):
        result = torch.compile(lambda x: (x * 2).sum(1), dynamic=True)(x)
    torch.testing.assert_close(result, (x * 2).sum(1), atol=1e-3, rtol=1e-4)
