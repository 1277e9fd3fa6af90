"""The IR analyses, run on kernels compiled for sm_90."""

import functools
import math
import operator
import random

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.axis_info import compute_axis_info
from tritonkit.compiler.analysis.dataflow import Flow, cache_reachable_bits, find_reachable
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.memory_accesses import find_accesses, find_opaque_ops
from tritonkit.compiler.analysis.pointer_provenance import UNKNOWN_ORIGIN, compute_pointer_origins
from tritonkit.compiler.analysis.synchronization import find_acquire_ops, has_iteration_counter, is_spin_loop
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver

TENSOR = torch.zeros(64, dtype=torch.int64)


def compile_module(kernel, *args):
    with use_virtual_driver(get_target_by_name("sm_90")):
        return Kernel(kernel.warmup(*args, grid=(1,))).module


@triton.jit
def store_patterns(x, aligned, odd):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x + i, 1, i < aligned)
    tl.store(x + i + odd, 2, i < odd)
    tl.store(x + i * 2, 3, i <= aligned)
    tl.store(x + i % aligned, 4, aligned > i)
    tl.store(x + i // 4, 5, i // 8 == odd)
    tl.store(x + (aligned - i), 6, i >= 32)
    tl.store(x + tl.max_contiguous(tl.multiple_of(i % odd, 4), 4), 7, i != 0)
    for _ in range(odd):
        tl.store(x + i, 8, i < aligned)
        x += 1


def test_axis_info_gives_contiguity_divisibility_and_mask_constancy():
    module = compile_module(store_patterns, TENSOR, 4096, 7)
    axis_info = compute_axis_info(Flow(module))
    actual = [
        (*axis_info[access.pointer].axes[0][:2], axis_info[access.mask].axes[0].constancy)
        for access in find_accesses(module)
    ]
    assert actual == [
        (1024, 16, 16),
        (1024, 8, 1),
        (1, 16, 1),
        (16, 16, 16),
        (1, 8, 8),
        (1, 8, 32),
        (4, 16, 1),
        (1024, 8, 16),
    ]


@triton.jit
def swap_pointers(a, b, c, n):
    tl.store(a + tl.load(b), 1)
    tl.store(tl.load(c).to(tl.pointer_type(tl.int8)), 1)
    for _ in range(n):
        tl.store(a, 2)
        a, b = b + 1, a


def test_pointer_origins_follow_arithmetic_and_loops():
    module = compile_module(swap_pointers, TENSOR, TENSOR, TENSOR, 5)
    origins = compute_pointer_origins(Flow(module))
    assert [origins[access.pointer] for access in find_accesses(module)] == [{1}, {0}, {2}, {UNKNOWN_ORIGIN}, {0, 1}]


@triton.jit
def nested_loops(x, n):
    tl.store(x, 1)
    for tile in range(tl.program_id(0), tl.cdiv(n, 16), tl.num_programs(0)):
        for _ in range(tile % 3):
            tl.atomic_add(x, 2)
    for _ in range(n * n * n * n):
        tl.atomic_add(x, 3)
    count = tl.atomic_add(x, 0)
    for _ in range(count):
        tl.atomic_add(x, 4)


def test_execution_counts_are_upper_bounds():
    module = compile_module(nested_loops, TENSOR, 1000)
    intervals = IntervalAnalysis(Flow(module), [TENSOR, 1000], (10, 1, 1))
    execution_counts = [intervals.get_execution_count(access.op) for access in find_accesses(module)]
    assert execution_counts == [1, 7 * 2, math.inf, 1, math.inf]


@triton.jit
def single_atomic(x, SEM: tl.constexpr, IS_RESULT_USED: tl.constexpr):
    old = tl.atomic_add(x, 1, sem=SEM)
    if IS_RESULT_USED:
        tl.store(x + 1, old)


@pytest.mark.parametrize(
    ("sem", "is_result_used", "expected"),
    [
        (None, False, False),
        (None, True, True),
        ("acquire", False, True),
        ("relaxed", True, False),
        ("release", True, False),
    ],
)
def test_an_atomic_acquires_if_explicit_or_if_its_result_is_used(sem, is_result_used, expected):
    assert bool(find_acquire_ops(compile_module(single_atomic, TENSOR, sem, is_result_used))) is expected


@triton.jit
def spin_wait(x, HAS_COUNTER: tl.constexpr):
    flag, attempt_count = 0, 0
    while (flag == 0) & (attempt_count < 9):
        flag = tl.load(x, volatile=True).to(tl.int32) & 1
        if HAS_COUNTER:
            attempt_count += 1


@pytest.mark.parametrize("has_counter", [False, True])
def test_a_spin_loop_with_an_iteration_counter_is_detected(has_counter):
    module = compile_module(spin_wait, TENSOR, has_counter)
    assert [has_iteration_counter(Flow(module), op) for op in module.top.walk() if is_spin_loop(op)] == [has_counter]


@triton.jit
def inline_assembly(x, TEXT: tl.constexpr):
    tl.store(x, tl.inline_asm_elementwise(TEXT, "=l,l", [tl.load(x)], tl.int64, False, 1))


@pytest.mark.parametrize(
    ("text", "is_opaque"), [("ld.global.u64 $0, [$1];", True), ("ld.u64 $0, [$1];", True), ("brev.b64 $0, $1;", False)]
)
def test_assembly_that_accesses_global_memory_is_opaque(text, is_opaque):
    assert bool(find_opaque_ops(compile_module(inline_assembly, TENSOR, text))) is is_opaque


@pytest.mark.parametrize("seed", range(20))
def test_cached_reachable_bits_equal_a_traversal_and_visit_each_node_once(seed):
    generator, visited = random.Random(seed), []
    graph = [generator.sample(range(30), generator.randint(0, 2)) for _ in range(30)]
    get_reachable_bits = cache_reachable_bits(lambda node: visited.append(node) or 1 << node, graph.__getitem__)
    for starts in (generator.sample(range(30), generator.randint(0, 2)) for _ in range(30)):
        expected_bits = (1 << node for node in find_reachable(starts, graph.__getitem__))
        assert get_reachable_bits(starts) == functools.reduce(operator.or_, expected_bits, 0)
    assert len(visited) == len(set(visited))
