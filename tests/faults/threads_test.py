"""Races between the threads of one program. See harness.py for the fault markers."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.shadow import threads
from tritonkit.tests.faults.harness import assert_named_fault

KIND = "global-race"


@triton.jit
def store_and_reload_scratch(x, scratch, out, MODE: tl.constexpr, N: tl.constexpr):
    j = tl.program_id(0) * N + tl.arange(0, N)
    v = tl.load(x + j)
    tl.store(scratch + j, v)  # no barrier
    if MODE == "barrier":
        tl.debug_barrier()
    if MODE == "sum":
        tl.store(out + j, tl.sum(v.to(tl.float32)))
    tl.store(out + j, tl.load(scratch + (j ^ (0 if MODE == "same thread" else 64))))  # no barrier


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize("size", [128, 4096])
@pytest.mark.parametrize("mode", ["no barrier", "barrier", "sum", "same thread"])
def test_store_and_reload(backend, mode, size, dtype):
    x, scratch, out = (backend.zeros(3, size, dtype=dtype) for _ in range(3))
    with backend.check() as report:
        compiled = store_and_reload_scratch[(3,)](x, scratch, out, mode, size)
    ptx = compiled.asm["ptx"]
    # A layout conversion may also add a barrier.
    has_barrier = "bar.sync" in ptx[ptx.index("st.global") : ptx.rindex("ld.global")]
    assert_named_fault(
        report, "no barrier" * (mode == "no barrier" and not has_barrier), KIND, store_and_reload_scratch
    )
    assert has_barrier or mode in ("no barrier", "same thread")


@triton.jit
def shift_left(x, n, FAULT: tl.constexpr):
    j = tl.arange(0, 128)
    for start in range(0, n - 128, 128):
        right = tl.load(x + start + j + 1)  # no barrier
        if FAULT != "no barrier":
            tl.debug_barrier()
        tl.store(x + start + j, right)  # no barrier


@pytest.mark.parametrize("fault", ["", "no barrier"])
def test_shift_in_place(backend, fault):
    with backend.check() as report:
        shift_left[(1,)](backend.randn(1024), 1024, fault)
    assert_named_fault(report, fault, KIND, shift_left)
    assert all("threads" in finding.message for finding in report.findings)


def test_a_warp_loads_before_it_stores(backend):
    with backend.check_clean():
        shift_left[(1,)](backend.randn(256), 256, "no barrier", num_warps=1)


@triton.jit
def reuse_scratch(scratch, out, iteration_count, FAULT: tl.constexpr):
    j = tl.arange(0, 128)
    for i in range(iteration_count):
        tl.store(scratch + j, i)  # next iteration
        tl.debug_barrier()
        tl.store(out + i * 128 + j, tl.load(scratch + 127 - j))  # next iteration
        if FAULT != "next iteration":
            tl.debug_barrier()


@pytest.mark.parametrize(("fault", "iteration_count"), [("", 3), ("next iteration", 3), ("next iteration", 1)])
def test_race_across_a_loop_back_edge(backend, fault, iteration_count):
    with backend.check() as report:
        reuse_scratch[(1,)](backend.zeros(128), backend.zeros(3, 128), iteration_count, fault)
    assert_named_fault(report, fault * (iteration_count > 1), KIND, reuse_scratch)


@triton.jit
def scatter_values(out, indices, STORES_SAME_VALUE: tl.constexpr):
    j = tl.arange(0, 128)
    tl.store(out + tl.load(indices + j), 1 if STORES_SAME_VALUE else j)  # duplicate


@pytest.mark.parametrize(
    ("duplicate_index", "stores_same_value", "fault"),
    [(5, False, ""), (6, False, "duplicate"), (99, False, "duplicate"), (99, True, "")],
)
def test_duplicate_indices(backend, duplicate_index, stores_same_value, fault):
    indices = backend.tensor(range(128))
    indices[duplicate_index] = 5
    with backend.check() as report:
        scatter_values[(1,)](backend.zeros(128), indices, stores_same_value)
    assert_named_fault(report, fault, KIND, scatter_values)
    assert all(f"threads 5 and {duplicate_index} " in finding.message for finding in report.findings)


@triton.jit
def increment_counters(counters, out, FAULT: tl.constexpr, N: tl.constexpr):
    pointer = counters + tl.program_id(0) if N == 0 else counters + tl.program_id(0) * N + tl.arange(0, N)
    for _ in range(3):
        value = tl.load(pointer)  # used
        tl.store(pointer, value + 1)  # used
        if FAULT == "used":
            tl.store(out + tl.program_id(0) * 128 + tl.arange(0, 128), value)


@pytest.mark.parametrize(("size", "fault"), [(0, ""), (4, ""), (32, ""), (0, "used")])
def test_replicated_loads_race_only_if_their_values_are_used(backend, size, fault):
    with backend.check() as report:
        increment_counters[(2,)](backend.zeros(64), backend.zeros(2, 128), fault, size)
    assert_named_fault(report, fault, KIND, increment_counters)


@triton.jit
def subtract_first_element(x, FAULT: tl.constexpr):
    j = tl.arange(0, 128)
    first = tl.load(x)  # no barrier
    if FAULT != "no barrier":
        tl.debug_barrier()
    row = tl.load(x + j)
    tl.store(x + j, row - first)  # no barrier


@pytest.mark.parametrize("fault", ["", "no barrier"])
def test_finding_names_the_load_by_other_warps_and_not_the_later_load_by_the_writer(backend, fault):
    with backend.check() as report:
        subtract_first_element[(1,)](backend.randn(128), fault)
    assert_named_fault(report, fault, KIND, subtract_first_element)


@triton.jit
def compute_histogram(bins, samples, FAULT: tl.constexpr):
    j = tl.arange(0, 128)
    tl.store(bins + j, 0)  # no barrier
    if FAULT != "no barrier":
        tl.debug_barrier()
    tl.atomic_add(bins + tl.load(samples + j), 1, sem="relaxed")  # no barrier


@pytest.mark.parametrize("fault", ["", "no barrier"])
def test_atomics_race_with_a_store(backend, fault):
    with backend.check() as report:
        compute_histogram[(1,)](backend.zeros(128, dtype=torch.int32), backend.randint(0, 9, 128), fault)
    assert_named_fault(report, fault, KIND, compute_histogram)


@triton.jit
def store_at_many_sites(out):
    j = tl.arange(0, 128)
    for row in tl.static_range(4):
        tl.store(out + row * 128 + j, j)
    tl.store(out + 4 * 128 + j, j)  # high site index
    for row in tl.static_range(5, 9):
        tl.store(out + row * 128 + j, j)
    tl.store(out + 4 * 128 + (j ^ 64), j)  # high site index


def test_more_sites_than_the_site_field_can_index(backend, monkeypatch):
    monkeypatch.setattr(threads, "SITE", dataclasses.replace(threads.SITE, width=2))
    with backend.check() as report:
        store_at_many_sites[(1,)](backend.zeros(9, 128))
    assert_named_fault(report, "high site index", KIND, store_at_many_sites)
