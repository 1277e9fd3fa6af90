"""Counts the probes that run while a lock is held, or at each attempt to take it."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.synchronization import may_wait_for_programs
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.backends import instrument_launch
from tritonkit.tests.support.capturing import capture_launch


@triton.jit
def accumulate_under_lock(total, lock, RELEASE: tl.constexpr):
    addresses, partial_sum = total + tl.arange(0, 512), tl.full((512,), 1, tl.int32)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.program_id(0) > 0:
        partial_sum += tl.load(addresses)  # relaxed
    tl.store(addresses, partial_sum)  # relaxed
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=RELEASE)


@triton.jit
def wait_for_all(counter, _):
    tl.atomic_add(counter, 1)
    while tl.atomic_cas(counter, 4, 4) != 4:
        pass


def create_arguments(device="cpu"):
    return (torch.zeros(size, dtype=torch.int32, device=device) for size in (512, 1))


def test_records_are_written_after_the_release():
    module, _ = instrument_launch(capture_launch(lambda: accumulate_under_lock[(4,)](*create_arguments(), "release")))
    ops = list(module.top.walk())
    release_index = next(index for index, op in enumerate(ops) if op.name == "tt.atomic_rmw")
    logging_indices = [index for index, op in enumerate(ops) if re.search(r"\bFIND:", op.get_string("asm_string"))]
    assert len(logging_indices) == 4  # The acquire, the load, the store and the release.
    assert min(logging_indices) > release_index


@pytest.mark.parametrize("semantics", ["release", "relaxed"])
def test_deferred_records_give_the_findings(backend, semantics):
    with backend.check() as report:
        accumulate_under_lock[(4,)](*create_arguments(backend.device), semantics)
    assert_named_fault(report, "relaxed" * (semantics == "relaxed"), "global-race", accumulate_under_lock)


def test_only_a_barrier_relies_on_residency():
    mutex = capture_launch(lambda: accumulate_under_lock[(4,)](*create_arguments(), "release"))
    barrier = capture_launch(lambda: wait_for_all[(4,)](*create_arguments()))
    assert [may_wait_for_programs(launch.kernel.module) for launch in (mutex, barrier)] == [False, True]
