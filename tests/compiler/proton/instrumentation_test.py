"""Scope placement, and that instrumented kernels compile and keep their asynchronous structure."""

import re

import pytest
import torch
import triton
import triton.language as tl
import triton.profiler.language as pl

import tritonkit
from tritonkit.compiler.errors import UnbalancedScopes, UnsupportedSetup
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.tests.compiler.proton.offline import prepare_launch
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tools.bench.workloads.problems import PROBLEMS

X = torch.zeros(4)


def capture_workload(name, target="sm_90", size=256):
    return capture_launch(PROBLEMS[name]("cpu", size).launch, target)


def compile_instrumented(launch, **options):
    prepared_kernel, shape = prepare_launch(launch, **options)
    return compile_variant(launch.kernel, prepared_kernel.build_instrumented_module(shape.format))


def get_scope_edges(launch, **options):
    """Return the (parent, child) name pairs of the scope tree, without line numbers."""
    scopes = prepare_launch(launch, **options)[0].schema.scopes
    return {
        (re.sub(r"@\d+", "", scopes[scope.parent].name), re.sub(r"@\d+", "", scope.name))
        for scope in scopes
        if scope.parent is not None
    }


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942", "gfx950", "gfx1250"])
@pytest.mark.parametrize("name", ["softmax", "matmul_ptr"])
def test_instrumented_kernel_compiles_for_each_target(name, target):
    variant = compile_instrumented(
        capture_workload(name, target), automatic_scopes=name == "matmul_ptr", every_program=2
    )
    assert re.search(
        r"%clock64|s_memtime|s_get_shader_cycles|SHADER_CYCLES", variant.asm.get("ptx") or variant.asm["amdgcn"]
    )


@pytest.mark.parametrize("automatic", [False, True], ids=["user scopes", "automatic"])
@pytest.mark.parametrize("name", ["attention", "matmul_tma", "matmul_specialized"])
def test_async_work_stays_async(name, automatic):
    def get_waits(kernel):
        ptx_waits = re.findall(
            r"wgmma\.wait_group\S* \d+|cp\.async\S*wait_group\S* \d+|bar(?:rier)?\.sync", kernel.asm["ptx"]
        )
        return set(ptx_waits), len(re.findall(r"WARPGROUP\.DEPBAR", kernel.asm["sass"]))

    launch = capture_workload(name)
    assert get_waits(compile_instrumented(launch, automatic_scopes=automatic)) == get_waits(launch.kernel.compiled)


@pytest.mark.parametrize("name", ["attention", "matmul_tma", "matmul_specialized"])
def test_unsampled_programs_run_a_plain_copy_without_extra_shared_memory(name):
    launch = capture_workload(name)
    unsampled, sampled = (compile_instrumented(launch, every_program=period) for period in (1, 3))
    assert sampled.metadata.shared == unsampled.metadata.shared
    for instruction, factor in (("wgmma.mma_async", 2), ("%clock64", 1)):
        assert sampled.asm["ptx"].count(instruction) == factor * unsampled.asm["ptx"].count(instruction)


@pytest.mark.parametrize(
    ("name", "size", "period"),
    [("add", 4096, 1), ("attention", 1024, 1), ("matmul_ptr", 4096, 1), ("attention", 4096, 9)],
)
def test_only_large_grids_with_hot_loops_are_sampled_by_default(name, size, period):
    assert prepare_launch(capture_workload(name, size=size))[1].every_program == period


def test_user_scopes_are_preserved():
    assert get_scope_edges(capture_workload("attention")) == {
        ("attention", "kernel"),
        ("kernel", "qk"),
        ("kernel", "softmax"),
        ("kernel", "pv"),
    }


def test_automatic_scopes_cover_partitions_loops_and_waits():
    assert get_scope_edges(capture_workload("matmul_specialized"), automatic_scopes=True) >= {
        ("matmul_specialized", "prologue"),
        ("matmul_specialized", "partition 0"),
        ("partition 0", "loop"),
        ("partition 0", "epilogue"),
        ("partition 1", "loop"),
        ("epilogue", "store wait"),
        *(("loop", name) for name in ("mbarrier wait", "dot", "dot wait", "memory")),
    }


def test_scopes_unbalanced_by_the_pipeliner_fall_back_to_automatic_scopes():
    prepared_kernel, _ = prepare_launch(capture_workload("matmul_ptr", "gfx942"))
    assert prepared_kernel.has_discarded_user_scopes
    assert "prologue" in [scope.name for scope in prepared_kernel.schema.scopes]


def test_shared_memory_is_used_only_within_the_budget():
    launch = capture_workload("attention", size=2048)
    kernel_shared_bytes = launch.kernel.compiled.metadata.shared
    large_budget, small_budget = (
        prepare_launch(launch, kernel_shared_bytes + extra_bytes)[1] for extra_bytes in (1 << 15, 1 << 10)
    )
    assert (large_budget.format.in_shared, small_budget.format.in_shared) == (True, False)
    assert large_budget.capacity == small_budget.capacity == 4 * 2048 // 64
    assert 0 < prepare_launch(launch, kernel_shared_bytes + 4096, buffer="shared")[1].shared_bytes <= 4096


@triton.jit(noinline=True)
def helper(x, n):
    with pl.scope("helper"):
        if n > 5:
            tl.store(x, 1)


@triton.jit
def nested_control_flow(x, n):
    while n > 0:
        if n % 2 == 0:
            with pl.scope("even"):
                helper(x, n)
        n -= 1
    helper(x, n)


def test_state_passes_through_loops_branches_and_calls():
    launch = capture_launch(lambda: nested_control_flow[(1,)](X, 9))
    assert get_scope_edges(launch) == {("nested_control_flow", "even"), ("even", "helper")}
    assert compile_instrumented(launch, every_program=2).asm["ptx"].count("%clock64") >= 6


@triton.jit
def unbalanced(x, n, FAULT: tl.constexpr):
    if FAULT != "left while it is not open":
        pl.enter_scope("a")
    if FAULT == "entered twice":
        pl.enter_scope("a")
    if FAULT == "open on only some paths":
        for _ in range(n):
            pl.exit_scope("a")
    elif FAULT != "never left":
        pl.exit_scope("a")
    tl.store(x, 1)


@pytest.mark.parametrize(
    "fault", ["left while it is not open", "entered twice", "open on only some paths", "never left"]
)
def test_unbalanced_scopes_raise_with_a_source_location(fault):
    with pytest.raises(
        UnbalancedScopes, match=rf"in unbalanced, scope 'a' is {fault}.* at .*instrumentation_test.py:\d+: "
    ):
        prepare_launch(capture_launch(lambda: unbalanced[(1,)](X, 9, fault)))


@pytest.mark.parametrize("options", [{"buffer": "tape"}, {"every_program": 0}, {"warps": [32]}, {"warps": []}], ids=str)
def test_invalid_options_raise_with_a_remedy(options):
    with pytest.raises(UnsupportedSetup, match=r"choose|give"), tritonkit.profile(**options):
        pass


def test_arithmetic_is_never_in_a_memory_scope():
    ops = list(prepare_launch(capture_workload("attention"), automatic_scopes=True)[0]._module.top.walk())
    open_names, names_by_op = [], {}
    for op in ops:
        if op.name == "proton.record":
            (open_names.append if op.get_flag("isStart") else open_names.remove)(op.get_string("name"))
        elif any(name.startswith("loop") for name in open_names):
            names_by_op.setdefault(op.name, set()).add(open_names[-1].partition("@")[0])
    assert names_by_op["math.exp2"] | names_by_op["arith.mulf"] | names_by_op["tt.reduce"] == {"compute"}
    assert names_by_op["ttg.async_copy_global_to_local"] == {"memory"}
