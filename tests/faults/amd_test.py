"""Faults in kernels for AMD GPUs. Each kernel is correct unless `FAULT` names one of its faults."""

import contextlib
import inspect
import runpy

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4, gfx1250
from triton.experimental.gluon.language.amd.gfx1250 import mbarrier, tdm

import tritonkit
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.findings.records import Kind
from tritonkit.kernels import amd_gemm
from tritonkit.kernels.amd_gemm import PREDICATE_DTYPE
from tritonkit.tests.faults.harness import assert_named_fault

PADDED_LAYOUT = gl.constexpr(gl.PaddedSharedLayout.with_identity_for([[32, 4]], [16, 32], [1, 0]))
UNSWIZZLED_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
STEP_COUNT = gl.constexpr(4)


def check_copy_kernel(kernel, fault, kind, target="gfx1250"):
    """Check `kernel`, which copies 4 tiles of 16 rows, assert that only `fault` is reported, and return the report."""
    x, out = torch.randn(64, 32), torch.zeros(64, 32)
    with (
        tritonkit.check(target, quiet=True, predict_overflow=False) as report,
        contextlib.suppress(*[KernelFailed] * bool(fault)),
    ):
        kernel[(1,)](x, out, fault)
    assert_named_fault(report, fault, kind, kernel)
    assert fault or torch.equal(out, x)
    return report


@gluon.jit
def make_descriptor(base, row_count=64, layout: gl.constexpr = UNSWIZZLED_LAYOUT):
    return tdm.make_tensor_descriptor(base, (row_count, 32), (32, 1), (16, 32), layout)


@gluon.jit
def compute_offsets(layout: gl.constexpr):
    rows, columns = gl.arange(0, 16, gl.SliceLayout(1, layout)), gl.arange(0, 32, gl.SliceLayout(0, layout))
    return rows[:, None] * 32 + columns[None, :]


@gluon.jit
def copy_double_buffered(x, out, FAULT: gl.constexpr):
    source, stages = (
        make_descriptor(x, 80 if FAULT == "oversized" else 64, PADDED_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [2, 16, 32], PADDED_LAYOUT),
    )
    is_enabled = (gl.program_id(0) > 0 if FAULT == "skipped load" else gl.program_id(0) == 0).to(PREDICATE_DTYPE)
    tdm.async_load(source, [0, 0], stages.index(0), pred=is_enabled)  # no wait, partial wait
    for step in range(STEP_COUNT):
        has_next = (step + 1 < STEP_COUNT + (FAULT == "oversized")).to(PREDICATE_DTYPE)
        next_stage = stages.index(~step & 1)
        tdm.async_load(source, [16 * step + 16, 0], next_stage, pred=has_next)  # no wait, partial wait, oversized
        if FAULT != "no wait":
            tdm.async_wait(2 if FAULT == "partial wait" else 1)
        tile = stages.index(step & 1).load(ROW_LAYOUT)  # no wait, partial wait, skipped load
        gl.store(out + 512 * step + compute_offsets(ROW_LAYOUT), tile)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("", None),
        ("no wait", Kind.SHARED_RACE),
        ("partial wait", Kind.SHARED_RACE),
        ("skipped load", Kind.UNINITIALIZED_READ),
        ("oversized", Kind.OUT_OF_BOUNDS),
    ],
)
def test_double_buffered_tdm_loads(fault, kind):
    report = check_copy_kernel(copy_double_buffered, fault, kind)
    assert kind is not Kind.SHARED_RACE or "the completion of a TDM transfer" in report.findings[0].message


@gluon.jit
def copy_with_tdm_store(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    for step in range(STEP_COUNT):
        tile.store(gl.load(x + 512 * step + compute_offsets(ROW_LAYOUT)))  # overwritten
        tdm.async_store(make_descriptor(out), [16 * step, 0], tile)  # overwritten
        if FAULT != "overwritten":
            tdm.async_wait(0)


@pytest.mark.parametrize("fault", ["", "overwritten"])
def test_tile_must_not_be_overwritten_before_its_store_completes(fault):
    check_copy_kernel(copy_with_tdm_store, fault, Kind.SHARED_RACE)


@gluon.jit
def copy_with_tdm_only(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    for step in range(STEP_COUNT):
        tdm.async_load(make_descriptor(x), [16 * step, 0], tile)
        tdm.async_store(make_descriptor(out), [16 * step, 0], tile)


def test_tdm_transfers_execute_in_order():
    check_copy_kernel(copy_with_tdm_only, "", None)


@gluon.jit
def copy_with_mbarrier(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    load_barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(load_barrier, gl.num_warps() + 32 * gl.num_warps() + (FAULT == "wrong count"))
    for step in range(STEP_COUNT):
        tdm.async_load(make_descriptor(x), [16 * step, 0], tile, mbarrier=load_barrier)  # early read
        if FAULT == "early read":
            gl.store(out + compute_offsets(ROW_LAYOUT), tile.load(ROW_LAYOUT))  # early read
        mbarrier.arrive(load_barrier, count=1)
        mbarrier.wait(load_barrier, step & 1)  # wrong count
        gl.store(out + 512 * step + compute_offsets(ROW_LAYOUT), tile.load(ROW_LAYOUT))


@pytest.mark.parametrize(
    ("fault", "kind"), [("", None), ("early read", Kind.SHARED_RACE), ("wrong count", Kind.DEADLOCK)]
)
def test_tdm_load_that_signals_an_mbarrier(fault, kind):
    check_copy_kernel(copy_with_mbarrier, fault, kind)


@gluon.jit
def copy_with_buffer_ops(x, out, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [2, 32], [4, 1], [1, 0])
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    for step in range(STEP_COUNT):
        cdna4.async_copy.buffer_load_to_shared(tile, x, 512 * step + compute_offsets(layout))  # early read
        cdna4.async_copy.commit_group()
        if FAULT == "early read":
            gl.store(out + compute_offsets(layout), tile.load(layout))  # early read
        cdna4.async_copy.wait_group(0)
        values = tile.load(layout)
        cdna4.buffer_store(values, out, 512 * step + compute_offsets(layout) + (FAULT == "shifted"))  # shifted


@pytest.mark.parametrize(
    ("fault", "kind"), [("", None), ("early read", Kind.SHARED_RACE), ("shifted", Kind.OUT_OF_BOUNDS)]
)
def test_buffer_loads_into_the_lds(fault, kind):
    check_copy_kernel(copy_with_buffer_ops, fault, kind, "gfx950")


@gluon.jit
def copy_with_async_store(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    for step in range(STEP_COUNT):
        tile.store(gl.load(x + 512 * step + compute_offsets(ROW_LAYOUT)))  # overwritten
        gfx1250.async_copy.shared_to_global(out + 512 * step + compute_offsets(ROW_LAYOUT), tile)  # overwritten
        gfx1250.async_copy.commit_group()
        gfx1250.async_copy.wait_group(1 if FAULT == "overwritten" else 0)


@pytest.mark.skipif(triton.__version__.startswith(("3.6", "3.7")), reason="this Triton cannot compile the copy")
@pytest.mark.parametrize("fault", ["", "overwritten"])
def test_async_copies_out_of_the_lds(fault):
    check_copy_kernel(copy_with_async_store, fault, Kind.SHARED_RACE)


@triton.jit
def accumulate_vector(x, out, FAULT: tl.constexpr):
    i = tl.arange(0, 256)
    if FAULT == "racy":
        tl.store(out + i, tl.load(out + i) + tl.load(x + i))  # racy
    else:
        tl.atomic_add(out + i, tl.load(x + i))


@pytest.mark.parametrize("fault", ["", "racy"])
def test_programs_race_through_buffer_ops(fault):
    x, out = torch.ones(256), torch.zeros(256)
    with tritonkit.check("gfx942", quiet=True, predict_overflow=False) as report:
        compiled = accumulate_vector[(3,)](x, out, fault)
    assert "amdg.buffer_" in compiled.asm["ttgir"]
    assert_named_fault(report, fault, Kind.GLOBAL_RACE, accumulate_vector)
    assert fault or torch.equal(out, 3 * x)


def test_gemm_without_async_wait_races(tmp_path):
    source = inspect.getsource(amd_gemm).splitlines()
    (wait_index,) = (index for index, line in enumerate(source) if "async_wait" in line)
    source[wait_index] = ""
    (tmp_path / "mutant.py").write_text("\n".join(source))
    matrix = torch.randn(128, 128).half()
    with tritonkit.check("gfx1250", quiet=True, predict_overflow=False) as report:
        runpy.run_path(str(tmp_path / "mutant.py"))["gemm"](matrix, matrix, (32, 32, 32))
    assert {finding.kind for finding in report.errors} == {Kind.SHARED_RACE}
    for finding in report.errors:
        assert ["async_load" in source[access.line - 1] for access in finding.accesses] == [True, False]


@gluon.jit
def reuse_buffer(x, out, FAULT: gl.constexpr):
    first = gl.allocate_shared_memory(gl.float32, [16, 32], PADDED_LAYOUT)
    tdm.async_load(make_descriptor(x, 64, PADDED_LAYOUT), [0, 0], first)  # pending
    if FAULT != "pending":
        tdm.async_wait(0)
        first._keep_alive()
    second = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    for step in range(STEP_COUNT):
        second.store(gl.load(x + 512 * step + compute_offsets(ROW_LAYOUT)))  # pending
        gl.store(out + 512 * step + compute_offsets(ROW_LAYOUT), second.load(ROW_LAYOUT))  # pending


@pytest.mark.parametrize("fault", ["", "pending"])
def test_pending_load_races_with_reuse_of_its_buffer(fault):
    check_copy_kernel(reuse_buffer, fault, Kind.SHARED_RACE)


@gluon.jit
def load_with_negative_offsets(x, out, FAULT: gl.constexpr):
    i = gl.arange(0, 2048, gl.BlockedLayout([1], [64], [4], [0]))
    base_offset: gl.constexpr = 8 * (FAULT == "negative")
    values = cdna4.buffer_load(x + base_offset, i - base_offset)  # negative
    gl.store(out + i, values)


@pytest.mark.parametrize("fault", ["", "negative"])
def test_negative_buffer_offset_is_out_of_bounds(fault):
    check_copy_kernel(load_with_negative_offsets, fault, Kind.OUT_OF_BOUNDS, "gfx950")


@triton.jit
def copy_reversed(x, out, FAULT: tl.constexpr):
    i = tl.arange(0, 2048)
    tl.store(out + 2047 - i, tl.load(x + i))  # no barrier
    if FAULT != "no barrier":
        tl.debug_barrier()
    values = tl.load(out + 2047 - (i ^ 1020))  # no barrier
    tl.debug_barrier()
    tl.store(out + (i ^ 1020), values)


@pytest.mark.parametrize("target", ["gfx942", "gfx1250"])
@pytest.mark.parametrize("fault", ["", "no barrier"])
def test_threads_race_through_global_memory(target, fault):
    check_copy_kernel(copy_reversed, fault, Kind.GLOBAL_RACE, target)


@triton.jit
def swap_halves(x):
    i = tl.arange(0, 64)
    tl.store(x + (i ^ 32), tl.load(x + i))


@pytest.mark.parametrize(("target", "warp_count", "has_race"), [("gfx942", 1, False), ("gfx1250", 2, True)])
def test_loads_precede_stores_only_within_a_wave(target, warp_count, has_race):
    with tritonkit.check(target, quiet=True, predict_overflow=False) as report:
        swap_halves[(1,)](torch.arange(64.0), num_warps=warp_count)
    assert bool(report.errors) == has_race


@gluon.jit
def store_and_reload_tiles(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    for step in range(STEP_COUNT):
        tile.store(gl.load(x + 512 * step + compute_offsets(ROW_LAYOUT)))
        tdm.async_store(make_descriptor(out), [16 * step, 0], tile)  # pending store
        if FAULT != "pending store":
            tdm.async_wait(0)
        stored = gl.load(out + 512 * step + compute_offsets(ROW_LAYOUT))  # pending store
        tdm.async_wait(0)
        gl.store(x + 512 * step + compute_offsets(ROW_LAYOUT), stored)


@pytest.mark.parametrize("fault", ["", "pending store"])
def test_load_races_with_pending_tdm_store(fault):
    check_copy_kernel(store_and_reload_tiles, fault, Kind.GLOBAL_RACE)


@gluon.jit
def scatter_and_load_row(x, out, FAULT: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED_LAYOUT)
    rows = gl.arange(0, 16, gl.SliceLayout(0, gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0])))
    tile.store(gl.load(x + compute_offsets(ROW_LAYOUT)))
    tdm.async_scatter(make_descriptor(out), 5 * rows, tile)  # pending scatter
    row = gl.arange(0, 32, gl.SliceLayout(0, ROW_LAYOUT))
    gl.store(x + 2016 + row, gl.load(out + 32 * (60 if FAULT == "pending scatter" else 61) + row))  # pending scatter
    tdm.async_wait(0)


@pytest.mark.skipif(require_supported_version() < (3, 8), reason="TDM has no scatter")
@pytest.mark.parametrize("fault", ["", "pending scatter"])
def test_load_races_with_pending_tdm_scatter(fault):
    with tritonkit.check("gfx1250", quiet=True, predict_overflow=False) as report:
        scatter_and_load_row[(1,)](torch.randn(64, 32), torch.zeros(64, 32), fault)
    assert_named_fault(report, fault, Kind.GLOBAL_RACE, scatter_and_load_row)
