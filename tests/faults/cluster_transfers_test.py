"""Launch control, asynchronous stores, gathers and slices in a cluster. See harness.py for the fault markers."""

import contextlib

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritonkit.compiler.compat.gluon import tma_store
from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.errors import KernelFailed
from tritonkit.tests.faults.cluster_test import (
    COLUMN_LAYOUT,
    ROW_LAYOUT,
    ROW_SPLIT_SHARED_LAYOUT,
    check_cluster_kernel,
    compute_offsets,
    make_descriptor,
    require_triton_version,
)
from tritonkit.tests.support.capturing import capture_launch

pytestmark = require_triton_version(3, 9)


@gluon.jit
def send_tile(x, tile, barrier, FAULT: gl.constexpr):
    mbarrier.expect(barrier, tile.nbytes_per_cta + 16 * (FAULT == "byte count"))
    hopper.async_store(tile, gl.load(x + compute_offsets(COLUMN_LAYOUT)), barrier)  # no wait, no fence


@gluon.jit
def receive_tile(out, tile, barrier, FAULT: gl.constexpr):
    mbarrier.wait(barrier, 0, pred=FAULT != "no wait")  # byte count
    if FAULT != "no fence":
        hopper.fence_async_shared()
    tma_store(out, [0, 0], tile)  # no wait, no fence
    tma.store_wait(0)
    mbarrier.wait(barrier, 0)


@gluon.jit
def transpose_blocks(x, out, FAULT: gl.constexpr):
    tile, barrier = gl.allocate_shared_memory(gl.float16, [64, 64], out.layout), mbarrier.allocate_mbarrier()
    mbarrier.init(barrier, count=1)
    gl.barrier(cluster=True)
    gl.warp_specialize([(send_tile, (x, tile, barrier, FAULT)), (receive_tile, (out, tile, barrier, FAULT))], [4], [40])


@pytest.mark.parametrize(
    ("fault", "kind"), [("", ""), ("no wait", "shared-race"), ("no fence", "missing-fence"), ("byte count", "deadlock")]
)
def test_asynchronous_store_to_another_block(cpu, fault, kind):
    x, out = cpu.randn(64, 64, dtype=torch.half), cpu.zeros(64, 64, dtype=torch.half)
    arguments = x, make_descriptor(out, [64, 64], (1, 0))
    check_cluster_kernel(cpu, transpose_blocks, *arguments, fault=fault, kind=kind, callees=(send_tile, receive_tile))
    assert fault or torch.equal(x, out)


@gluon.jit
def request_programs(response, full, empty, FAULT: gl.constexpr):
    phase, has_work = 0, True
    while has_work:
        mbarrier.wait(empty, phase ^ 1, pred=FAULT != "early reuse")
        hopper.fence_async_shared()
        mbarrier.expect(full, 16)
        blackwell.clc.try_cancel(response, full)
        mbarrier.wait(full, phase)
        phase, has_work = phase ^ 1, blackwell.clc.load_result(response).is_canceled()


@gluon.jit
def process_programs(out, response, full, empty, FAULT: gl.constexpr):
    phase, has_work, program_id = 0, True, gl.program_id(0)
    while has_work:
        gl.store(out + program_id, 1)
        mbarrier.wait(full, phase, pred=FAULT != "no wait")
        result = blackwell.clc.load_result(response)
        mbarrier.arrive(empty)
        phase, has_work, program_id = phase ^ 1, result.is_canceled(), result.program_id(0)


@gluon.jit
def steal_work(out, FAULT: gl.constexpr):
    response = gl.allocate_shared_memory(gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full, empty = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    gl.warp_specialize(
        [(process_programs, (out, response, full, empty, FAULT)), (request_programs, (response, full, empty, FAULT))],
        [1],
        [40],
    )


@pytest.mark.parametrize(
    ("fault", "kinds"), [("", set()), ("no wait", {"uninitialized-read", "barrier-misuse"}), ("early reuse", set())]
)
def test_launch_control_is_proved_for_any_number_of_cancellations(cpu, fault, kinds):
    out = cpu.zeros(3, dtype=torch.int32)
    with cpu.check("sm_100") as report, contextlib.suppress(KernelFailed):
        steal_work[(3,)](out, fault)
    assert {finding.kind for finding in report.findings} == kinds
    assert ["cancels no program" in item.reason for item in report.unchecked] == [True] * bool(fault)
    assert fault or out.tolist() == [1, 1, 1]


@gluon.jit
def fill_tile(x, tile, done):
    tile.store(gl.load(x + compute_offsets(ROW_LAYOUT)))
    mbarrier.arrive(done)


@gluon.jit
def read_tile(out, tile, done, FORM: gl.constexpr, FAULT: gl.constexpr):
    mbarrier.wait(done, 0)  # This orders only the block's own rows.
    if FORM == "gather":
        offsets = compute_offsets(ROW_LAYOUT)
        gl.store(out + offsets, tile.gather(offsets // 64 ^ (32 if FAULT == "remote" else 1), 0))
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[0, 0]])
        gl.store(out, gl.sum(tile.slice(32, 32).load(layout)))


@gluon.jit
def gather_rows(x, out, FORM: gl.constexpr, FAULT: gl.constexpr):
    tile, done = gl.allocate_shared_memory(gl.float16, [64, 64], ROW_SPLIT_SHARED_LAYOUT), mbarrier.allocate_mbarrier()
    mbarrier.init(done, count=1)
    gl.warp_specialize([(read_tile, (out, tile, done, FORM, FAULT)), (fill_tile, (x, tile, done))], [4], [40])


@gluon.jit
def load_slice(x, out):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], ROW_SPLIT_SHARED_LAYOUT)
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, ROW_LAYOUT)), gl.arange(0, 64, gl.SliceLayout(0, ROW_LAYOUT))
    offsets = rows[:, None] * 64 + columns[None, :]
    tile.slice(32, 32).store(gl.load(x + offsets))
    gl.barrier(cluster=True)
    gl.store(out + offsets, tile.slice(32, 32).load(ROW_LAYOUT))


def collect_races(launch_kernel):
    """Return the program's shared memory diagnostics as (kind, ops) pairs."""
    launch, diagnostics = capture_launch(launch_kernel), []
    with contextlib.suppress(KernelFailed):
        check_launch(launch, get_checker_future(launch.kernel, Options()), diagnostics.append)
    return [(finding.kind, sorted(access.op for access in finding.accesses)) for finding in diagnostics]


@pytest.mark.parametrize(("form", "fault"), [("gather", ""), ("gather", "remote"), ("slice", "remote")])
def test_unordered_read_is_a_race_only_if_it_reaches_another_block(form, fault):
    x = torch.zeros(64, 64, dtype=torch.half)
    races = collect_races(lambda: gather_rows[(1,)](x, x.clone(), form, fault, num_ctas=2))
    assert races == [("shared-race", ["load", "store"])] * bool(fault)


def test_slice_that_lies_in_one_block(cpu):
    x, out = cpu.randn(32, 64, dtype=torch.half), cpu.zeros(32, 64, dtype=torch.half)
    with cpu.check_clean():
        load_slice[(1,)](x, out, num_ctas=2)
    assert torch.equal(x, out)
