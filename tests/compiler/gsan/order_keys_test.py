"""Updates of a counter that overlap in time are ordered by the values that they read."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.gpu.probes.sync_log import RECORD_COUNT
from tritonkit.compiler.gsan.gpu.sync_log import SyncLog
from tritonkit.compiler.happens_before.release_acquire import ACCESSOR, KEY, LINK, RECORD_WORDS, RecordKind

PROGRAM_COUNT = 8


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The emulator runs one update at a time, so its log is edited: all begin, in reverse, before any one ends."""

    def overlap_updates(log, launch_prefilter=SyncLog.launch_prefilter):
        records = log._records.numpy()[: int(log._zeroed_words[RECORD_COUNT]) * RECORD_WORDS].reshape(-1, RECORD_WORDS)
        releases, acquires = (
            (records[:, ACCESSOR] & 7 == kind) & (records[:, KEY] != 0)
            for kind in (RecordKind.RELEASE, RecordKind.ACQUIRE)
        )
        assert releases.any()
        assert acquires.any()
        records[releases, LINK], records[acquires, LINK] = (
            records[releases, LINK][::-1],
            records[:, LINK][releases | acquires].max() + 1,
        )
        launch_prefilter(log)

    if request.param == "emulator":
        monkeypatch.setattr(SyncLog, "launch_prefilter", overlap_updates)
    return request.getfixturevalue(request.param)


@triton.jit
def sum_at_counter_value(partial, counter, out, step, reader_value, RESETS: tl.constexpr):
    tl.store(partial + tl.program_id(0), 1.0)
    tl.debug_barrier()
    if tl.atomic_add(counter, step) == reader_value:
        tl.store(out, tl.sum(tl.load(partial + tl.arange(0, 8))))
        if RESETS:
            tl.atomic_xchg(counter, 0)


@pytest.mark.parametrize(("step", "dtype", "resets"), [(2, torch.int32, True), (-3, torch.int64, False)])
@pytest.mark.parametrize("is_early", [False, True])
def test_only_the_last_update_acquires_all_others(device, step, dtype, resets, is_early):
    partial, counter, out = device.zeros(PROGRAM_COUNT), device.tensor([5], dtype), device.zeros(1)
    reader_value = 5 + step * (PROGRAM_COUNT - 1 - is_early)
    with device.check() as report:
        sum_at_counter_value[(PROGRAM_COUNT,)](partial, counter, out, step, reader_value, resets and not is_early)
    assert ([finding.kind for finding in report.findings], report.unchecked) == (["global-race"] * is_early, [])


@triton.jit
def pass_to_last_program(data, counter, out):
    """The first program only releases. The last of the others to arrive may or may not follow it."""
    if tl.program_id(0) == 0:
        tl.store(data, 1.0)
        tl.debug_barrier()
        tl.atomic_add(counter, 1, sem="release")
    elif tl.atomic_add(counter, 1) == tl.num_programs(0) - 1:
        tl.store(out, tl.load(data))


def test_an_update_acquires_a_release_without_a_key(device):
    with device.check_clean():
        pass_to_last_program[(PROGRAM_COUNT + 1,)](device.zeros(1), device.tensor([0], torch.int32), device.zeros(1))


@triton.jit
def wait_for_value(word, sign, awaited_value):
    """Return the last value read, times `sign`. On a GPU it depends on the schedule, and may exceed `awaited_value`."""
    value = tl.atomic_add(word, 0, sem="acquire") * sign
    while value < awaited_value:
        value = tl.atomic_add(word, 0, sem="acquire") * sign
    return value


@triton.jit
def sum_after_barrier(partial, counter, out, step, awaited_count):
    tl.store(partial + tl.program_id(0), 1.0)
    tl.debug_barrier()
    tl.atomic_add(counter, step, sem="release")
    if tl.program_id(0) == 0:
        tl.store(out, wait_for_value(counter, step, awaited_count))
        tl.store(out + 1, tl.sum(tl.load(partial + tl.arange(0, 8))))


def assert_race(report, is_expected):
    assert ([finding.kind for finding in report.findings], report.unchecked) == (["global-race"] * is_expected, [])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("awaited_count", [1, PROGRAM_COUNT])
def test_a_spin_acquires_only_the_releases_that_it_counted(device, step, awaited_count):
    partial, counter, out = device.zeros(PROGRAM_COUNT), device.tensor([0], torch.int32), device.zeros(2)
    with device.check() as report:
        sum_after_barrier[(PROGRAM_COUNT,)](partial, counter, out, step, awaited_count)
    assert out[0] == awaited_count or not device.emulated_gpu
    assert_race(report, int(out[0]) < PROGRAM_COUNT)


@triton.jit
def read_after_flag(data, flag, out, awaited_flag, USES_SWAP: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(out, wait_for_value(flag, 1, awaited_flag))
        tl.store(out + 1, tl.load(data))
    else:
        tl.store(data, 1.0)
        tl.debug_barrier()
        if USES_SWAP:
            tl.atomic_cas(flag, 0, 7, sem="release")
        else:
            tl.atomic_xchg(flag, 7, sem="release")


@pytest.mark.parametrize("uses_swap", [False, True])
@pytest.mark.parametrize("awaited_flag", [0, 7])
def test_an_acquire_that_reads_the_old_flag_orders_nothing(device, awaited_flag, uses_swap):
    flag, out = device.tensor([0], torch.int32), device.zeros(2)
    with device.check() as report:
        read_after_flag[(2,)](device.zeros(1), flag, out, awaited_flag, uses_swap)
    assert out[0] == awaited_flag or not device.emulated_gpu
    assert_race(report, int(out[0]) == 0)
