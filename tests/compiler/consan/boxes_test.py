"""Boxes prove conflict candidates disjoint exactly where the addresses of their elements are."""

import random

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.consan import checker
from tritonkit.compiler.consan.global_memory.boxes import compile_box_guard, generate_box_guards
from tritonkit.compiler.consan.global_memory.conflict_candidates import ConflictCandidates
from tritonkit.compiler.consan.global_memory.footprints import FootprintAnalysis
from tritonkit.tests.support.capturing import capture_launch

SCALARS = ["tile_count", "row_step", "row_shift", "column_shift", "row_limit"]


@gluon.jit
def store_tiles(out, tile_count, row_step, row_shift, column_shift, row_limit):
    """Store each tile one iteration late, so that its row is carried by the loop and out of it."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None]
    columns = column_shift + gl.arange(0, 8, gl.SliceLayout(0, layout))[None, :]
    previous_row = row_shift - 16
    for tile in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        if tile % 3 != 1:
            gl.store(out + (previous_row + rows) * 32 + columns, rows + columns, rows < row_limit)
        previous_row = row_shift + tile * row_step
    gl.store(out + (previous_row + rows) * 32 + columns, rows + columns, rows >= 16 - row_limit)


@gluon.jit(do_not_specialize=SCALARS)
def store_in_two_partitions(out, tile_count, row_step, row_shift, column_shift, row_limit):
    gl.warp_specialize(
        [
            (store_tiles, (out, tile_count, row_step, gl.to_tensor(0), gl.to_tensor(0), row_limit)),
            (store_tiles, (out, tile_count, row_step, row_shift, column_shift, row_limit)),
        ],
        [4],
        [40],
    )


@triton.jit(do_not_specialize=SCALARS)
def store_by_descriptor(out, tile_count, row_step, row_shift, column_shift, row_limit):
    row = row_shift
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        out.store([row, tile % 2 * column_shift], tl.full((16, 8), row_limit, tl.int32))
        row += row_step // 2


@triton.jit(do_not_specialize=SCALARS)
def store_in_flattened_loop(out, source, tile_count, row_step, row_shift, column_shift, row_limit):
    """Triton flattens and pipelines this loop nest, so its boxes come from TTIR."""
    descriptor = tl.make_tensor_descriptor(out, [96, 32], [32, 1], [16, 8])
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        total = tl.zeros((16, 8), tl.int32)
        for step in range(row_limit % 3):
            total += tl.load(source + step)
        descriptor.store([row_shift + tile * row_step // 4, tile % 2 * column_shift], total)


@triton.jit(do_not_specialize=SCALARS)
def store_listed_tiles(out, source, tile_count, row_step, row_shift, column_shift, row_limit):
    """Each tile's row is loaded one iteration ahead, and only the last tiles store a second block."""
    row = tl.load(source + tl.program_id(0))
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        out.store([row, 0], tl.full((16, 8), row_limit, tl.int32))
        if tile >= row_limit:
            for block in range(1, 3):
                out.store([row + row_shift, block * column_shift], tl.full((16, 8), row_step, tl.int32))
        row = tl.load(source + tile + tl.num_programs(0), tile + tl.num_programs(0) < 12, other=row_step)


@pytest.mark.parametrize(
    "kernel", [store_in_two_partitions, store_by_descriptor, store_in_flattened_loop, store_listed_tiles]
)
def test_boxes_agree_with_addresses(kernel):
    tensor, generator, proof_results = torch.zeros(96, 32, dtype=torch.int32), random.Random(0), set()
    takes_descriptor, source = kernel in (store_by_descriptor, store_listed_tiles), torch.zeros(16, dtype=torch.int32)
    tensors = [TensorDescriptor.from_tensor(tensor, [16, 8]) if takes_descriptor else tensor]
    tensors += [source[4:]] * ("source" in kernel.arg_names)
    launch = capture_launch(lambda: kernel[(3,)](*tensors, *[0] * len(SCALARS)))
    candidates = ConflictCandidates(launch.kernel)
    analysis = FootprintAnalysis(launch.kernel, candidates.get_candidates_by_class(frozenset()))
    guards = generate_box_guards(launch.kernel, candidates)
    assert bool(guards.scalar_guard) is (kernel is not store_listed_tiles)
    guard = compile_box_guard(guards.scalar_guard or guards.memory_guard)
    for _ in range(300):
        scalars = [generator.randint(*limits) for limits in [(0, 14), (0, 40), (-20, 40), (0, 12), (0, 17)]]
        source[:] = torch.tensor([generator.randint(-16, 96) for _ in source])
        arguments = launch.kernel.signature.flatten_arguments([*tensors, *scalars])
        has_overlap = analysis.compute_overlap_hashes(arguments, launch.grid).any()
        proof_results.add((guard(arguments, launch.grid), bool(has_overlap)))
    assert proof_results == {(True, False), (False, True)}


@gluon.jit
def store_listed_row(out, rows, barrier, VALUE: gl.constexpr, IS_ORDERED: gl.constexpr):
    columns = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    if IS_ORDERED and VALUE == 1:
        mbarrier.wait(barrier, 0)
    gl.store(out + gl.load(rows + 2 * gl.program_id(0) + VALUE) * 128 + columns, columns + VALUE)
    if VALUE == 0:
        mbarrier.arrive(barrier)


@gluon.jit
def store_listed_rows(out, rows, IS_ORDERED: gl.constexpr):
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    gl.warp_specialize(
        [
            (store_listed_row, (out, rows, barrier, 0, IS_ORDERED)),
            (store_listed_row, (out, rows, barrier, 1, IS_ORDERED)),
        ],
        [4],
        [40],
    )


@pytest.mark.parametrize("backend_name", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("overlaps", "is_ordered", "kinds", "unchecked_count", "host_check_count"),
    [
        ([0, 0, 0], False, [], 0, 1),
        ([1, 0], False, ["global-race"], 0, 2),
        ([1, 1, 0], True, [], 0, 3),
        ([0, 1], False, [], 1, 1),
        ([0, 1, 1], False, ["global-race"], 1, 2),
    ],
)
def test_probes_replace_the_memory_guard_until_partitions_overlap(
    request, monkeypatch, backend_name, overlaps, is_ordered, kinds, unchecked_count, host_check_count
):
    backend, host_checks = request.getfixturevalue(backend_name), []
    select_check = checker.KernelChecker._select_race_check
    monkeypatch.setattr(
        checker.KernelChecker,
        "_select_race_check",
        lambda *args: host_checks.append(select_check(*args)) or host_checks[-1],
    )
    with backend.check() as report:
        for has_overlap in overlaps:
            rows = torch.tensor([0, 1, 2, 3 - has_overlap], dtype=torch.int32, device=backend.device)
            store_listed_rows[(2,)](backend.zeros(4, 128, dtype=torch.int32), rows, is_ordered)
            report.findings  # noqa: B018  # This reads the pending reports.
    assert ([finding.kind for finding in report.findings], len(report.unchecked)) == (kinds, unchecked_count)
    assert sum(check is not checker._RaceCheck.NONE for check in host_checks) == host_check_count
