"""Faults in shared memory and its barriers. Each kernel is correct unless `FAULT` names one of its faults.

See harness.py for the fault markers.
"""

import contextlib

import numpy as np
import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritonkit.compiler.compat.gluon import copy_async, tma_load, tma_store
from tritonkit.compiler.consan import event_interpreter
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.ops import shared
from tritonkit.tests.faults.harness import assert_named_fault

ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def make_descriptor(tensor):
    return TensorDescriptor.from_tensor(tensor, [64, 64], gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16))


@gluon.jit
def compute_offsets():
    return (
        gl.arange(0, 64, gl.SliceLayout(1, ROW_LAYOUT))[:, None] * 64
        + gl.arange(0, 64, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    )


@gluon.jit
def allocate_mbarrier():
    return gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())


def check_copy_kernel(backend, kernel, fault, kind, *callees, extra_arguments=()):
    """Check `kernel`, which copies one tile, assert that only `fault` is reported, and return the report."""
    x, out = backend.randn(64, 64, dtype=torch.half), backend.zeros(64, 64, dtype=torch.half)
    with backend.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        kernel[(1,)](make_descriptor(x), make_descriptor(out), x, out, *extra_arguments, fault)
    assert_named_fault(report, fault, kind, kernel, *callees)
    assert fault or torch.equal(out, x)
    return report


@gluon.jit
def fence_global_memory():
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def copy_with_tma(source, target, x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], source.layout)
    load_barrier = allocate_mbarrier()
    if FAULT != "no init":
        mbarrier.init(load_barrier, count=1)  # double init
    if FAULT == "double init":
        mbarrier.init(load_barrier, count=1)  # double init
    if FAULT == "uninitialized":
        gl.store(out + compute_offsets(), tile.load(ROW_LAYOUT))  # uninitialized
        fence_global_memory()
        fence_async_shared()
    mbarrier.expect(load_barrier, 8192 + 16 * (FAULT == "missing bytes"))  # no init
    if FAULT == "double arrive":
        mbarrier.arrive(load_barrier)  # double arrive
    tma_load(source, [0, 0], load_barrier, tile)  # early read, early invalidate
    if FAULT == "excess bytes":
        extra_tile = gl.allocate_shared_memory(gl.float16, [64, 64], source.layout)
        mbarrier.wait(load_barrier, 0)
        tma_load(source, [0, 0], load_barrier, extra_tile)  # excess bytes
        gl.store(out + compute_offsets(), tile.load(ROW_LAYOUT))
        extra_tile._keep_alive()
    elif FAULT == "early invalidate":
        mbarrier.invalidate(load_barrier)  # early invalidate
    else:
        if FAULT == "early read":
            gl.store(out + compute_offsets(), tile.load(ROW_LAYOUT))  # early read
            fence_global_memory()
        mbarrier.wait(load_barrier, 0)  # missing bytes
        mbarrier.invalidate(load_barrier)  # invalidated
        if FAULT == "invalidated":
            mbarrier.wait(load_barrier, 0)  # invalidated
        tma_store(target, [0, 0], tile)  # pending store
        if FAULT == "pending store":
            tile.store(gl.load(x + compute_offsets()))  # pending store
        tma.store_wait(0)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("", None),
        ("early read", "shared-race"),
        ("pending store", "shared-race"),
        ("uninitialized", "uninitialized-read"),
        ("missing bytes", "deadlock"),
        *(
            (fault, "barrier-misuse")
            for fault in ("no init", "double init", "double arrive", "excess bytes", "early invalidate", "invalidated")
        ),
    ],
)
def test_tma_and_its_barrier(backend, fault, kind):
    report = check_copy_kernel(backend, copy_with_tma, fault, kind)
    if fault == "missing bytes":
        assert report.errors[0].message == "partition 0 waits on load_barrier for phase 0, which lacks 16 bytes"


@gluon.jit
def fill_halves(out, HALF_COUNT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    for half in gl.static_range(HALF_COUNT):
        tile.slice(32 * half, 32).store(gl.full([32, 64], 1, gl.float16, ROW_LAYOUT))
    gl.store(out + compute_offsets(), tile.load(ROW_LAYOUT))


@pytest.mark.parametrize(("half_count", "expected"), [(1, [("uninitialized-read", "warning")]), (2, [])])
def test_a_read_of_a_partly_written_tile(backend, half_count, expected):
    with backend.check() as report:
        fill_halves[(1,)](backend.zeros(64, 64).half(), half_count)
    assert [(finding.kind, finding.severity) for finding in report.findings] == expected


@gluon.jit
def fill_reshaped_halves(out, HALF_COUNT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [2, 32, 64], gl.NVMMASharedLayout(128, 16, rank=3))
    for half in gl.static_range(HALF_COUNT):
        tile.reshape([64, 64]).slice(32 * half, 32).store(gl.full([32, 64], 1, gl.float16, ROW_LAYOUT))
    values = tile.load(gl.BlockedLayout([1, 1, 8], [1, 4, 8], [1, 4, 1], [2, 1, 0]))
    gl.store(out + compute_offsets(), gl.convert_layout(values.reshape([64, 64]), ROW_LAYOUT))


@pytest.mark.parametrize("half_count", [1, 2])
def test_a_tile_that_is_partly_written_through_a_reshaped_view(cpu, half_count):
    with cpu.check() as report:
        fill_reshaped_halves[(1,)](cpu.zeros(64, 64).half(), half_count)
    assert ([finding.kind for finding in report.findings], report.unchecked) == (
        ["uninitialized-read"] * (2 - half_count),
        [],
    )


@gluon.jit
def multiply_padded_tile(x, out, stored_count, PADDED_DIM: gl.constexpr, IS_RECTIFIED: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    shared_layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=2)
    left = gl.allocate_shared_memory(gl.float16, [64, 64], shared_layout, gl.load(x + compute_offsets()))
    right = gl.allocate_shared_memory(gl.float16, [2, 64, 64], shared_layout).index(1)
    half = right.slice(0, 32, PADDED_DIM)
    half.store(gl.full(half.shape, 1, gl.float16, ROW_LAYOUT))
    fence_async_shared()
    product = hopper.warpgroup_mma(left, right, gl.zeros([64, 64], gl.float32, layout))  # stored, rectified
    product = gl.convert_layout(gl.maximum(product, 0.0) if IS_RECTIFIED else product, ROW_LAYOUT)
    gl.store(out + compute_offsets(), product, compute_offsets() % 64 < stored_count)  # stored


@pytest.mark.parametrize(
    ("padded_dim", "stored_count", "fault"), [(1, 32, ""), (1, 48, "stored"), (0, 32, "stored"), (1, 48, "rectified")]
)
def test_a_product_reads_a_partly_written_tile(backend, monkeypatch, padded_dim, stored_count, fault):
    monkeypatch.setattr(shared, "allocate_poisoned", np.zeros)  # A GPU's shared memory holds no NaNs by itself.
    x, out = backend.randn(64, 64, dtype=torch.half), backend.zeros(64, 64)
    with backend.check(allows_added_barriers=True) as report:
        multiply_padded_tile[(1,)](x, out, stored_count, padded_dim, fault == "rectified")
    assert_named_fault(report, fault, "uninitialized-read", multiply_padded_tile)


@gluon.jit
def copy_with_cp_async(source, target, x, out, FAULT: gl.constexpr):
    stages = gl.allocate_shared_memory(gl.float16, [2, 64, 64], source.layout)
    copy_async(stages.index(0), x + compute_offsets())
    async_copy.commit_group()
    copy_async(stages.index(1), x + compute_offsets())  # pending, uncommitted
    if FAULT != "uncommitted":
        async_copy.commit_group()
    async_copy.wait_group(1 if FAULT == "pending" else 0)
    first = stages.index(0).load(ROW_LAYOUT)
    second = stages.index(1).load(ROW_LAYOUT)  # pending, uncommitted
    gl.store(out + compute_offsets(), gl.maximum(first, second))


@pytest.mark.parametrize("fault", ["", "pending", "uncommitted"])
def test_async_copies(backend, fault):
    check_copy_kernel(backend, copy_with_cp_async, fault, "shared-race")


@gluon.jit
def multiply_buffer_slice(source, target, x, out, FAULT: gl.constexpr):
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    buffer = gl.allocate_shared_memory(gl.float16, [128, 64], source.layout)
    top, bottom, v = buffer.slice(0, 64), buffer.slice(64, 64), gl.load(x + compute_offsets())
    top.store(v)
    fence_async_shared()
    pending = hopper.warpgroup_mma(top, top, gl.zeros([64, 64], gl.float32, mma), is_async=True)  # operand overwritten
    if FAULT == "operand overwritten":
        top.store(v)  # operand overwritten
    bottom.store(v)
    product = gl.convert_layout(hopper.warpgroup_mma_wait(0, (pending,)), ROW_LAYOUT)
    gl.store(out + compute_offsets(), gl.where(product == product, bottom.load(ROW_LAYOUT), 0))


@pytest.mark.parametrize("fault", ["", "operand overwritten"])
def test_wgmma_and_slices_of_one_buffer(backend, fault):
    check_copy_kernel(backend, multiply_buffer_slice, fault, "shared-race")


@gluon.jit
def reuse_buffer(source, target, x, out, FAULT: gl.constexpr):
    first = gl.allocate_shared_memory(gl.float16, [64, 64], source.layout, gl.load(x + compute_offsets()))
    fence_async_shared()
    tma_store(source, [64, 0], first)  # reused
    if FAULT != "reused":
        tma.store_wait(0)
    second = gl.allocate_shared_memory(gl.float16, [64, 64], source.layout)
    second.store(gl.load(x + compute_offsets()))  # reused
    fence_async_shared()
    tma_store(target, [0, 0], second)
    tma.store_wait(0)


@pytest.mark.parametrize("fault", ["", "reused"])
def test_buffers_that_share_an_offset(backend, fault):
    check_copy_kernel(backend, reuse_buffer, fault, "shared-race")


@gluon.jit
def overwrite_barrier(source, target, x, out, FAULT: gl.constexpr):
    words = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    mbarrier.init(words.index(0), count=1)
    zero = gl.zeros([1], gl.int64, gl.BlockedLayout([1], [32], [4], [0]))
    words.index(0 if FAULT == "overwritten" else 1).store(zero)  # overwritten
    mbarrier.arrive(words.index(0))  # overwritten
    gl.store(out + compute_offsets(), gl.load(x + compute_offsets()))


@pytest.mark.parametrize("fault", ["", "overwritten"])
def test_data_written_over_a_barrier(backend, fault):
    check_copy_kernel(backend, overwrite_barrier, fault, "barrier-misuse")


@gluon.jit
def produce_tiles(x, tile, full, empty, iteration_count, FAULT: gl.constexpr):
    for i in range(iteration_count):
        if FAULT != "no empty wait":
            mbarrier.wait(empty, (i & 1) ^ (FAULT != "wrong phase"))  # wrong phase
        tile.store(gl.load(x + compute_offsets()))  # no fence, no store wait
        if FAULT != "no fence":
            fence_async_shared()
        mbarrier.arrive(full)


@gluon.jit
def consume_tiles(target, tile, full, empty, iteration_count, FAULT: gl.constexpr):
    for i in range(iteration_count):
        mbarrier.wait(full, i & 1)  # wrong phase
        tma_store(target, [64 * i, 0], tile)  # no fence, no store wait
        if FAULT != "no store wait":
            tma.store_wait(0)
        mbarrier.arrive(empty)


@gluon.jit
def copy_with_two_partitions(source, target, x, out, counts, FAULT: gl.constexpr):
    tile, full, empty = (
        gl.allocate_shared_memory(gl.float16, [64, 64], source.layout),
        allocate_mbarrier(),
        allocate_mbarrier(),
    )
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    produce_count, consume_count = gl.load(counts + 2 * gl.program_id(0)), gl.load(counts + 2 * gl.program_id(0) + 1)
    gl.warp_specialize(
        [
            (produce_tiles, (x, tile, full, empty, produce_count, FAULT)),
            (consume_tiles, (target, tile, full, empty, consume_count, FAULT)),
        ],
        [1],
        [40],
    )


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("", None), ("no fence", "missing-fence"), ("no store wait", "shared-race"), ("wrong phase", "deadlock")],
)
def test_two_partitions(backend, fault, kind):
    check_copy_kernel(
        backend,
        copy_with_two_partitions,
        fault,
        kind,
        produce_tiles,
        consume_tiles,
        extra_arguments=[backend.tensor([3, 3], torch.int32)],
    )


def test_barrier_that_can_advance_past_its_waiter(backend):
    x = backend.randn(64, 64, dtype=torch.half)
    with backend.check() as report, pytest.raises(KernelFailed):
        copy_with_two_partitions[(1,)](
            make_descriptor(x), make_descriptor(x.clone()), x, x, backend.tensor([3, 3], torch.int32), "no empty wait"
        )
    assert ["another phase" in finding.message for finding in report.errors if finding.kind == "barrier-misuse"] == [
        True
    ]


def test_data_dependent_control_flow_is_checked_for_every_program_and_launch(backend):
    x, counts = backend.randn(64, 64, dtype=torch.half), backend.zeros(500, 2, dtype=torch.int32)
    counts[7] = 3
    with backend.check() as report:
        copy_with_two_partitions[(500,)](make_descriptor(x), make_descriptor(x.clone()), x, x, counts, "")
        assert report.findings == []
        counts[[123, 400], 1] = 1
        with pytest.raises(KernelFailed):
            copy_with_two_partitions[(500,)](make_descriptor(x), make_descriptor(x.clone()), x, x, counts, "")
    assert [(f.kind, f.count, f.accesses[0].program) for f in report.findings] == [("deadlock", 2, (123, 0, 0))]


def test_deadlock_found_before_the_access_limit_is_reported_and_blocks_the_launch(cpu, monkeypatch):
    monkeypatch.setattr(event_interpreter, "MAX_ACCESSES", 50)
    x, counts = cpu.randn(64, 64, dtype=torch.half), cpu.tensor([[0, 1], [99, 99]], torch.int32)
    with cpu.check() as report, pytest.raises(KernelFailed, match="was not launched"):
        copy_with_two_partitions[(2,)](make_descriptor(x), make_descriptor(x.clone()), x, x, counts, "")
    assert [finding.kind for finding in report.findings] == ["deadlock"]
    assert ["over 50 accesses" in item.reason for item in report.unchecked] == [True]


@gluon.jit
def produce_work_items(counter, slot, full, empty, FAULT: gl.constexpr):
    i, work_index = 0, 0
    while work_index < 5:
        work_index = gl.atomic_add(counter, 1, sem="relaxed")
        mbarrier.wait(empty, (i & 1) ^ 1)
        slot.store(gl.full([1], work_index, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
        mbarrier.arrive(full)
        i += 1


@gluon.jit
def consume_work_items(processed, slot, full, empty, FAULT: gl.constexpr):
    i, work_index = 0, 0
    while work_index < 5 + (FAULT == "extra wait"):
        mbarrier.wait(full, i & 1)  # extra wait
        work_index = gl.sum(slot.load(gl.BlockedLayout([1], [32], [1], [0])), 0)
        mbarrier.arrive(empty)
        gl.store(processed + work_index, 1, work_index < 5)
        i += 1


@gluon.jit
def process_work_items(counter, processed, FAULT: gl.constexpr):
    slot, full, empty = (
        gl.allocate_shared_memory(gl.int32, [1], mbarrier.MBarrierLayout()),
        allocate_mbarrier(),
        allocate_mbarrier(),
    )
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    gl.warp_specialize(
        [
            (produce_work_items, (counter, slot, full, empty, FAULT)),
            (consume_work_items, (processed, slot, full, empty, FAULT)),
        ],
        [1],
        [40],
    )


@pytest.mark.parametrize("fault", ["", "extra wait"])
def test_work_indices_from_an_atomic_passed_through_shared_memory(backend, fault):
    counter, processed = backend.zeros(1, dtype=torch.int32), backend.zeros(5, dtype=torch.int32)
    with backend.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        process_work_items[(2,)](counter, processed, fault)
    assert_named_fault(report, fault, "deadlock", consume_work_items)
    assert (counter.item(), processed.sum()) == ((0, 0) if fault else (7, 5))


@gluon.jit
def wait_if_aligned(x, out):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    copy_async(tile, x + compute_offsets())
    async_copy.commit_group()
    if out.to(gl.int64) % 32 == 0:
        async_copy.wait_group(0)
    gl.store(out + compute_offsets(), tile.load(ROW_LAYOUT))


def test_address_dependent_result_is_not_cached(backend):
    x, out = backend.randn(4096, dtype=torch.half), backend.zeros(4104, dtype=torch.half)
    for start, kinds in ((0, []), (8, ["shared-race"])):
        with backend.check() as report:
            wait_if_aligned[(1,)](x, out[start:])
        assert [finding.kind for finding in report.findings] == kinds


@gluon.jit
def store_and_reduce_tile(source, target, x, out, sums, FAULT: gl.constexpr):
    tile = gl.load(x + compute_offsets())
    staging = gl.allocate_shared_memory(gl.float16, [64, 64], target.layout, tile)
    fence_async_shared()
    tma_store(target, [0, 0], staging)  # reduction, conversion
    if FAULT == "":
        tma.store_wait(0)
    if FAULT == "conversion":
        COLUMN_LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
        rows, columns = (
            gl.arange(0, 64, gl.SliceLayout(1, COLUMN_LAYOUT)),
            gl.arange(0, 64, gl.SliceLayout(0, COLUMN_LAYOUT)),
        )
        gl.store(sums + rows[:, None] + columns[None, :] * 64, gl.convert_layout(tile, COLUMN_LAYOUT))  # conversion
    else:
        gl.store(sums + gl.arange(0, 64, gl.SliceLayout(0, ROW_LAYOUT)), gl.sum(tile, 0))  # reduction
    tma.store_wait(0)


@pytest.mark.parametrize("fault", ["", "reduction", "conversion"])
def test_compiler_scratch_reuses_a_buffer_that_a_store_still_reads(backend, fault):
    check_copy_kernel(
        backend, store_and_reduce_tile, fault, "shared-race", extra_arguments=[backend.zeros(64, 64, dtype=torch.half)]
    )
