"""Programs with identical shared memory events are replayed once, and programs that differ get separate classes."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.consan import program_classes
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.replay_checker import ReplayChecker
from tritonkit.tests.support.capturing import capture_launch


def check_shared_memory(run):
    """Return the diagnostics of the launch that `run` makes, and the number of replayed accesses."""
    launch = capture_launch(run)
    checker = ReplayChecker(launch.kernel, Options())
    findings, _ = checker.check_shared_memory(launch.kernel.signature.flatten_arguments(launch.args), launch.grid)
    return findings, checker.total_cost.access_count


@triton.jit
def copy_tiles(source, target, tile_count):
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), num_stages=3):
        target.store([32 * tile, 0], 2 * source.load([32 * tile, 0]))


def test_persistent_pipelined_loop_is_replayed_once_per_trip_count():
    tiles = TensorDescriptor.from_tensor(torch.zeros(32, 32), [32, 32])
    shorter, longer, combined = (
        check_shared_memory(lambda grid=grid, count=count: copy_tiles[(grid,)](tiles, tiles, count))
        for grid, count in [(1, 9), (1, 10), (100, 950)]
    )
    assert combined == ([], shorter[1] + longer[1])


@gluon.jit
def conditional_store(out, first, FORM: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffer = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for i in range(gl.program_id(0), 32, 8):
        if i >= first if FORM == "bound" else i != first - 1:
            buffer.store(gl.arange(0, 128, layout))
        gl.store(out + gl.arange(0, 128, layout), buffer.load(layout))


@pytest.mark.parametrize(("form", "program", "count"), [("bound", 0, 3), ("equality", 2, 1)])
def test_induction_variable_comparisons_separate_classes(form, program, count):
    (finding,), _ = check_shared_memory(lambda: conditional_store[(8,)](torch.zeros(128, dtype=torch.int32), 3, form))
    assert (finding.kind, finding.accesses[0].program, finding.count) == ("uninitialized-read", (program, 0, 0), count)


@gluon.jit
def uneven_tiles(out, tile_count, full_tile_count, step_count):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffer = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for tile in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        length = step_count
        if tile >= full_tile_count:
            length = (tile - full_tile_count) // 10
        for _ in range(length):
            buffer.store(gl.arange(0, 128, layout))
        gl.store(out + gl.arange(0, 128, layout), buffer.load(layout))


def check_uneven_tiles(grid, tile_count, full_tile_count):
    return check_shared_memory(
        lambda: uneven_tiles[(grid,)](torch.zeros(128, dtype=torch.int32), tile_count, full_tile_count, 7)
    )


def test_persistent_programs_with_equal_inner_trip_counts_are_replayed_once():
    # Each program has three full tiles of 8 accesses. Ten have a fourth tile of 1 access, and ten one of 2.
    assert check_uneven_tiles(100, 320, 300) == ([], 24 + 25 + 26)


def test_programs_with_zero_inner_iterations_form_their_own_class():
    (finding,), _ = check_uneven_tiles(100, 90, 50)
    assert (finding.kind, finding.accesses[0].program, finding.count) == ("uninitialized-read", (50, 0, 0), 10)


def test_loops_over_the_unroll_limit_are_replayed_for_each_program(monkeypatch):
    monkeypatch.setattr(program_classes, "_MAX_UNROLLED_ITERATIONS", 100)
    assert check_uneven_tiles(100, 320, 300) == ([], 80 * 24 + 10 * 25 + 10 * 26)


@gluon.jit
def triangular_loop(out, step_count, active_count):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffer = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if gl.program_id(0) < active_count:
        for _ in range(gl.program_id(0)):
            for _ in range(step_count):
                buffer.store(gl.arange(0, 128, layout))
        gl.store(out + gl.arange(0, 128, layout), buffer.load(layout))


def test_launch_over_the_access_limit_stops_early_and_keeps_its_findings():
    (finding, unchecked_item), access_count = check_shared_memory(
        lambda: triangular_loop[(200,)](torch.zeros(128, dtype=torch.int32), 100, 200)
    )
    assert (finding.kind, "over 1,000,000 accesses" in unchecked_item.reason) == ("uninitialized-read", True)
    assert access_count < 25_000


def test_skipped_loops_do_not_count_toward_the_access_limit():
    (finding,), access_count = check_shared_memory(
        lambda: triangular_loop[(200,)](torch.zeros(128, dtype=torch.int32), 100, 30)
    )
    assert (finding.kind, access_count) == ("uninitialized-read", 100 * sum(range(30)) + 30)
