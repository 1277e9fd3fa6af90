"""Programs that order their accesses with atomics. See harness.py for the fault markers."""

import contextlib
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.gsan import plan, spin_timeout
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.emulated_gpu import EmulatedGpu

KIND = "global-race"


def create_flags(backend, count=1):
    return backend.zeros(count, dtype=torch.int32)


@triton.jit
def add_under_lock(total, locks, FAULT: tl.constexpr):
    SCOPE: tl.constexpr = "cta" if FAULT == "scope" else "gpu"
    lock = locks + tl.program_id(0) % 2 * (FAULT == "two locks")
    j = tl.arange(0, 512)
    if FAULT == "early":
        partial_sum = tl.load(total + j)  # early
    LOCK_SEM: tl.constexpr = "relaxed" if FAULT == "relaxed acquire" else "acq_rel"
    while tl.atomic_cas(lock, 0, 1, sem=LOCK_SEM, scope=SCOPE) != 0:  # scope
        pass
    if FAULT != "early":
        partial_sum = tl.load(total + j)  # relaxed acquire, relaxed unlock, scope, two locks, no barrier
    tl.store(total + j, partial_sum + 1)  # relaxed acquire, relaxed unlock, scope, two locks, no barrier, early
    if FAULT != "no barrier":
        tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem="relaxed" if FAULT == "relaxed unlock" else "release", scope=SCOPE)  # scope


@pytest.mark.parametrize("fault", ["", "relaxed acquire", "relaxed unlock", "scope", "two locks", "early"])
def test_lock(backend, fault):
    total = backend.zeros(512)
    with backend.check() as report:
        add_under_lock[(200,)](total, create_flags(backend, 2), fault)
    assert_named_fault(report, fault, KIND, add_under_lock)
    assert fault or (total == 200).all()


@pytest.mark.parametrize("fault", [None, "two locks"])
def test_launches_with_a_lock_do_not_wait_and_lose_no_race(emulator, fault):
    with mock.patch.object(EmulatedGpu, "synchronize") as synchronize, emulator.check() as report:
        for index in range(6):
            add_under_lock[(2,)](emulator.zeros(512), create_flags(emulator, 2), fault if index == 1 else None)
        synchronize.assert_not_called()
    assert_named_fault(report, fault, "global-race", add_under_lock)


def test_failed_lock_acquisition_releases_nothing(backend):
    with backend.check() as report:
        add_under_lock[(2,)](backend.zeros(512), create_flags(backend, 2), "early")
    assert_named_fault(report, "early", KIND, add_under_lock)


@triton.jit
def signal_by_compare_and_swap(data, flags, out, FAULT: tl.constexpr):
    """Program 1 reads `data` after an acquire of `flags[0]`. `flags[1]` is relaxed, and only fixes the schedule."""
    if tl.program_id(0) == 0:
        tl.store(data, 7)  # failed swap
        tl.debug_barrier()
        tl.atomic_cas(flags, 5 if FAULT == "failed swap" else 0, 1, sem="release")
        tl.debug_barrier()
        tl.atomic_xchg(flags + 1, 1, sem="relaxed")
    else:
        while tl.atomic_add(flags + 1, 0, sem="relaxed") == 0:
            pass
        flag = tl.atomic_add(flags, 0, sem="acquire")
        tl.debug_barrier()
        tl.store(out, tl.load(data) + flag)  # failed swap


@pytest.mark.parametrize("fault", ["", "failed swap"])
def test_compare_and_swap_with_an_unused_result_releases_only_if_it_succeeds(backend, fault):
    data, out = create_flags(backend), create_flags(backend)
    with backend.check() as report:
        signal_by_compare_and_swap[(2,)](data, create_flags(backend, 2), out, fault)
    assert_named_fault(report, fault, KIND, signal_by_compare_and_swap)
    assert fault or out.item() == 8


def test_a_release_while_other_warps_still_store(backend):
    with backend.check() as report:
        compiled = add_under_lock[(8,)](backend.zeros(512), create_flags(backend, 2), "no barrier")
    ptx = compiled.asm["ptx"]
    triton_adds_a_barrier = "bar.sync" in ptx[ptx.rindex("st.global") : ptx.rindex("atom.global")]
    assert_named_fault(report, "" if triton_adds_a_barrier else "no barrier", KIND, add_under_lock)


@triton.jit
def sum_in_last_program(x, partial, counter, out, FAULT: tl.constexpr):
    block_sum = tl.sum(tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 256)))
    tl.store(partial + tl.program_id(0), block_sum)  # relaxed
    if tl.atomic_add(counter, 1, sem="relaxed" if FAULT == "relaxed" else "acq_rel") == tl.num_programs(0) - 1:
        tl.store(out, tl.sum(tl.load(partial + tl.arange(0, 512), cache_modifier=".cg")))  # relaxed
        if FAULT == "":
            tl.store(counter, 0)


@pytest.mark.parametrize("fault", ["", "relaxed"])
def test_last_block_done(backend, fault):
    x, out, counter = backend.randn(512, 256), backend.zeros(1), create_flags(backend)
    with backend.check() as report:
        sum_in_last_program[(512,)](x, backend.zeros(512), counter, out, fault)
    assert_named_fault(report, fault, KIND, sum_in_last_program)
    assert fault or (counter == 0 and torch.isclose(out, x.sum(), atol=1e-2))


@triton.jit
def wait_for_value(flag, value):
    while tl.atomic_add(flag, 0, sem="acquire") < value:
        pass


@triton.jit
def pass_through_flag_chain(data, done, out, FAULT: tl.constexpr):
    """Pass `data` from the first program to the last. Each program waits only for its predecessor."""
    pid, j = tl.program_id(0), tl.arange(0, 256)
    if pid == 0:
        tl.store(data + j, j)  # relaxed release
    else:
        wait_for_value(done + pid - 1, 1)
    if pid == tl.num_programs(0) - 1:
        tl.store(out + j, tl.load(data + j))  # relaxed release
    tl.debug_barrier()
    if FAULT == "relaxed release" and pid == 3:
        tl.atomic_xchg(done + pid, 1, sem="relaxed")
    else:
        tl.atomic_xchg(done + pid, 1, sem="release")


@pytest.mark.parametrize("fault", ["", "relaxed release"])
def test_order_is_transitive(backend, fault):
    out = create_flags(backend, 256)
    with backend.check() as report:
        pass_through_flag_chain[(9,)](create_flags(backend, 256), create_flags(backend, 9), out, fault)
    assert_named_fault(report, fault, KIND, pass_through_flag_chain)
    assert fault or out.tolist() == list(range(256))


@triton.jit
def read_and_overwrite_shared(shared, arrived, out, unordered_reader):
    """Read `shared`, then overwrite it after a grid barrier. Only `unordered_reader` arrives before it reads."""
    pid, j = tl.program_id(0), tl.arange(0, 128)
    if pid == unordered_reader:
        tl.atomic_add(arrived, 1, sem="release")
    tl.store(out + pid * 128 + j, tl.load(shared + j))  # unordered read
    tl.debug_barrier()
    if pid != unordered_reader:
        tl.atomic_add(arrived, 1, sem="release")
    wait_for_value(arrived, tl.num_programs(0))
    if pid == 0:
        tl.store(shared + j, 0.0)  # unordered read


@pytest.mark.parametrize("unordered_reader", [-1, 2, 57, 99])
def test_one_unordered_reader_among_many(backend, unordered_reader):
    with backend.check() as report:
        read_and_overwrite_shared[(100,)](
            backend.randn(128), create_flags(backend), backend.zeros(100, 128), unordered_reader
        )
    assert_named_fault(report, "unordered read" * (unordered_reader >= 0), KIND, read_and_overwrite_shared)
    assert {finding.accesses[0].program for finding in report.findings} <= {(unordered_reader, 0, 0)}


@triton.jit
def rotate_blocks(blocks, arrived, iteration_count, FAULT: tl.constexpr):
    pid, n, j = tl.program_id(0), tl.num_programs(0), tl.arange(0, 256)
    expected_arrivals = 0
    for _ in range(iteration_count):
        next_block = tl.load(blocks + (pid + 1) % n * 256 + j)  # one barrier
        for step in tl.static_range(2):
            if step == 1 or FAULT != "one barrier":
                expected_arrivals += n
                tl.debug_barrier()
                tl.atomic_add(arrived, 1, sem="release")
                wait_for_value(arrived, expected_arrivals)
            if step == 0:
                tl.store(blocks + pid * 256 + j, next_block)  # one barrier


@pytest.mark.parametrize("fault", ["", "one barrier"])
def test_grid_barriers_in_a_loop(backend, fault):
    blocks = backend.randn(6, 256)
    expected = blocks.roll(-4, 0)
    with backend.check() as report:
        rotate_blocks[(6,)](blocks, create_flags(backend), 4, fault)
    assert_named_fault(report, fault, KIND, rotate_blocks)
    assert fault or torch.equal(blocks, expected)


@triton.jit
def publish_per_thread(data, ready, out):
    """Publish one element of `data` per thread, each with a separate flag in `ready`."""
    j = tl.arange(0, 128)
    if tl.program_id(0) == 0:
        tl.store(data + j, j)
        tl.atomic_xchg(ready + j, 1, sem="release")
    else:
        while tl.min(tl.atomic_add(ready + j, 0, sem="acquire")) == 0:
            pass
        tl.store(out + j, tl.load(data + j))


def test_per_thread_flags(backend):
    with backend.check_clean():
        publish_per_thread[(2,)](create_flags(backend, 128), create_flags(backend, 128), create_flags(backend, 128))


@triton.jit
def store_and_increment_total(out, total, queue):
    tl.store(out, tl.program_id(0))  # unordered store
    tl.atomic_add(total, 1)
    tl.store(queue + 1 + tl.atomic_add(queue, 1, sem="acquire"), 1)


def test_an_atomic_whose_result_is_unused_acquires_nothing(backend):
    with backend.check() as report:
        store_and_increment_total[(4,)](create_flags(backend), create_flags(backend), create_flags(backend, 5))
    assert_named_fault(report, "unordered store", KIND, store_and_increment_total)


@triton.jit
def enqueue_and_store_constant(out, queue):
    tl.store(queue + 1 + tl.atomic_add(queue, 1), 1)
    tl.store(out + tl.arange(0, 256), 7)


def test_equal_stores_stay_a_warning(backend):
    with backend.check() as report:
        enqueue_and_store_constant[(4,)](create_flags(backend, 256), create_flags(backend, 5))
    assert [finding.severity for finding in report.findings] == ["warning"]


@triton.jit
def signal_with_volatile_flag(data, flag, out, FAULT: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(data, 1)  # unordered load
        tl.store(flag, 1)
    else:
        while tl.load(flag, volatile=True) == 0:
            pass
        if FAULT == "unordered load":
            tl.store(out, tl.load(data))  # unordered load


@pytest.mark.parametrize("fault", ["", "unordered load"])
def test_volatile_spin_wait_neither_races_nor_orders(backend, fault):
    with backend.check() as report:
        signal_with_volatile_flag[(2,)](create_flags(backend), create_flags(backend), create_flags(backend), fault)
    assert_named_fault(report, fault, KIND, signal_with_volatile_flag)


@triton.jit
def signal_with_asm_fence(data, flag, out):
    if tl.program_id(0) == 0:
        tl.store(data, 1)
        tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)
        tl.atomic_xchg(flag, 1, sem="relaxed")
    else:
        wait_for_value(flag, 1)
        tl.store(out, tl.load(data))


def test_inline_assembly_fence_is_unchecked_and_has_no_finding(backend):
    with backend.check() as report:
        signal_with_asm_fence[(2,)](create_flags(backend), create_flags(backend), create_flags(backend))
    assert (report.findings, ["may synchronize" in item.reason for item in report.unchecked]) == ([], [True])


@triton.jit
def store_under_lock(lock, out, FAULT: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) != 0:  # no unlock
        pass
    tl.store(out + tl.program_id(0), 1)
    if FAULT != "no unlock" or tl.program_id(0) != 2:
        tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("fault", ["", "no unlock"])
def test_spin_wait_that_cannot_terminate(backend, fault, monkeypatch):
    monkeypatch.setattr(spin_timeout, "TIMEOUT_SECONDS", 0.5)
    with backend.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        store_under_lock[(30 if backend.emulated_gpu else 3000,)](
            create_flags(backend), create_flags(backend, 3000), fault
        )
    assert_named_fault(report, fault, "deadlock", store_under_lock)
    assert backend.zeros(1).sum() == 0  # The CUDA context is still usable.


@triton.jit
def poll_flag(data, flag, out, FAULT: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(data, 1)
        tl.atomic_store(flag, 1)
    else:
        tl.atomic_poll(flag, 2 if FAULT == "never set" else 1)  # never set
        tl.store(out, tl.load(data))


@pytest.mark.skipif(require_supported_version() < (3, 9), reason="tl.atomic_poll needs Triton 3.9")
@pytest.mark.parametrize("fault", ["", "never set"])
def test_atomic_poll(backend, fault, monkeypatch):
    monkeypatch.setattr(spin_timeout, "TIMEOUT_SECONDS", 0.5)
    with backend.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        poll_flag[(2,)](create_flags(backend), create_flags(backend), create_flags(backend), fault)
    assert_named_fault(report, fault, "deadlock", poll_flag)


@pytest.mark.parametrize("backend_name", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_too_many_records_are_unchecked(backend_name, request, monkeypatch):
    gpu = request.getfixturevalue(backend_name)
    monkeypatch.setattr(plan, "_MAX_SYNC_RECORDS", 64)
    with gpu.check() as report:
        # A new constant gives a new kernel, for which no earlier test has cached the log's size.
        add_under_lock[(64,)](gpu.zeros(512), create_flags(gpu, 2), "small log")
    assert (report.findings, ["more than can be recorded" in item.reason for item in report.unchecked]) == ([], [True])


@triton.jit
def count_work_items(counters, total):
    if tl.program_id(0) == 0:
        tl.store(total, 0)  # unordered reset
    while tl.atomic_add(counters + tl.program_id(0), 1, sem="relaxed") < 9:
        tl.atomic_add(total, 1, sem="relaxed")  # unordered reset


def test_accumulation_loop_is_not_a_spin_wait(backend):
    with backend.check() as report:
        count_work_items[(2,)](create_flags(backend, 2), create_flags(backend))
    assert_named_fault(report, "unordered reset", KIND, count_work_items)
