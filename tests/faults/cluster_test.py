"""Faults between the blocks of a cluster. See harness.py for the fault markers."""

import contextlib

import pytest
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritonkit.compiler.compat.gluon import tma_load, tma_store
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault


def require_triton_version(*version):
    return pytest.mark.skipif(
        require_supported_version() < version, reason=f"Gluon {triton.__version__} lacks this API"
    )


ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[1, 0]]))
COLUMN_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], [[0, 1]]))
ROW_SPLIT_SHARED_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0], [[1, 0]]))


def make_descriptor(tensor, shape, *cga_bases):
    layout = gl.NVMMASharedLayout.get_default_for(shape, gl.float16, cga_layout=[list(basis) for basis in cga_bases])
    return TensorDescriptor.from_tensor(tensor, shape, layout)


@gluon.jit
def compute_offsets(layout: gl.constexpr):
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    return rows[:, None] * 64 + columns[None, :]


def check_cluster_kernel(backend, kernel, *args, fault, kind, callees=(), block_count=2, target=None):
    """Check one cluster of `kernel`, assert that only `fault` is reported, and return the report."""
    with backend.check(target) as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        kernel[(1,)](*args, fault, num_ctas=block_count)
    assert_named_fault(report, fault, kind, kernel, *callees)
    return report


@gluon.jit
def copy_local_halves(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], ROW_SPLIT_SHARED_LAYOUT)
    if FAULT != "uninitialized":
        tile.store(gl.load(x + compute_offsets(ROW_LAYOUT)))
    gl.store(out + compute_offsets(ROW_LAYOUT), tile.load(ROW_LAYOUT))  # uninitialized


@pytest.mark.parametrize("fault", ["", "uninitialized"])
def test_blocks_that_access_only_local_shared_memory(backend, fault):
    x, out = backend.randn(64, 64, dtype=torch.half), backend.zeros(64, 64, dtype=torch.half)
    report = check_cluster_kernel(backend, copy_local_halves, x, out, fault=fault, kind="uninitialized-read")
    assert [finding.count for finding in report.findings] == [1] if fault else torch.equal(x, out)


@gluon.jit
def fill_column_halves(out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], ROW_SPLIT_SHARED_LAYOUT)
    for half in gl.static_range(1 if FAULT == "unwritten half" else 2):
        tile.slice(32 * half, 32, 1).store(gl.full([64, 32], 1, gl.float16, ROW_LAYOUT))
    gl.store(out + compute_offsets(ROW_LAYOUT), tile.load(ROW_LAYOUT))  # unwritten half


@require_triton_version(3, 9)
@pytest.mark.parametrize("fault", ["", "unwritten half"])
def test_a_read_of_a_partly_written_tile(cpu, fault):
    with cpu.check(options=Options(check_values=False)) as report:
        fill_column_halves[(1,)](cpu.zeros(64, 64).half(), fault, num_ctas=2)
    assert_named_fault(report, fault, "uninitialized-read", fill_column_halves)


@gluon.jit
def exchange_halves(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], ROW_SPLIT_SHARED_LAYOUT)
    tile.store(gl.load(x + compute_offsets(ROW_LAYOUT)))  # no barrier, relaxed
    if FAULT != "no barrier":
        hopper.cluster.barrier(relaxed=FAULT == "relaxed")
    remote_values = tile.load(COLUMN_LAYOUT)  # no barrier, relaxed
    hopper.cluster.barrier()
    tile.store(remote_values)
    gl.store(out + compute_offsets(COLUMN_LAYOUT), tile.load(COLUMN_LAYOUT))  # early exit
    if FAULT != "early exit":
        hopper.cluster.barrier()


@require_triton_version(3, 8)
@pytest.mark.parametrize("fault", ["", "no barrier", "relaxed"])
def test_read_of_remote_shared_memory(backend, fault):
    x, out = backend.randn(64, 64, dtype=torch.half), backend.zeros(64, 64, dtype=torch.half)
    check_cluster_kernel(backend, exchange_halves, x, out, fault=fault, kind="shared-race")
    assert fault or torch.equal(x, out)


@require_triton_version(3, 8)
def test_block_exits_during_a_remote_read(cpu):
    x = cpu.randn(64, 64, dtype=torch.half)
    with cpu.check() as report, contextlib.suppress(KernelFailed):
        exchange_halves[(1,)](x, x.clone(), "early exit", num_ctas=2)
    waits_at_exit = require_supported_version() >= (3, 9)
    assert_named_fault(report, "" if waits_at_exit else "early exit", "shared-race", exchange_halves)


@gluon.jit
def use_split_barrier(x, FAULT: gl.constexpr):
    if FAULT != "no arrive":
        hopper.cluster.arrive()  # double arrive
    if FAULT == "double arrive":
        hopper.cluster.arrive()  # double arrive
    gl.store(x + compute_offsets(ROW_LAYOUT), 1)
    hopper.cluster.wait()  # no arrive


@pytest.mark.skipif(not hasattr(getattr(hopper, "cluster", None), "arrive"), reason="needs Gluon 3.7 or 3.8")
@pytest.mark.parametrize(
    ("fault", "kind"), [("", None), ("double arrive", "barrier-misuse"), ("no arrive", "deadlock")]
)
def test_split_cluster_barrier(backend, fault, kind):
    check_cluster_kernel(backend, use_split_barrier, backend.zeros(64, 64), fault=fault, kind=kind)


@gluon.jit
def sum_multicast_tiles(source, out, iteration_count, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], source.layout)
    full, empty = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier(two_ctas=FAULT != "local barrier")
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1 + (FAULT == "missing arrival"))
    total = gl.zeros([64, 64], gl.float16, ROW_LAYOUT)
    for i in range(iteration_count):
        mbarrier.expect(full, 8192)
        tma_load(source, [i * 64, 0], full, tile, multicast=True)
        mbarrier.wait(full, i & 1)
        total += tile.load(ROW_LAYOUT)
        fence_async_shared(cluster=True)
        mbarrier.arrive(empty)
        mbarrier.wait(empty, i & 1)  # missing arrival
    gl.store(out + compute_offsets(ROW_LAYOUT), total)


@require_triton_version(3, 8)
@pytest.mark.parametrize("fault", ["", "local barrier", "missing arrival"])
def test_multicast_and_a_shared_barrier(backend, fault):
    x, out = backend.randint(0, 9, 192, 64, dtype=torch.half), backend.zeros(64, 64, dtype=torch.half)
    with backend.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        sum_multicast_tiles[(1,)](make_descriptor(x, [64, 64], (0, 0)), out, 3, fault, num_ctas=2)
    if fault == "local barrier":  # Block 0 is not ordered after block 1's read of the tile, or its barrier phase.
        assert {finding.kind for finding in report.findings} == {"shared-race", "barrier-misuse"}
        assert any("another block's access" in finding.message for finding in report.findings)
        return
    assert_named_fault(report, fault, "deadlock", sum_multicast_tiles)
    assert (
        "partition 0 of block 0 waits" in report.errors[0].message
        if fault
        else torch.equal(out, x.view(3, 64, 64).sum(0))
    )


@gluon.jit
def broadcast_arrival(x, out, FAULT: gl.constexpr):
    tile, ready = gl.allocate_shared_memory(gl.float16, [64, 64], ROW_SPLIT_SHARED_LAYOUT), mbarrier.allocate_mbarrier()
    mbarrier.init(ready, count=2)
    tile.store(gl.load(x + compute_offsets(ROW_LAYOUT)))  # remote read
    mbarrier.arrive(ready, from_cta=0)
    mbarrier.arrive(ready)
    mbarrier.wait(ready, 0)
    if FAULT == "remote read":
        gl.store(out + 4096 + compute_offsets(COLUMN_LAYOUT), tile.load(COLUMN_LAYOUT))  # remote read
    gl.store(out + compute_offsets(ROW_LAYOUT), tile.load(ROW_LAYOUT))


@require_triton_version(3, 9)
@pytest.mark.parametrize("fault", ["", "remote read"])
def test_remote_arrival_orders_in_one_direction(backend, fault):
    x, out = backend.randn(64, 64, dtype=torch.half), backend.zeros(2, 64, 64, dtype=torch.half)
    check_cluster_kernel(backend, broadcast_arrival, x, out, fault=fault, kind="shared-race")
    assert torch.equal(x, out[0]) or fault


@gluon.jit
def load_operands(a, b, lhs, rhs, full, empty, step_count):
    for k in range(step_count):
        mbarrier.wait(empty, (k & 1) ^ 1)
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma_load(a, [0, k * 64], full, lhs, multicast=True)
        tma_load(b, [k * 64, 0], full, rhs, multicast=True)


@gluon.jit
def multiply_operands(lhs, rhs, acc, full, empty, done, step_count, MULTICAST: gl.constexpr):
    for k in range(step_count):
        mbarrier.wait(full, k & 1)
        blackwell.tcgen05_mma(lhs, rhs, acc, use_acc=k > 0, multicast=MULTICAST, mbarriers=[empty])
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)


@gluon.jit
def compute_two_cta_matmul(a, b, c, step_count, FAULT: gl.constexpr):
    lhs = gl.allocate_shared_memory(gl.float16, a.block_shape, a.layout)
    rhs = gl.allocate_shared_memory(gl.float16, b.block_shape, b.layout)
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 128), 1, cga_layout=c.layout.cga_layout, two_ctas=True)
    acc = blackwell.allocate_tensor_memory(gl.float32, c.block_shape, layout)
    full = mbarrier.allocate_mbarrier(two_ctas=True)
    empty, done = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    use_multicast: gl.constexpr = FAULT != "no multicast"
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=blackwell.tcgen05_mma_barrier_count([lhs, rhs], use_multicast, True))
    mbarrier.init(done, count=1)
    gl.warp_specialize(
        [
            (multiply_operands, (lhs, rhs, acc, full, empty, done, step_count, use_multicast)),
            (load_operands, (a, b, lhs, rhs, full, empty, step_count)),
        ],
        [1],
        [40],
    )
    result = gl.allocate_shared_memory(gl.float16, c.block_shape, c.layout, acc.load().to(gl.float16))
    fence_async_shared()
    tma_store(c, [0, 0], result)
    tma.store_wait(0)


@require_triton_version(3, 9)
@pytest.mark.parametrize("fault", ["", "no multicast"])
def test_two_cta_matmul_with_multicast_in_a_specialized_cluster_of_four(cpu, fault):
    a, b = cpu.randn(512, 192, dtype=torch.half), cpu.randn(192, 128, dtype=torch.half)
    c, row_split = cpu.zeros(512, 128, dtype=torch.half), ((1, 0), (2, 0))
    operands = (
        make_descriptor(a, [512, 64], *row_split),
        make_descriptor(b, [64, 128], (0, 1), (0, 0)),
        make_descriptor(c, [512, 128], *row_split),
    )
    with cpu.check("sm_100") as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        compute_two_cta_matmul[(1,)](*operands, 3, fault, num_ctas=4)
    assert report.unchecked == []
    if fault:
        assert ["tcgen05", "TMA load"] in [[access.op for access in finding.accesses] for finding in report.errors]
    else:
        assert report.findings == []
        torch.testing.assert_close(c.float(), a.float() @ b.float(), atol=1e-1, rtol=1e-2)
