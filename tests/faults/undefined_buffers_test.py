"""Undefined elements that pass through Gluon's shared and tensor memory. See harness.py for the fault markers."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.gsan.checks.values import taints
from tritonkit.tests.faults.cluster_test import require_triton_version
from tritonkit.tests.faults.harness import assert_named_fault

VECTOR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
VECTOR_BUFFER_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
TILE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
TILE_BUFFER_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.jit
def compute_indices(LAYOUT: gl.constexpr, SIZE: gl.constexpr):
    return gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def copy_through_stages(x, out, count, stored_count):
    i = gl.arange(0, 128, VECTOR_LAYOUT)
    stages = gl.allocate_shared_memory(gl.float32, [2, 128], VECTOR_BUFFER_LAYOUT)
    stages.index(0).store(gl.load(x + i, i < count))
    for step in range(gl.cdiv(count, 128)):
        offsets = step * 128 + i
        stages.index((step + 1) % 2).store(gl.load(x + offsets + 128, offsets + 128 < count))  # fault
        gl.store(out + offsets, stages.index(step % 2).load(VECTOR_LAYOUT), offsets < stored_count)  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_multi_stage_buffer(backend, fault):
    x, out = backend.randn(300).relu(), backend.zeros(384)
    with backend.check(allows_added_barriers=True) as report:
        copy_through_stages[(1,)](x, out, 300, 300 + bool(fault))
    assert_named_fault(report, fault, "undefined-value", copy_through_stages)
    assert torch.equal(out[:300], x)


def test_a_buffer_without_room_for_flags_is_listed(cpu, monkeypatch):
    monkeypatch.setattr(taints, "get_spare_shared_bytes", lambda _: 1024)
    with cpu.check() as report:
        copy_through_stages[(1,)](cpu.randn(304), cpu.zeros(384), 304, 304)
    assert (report.findings, {item.reason.partition(":")[0] for item in report.unchecked}) == ([], {"values"})


@gluon.jit
def produce_vectors(x, stages, barriers, count):
    for step in range(3):
        offsets = step * 128 + gl.arange(0, 128, VECTOR_LAYOUT)
        stages.index(step).store(gl.load(x + offsets, offsets < count))  # fault
        mbarrier.arrive(barriers.index(step))


@gluon.jit
def consume_vectors(out, stages, barriers, count):
    for step in range(3):
        offsets = step * 128 + gl.arange(0, 128, VECTOR_LAYOUT)
        mbarrier.wait(barriers.index(step), 0)
        gl.store(out + offsets, stages.index(step).load(VECTOR_LAYOUT), offsets < count)  # fault


@gluon.jit
def copy_between_partitions(x, out, count, stored_count):
    stages = gl.allocate_shared_memory(gl.int32, [3, 128], VECTOR_BUFFER_LAYOUT)
    barriers = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    for step in gl.static_range(3):
        mbarrier.init(barriers.index(step), count=1)
    gl.warp_specialize(
        [(consume_vectors, (out, stages, barriers, stored_count)), (produce_vectors, (x, stages, barriers, count))],
        [4],
        [40],
    )


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_buffer_that_another_partition_writes(backend, fault):
    with backend.check(allows_added_barriers=True) as report:
        copy_between_partitions[(1,)](backend.randint(0, 2, 300), backend.randint(0, 2, 384), 300, 300 + bool(fault))
    assert_named_fault(report, fault, "undefined-value", produce_vectors, consume_vectors)


@gluon.jit
def maximize_rows(x, out, row_count, width):
    rows, columns = compute_indices(TILE_LAYOUT, 64)
    stages = gl.allocate_shared_memory(gl.float16, [2, 64, 64], TILE_BUFFER_LAYOUT)
    for step in range(2):
        mask = (step * 64 + rows < row_count) & (columns < width)
        stages.index(step).store(gl.load(x + (step * 64 + rows) * 64 + columns, mask))  # fault
    for step in range(2):
        maxima = gl.max(stages.index(step).permute((1, 0)).load(TILE_LAYOUT).to(gl.float32), 0)  # fault
        offsets = step * 64 + gl.arange(0, 64, gl.SliceLayout(0, TILE_LAYOUT))
        gl.store(out + offsets, maxima, offsets < row_count)


@pytest.mark.parametrize(("width", "fault"), [(64, ""), (48, "fault")])
def test_a_masked_row_does_not_change_the_maxima_of_other_rows(backend, width, fault):
    with backend.check(allows_added_barriers=True) as report:
        maximize_rows[(1,)](-1 - backend.randn(128, 64).half().abs(), backend.zeros(100), 100, width)
    assert_named_fault(report, fault, "undefined-value", maximize_rows)


@gluon.jit
def reverse_by_scatter(x, out, count, first_stored):
    i = gl.arange(0, 128, VECTOR_LAYOUT)
    buffer = gl.allocate_shared_memory(
        gl.float32, [128], VECTOR_BUFFER_LAYOUT, gl.zeros([128], gl.float32, VECTOR_LAYOUT)
    )
    buffer.scatter(gl.load(x + i, i < count), 127 - i, 0)  # fault
    gl.store(out + i, buffer.gather(i, 0), i >= first_stored)  # fault


@require_triton_version(3, 9)
@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_scatter_and_a_gather(backend, fault):
    with backend.check(allows_added_barriers=True) as report:
        reverse_by_scatter[(1,)](backend.randn(100), backend.zeros(128), 100, 28 - bool(fault))
    assert_named_fault(report, fault, "undefined-value", reverse_by_scatter)


@gluon.jit
def sum_weights(q, k, out, length, score_count, STAGE_COUNT: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    rows, columns = compute_indices(TILE_LAYOUT, 64)
    queries = gl.allocate_shared_memory(gl.float16, [64, 64], TILE_BUFFER_LAYOUT, gl.load(q + rows * 64 + columns))
    stages = gl.allocate_shared_memory(gl.float16, [2, 64, 64], TILE_BUFFER_LAYOUT)
    total = gl.zeros([64], gl.float32, gl.SliceLayout(1, layout))
    for step in range(gl.cdiv(length, 64) + STAGE_COUNT - 1):
        stage, tile_index = stages.index(step % STAGE_COUNT), step + 1 - STAGE_COUNT
        stage.store(gl.load(k + (step * 64 + rows) * 64 + columns, step * 64 + rows < length))  # fault
        hopper.fence_async_shared()
        if tile_index >= 0:
            keys = stage if STAGE_COUNT == 1 else stages.index(tile_index % 2)
            scores = hopper.warpgroup_mma(queries, keys.permute((1, 0)), gl.zeros([64, 64], gl.float32, layout))
            is_used = tile_index * 64 + compute_indices(layout, 64)[1] < score_count
            total += gl.sum(gl.where(is_used, gl.exp(scores * 0.01), 0.0), 1)  # fault
    gl.store(out + gl.arange(0, 64, gl.SliceLayout(1, layout)), total)


@pytest.mark.parametrize("stage_count", [1, 2])
@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_dot_reads_a_mutable_buffer(backend, stage_count, fault):
    q, k = backend.randn(64, 64).half(), backend.randn(100, 64).half()
    with backend.check(allows_added_barriers=stage_count > 1) as report:
        sum_weights[(1,)](q, k, backend.zeros(64), 100, 100 + bool(fault), stage_count)
    assert_named_fault(report, fault, "undefined-value", sum_weights)


@gluon.jit
def sum_in_tensor_memory(x, out, length, summed_count, IS_PRODUCT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 128], [32, 1], [4, 1], [0, 1])
    rows, columns = compute_indices(layout, 128)
    tile = gl.load(x + rows * 128 + columns, columns < length)  # fault
    acc = blackwell.allocate_tensor_memory(
        gl.float32, [128, 128], blackwell.TensorMemoryLayout((128, 128), col_stride=1)
    )
    if IS_PRODUCT:
        operand = gl.allocate_shared_memory(gl.float16, [128, 128], TILE_BUFFER_LAYOUT, tile)
        barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(barrier, count=1)
        hopper.fence_async_shared()
        blackwell.tcgen05_mma(operand, operand, acc, use_acc=False, mbarriers=[barrier])
        mbarrier.wait(barrier, 0)
    else:
        acc.store(tile.to(gl.float32))
    total = gl.sum(gl.where(columns < summed_count, acc.load(layout) + 1, 0.0), 1)  # fault
    gl.store(out + gl.arange(0, 128, gl.SliceLayout(1, layout)), total)


@pytest.mark.parametrize("is_product", [False, True])
@pytest.mark.parametrize("fault", ["", "fault"])
@pytest.mark.parametrize("backend_name", ["cpu", "emulator"])
def test_tensor_memory(request, backend_name, is_product, fault):
    backend = request.getfixturevalue(backend_name)
    with backend.check("sm_100") as report:
        sum_in_tensor_memory[(1,)](
            backend.randn(128, 128).half(), backend.zeros(128), 96, 96 + 16 * bool(fault), is_product
        )
    assert_named_fault(report, fault, "undefined-value", sum_in_tensor_memory)
