"""A wait for a transfer orders only the transfer's own bytes. See harness.py for the fault markers."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritonkit.compiler.compat.gluon import copy_async, tma_load
from tritonkit.tests.faults.cluster_test import check_cluster_kernel, require_triton_version
from tritonkit.tests.faults.harness import assert_named_fault

REINTERPRET = gl.constexpr("reinterpret" if hasattr(gl.shared_memory_descriptor, "reinterpret") else "_reinterpret")
VECTOR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
REPLICATED_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0], [[0]]))
TILE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def read_work_item(out, item, released):
    gl.store(out + gl.arange(0, 128, REPLICATED_LAYOUT), item.load(REPLICATED_LAYOUT))  # local expect
    mbarrier.arrive(released)


@gluon.jit
def replace_work_item(item, response, released, answered, FAULT: gl.constexpr):
    mbarrier.wait(released, 0)  # Only the first block waits on a barrier that both share.
    mbarrier.expect(answered, 16, from_cta=None if FAULT == "local expect" else 0)
    blackwell.clc.try_cancel(response, answered)
    mbarrier.wait(answered, 0)
    item.store(gl.full([128], 2, gl.int32, REPLICATED_LAYOUT))  # local expect


@gluon.jit
def reuse_work_item(out, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0], [[0]])
    item = gl.allocate_shared_memory(gl.int32, [128], layout, gl.full([128], 1, gl.int32, REPLICATED_LAYOUT))
    response = gl.allocate_shared_memory(gl.int64, [2], layout)
    released, answered = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(released, count=1)
    mbarrier.init(answered, count=1)
    gl.warp_specialize(
        [(read_work_item, (out, item, released)), (replace_work_item, (item, response, released, answered, FAULT))],
        [4],
        [40],
    )


@require_triton_version(3, 9)
@pytest.mark.parametrize("fault", ["", "local expect"])
def test_launch_control_response_does_not_order_earlier_reads(cpu, fault):
    out, callees = cpu.zeros(128, dtype=torch.int32), (read_work_item, replace_work_item)
    check_cluster_kernel(cpu, reuse_work_item, out, fault=fault, kind="shared-race", callees=callees, target="sm_100")


@gluon.jit
def request_clusters(response, released, answered):
    phase, has_work = 0, True
    while has_work:
        mbarrier.wait(released, phase ^ 1)
        hopper.fence_async_shared(cluster=True)
        mbarrier.expect(answered, 16)
        blackwell.clc.try_cancel(response, answered)
        mbarrier.wait(answered, phase)
        phase, has_work = phase ^ 1, blackwell.clc.load_result(response).is_canceled()
        mbarrier.arrive(released)


@gluon.jit
def process_clusters(response, released, answered):
    phase, has_work = 0, True
    while has_work:
        mbarrier.wait(answered, phase)
        phase, has_work = phase ^ 1, blackwell.clc.load_result(response).is_canceled()
        mbarrier.arrive(released)


@gluon.jit
def steal_clusters(FAULT: gl.constexpr):
    response = gl.allocate_shared_memory(gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0], [[0]]))
    released, answered = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(released, count=2)
    mbarrier.init(answered, count=1)
    gl.warp_specialize(
        [(process_clusters, (response, released, answered)), (request_clusters, (response, released, answered))],
        [4],
        [40],
    )


@require_triton_version(3, 9)
def test_launch_control_response_still_orders_barrier_phases(cpu):
    """Only the next response keeps the second block's barrier from passing the phase that its consumer waits for."""
    check_cluster_kernel(cpu, steal_clusters, fault="", kind="", target="sm_100")


@gluon.jit
def compute_tile_offsets():
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, TILE_LAYOUT)), gl.arange(0, 64, gl.SliceLayout(0, TILE_LAYOUT))
    return rows[:, None] * 64 + columns[None, :]


@gluon.jit
def send_tagged_tile(x, descriptor, tile, tag, full, ENGINE: gl.constexpr, FAULT: gl.constexpr):
    if ENGINE == "tma":
        mbarrier.expect(full, descriptor.block_type.nbytes)
    tag.store(gl.full([128], 7, gl.int32, VECTOR_LAYOUT))  # no release
    if FAULT != "no release":
        mbarrier.arrive(full)
    # The transfer overwrites this store, so the receiver needs no release of it.
    tile.slice(0, 32).store(gl.zeros([32, 64], gl.float16, TILE_LAYOUT))
    if ENGINE == "tma":
        hopper.fence_async_shared()
        tma_load(descriptor, [0, 0], full, tile)
    else:
        copy_async(tile, x + compute_tile_offsets())
        ampere.async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def receive_tagged_tile(out, tags, tile, tag, full):
    mbarrier.wait(full, 0)
    gl.store(out + compute_tile_offsets(), tile.load(TILE_LAYOUT))
    gl.store(tags + gl.arange(0, 128, VECTOR_LAYOUT), tag.load(VECTOR_LAYOUT))  # no release


@gluon.jit
def pass_tagged_tile(x, descriptor, out, tags, ENGINE: gl.constexpr, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], descriptor.layout)
    tag = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=(1 if ENGINE == "tma" else 128) + (FAULT != "no release"))
    gl.warp_specialize(
        [
            (receive_tagged_tile, (out, tags, tile, tag, full)),
            (send_tagged_tile, (x, descriptor, tile, tag, full, ENGINE, FAULT)),
        ],
        [4],
        [40],
    )


@pytest.mark.parametrize("fault", ["", "no release"])
@pytest.mark.parametrize("engine", ["tma", "cp.async"])
def test_transfer_does_not_order_earlier_stores(cpu, engine, fault):
    x, out = cpu.randn(64, 64, dtype=torch.half), cpu.zeros(64, 64, dtype=torch.half)
    descriptor = TensorDescriptor.from_tensor(x, [64, 64], gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16))
    with cpu.check() as report:
        pass_tagged_tile[(1,)](x, descriptor, out, cpu.zeros(128, dtype=torch.int32), engine, fault)
    assert_named_fault(report, fault, "shared-race", send_tagged_tile, receive_tagged_tile)
    assert fault or torch.equal(x, out)


@gluon.jit
def overwrite_halves(x, words, halves, full, FAULT: gl.constexpr):
    words.store(gl.zeros([64, 64], gl.int32, TILE_LAYOUT))  # one half
    for index in gl.static_range(1 if FAULT == "one half" else 2):
        copy_async(halves.index(index), x + compute_tile_offsets())
    ampere.async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def receive_words(out, words, full):
    mbarrier.wait(full, 0)
    gl.store(out + compute_tile_offsets(), words.load(TILE_LAYOUT))  # one half


@gluon.jit
def pass_reinterpreted_tile(x, out, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    halves = gl.allocate_shared_memory(gl.float16, [2, 64, 64], layout)
    words = getattr(halves, REINTERPRET)(gl.int32, [64, 64], layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=128)
    gl.warp_specialize(
        [(receive_words, (out, words, full)), (overwrite_halves, (x, words, halves, full, FAULT))], [4], [40]
    )


@pytest.mark.parametrize("fault", ["", "one half"])
def test_transfers_into_another_view_order_only_the_bytes_that_they_overwrite(cpu, fault):
    with cpu.check() as report:
        pass_reinterpreted_tile[(1,)](cpu.randn(64, 64, dtype=torch.half), cpu.zeros(64, 64, dtype=torch.int32), fault)
    assert_named_fault(report, fault, "shared-race", overwrite_halves, receive_words)
