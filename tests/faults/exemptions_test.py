"""Accesses that are exempt from race reports, and similar ones that are not. See harness.py for the markers."""

import functools
import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.value_tags import hash_values
from tritonkit.tests.faults.harness import assert_named_fault

KIND = "global-race"


def create_flags(backend, count=1):
    return backend.zeros(count, dtype=torch.int32)


@triton.jit
def insert_keys(table, keys, FAULT: tl.constexpr, SEM: tl.constexpr):
    if FAULT == "cleared":
        tl.store(table + tl.program_id(0) * 64 + tl.arange(0, 64), -1)  # cleared
        tl.debug_barrier()
    slot = tl.load(keys + tl.program_id(0))
    while tl.atomic_cas(table + slot, -1, 7, sem=SEM) != -1:  # cleared
        slot = (slot + 1) % 256


@pytest.mark.parametrize("sem", ["relaxed", "acq_rel"])
@pytest.mark.parametrize("fault", ["", "cleared"])
def test_hash_probing_loop_is_not_a_spin_wait(backend, fault, sem):
    table = create_flags(backend, 256) - 1
    with backend.check() as report:
        insert_keys[(4,)](table, backend.tensor([200, 200, 70, 5], torch.int32), fault, sem)
    assert_named_fault(report, fault, KIND, insert_keys)
    assert fault or (table == 7).sum() == 4


@triton.jit
def multiply_atomically(product, FAULT: tl.constexpr):
    if FAULT == "reset" and tl.program_id(0) == 5:
        tl.store(product, 1)  # reset
    else:
        expected = tl.load(product)
        observed = expected - 1
        while observed != expected:
            expected = tl.where(observed == expected - 1, expected, observed)
            observed = tl.atomic_cas(product, expected, expected * 4, sem="relaxed")  # reset


@pytest.mark.parametrize("fault", ["", "reset"])
def test_initial_load_of_a_compare_and_swap_loop_races_only_with_stores(backend, fault):
    product = create_flags(backend) + 1
    with backend.check() as report:
        multiply_atomically[(8,)](product, fault)
    assert ({finding.kind for finding in report.errors}, report.unchecked) == ({KIND} if fault else set(), [])
    assert fault or (product.item(), report.findings) == (4**8, [])


@triton.jit
def count_under_lock(state, FAULT: tl.constexpr):
    """Increment `state[1]` under the lock `state[0]`, so that the lock and its data are in one tensor."""
    while tl.atomic_cas(state, 0, 1) == (0 if FAULT == "inverted" else 1):
        pass
    count = tl.load(state + 1)  # inverted
    tl.store(state + 1, count + 1)  # inverted
    tl.debug_barrier()
    tl.atomic_xchg(state, 0)


@pytest.mark.parametrize("fault", ["", "inverted"])
def test_contended_lock(backend, fault):
    state = create_flags(backend, 2)
    with backend.check() as report:
        count_under_lock[(500,)](state, fault)
    assert_named_fault(report, fault, KIND, count_under_lock)
    assert fault or state.tolist() == [0, 500]


@triton.jit
def count_samples(bins, stride, SCOPE: tl.constexpr):
    tl.atomic_add(bins + tl.program_id(0) * stride + tl.arange(0, 128) % 4, 1, scope=SCOPE)  # overlap


@pytest.mark.parametrize(("scope", "stride", "fault"), [("gpu", 0, ""), ("cta", 4, ""), ("cta", 3, "overlap")])
def test_atomics_of_block_scope(backend, scope, stride, fault):
    with backend.check() as report:
        count_samples[(8,)](create_flags(backend, 32), stride, scope)
    assert_named_fault(report, fault, KIND, count_samples)
    assert all('scope="cta"' in finding.message for finding in report.findings)


@functools.cache
def find_colliding_values(dtype):
    """Return two values whose hashes are equal in the 16 bits that a shadow word stores."""
    values = np.arange(1, 1 << 17, dtype=dtype)
    short_hashes = hash_values(values, values.itemsize) >> 48
    return values[short_hashes == np.bincount(short_hashes.astype(int)).argmax()][:2].tolist()


@triton.jit
def scatter_values(out, indices, values, counter, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if counter is not None:
        tl.atomic_add(counter, 1, sem="acquire")
    tl.store(out + tl.load(indices + i), tl.load(values + i))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("are_equal", [False, True])
@pytest.mark.parametrize("accessors", ["threads", "programs", "programs that acquire"])
def test_values_with_colliding_hashes(backend, accessors, are_equal, dtype):
    values, indices = np.zeros(128, dtype), backend.tensor(range(128))
    values[[3, 99]], indices[99] = find_colliding_values(dtype)[: 2 - are_equal], 3
    values = torch.from_numpy(values).to(backend.device)
    program_count, counter = 1 + (accessors != "threads"), create_flags(backend) if "acquire" in accessors else None
    with backend.check() as report:
        scatter_values[(program_count,)](torch.zeros_like(values), indices, values, counter, 128 // program_count)
    expected = ["warning"] * (accessors != "threads") if are_equal else ["error"]
    # On a GPU, a store that overtakes the other between the cell and the value word also reports equal values.
    assert [finding.severity for finding in report.findings][: 1 + are_equal] == expected


@triton.jit
def write_element(out, FIRST_ACCESS: tl.constexpr):
    """Access `out[0]` in thread 0 as `FIRST_ACCESS` specifies, then store the same value to it in threads 0 and 64."""
    i = tl.arange(0, 128)
    value = 2
    if FIRST_ACCESS == "store":
        tl.store(out + i % 64, 1, i == 0)
    if FIRST_ACCESS == "load":
        tl.store(out + 64 + i, tl.load(out + i % 64, i == 0), i == 0)
    tl.store(out + i % 64, value, i == 0)
    tl.store(out + i % 64, value, i == 64)


@pytest.mark.parametrize("first_access", ["", "store", "load"])
def test_equal_stores_of_two_threads_do_not_hide_an_earlier_access(cpu, first_access):
    with cpu.check() as report:
        write_element[(1,)](create_flags(cpu, 256), first_access)
    assert [finding.kind for finding in report.findings] == [KIND] * bool(first_access)


@triton.jit
def fill_and_read_table(table, out, MODE: tl.constexpr):
    i, program = tl.arange(0, 16), tl.program_id(0)
    if MODE != "one writer" or program == 0:
        tl.store(table + i, i * 3 + program * (MODE == "different"))
    tl.debug_barrier()
    tl.store(out + program, tl.load(table + program))


@pytest.mark.parametrize(("mode", "severity"), [("same", "warning"), ("different", "error"), ("one writer", "error")])
def test_load_of_a_value_that_every_program_stored(backend, mode, severity):
    out = create_flags(backend, 16)
    with backend.check() as report:
        fill_and_read_table[(16,)](create_flags(backend, 16), out, mode)
    assert [(finding.kind, finding.severity) for finding in report.findings] == [(KIND, severity)]
    assert severity == "error" or out.tolist() == list(range(0, 48, 3))


@triton.jit
def read_and_reset_count(count, out):
    i, length = tl.arange(0, 128), tl.load(count)
    if tl.program_id(0) == 0:
        tl.store(count, 0)
    tl.store(out + tl.program_id(0) * 128 + i, 1, i < length)


def test_a_race_between_programs_is_not_described_as_one_between_threads(backend):
    with backend.check() as report:
        for program_count in itertools.chain([1], [4] * 2):
            read_and_reset_count[(program_count,)](create_flags(backend) + 100, create_flags(backend, 512))
    (finding,) = report.findings
    assert ("thread" in finding.message, len({access.program for access in finding.accesses})) == (False, 2)
