"""Races in global memory between a program's TMA transfers, partitions and blocks. See harness.py for the markers."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit
from tritonkit.compiler.compat.gluon import tma_load, tma_store
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.global_memory import footprints
from tritonkit.compiler.consan.global_memory.events import GlobalReplayState
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.sliced_kernel import ExecutionContext
from tritonkit.compiler.runtime.hooks.launch import get_kernel
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.capturing import capture_launch

KIND = "global-race"
VECTOR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@triton.jit
def wait_for_store_completion():
    tl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


def has_store_completion_wait(compiled):
    return "cp.async.bulk.wait_group " in compiled.asm["ptx"].replace("\t", " ")


@triton.jit
def store_and_reload_tile(x, out, row, WAIT: tl.constexpr):
    descriptor = tl.make_tensor_descriptor(x, [64, 32], [32, 1], [32, 32])
    descriptor.store([0, 0], tl.full((32, 32), 1, tl.float32))  # pending
    if WAIT:
        wait_for_store_completion()
    j = tl.arange(0, 32)
    tl.store(out + j, tl.load(x + row * 32 + j))  # pending


@pytest.mark.parametrize(("row", "wait"), [(31, False), (32, False), (31, True)])
def test_load_races_with_pending_descriptor_store(backend, row, wait):
    with backend.check() as report:
        compiled = store_and_reload_tile[(1,)](backend.zeros(64, 32), backend.zeros(32), row, wait)
    assert_named_fault(
        report, "pending" * (row < 32 and not has_store_completion_wait(compiled)), KIND, store_and_reload_tile
    )
    assert all(access.index == (31, 0) for finding in report.findings for access in finding.accesses)


@triton.jit
def publish_tile(descriptor, flag, out, WAIT: tl.constexpr):
    if tl.program_id(0) == 0:
        descriptor.store([0, 0], tl.full((32, 32), 1, tl.float32))  # incomplete store
        if WAIT == "in a branch":
            if tl.num_programs(0) > 2:
                wait_for_store_completion()
        elif WAIT:
            wait_for_store_completion()
        tl.debug_barrier()
        tl.atomic_xchg(flag, 1, sem="release")
    else:
        while tl.atomic_add(flag, 0, sem="acquire") == 0:
            pass
        tl.debug_barrier()
        tl.store(out + tl.arange(0, 32), tl.sum(descriptor.load([0, 0]), 0))  # incomplete store


@pytest.mark.parametrize("wait", [False, True])
def test_release_orders_only_a_completed_store(backend, wait):
    descriptor = TensorDescriptor.from_tensor(backend.zeros(32, 32), [32, 32])
    with backend.check() as report:
        compiled = publish_tile[(2,)](descriptor, backend.zeros(1, dtype=torch.int32), backend.zeros(32), wait)
    assert_named_fault(report, "incomplete store" * (not has_store_completion_wait(compiled)), KIND, publish_tile)
    assert all("TMA store" in finding.message for finding in report.findings)


def test_release_after_a_conditional_wait_is_unchecked(backend):
    descriptor = TensorDescriptor.from_tensor(backend.zeros(32, 32), [32, 32])
    with backend.check() as report:
        publish_tile[(2,)](descriptor, backend.zeros(1, dtype=torch.int32), backend.zeros(32), "in a branch")
    is_listed = require_supported_version() < (3, 8)  # Later releases wait after each store of a `tl` descriptor.
    assert (report.findings, ["may still be pending" in item.reason for item in report.unchecked]) == (
        [],
        [True] * is_listed,
    )


@triton.jit
def double_tiles(source, target, tile_count, shift):
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), num_stages=3):
        doubled = 2 * source.load([32 * tile, 0])  # prefetched
        target.store([32 * (tile + shift), 0], doubled)  # prefetched


@pytest.mark.parametrize(
    ("view", "shift", "fault"),
    [("same", 0, ""), ("same", 1, "prefetched"), ("shifted", 0, "prefetched"), ("disjoint", 1, "")],
)
def test_a_pipelined_update_in_place(backend, view, shift, fault):
    x = backend.randn(256, 32)
    target = {"same": x, "shifted": x[32:], "disjoint": x.clone()}[view]
    with backend.check() as report:
        double_tiles[(1,)](*(TensorDescriptor.from_tensor(tensor, [32, 32]) for tensor in (x, target)), 6, shift)
    assert_named_fault(report, fault, KIND, double_tiles)


@gluon.jit
def overwrite_source(descriptor, x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [32, 32], descriptor.layout)
    load_barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(load_barrier, count=1)
    mbarrier.expect(load_barrier, 4096)
    tma_load(descriptor, [0, 0], load_barrier, tile)  # pending load
    if FAULT != "pending load":
        mbarrier.wait(load_barrier, 0)
    gl.store(x + gl.arange(0, 128, VECTOR_LAYOUT), 0)  # pending load
    if FAULT == "pending load":
        mbarrier.wait(load_barrier, 0)
    fence_async_shared()
    tma_store(descriptor, [32, 0], tile)  # read-only wait
    if FAULT == "read-only wait":
        tma.store_wait(0)
    else:
        wait_for_store_completion()
    offsets = gl.arange(0, 128, VECTOR_LAYOUT)
    gl.store(out + offsets, gl.load(x + 1024 + offsets))  # read-only wait


@pytest.mark.parametrize("fault", ["", "pending load", "read-only wait"])
def test_transfers_race_with_thread_accesses(backend, fault):
    x, layout = backend.randn(64, 32), gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32)
    with backend.check() as report:
        overwrite_source[(1,)](GluonDescriptor.from_tensor(x, [32, 32], layout), x, backend.zeros(128), fault)
    assert_named_fault(report, fault, KIND, overwrite_source)


@gluon.jit
def produce_row(scratch, ready):
    i = gl.arange(0, 128, VECTOR_LAYOUT)
    gl.store(scratch + gl.program_id(0) * 128 + i, i)  # no barrier
    mbarrier.arrive(ready)


@gluon.jit
def consume_row(scratch, out, ready, unordered_program):
    i = gl.program_id(0) * 128 + gl.arange(0, 128, VECTOR_LAYOUT)
    mbarrier.wait(ready, 0, gl.program_id(0) != unordered_program)
    gl.store(out + i, gl.load(scratch + i))  # no barrier
    mbarrier.wait(ready, 0)


@gluon.jit(do_not_specialize=["unordered_program"])
def pass_through_global_memory(scratch, out, unordered_program):
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(ready, count=1)
    gl.warp_specialize(
        [(consume_row, (scratch, out, ready, unordered_program)), (produce_row, (scratch, ready))], [4], [40]
    )


@pytest.mark.parametrize("unordered_program", [-1, 0, 2, 4])
def test_partitions_that_communicate_through_global_memory(backend, unordered_program):
    with backend.check() as report:
        pass_through_global_memory[(5,)](backend.zeros(5, 128), backend.zeros(5, 128), unordered_program)
    assert_named_fault(report, "no barrier" * (unordered_program >= 0), KIND, produce_row, consume_row)
    assert all(
        access.program == (unordered_program, 0, 0) for finding in report.findings for access in finding.accesses
    )


def run_consan(launch_kernel):
    """Return ConSan's findings and unchecked items for the launch that `launch_kernel` makes."""
    launch, diagnostics = capture_launch(launch_kernel), []
    check_launch(launch, get_checker_future(launch.kernel, Options()), diagnostics.append)
    return diagnostics


@pytest.fixture
def replayed_ids(monkeypatch):
    """The ids of the programs that ConSan replays with global addresses."""
    recorded_ids, original_run_replays = [], ExecutionContext.run_replays

    def record_replays(context, replays, program_ids):
        recorded_ids.extend(
            program_id
            for program_id, replay in zip(program_ids, replays, strict=True)
            if isinstance(replay, GlobalReplayState)
        )
        return original_run_replays(context, replays, program_ids)

    monkeypatch.setattr(ExecutionContext, "run_replays", record_replays)
    get_kernel.cache_clear()
    return recorded_ids


@pytest.mark.parametrize("unordered_program", [1, 2500, 4999])
def test_one_faulty_program_of_a_large_launch(replayed_ids, unordered_program):
    (finding,) = run_consan(
        lambda: pass_through_global_memory[(5000,)](torch.zeros(5000, 128), torch.zeros(5000, 128), unordered_program)
    )
    assert (finding.accesses[0].program, finding.count) == ((unordered_program, 0, 0), 1)
    assert replayed_ids == [(0, 0, 0), (unordered_program, 0, 0)]


@gluon.jit
def fill_row(out, row):
    i = gl.arange(0, 128, VECTOR_LAYOUT)
    gl.store(out + row * 128 + i, i + row)


@gluon.jit(do_not_specialize=["faulty_index", "period"])
def fill_two_rows(out, faulty_index, period):
    row = 2 * (gl.program_id(1) * gl.num_programs(0) + gl.program_id(0))
    gl.warp_specialize([(fill_row, (out, row)), (fill_row, (out, row + (row % period != faulty_index)))], [4], [40])


@pytest.mark.parametrize(
    ("faulty_index", "period", "first_program", "count"),
    [(-1, 9, None, 0), (6006, 1 << 20, (3, 30, 0), 1), (4, 1000, (2, 0, 0), 10)],
)
def test_only_programs_with_overlapping_conflict_candidates_are_replayed(
    replayed_ids, faulty_index, period, first_program, count
):
    diagnostics = run_consan(lambda: fill_two_rows[(100, 50)](torch.zeros(10_000, 128), faulty_index, period))
    assert [(finding.accesses[0].program, finding.count) for finding in diagnostics] == [(first_program, count)] * bool(
        count
    )
    assert replayed_ids == [first_program] * bool(count)


@triton.jit(do_not_specialize=["faulty_index"])
def double_with_one_shifted_tile(descriptor, count, faulty_index):
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=3):
        shift = tl.where(tile == faulty_index, tl.num_programs(0), 0)
        descriptor.store([32 * (tile + shift), 0], 2 * descriptor.load([32 * tile, 0]))


@pytest.mark.parametrize(("faulty_index", "faulty_programs"), [(-1, []), (345, [(45, 0, 0)])])
def test_programs_with_different_overlaps_are_in_different_classes(replayed_ids, faulty_index, faulty_programs):
    descriptor = TensorDescriptor.from_tensor(torch.zeros(32 * 800, 32), [32, 32])
    diagnostics = run_consan(lambda: double_with_one_shifted_tile[(100,)](descriptor, 800, faulty_index))
    assert list({finding.accesses[0].program for finding in diagnostics}) == faulty_programs
    assert replayed_ids == [(0, 0, 0), *faulty_programs]


def test_launch_over_the_access_limit_is_unchecked(monkeypatch, replayed_ids):
    monkeypatch.setattr(footprints, "MAX_ACCESSES", 10_000)
    assert run_consan(lambda: fill_two_rows[(100, 50)](torch.zeros(10_000, 128), -1, 9)) == []  # No overlap, no limit.
    (item,) = run_consan(lambda: fill_two_rows[(100, 50)](torch.zeros(10_000, 128), 2, 9))
    assert "over 10,000 global accesses" in item.reason


@gluon.jit
def fill_indexed_row(out, row_indices, slot):
    fill_row(out, gl.max(row_indices.index(slot).load(VECTOR_LAYOUT), 0))


@gluon.jit
def fill_rows_from_shared_indices(out, faulty_index):
    row_indices = gl.allocate_shared_memory(gl.int32, [2, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    row = gl.full([128], 2 * gl.program_id(0), gl.int32, VECTOR_LAYOUT)
    row_indices.index(0).store(row)
    row_indices.index(1).store(row + (gl.program_id(0) != faulty_index))
    gl.warp_specialize(
        [(fill_indexed_row, (out, row_indices, 0)), (fill_indexed_row, (out, row_indices, 1))], [4], [40]
    )


def test_addresses_from_shared_memory_make_every_program_replay(replayed_ids):
    (finding,) = run_consan(lambda: fill_rows_from_shared_indices[(9,)](torch.zeros(18, 128), 5))
    assert (finding.kind, finding.accesses[0].program, len(replayed_ids)) == (KIND, (5, 0, 0), 9)


@gluon.jit
def scatter_half(out, indices, offset, STORES_SAME_VALUE: gl.constexpr):
    i = offset + gl.arange(0, 128, VECTOR_LAYOUT)
    gl.store(out + gl.load(indices + i), 7 if STORES_SAME_VALUE else i)  # duplicate


@gluon.jit
def scatter_both_halves(out, indices, first_offset, second_offset, STORES_SAME_VALUE: gl.constexpr):
    gl.warp_specialize(
        [
            (scatter_half, (out, indices, first_offset, STORES_SAME_VALUE)),
            (scatter_half, (out, indices, second_offset, STORES_SAME_VALUE)),
        ],
        [4],
        [40],
    )


@pytest.mark.parametrize("stores_same_value", [False, True])
def test_addresses_from_memory_are_read_for_each_launch(backend, stores_same_value):
    indices = backend.tensor(range(256))
    for stored_index, fault in [(200, ""), (5, "duplicate" * (not stores_same_value))]:
        indices[200] = stored_index
        with backend.check() as report:
            scatter_both_halves[(1,)](backend.zeros(256), indices, 0, 128, stores_same_value)
        assert_named_fault(report, fault, KIND, scatter_half)


@gluon.jit
def transpose_through_memory(scratch, out, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0], [[1, 0]])
    r, c = gl.arange(0, 32, gl.SliceLayout(1, layout))[:, None], gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    gl.store(scratch + r * 32 + c, r + c)  # no barrier
    hopper.cluster.barrier(relaxed=FAULT == "no barrier")
    gl.store(out + r * 32 + c, gl.load(scratch + (r ^ 16) * 32 + c))  # no barrier


@pytest.mark.skipif(require_supported_version() < (3, 8), reason="Gluon has no cluster barrier")
@pytest.mark.parametrize("fault", ["", "no barrier"])
def test_blocks_of_a_cluster(backend, fault):
    with backend.check() as report:
        transpose_through_memory[(1,)](backend.zeros(32, 32), backend.zeros(32, 32), fault, num_ctas=2)
    assert_named_fault(report, fault, KIND, transpose_through_memory)


@triton.jit
def loop_on_stored_bound(descriptor, count, source, out):
    descriptor.store([0, 0], tl.full((32, 32), 3, tl.int32))
    wait_for_store_completion()
    total = tl.zeros((32, 32), tl.int32)
    for n in range(tl.load(count)):
        total += source.load([n * 32, 0])
    tl.store(out, tl.sum(total))


@pytest.mark.parametrize("aliased", [False, True])
def test_loop_bound_that_a_transfer_stores_is_unchecked(backend, aliased):
    stored, other, source = (backend.zeros(96, 32, dtype=torch.int32) for _ in range(3))
    descriptor, source = (TensorDescriptor.from_tensor(tensor, [32, 32]) for tensor in (stored, source))
    with backend.check() as report:
        loop_on_stored_bound[(1,)](descriptor, stored if aliased else other, source, backend.zeros(1))
    assert not report.findings
    assert ["depends on memory" in item.reason for item in report.unchecked] == [True] * aliased


@triton.jit
def run_recurrence(states, weights, step_count, distance):
    i = tl.arange(0, 64)
    tile = i[:, None] * 64 + i[None, :]
    w = tl.load(weights + tile)
    for step in range(step_count):
        previous = tl.load(states + step * 4096 + tile)  # reordered
        tl.store(states + (step + distance) * 4096 + tile, (tl.dot(previous, w) + 1).to(tl.float16))  # reordered


@pytest.mark.parametrize(
    ("target", "stages", "distance", "fault"),
    [
        (None, 1, 1, ""),
        *[
            (target, 3, distance, "reordered" * (distance == 1))
            for target in (None, "sm_80", "sm_100", "gfx942", "gfx950")
            for distance in (0, 1, 4)
        ],
    ],
)
def test_pipelined_load_is_reordered_before_a_store_of_the_same_program(backend, stages, distance, fault, target):
    states, weights = backend.zeros(12, 64, 64, dtype=torch.half), torch.eye(64).half().to(backend.device)
    with tritonkit.check(target, quiet=True, predict_overflow=False) as report:
        run_recurrence[(1,)](states, weights, 8, distance, num_stages=stages)
    assert_named_fault(report, fault, KIND, run_recurrence)
    assert fault or states[7 + distance, 0, 0] == {0: 1, 1: 8, 4: 2}[distance]


@triton.jit
def add_to_previous(states, step_count, distance):
    i = tl.arange(0, 128)
    for step in tl.range(step_count, num_stages=3):
        previous = tl.load(states + step * 128 + i)  # reordered
        tl.store(states + (step + distance) * 128 + i, previous + 1)  # reordered


@pytest.mark.parametrize(("distance", "fault"), [(0, ""), (1, "reordered"), (4, "")])
def test_a_load_that_is_pipelined_in_registers(backend, distance, fault):
    states = backend.zeros(12, 128, dtype=torch.int8)
    with backend.check() as report:
        compiled = add_to_previous[(1,)](states, 8, distance)
    assert "async_copy" not in compiled.asm["ttgir"]
    is_pipelined = compiled.asm["ttgir"].count("tt.load") > 1
    assert_named_fault(report, fault * is_pipelined, KIND, add_to_previous)
    assert bool(states[7 + distance, 0] == {0: 1, 1: 8, 4: 2}[distance]) != bool(report.errors)


@triton.jit
def store_tiles(descriptor, tile_count, step, WAIT: tl.constexpr):
    for index in range(tile_count):
        descriptor.store([index * step, 0], tl.full((32, 32), 1, tl.float32) + index)  # overlapping
        if WAIT:
            wait_for_store_completion()


@pytest.mark.parametrize(("step", "wait"), [(32, False), (31, False), (31, True)])
def test_overlapping_tma_stores_of_one_partition(backend, step, wait):
    descriptor = TensorDescriptor.from_tensor(backend.zeros(128, 32), [32, 32])
    with backend.check() as report:
        store_tiles[(1,)](descriptor, 3, step, wait)
    assert_named_fault(report, "overlapping" * (step < 32 and not wait), KIND, store_tiles)
    assert report.errors == []


@gluon.jit
def store_two_buffers(descriptor, WAIT: gl.constexpr):
    ones = gl.full([32, 32], 1, gl.float32, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    first = gl.allocate_shared_memory(gl.float32, [32, 32], descriptor.layout, ones)
    second = gl.allocate_shared_memory(gl.float32, [32, 32], descriptor.layout, ones * 2)
    fence_async_shared()
    tma_store(descriptor, [0, 0], first)  # unordered
    if WAIT:
        wait_for_store_completion()
    tma_store(descriptor, [16, 0], second)  # unordered
    tma.store_wait(0)
    first._keep_alive()


@pytest.mark.parametrize("wait", [False, True])
def test_overlapping_tma_stores_with_no_wait_are_an_error(backend, wait):
    layout = gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32)
    with backend.check() as report:
        store_two_buffers[(1,)](GluonDescriptor.from_tensor(backend.zeros(64, 32), [32, 32], layout), wait)
    assert_named_fault(report, "unordered" * (not wait), KIND, store_two_buffers)
    assert report.errors == report.findings


@triton.jit
def fence_global_memory():
    tl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def store_and_load_tile(x, descriptor, out, row, FENCE: tl.constexpr):
    columns = tl.arange(0, 32)
    tl.store(x + row * 32 + columns, 1.0)  # no fence
    if FENCE:
        fence_global_memory()
    tl.debug_barrier()
    tl.store(out + columns, tl.sum(descriptor.load([0, 0]), 0))  # no fence


@pytest.mark.parametrize(("row", "fence", "fault"), [(31, False, "no fence"), (32, False, ""), (31, True, "")])
def test_a_transfer_of_stored_bytes_needs_a_proxy_fence(backend, row, fence, fault):
    x = backend.zeros(64, 32)
    with backend.check() as report:
        store_and_load_tile[(1,)](x, TensorDescriptor.from_tensor(x, [32, 32]), backend.zeros(32), row, fence)
    assert_named_fault(report, fault, "missing-fence", store_and_load_tile)


@triton.jit
def publish_for_transfer(x, descriptor, flag, out, FENCE: tl.constexpr):
    columns = tl.arange(0, 32)
    if tl.program_id(0) == 0:
        tl.store(x + columns, 1.0)
        if FENCE == "producer":
            fence_global_memory()
        tl.debug_barrier()
        tl.atomic_xchg(flag, 1, sem="release")
    else:
        while tl.atomic_add(flag, 0, sem="acquire") == 0:
            pass
        tl.debug_barrier()
        if FENCE == "consumer":
            fence_global_memory()
        tl.store(out + columns, tl.sum(descriptor.load([0, 0]), 0))


@pytest.mark.parametrize("fence", ["", "producer", "consumer"])
def test_unfenced_transfer_of_another_programs_store_is_unchecked(backend, fence):
    x, flag = backend.zeros(32, 32), backend.zeros(1, dtype=torch.int32)
    with backend.check() as report:
        publish_for_transfer[(2,)](x, TensorDescriptor.from_tensor(x, [32, 32]), flag, backend.zeros(32), fence)
    assert report.findings == []
    assert ["proxy fence" in item.reason for item in report.unchecked] == [True] * (not fence)
