"""Tests that a shadow and thread cells are omitted only if a launch's strides and sizes keep its accesses disjoint."""

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.backends import SHADOWED_OPTIONS
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tools.bench.workloads.edge_cases import EDGE_CASES
from tritonkit.tools.bench.workloads.problems import PROBLEMS

STRIDES = [0, 1, -1, 2, 5, 8, 15, 16, 17, 24, -40, 48, 128, 400, 4096, 1 << 16, 1 << 30]


def prove_disjointness(run):
    launch_info = LaunchInfo.from_launch(capture_launch(run), SHADOWED_OPTIONS)
    return launch_info.prove_disjointness(*launch_info.alias_groups)


def has_shadow(launch):
    return bool(LaunchInfo.from_launch(launch, Options()).alias_groups)


@pytest.mark.parametrize("name", list(PROBLEMS))
def test_only_locks_have_a_shadow(name):
    assert has_shadow(capture_launch(PROBLEMS[name]("cpu", 256).launch)) is (name == "locked_sum")


@pytest.mark.parametrize("name", list(EDGE_CASES))
def test_only_the_edge_cases_that_scatter_have_a_shadow(cpu, name):
    with cpu.check_clean():
        EDGE_CASES[name][0](50)()
    assert has_shadow(cpu.launches[-1]) is (name in ("scatter", "unaligned rows", "strided rows"))


@triton.jit(do_not_specialize=["row_stride", "column_stride", "step", "program_stride", "width"])
def store_tiles(
    out, row_stride, column_stride, step, program_stride, width, FORM: tl.constexpr, SECOND_OFFSET: tl.constexpr
):
    r, c = tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    out += tl.program_id(0) * program_stride
    carried = out + r * row_stride + c * column_stride
    for i in range(0, 48, 16):
        if FORM == "carried":
            address, mask = carried, c < width
            carried += step
        elif FORM == "wide":
            address, mask = out + r.to(tl.int64) * row_stride - (i + c) * column_stride, i + c < width
        else:
            address, mask = out + r * row_stride + c * column_stride + i * step, r < width
        tl.store(address, r + c, mask)
        if SECOND_OFFSET:
            tl.store(address + SECOND_OFFSET, r - c, mask)


def iter_offsets(row_stride, column_stride, step, width, form, second_offset):
    for r, c, i in itertools.product(range(8), range(16), range(0, 48, 16)):
        offset, mask = {
            "carried": (r * row_stride + c * column_stride + i // 16 * step, c < width),
            "wide": (r * row_stride - (i + c) * column_stride, i + c < width),
            "indexed": (r * row_stride + c * column_stride + i * step, r < width),
        }[form]
        # A loop-invariant pointer is accessed by the same thread in every iteration.
        if mask and (not i or (column_stride if form == "wide" else step)):
            yield from {offset, offset + second_offset}


def are_distinct(offsets):
    wrapped = [offset % (1 << 32) for offset in offsets]
    return len(set(wrapped)) == len(wrapped)


@pytest.mark.parametrize("second_offset", [0, 24])
@pytest.mark.parametrize("form", ["carried", "wide", "indexed"])
def test_tile_proofs_are_sound(form, second_offset):
    generator, thread_outcomes, program_outcomes = random.Random(3), set(), set()
    for _ in range(600):
        *strides, program_stride = generator.choices(STRIDES, k=4)
        width = generator.choice([2, 5, 8, 16, 24, 40, 64])
        proof = prove_disjointness(
            lambda: store_tiles[(3,)](torch.zeros(4), *strides, program_stride, width, form, second_offset)  # noqa: B023
        )
        offsets = list(iter_offsets(*strides, width, form, second_offset))
        thread_outcomes.add((proof.across_threads, are_distinct(offsets)))
        program_outcomes.add(
            (proof.across_programs, are_distinct(offset + n * program_stride for offset in offsets for n in range(3)))
        )
    assert thread_outcomes - {(False, True)} == program_outcomes - {(False, True)} == {(True, True), (False, False)}


@triton.jit(do_not_specialize=["head_count", "row_count", "batch_stride", "head_stride", "row_stride"])
def store_by_heads(out, head_count, row_count, batch_stride, head_stride, row_stride):
    out += tl.program_id(1) // head_count * batch_stride + tl.program_id(1) % head_count * head_stride
    for row in range(tl.program_id(0), row_count, tl.num_programs(0)):
        tl.store(out + row * row_stride + tl.arange(0, 4), tl.program_id(2) + row)  # overlap


def test_grid_proofs_are_sound():
    generator, outcomes = random.Random(5), set()
    for _ in range(2000):
        grid = tuple(generator.choice(sizes) for sizes in ([1, 2, 3], [1, 2, 5, 6], [1, 1, 1, 2]))
        heads, rows, row = (generator.choice(sizes) for sizes in ([1, 2, 3], [1, 5, 6], [0, 3, 4, 5, 11, 12]))
        head = generator.choice([0, 3, 4, rows * row - 1, rows * row, 100])
        batch = generator.choice([0, head, head * heads, head * heads - 1, rows * row - 1, rows * row, 1000])
        proof = prove_disjointness(lambda: store_by_heads[grid](torch.zeros(4), heads, rows, batch, head, row))  # noqa: B023
        accessors = {}
        for x, y, z in itertools.product(*map(range, grid)):
            for r, c in itertools.product(range(x, rows, grid[0]), range(4)):
                accessors.setdefault(y // heads * batch + y % heads * head + r * row + c, set()).add((x, y, z))
        outcomes.add((proof.across_programs, all(len(programs) == 1 for programs in accessors.values())))
    assert outcomes - {(False, True)} == {(True, True), (False, False)}


def test_head_stride_may_be_smaller_than_row_stride():
    assert prove_disjointness(lambda: store_by_heads[(2, 6)](torch.zeros(4), 3, 6, 72, 4, 12)).across_programs


@pytest.mark.parametrize(("head_stride", "fault"), [(24, ""), (20, "overlap")])
def test_stores_have_a_shadow_only_if_they_overlap(backend, head_stride, fault):
    with backend.check(options=Options()) as report:
        store_by_heads[(2, 6)](backend.zeros(144), 3, 6, 3 * head_stride, head_stride, 4)
    assert_named_fault(report, fault, "global-race", store_by_heads)
    assert [has_shadow(launch) for launch in backend.launches] in ([], [bool(fault)])


@pytest.mark.parametrize(("width", "is_proved"), [(40, True), (41, False)])
def test_mask_makes_short_rows_disjoint(width, is_proved):
    assert prove_disjointness(lambda: store_tiles[(2,)](torch.zeros(4), 40, 1, 0, 320, width, "wide", 0)) == (
        is_proved,
        is_proved,
    )


@triton.jit(do_not_specialize=["tiles_per_row", "row_step", "column_step", "step", "iteration_count"])
def store_descriptor_tiles(out, tiles_per_row, row_step, column_step, step, iteration_count):
    row, column = (
        tl.program_id(0) // tiles_per_row * row_step + tl.program_id(1) * 8,
        tl.program_id(0) % tiles_per_row * column_step,
    )
    for n in range(iteration_count):
        out.store([row + n * step, column], tl.full((8, 16), tl.program_id(0), tl.float32))  # overlap


def test_transfer_proofs_are_sound():
    generator, outcomes = random.Random(7), set()
    for _ in range(1500):
        grid = generator.choice([1, 2, 6]), generator.choice([1, 1, 2])
        choices = [1, 2, 3], [0, 7, 8, 16, 48], [0, 12, 16, 32], [0, 4, 8, 16], [1, 1, 3], [16, 32, 44, 48, 96]
        *scalars, pitch = tiles_per_row, row_step, column_step, step, iteration_count, _ = list(
            map(generator.choice, choices)
        )
        out = TensorDescriptor(torch.zeros(4), [1000, 96], [pitch, 1], [8, 16])
        proof, accessors = prove_disjointness(lambda: store_descriptor_tiles[grid](out, *scalars)), {}  # noqa: B023
        for x, y, n, r, c in itertools.product(*map(range, (*grid, iteration_count, 8, 16))):
            address = (
                (x // tiles_per_row * row_step + y * 8 + n * step + r) * pitch + x % tiles_per_row * column_step + c
            )
            accessors.setdefault(address, set()).add((x, y))
        outcomes.add((proof.across_programs, all(len(programs) == 1 for programs in accessors.values())))
    assert outcomes - {(False, True)} == {(True, True), (False, False)}


@pytest.mark.parametrize(("row_step", "fault"), [(8, ""), (7, "overlap")])
def test_transfers_have_a_shadow_only_if_they_overlap(backend, row_step, fault):
    with backend.check(options=Options()) as report:
        store_descriptor_tiles[(6,)](
            TensorDescriptor.from_tensor(backend.zeros(16, 48), [8, 16]), 3, row_step, 16, 0, 1
        )
    assert_named_fault(report, fault, "global-race", store_descriptor_tiles)
    assert [has_shadow(launch) for launch in backend.launches] in ([], [bool(fault)])


@triton.jit(do_not_specialize=["row_stride", "step"])
def store_until_loaded_count(out, count, row_stride, step):
    offsets = tl.arange(0, 8)[:, None] * row_stride + tl.arange(0, 16)[None, :]
    for index in range(tl.load(count)):
        tl.store(out + index * step + offsets, offsets + index)


def test_proofs_about_unbounded_loops_are_sound():
    """Modulo 2**32, the iterations add every multiple of the lowest set bit of `step`."""
    outcomes = set()
    for row_stride, step in itertools.product([8, 16, 24, 48, 64, 192], [16, 64, 128, 192, 384, 512, -1536, 1 << 30]):
        arguments = torch.zeros(4, dtype=torch.int8), torch.zeros(1, dtype=torch.int32), row_stride, step
        proof = prove_disjointness(lambda: store_until_loaded_count[(1,)](*arguments))  # noqa: B023
        residues = {(r * row_stride + c) % (step & -step) for r in range(8) for c in range(16)}
        outcomes.add((proof.across_threads, len(residues) == 8 * 16))
        assert proof.across_threads or (row_stride, step) not in [(16, 128), (48, 384), (192, -1536)]
    assert outcomes - {(False, True)} == {(True, True), (False, False)}


@triton.jit(do_not_specialize=["width", "second_width", "second_start"])
def normalize_rows(x, width, second_width, second_start):
    row, total = x + tl.program_id(0) * width, 0.0
    for start in range(0, width, 128):
        columns = start + tl.arange(0, 128)
        total += tl.sum(tl.load(row + columns, columns < width, other=0.0))
    for start in range(0, width, 128):
        columns = start + tl.arange(0, 128)
        tl.store(row + second_start + columns, total, columns < second_width)


@pytest.mark.parametrize(
    ("second_width", "second_start", "is_proved"), [(300, 0, True), (301, 0, False), (300, 1, False)]
)
def test_loops_with_equal_bounds_share_an_axis(second_width, second_start, is_proved):
    proof = prove_disjointness(lambda: normalize_rows[(3,)](torch.zeros(4), 300, second_width, second_start))
    assert proof.across_programs is is_proved


@gluon.jit(do_not_specialize=["count"])
def update_in_another_layout(x, total, count, STEP: gl.constexpr, IS_CONVERTED: gl.constexpr):
    load_layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    store_layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    for index in range(count):
        values = gl.load(x + index * STEP + gl.arange(0, 512, load_layout))  # race
        gl.atomic_add(total + gl.arange(0, 512, load_layout), values, sem="relaxed")
        columns = gl.arange(0, 512, store_layout)
        result = gl.convert_layout(values, store_layout) + 1 if IS_CONVERTED else columns
        gl.store(x + index * STEP + columns, result)  # race


@pytest.mark.parametrize(("step", "is_converted", "fault"), [(512, True, ""), (512, False, "race"), (0, True, "race")])
def test_a_layout_conversion_orders_a_load_before_the_store_of_its_iteration(backend, step, is_converted, fault):
    with backend.check(options=Options()) as report:
        x, total = backend.zeros(1024, dtype=torch.int32), backend.zeros(512, dtype=torch.int32)
        update_in_another_layout[(1,)](x, total, 2, step, is_converted)
    assert_named_fault(report, fault, "global-race", update_in_another_layout)
    assert [has_shadow(launch) for launch in backend.launches] in ([], [bool(fault)])
