"""A kernel is proved once for all launches, and the proof accepts no launch that the replay rejects."""

import random

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.compat.buffer_allocation import read_with_allocations
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.consan import checker, replay_checker
from tritonkit.compiler.consan.checker import check_launch, get_checker_future, needs_device_memory
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.proof.guards import compile_guard
from tritonkit.compiler.consan.proof.prover import prove_kernel
from tritonkit.compiler.consan.replay_checker import ReplayChecker
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.ir.types import I32
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.experts.op import grouped_matmul
from tritonkit.kernels.matmul.config import Config
from tritonkit.kernels.matmul.config_selection import Options as MatmulOptions
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tools.bench.workloads.problems import PROBLEMS


def collect_diagnostics(launch):
    diagnostics = []
    check_launch(launch, get_checker_future(launch.kernel, Options()), diagnostics.append)
    return diagnostics


@pytest.fixture
def forbid_replays(monkeypatch):
    """Makes every replay of shared memory fail, so that it is listed as unchecked."""
    monkeypatch.delattr(ReplayChecker, "check_shared_memory")


@triton.jit
def search_sequence(starts, sequence_count):
    low, high = 0, sequence_count
    while low < high:
        middle = (low + high) // 2
        if tl.load(starts + middle) <= tl.program_id(0):
            low = middle + 1
        else:
            high = middle
    return low


@triton.jit
def attend_causally(q, k, out, starts, sequence_count):
    low = search_sequence(starts, sequence_count)
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    query, acc = tl.load(q + tl.program_id(0) * 4096 + tile), tl.zeros((64, 64), tl.float32)
    for block in range(tl.load(starts + low - 1), tl.program_id(0) + 1):
        keys = tl.load(k + block * 4096 + tile)
        acc = tl.dot(tl.dot(query, keys.T).to(tl.float16), keys, acc)
    tl.store(out + tl.program_id(0) * 4096 + tile, acc)


def capture_causal_attention(token_count):
    q, k, out = (torch.empty(token_count, 64, dtype=torch.half) for _ in range(3))
    return capture_launch(
        lambda: attend_causally[(token_count // 64,)](q, k, out, torch.zeros(2, dtype=torch.int32), 2)
    )


def test_kernel_with_data_dependent_loops_is_not_replayed(forbid_replays):
    launch = capture_causal_attention(128 * 1024)
    assert collect_diagnostics(launch) == []
    assert not needs_device_memory(launch, get_checker_future(launch.kernel, Options()))


def test_stored_proof_result_is_used_without_reading_the_ir(monkeypatch):
    launch = capture_launch(PROBLEMS["matmul_specialized"]("cpu", 256).launch)
    assert collect_diagnostics(launch) == []
    monkeypatch.delattr(Kernel, "read_module")
    future = get_checker_future(Kernel(launch.kernel.compiled), Options())
    assert future.result().proof_result == get_checker_future(launch.kernel, Options()).result().proof_result


def test_kernel_is_proved_if_the_disk_cache_cannot_be_written(monkeypatch, tmp_path, forbid_replays):
    launch = capture_causal_attention(128)
    launch.kernel = Kernel(launch.kernel.compiled)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert collect_diagnostics(launch) == []


@pytest.mark.parametrize(
    ("name", "target"), [("matmul_tma", "sm_90"), ("matmul_specialized", "sm_90"), ("attention", "sm_100")]
)
def test_pipelined_kernels_are_not_replayed(forbid_replays, name, target):
    launch = capture_launch(PROBLEMS[name]("cpu", 256).launch, target)
    assert collect_diagnostics(launch) == []
    assert not needs_device_memory(launch, get_checker_future(launch.kernel, Options()))


def test_large_matmul_is_checked_without_a_replay_or_addresses(forbid_replays, monkeypatch):
    monkeypatch.delattr(checker, "GlobalRaceChecker")
    a, options = torch.empty(16384, 16384, dtype=torch.half), MatmulOptions(config=Config("hopper", 128, 256, 64, 3))
    assert collect_diagnostics(capture_launch(lambda: multiply(a, a.T, None, None, options=options))) == []


@gluon.jit
def produce_items(full, empty, counts, extra_count):
    for i in range(gl.load(counts + gl.program_id(0))):
        mbarrier.wait(empty.index(i % 2), (i // 2 & 1) ^ 1)
        mbarrier.arrive(full.index(i % 2))
    for _ in range(extra_count):
        mbarrier.arrive(full.index(2))
        mbarrier.wait(empty.index(2), 0)


@gluon.jit
def consume_items(full, empty, counts, out):
    for i in range(gl.load(counts + gl.program_id(0))):
        mbarrier.wait(full.index(i % 2), i // 2 & 1)
        mbarrier.arrive(empty.index(i % 2))
    gl.store(out, 1)


@gluon.jit(do_not_specialize=["extra_count"])
def pass_items(counts, consumer_counts, out, extra_count, SHARES_COUNTS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(3):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    if SHARES_COUNTS:
        consumer_counts, extra_count = counts, 0
    gl.warp_specialize(
        [(consume_items, (full, empty, consumer_counts, out)), (produce_items, (full, empty, counts, extra_count))],
        [1],
        [40],
    )


def capture_items(counts, consumer_counts, out, shares_counts):
    return capture_launch(lambda: pass_items[(1,)](counts, consumer_counts, out, 0, shares_counts))


def test_partitions_that_load_the_same_trip_count_are_proved_unless_it_is_overwritten():
    counts, out = torch.tensor([5], dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    launch = capture_items(counts, counts, out, True)
    future = get_checker_future(launch.kernel, Options())
    assert not needs_device_memory(launch, future)
    assert needs_device_memory(capture_items(counts, counts, counts, True), future)


def test_partitions_that_load_different_trip_counts_are_replayed():
    counts, out = torch.tensor([5], dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    launch = capture_items(counts, counts.clone(), out, False)
    assert needs_device_memory(launch, get_checker_future(launch.kernel, Options()))
    assert collect_diagnostics(launch) == []
    with pytest.raises(KernelFailed):
        collect_diagnostics(capture_items(counts, counts + 1, out, False))


@gluon.jit
def produce_stages(full, empty, count, arrival_count):
    for i in range(count):
        mbarrier.wait(empty.index(i % 2), (i // 2 & 1) ^ 1)
        for option in gl.static_range(1, 3):
            mbarrier.arrive(full.index(i % 2), count=option, pred=arrival_count == option)
        mbarrier.arrive(full.index(i % 2), pred=arrival_count == 1)


@gluon.jit
def consume_stages(full, empty, count):
    """Release each stage one iteration late, so the first iteration has the index -1 and a false predicate."""
    for i in range(count):
        mbarrier.wait(full.index(i % 2), i // 2 & 1)
        mbarrier.arrive(empty.index((i - 1) % 2), pred=i >= 1)


@gluon.jit(do_not_specialize=["count", "arrival_count"])
def pass_stages(count, arrival_count):
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), count=2)
        mbarrier.init(empty.index(slot), count=1)
    gl.warp_specialize(
        [(consume_stages, (full, empty, count)), (produce_stages, (full, empty, count, arrival_count))], [1], [40]
    )


def test_index_out_of_range_is_no_fault_under_a_false_predicate(backend):
    with backend.check_clean():
        pass_stages[(1,)](5, 2)


def test_kernel_is_proved_for_each_value_of_a_selector_argument(monkeypatch):
    with pytest.raises(KernelFailed):
        collect_diagnostics(launch := capture_launch(lambda: pass_stages[(1,)](5, 3)))
    future = get_checker_future(kernel := Kernel(launch.kernel.compiled), Options())
    monkeypatch.delattr(ReplayChecker, "check_shared_memory")
    for arguments in [(5, 1), (1 << 20, 1), (1 << 20, 2)]:
        assert collect_diagnostics(Launch(kernel, launch.grid, 0, (), arguments)) == []
    assert not future.result().is_proved(launch, [5, 3])


@gluon.jit
def signal_tiles(full, empty, step_count, last_step, IS_PRODUCER: gl.constexpr):
    """A flattened loop nest, which passes a tile at the last step of each."""
    step, phase = 0, 0
    for _ in range(step_count):
        if step == last_step:
            mbarrier.wait(empty if IS_PRODUCER else full, phase ^ IS_PRODUCER)
            mbarrier.arrive(full if IS_PRODUCER else empty)
            phase ^= 1
        step = gl.where(step == last_step, 0, step + 1)


@gluon.jit(do_not_specialize=["step_count", "last_step", "consumer_last_step"])
def pass_tiles(step_count, last_step, consumer_last_step, SHARES_LAST_STEP: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    if SHARES_LAST_STEP:
        consumer_last_step = last_step
    gl.warp_specialize(
        [
            (signal_tiles, (full, empty, step_count, consumer_last_step, 0)),
            (signal_tiles, (full, empty, step_count, last_step, 1)),
        ],
        [1],
        [40],
    )


def test_flattened_loops_are_proved_only_if_partitions_share_their_period(monkeypatch):
    with pytest.raises(KernelFailed):
        collect_diagnostics(capture_launch(lambda: pass_tiles[(1,)](100, 9, 8, False)))
    monkeypatch.delattr(ReplayChecker, "check_shared_memory")
    assert collect_diagnostics(capture_launch(lambda: pass_tiles[(1,)](1 << 24, 9, 8, True))) == []


@gluon.jit(do_not_specialize=["count", "faulty_index"])
def refill_buffer(out, count, faulty_index, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffers = gl.allocate_shared_memory(gl.int32, [2, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for i in range(count):
        is_faulty = i == faulty_index if FAULT == "variable" else i == FAULT
        buffers.index(gl.where(is_faulty, 2, 0)).store(gl.arange(0, 128, layout))
    gl.store(out + gl.arange(0, 128, layout), buffers.index(0).load(layout))


def capture_refill(count, fault):
    return capture_launch(lambda: refill_buffer[(1,)](torch.zeros(128, dtype=torch.int32), count, 3000, fault))


def test_launch_outside_the_guard_is_replayed(monkeypatch):
    assert [finding.kind for finding in collect_diagnostics(capture_refill(0, -1))] == ["uninitialized-read"]
    monkeypatch.delattr(ReplayChecker, "check_shared_memory")
    assert collect_diagnostics(capture_refill(1 << 30, -1)) == []


@pytest.mark.parametrize("fault", [3000, "variable"])
def test_fault_in_a_late_iteration_is_found(fault):
    assert collect_diagnostics(capture_refill(3000, fault)) == []
    with pytest.raises(KernelFailed):
        collect_diagnostics(capture_refill(3001, fault))


def test_kernel_is_replayed_if_its_proof_raises_an_error(monkeypatch, tmp_path):
    launch = capture_refill(0, -1)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delattr("tritonkit.compiler.consan.proof.paths.Path.run_iteration")
    kernel_checker = checker.KernelChecker(launch.kernel, Options(), checker.StoredProofResult(launch.kernel))
    (finding,), _ = kernel_checker.check_launch(launch, launch.kernel.signature.flatten_arguments(launch.args))
    assert ("AttributeError" in kernel_checker.proof_result.proof_failure, finding.kind) == (True, "uninitialized-read")


_SYNCHRONIZATION_OPS = ("ttng.wait_barrier", "ttng.arrive_barrier", "ttng.fence_async", "ttng.async_tma_store_wait")


def mutate_module(module, generator):
    """Remove a synchronization op, make a wait weaker, or change a scalar constant of a comparison or an addition."""
    removals, waits, constants = [], [], []
    for op in module.kernel.walk():
        removals += [op] * op.name.startswith(_SYNCHRONIZATION_OPS)
        waits += [(op, key) for key in ("num", "pendings") if key in op.properties]
        if op.name in ("arith.cmpi", "arith.subi", "arith.addi", "arith.xori", "arith.select"):
            constants += [
                (op, index)
                for index, value in enumerate(op.operands)
                if value.type == I32 and value.constant is not None
            ]
    candidates = generator.choice([group for group in (removals, waits, constants, constants) if group])
    if candidates is removals:
        (op := generator.choice(removals)).parent.ops.remove(op)
    elif candidates is waits:
        op, key = generator.choice(waits)
        op.properties[key] = f"{op.get_integer(key) + 1} : i32"
    else:
        op, index = generator.choice(constants)
        change = generator.choice([-1, 1] + [-64, 64] * (abs(op.operands[index].constant) >= 64))
        op.operands[index] = Builder(op).constant(op.operands[index].constant + change, I32)


def iter_mutant_proof_results(launch, length_name, mutant_count, monkeypatch):
    """Yield, for IR mutants and loop lengths, whether the proof accepts the launch and whether the replay does."""
    kernel, generator = launch.kernel, random.Random(0)
    original, names = read_with_allocations(kernel), kernel.get_parameter_names(launch.args)
    for _ in range(mutant_count):
        mutate_module(module := clone_module(original), generator)
        monkeypatch.setattr(replay_checker, "read_with_allocations", lambda _, module=module: module)
        replay = ReplayChecker(kernel, Options())
        proof = prove_kernel(replay.sliced_kernel.slice, replay.buffers, kernel.is_gluon)
        for length in (0, 1, 64, 65, 192, 256, 64 * 13):
            arguments = kernel.signature.flatten_arguments(launch.args)
            arguments[names.index(length_name)] = length
            is_proved = not proof.failure and compile_guard(proof.guard)(arguments, launch.grid)
            yield is_proved, not replay.check_shared_memory(arguments, launch.grid)[0]


@pytest.mark.parametrize(
    ("name", "length_name", "target"),
    [("matmul_tma", "K", "sm_90"), ("matmul_specialized", "K", "sm_90"), ("attention", "L", "sm_100")],
)
def test_proof_accepts_no_ir_mutant_that_the_replay_rejects(name, length_name, target, monkeypatch):
    launch = capture_launch(PROBLEMS[name]("cpu", 256).launch, target)
    proof_results = set(iter_mutant_proof_results(launch, length_name, 12, monkeypatch))
    assert (True, False) not in proof_results
    assert (False, False) in proof_results


@triton.jit
def multiply_searched_tiles(x, out, starts, sequence_count):
    low = search_sequence(starts, sequence_count)
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(4 * (tl.program_id(0) - low) + 1):
        tile = tl.load(x + step * 4096 + offsets)
        total = tl.dot(tile, tile, total)
    tl.store(out + tl.program_id(0) * 4096 + offsets, total)


def test_a_loop_bound_from_a_binary_search_is_proved():
    x, out, starts = torch.zeros(64, 4096, dtype=torch.float16), torch.zeros(8, 4096), torch.arange(4).int()
    launch = capture_launch(lambda: multiply_searched_tiles[(8,)](x, out, starts, 4))
    future = get_checker_future(launch.kernel, Options())
    assert (future.result().proof_result.proof_failure, needs_device_memory(launch, future)) == ("", False)


@gluon.jit
def consume_part(full, empty, start, stop):
    for i in range(start, stop):
        mbarrier.wait(full.index(i % 2), i // 2 & 1)
        mbarrier.arrive(empty.index(i % 2))


@gluon.jit
def consume_in_two_parts(full, empty, staging, counts, shift, FORM: gl.constexpr):
    count, limit = gl.maximum(gl.load(counts), 1), gl.maximum(gl.load(counts + 1), 0)
    if FORM == "shifted":
        limit = gl.program_id(0) + shift
    if FORM == "negative":
        limit = gl.load(counts + 1)
    split = limit if FORM == "unbounded" else gl.minimum(limit, count)
    consume_part(full, empty, 0, split)
    for _ in range(split, limit):
        staging.store(gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
    consume_part(full, empty, split, count + (FORM == "longer"))


@gluon.jit
def produce_all(full, empty, counts):
    for i in range(gl.maximum(gl.load(counts), 1)):
        mbarrier.wait(empty.index(i % 2), (i // 2 & 1) ^ 1)
        mbarrier.arrive(full.index(i % 2))


@gluon.jit(do_not_specialize=["shift"])
def pass_items_in_two_parts(counts, shift, FORM: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    staging = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    gl.warp_specialize(
        [(consume_in_two_parts, (full, empty, staging, counts, shift, FORM)), (produce_all, (full, empty, counts))],
        [1],
        [40],
    )


@pytest.mark.parametrize(
    ("form", "shift", "expected"),
    [("correct", 0, True), ("shifted", 0, True), ("shifted", -1, False)]
    + [(form, 0, False) for form in ("negative", "unbounded", "longer")],
)
def test_a_loop_that_one_partition_splits_is_proved_only_if_its_parts_add_up(form, shift, expected):
    launch = capture_launch(lambda: pass_items_in_two_parts[(3,)](torch.zeros(2, dtype=torch.int32), shift, form))
    assert needs_device_memory(launch, get_checker_future(launch.kernel, Options())) is not expected


@gluon.jit
def use_two_rings(counts, LEAD: gl.constexpr):
    """Two counters that never wrap index a ring of 4 barriers and one of 5 buffers, across a loop nest."""
    bars = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    tiles = gl.allocate_shared_memory(gl.int32, [5, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    zeros = gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
    for slot in gl.static_range(4):
        mbarrier.init(bars.index(slot), count=1)
    producer, consumer = gl.to_tensor(0), gl.to_tensor(0)
    for _ in gl.static_range(LEAD):
        mbarrier.arrive(bars.index(producer % 4))
        producer += 1
    for tile in range(gl.load(counts) % 64):
        for _step in range(gl.load(counts + tile) % 64):
            tiles.index(producer % 5).store(zeros)
            mbarrier.arrive(bars.index(producer % 4))
            mbarrier.wait(bars.index(consumer % 4), consumer // 4 & 1)
            producer += 1
            consumer += 1


@pytest.mark.parametrize(("lead", "expected"), [(3, True), (4, False)])
def test_counters_that_index_rings_are_proved_by_their_residues(lead, expected):
    launch = capture_launch(lambda: use_two_rings[(1,)](torch.zeros(2, dtype=torch.int32), lead))
    assert needs_device_memory(launch, get_checker_future(launch.kernel, Options())) is not expected


def test_the_weight_gradient_of_experts_needs_no_device_memory():
    rows, offsets = torch.empty(8192, 1024, dtype=torch.bfloat16), torch.arange(1, 9, dtype=torch.int32) * 1024
    launches = []
    with use_virtual_driver(TARGETS["sm_90"]), intercept_launches(launches.append):
        grouped_matmul(rows.T, rows, offsets)
    assert "is_deferred=constexpr[True]" in launches[-1].kernel.constants
    future = get_checker_future(launches[-1].kernel, Options())
    assert not needs_device_memory(launches[-1], future, uses_probes=True)
