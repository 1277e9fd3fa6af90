"""Gathers and scatters on shared memory, in one block and in a cluster. See harness.py for the fault markers."""

import contextlib

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.errors import KernelFailed
from tritonkit.tests.faults.cluster_test import require_triton_version
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.capturing import capture_launch

pytestmark = require_triton_version(3, 9)


@gluon.jit
def permute_twice(permutation, out, BLOCK_BASES: gl.constexpr, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0], BLOCK_BASES)
    offsets = gl.arange(0, 256, layout)
    buffer = gl.allocate_shared_memory(gl.int32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0], BLOCK_BASES), offsets)
    indices = gl.load(permutation + offsets)
    gl.barrier(cluster=gl.num_ctas() > 1)
    buffer.scatter(offsets, indices, 0)  # duplicate, past the end
    gl.barrier(cluster=gl.num_ctas() > 1)
    gl.store(out + offsets, buffer.gather(offsets - (FAULT == "negative"), 0))  # negative
    gl.barrier(cluster=gl.num_ctas() > 1)


@pytest.mark.parametrize("block_count", [1, 2])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [("", ""), ("duplicate", "shared-race"), ("past the end", "out-of-bounds"), ("negative", "out-of-bounds")],
)
def test_indices_are_tested(backend, block_count, fault, kind):
    permutation, out = list(range(256))[::-1], backend.zeros(256, dtype=torch.int32)
    permutation[255] = {"duplicate": permutation[0], "past the end": 256}.get(fault, 0)
    bases = ((1,),) * (block_count - 1)
    with backend.check() as report:
        permute_twice[(1,)](backend.tensor(permutation, torch.int32), out, bases, fault, num_ctas=block_count)
    assert_named_fault(report, fault, kind, permute_twice)
    assert fault or out.tolist() == permutation


@gluon.jit
def scatter_to_peer(out, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0], [[1]])
    offsets = gl.arange(0, 256, layout)
    buffer = gl.allocate_shared_memory(gl.int32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0], [[1]]))
    gl.barrier(cluster=True)
    buffer.scatter(offsets, offsets ^ 128, 0)  # relaxed
    gl.nvidia.hopper.cluster.barrier(relaxed=FAULT == "relaxed")
    gl.store(out + offsets, buffer.load(layout))  # relaxed


@pytest.mark.parametrize("fault", ["", "relaxed"])
def test_scatter_to_another_block_needs_a_cluster_barrier(cpu, fault):
    with cpu.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        scatter_to_peer[(1,)](cpu.zeros(256, dtype=torch.int32), fault, num_ctas=2)
    assert_named_fault(report, fault, "shared-race", scatter_to_peer)


@gluon.jit
def count_values(histogram, values, barrier):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    indices = gl.load(values + gl.arange(0, 128, layout))
    histogram.atomic_scatter_add(gl.full_like(indices, 1), indices, 0, indices >= 0)
    gl.nvidia.hopper.mbarrier.arrive(barrier)


@gluon.jit
def count_and_store(histogram, values, barrier, out, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    count_values(histogram, values, barrier)
    gl.nvidia.hopper.mbarrier.wait(barrier, 0, pred=FAULT != "no wait")
    gl.store(out + gl.arange(0, 128, layout), histogram.load(layout))


@gluon.jit
def compute_histogram(values, out, FAULT: gl.constexpr):
    histogram = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if FAULT != "not cleared":
        histogram.store(gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
    barrier = gl.nvidia.hopper.mbarrier.allocate_mbarrier()
    gl.nvidia.hopper.mbarrier.init(barrier, count=2)
    gl.warp_specialize(
        [
            (count_and_store, (histogram, values, barrier, out, FAULT)),
            (count_values, (histogram, values + 128, barrier)),
        ],
        [4],
        [40],
    )


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("", ""), ("no wait", "shared-race"), ("too large", "out-of-bounds"), ("not cleared", "uninitialized-read")],
)
def test_atomics_race_only_with_other_accesses(cpu, fault, kind):
    values, out = torch.arange(256, dtype=torch.int32) % 100 - 1, cpu.zeros(128, dtype=torch.int32)
    values[5] += 200 * (fault == "too large")
    with cpu.check() as report:
        compute_histogram[(1,)](values, out, fault)
    assert ({finding.kind for finding in report.findings}, report.unchecked) == ({kind} - {""}, [])
    assert fault or out.tolist() == values[values >= 0].bincount(minlength=128).tolist()


@gluon.jit
def access_from_one_block(READER: gl.constexpr, WRITER: gl.constexpr):
    """Each block holds one half of `buffer`. One block reads the second half, and then one overwrites it."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0], [[1]])
    offsets = gl.arange(0, 256, layout)
    buffer = gl.allocate_shared_memory(gl.int32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0], [[1]]), offsets)
    rank = gl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", [], gl.int32, is_pure=True, pack=1)
    gl.barrier(cluster=True)
    half, replicated = buffer.slice(128, 128), gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0], [[0]]))
    if rank == READER:
        gl.device_print("", half.load(replicated.type.layout))
    gl.nvidia.hopper.cluster.barrier(relaxed=True)
    if rank == WRITER:
        half.store(replicated)
    gl.barrier(cluster=True)


@pytest.mark.parametrize(
    ("reader", "writer", "kinds"), [(0, 0, []), (1, 1, []), (0, 1, ["shared-race"]), (1, 0, ["shared-race"])]
)
def test_branch_on_the_block_rank_applies_to_its_blocks_only(reader, writer, kinds):
    launch, diagnostics = capture_launch(lambda: access_from_one_block[(1,)](reader, writer, num_ctas=2)), []
    check_launch(launch, get_checker_future(launch.kernel, Options()), diagnostics.append)
    assert [getattr(diagnostic, "kind", diagnostic) for diagnostic in diagnostics] == kinds


@gluon.jit
def store_by_rank(out, STEP: gl.constexpr, LAST_RANK: gl.constexpr):
    """Each block stores its half of `offsets`, moved by `STEP` for each rank."""
    offsets = gl.arange(0, 256, gl.BlockedLayout([1], [32], [4], [0], [[1]]))
    gl.allocate_shared_memory(gl.int32, [256], gl.SwizzledSharedLayout(1, 1, 1, [0], [[1]]), offsets)._keep_alive()
    rank = gl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", [], gl.int32, is_pure=True, pack=1)
    if rank <= LAST_RANK:
        gl.store(out + rank * STEP + offsets, offsets)


@pytest.mark.parametrize(("step", "last_rank", "kinds"), [(64, 1, []), (-64, 1, ["global-race"]), (-64, 0, [])])
def test_global_addresses_may_depend_on_the_block_rank(step, last_rank, kinds):
    launch, diagnostics = capture_launch(lambda: store_by_rank[(1,)](torch.zeros(512), step, last_rank, num_ctas=2)), []
    check_launch(launch, get_checker_future(launch.kernel, Options()), diagnostics.append)
    assert [getattr(diagnostic, "kind", diagnostic) for diagnostic in diagnostics] == kinds
