"""Kernels compiled for AMD GPUs match torch's results and produce no findings."""

import contextlib
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import amd
from triton.experimental.gluon.language.amd.gfx1250 import tdm
from triton.language.extra import libdevice

import tritonkit
from tritonkit.compiler.executor.ops.tiles import TensorMap
from tritonkit.kernels.amd_gemm import gemm
from tritonkit.tools.bench.workloads import masked, problems, standard

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


def require_triton(*min_version):
    return pytest.mark.skipif(min_version > TRITON_VERSION, reason="this Triton cannot compile it")


@contextlib.contextmanager
def expect_no_findings(target):
    with tritonkit.check(target, quiet=True, predict_overflow=False) as report:
        yield
    assert (report.findings, report.unchecked) == ([], []) and report.launches


@pytest.mark.parametrize(
    ("m", "n", "k", "depth"),
    [
        (64, 96, 160, 2),
        (50, 70, 100, 3),
        (32, 32, 32, 4),
        (32, 32, 0, 2),
        (1, 1, 1, 2),
        (0, 32, 32, 2),
    ],
)
def test_tdm_gemm(m, n, k, depth):
    a, b = torch.randn(m, k).half(), torch.randn(n, k).half().T
    with expect_no_findings("gfx1250"):
        c = gemm(a, b, (32, 32, 32), depth)
    torch.testing.assert_close(c, (a.float() @ b.float()).half())


@pytest.mark.parametrize(
    ("a", "b"), [(torch.ones(4, 8).half(), torch.ones(4, 8).half()), (torch.ones(4, 4), torch.ones(4, 4))]
)
def test_tdm_gemm_rejects_invalid_operands(a, b):
    with pytest.raises(ValueError, match="cannot multiply"):
        gemm(a, b)


@pytest.mark.parametrize(
    ("target", "build_problem"),
    [
        ("gfx942", lambda: masked.build_matmul_problem("cpu", 208, 144, 208)),
        ("gfx942", lambda: masked.build_layer_norm_problem("cpu", 4, 3000)),
        ("gfx950", lambda: masked.build_attention_problem("cpu", 2, 208, 304)),
        ("gfx950", lambda: problems.build_matmul_ptr_problem("cpu", 256)),
    ],
    ids=["matmul", "layer_norm", "attention", "ping-pong matmul"],
)
def test_buffer_ops_and_mfma(target, build_problem):
    with expect_no_findings(target):
        build_problem().launch_and_verify()


def test_ping_pong_attention():
    q, k, v, out = torch.randn(4, 256, 64).half()
    with expect_no_findings("gfx950"):
        standard.attention[(2, 1)](q, k, v, out, 256, 64, 128, 64, num_stages=4)
    expected = (q.float() @ k.float().T * 0.18 * math.log(2)).softmax(1) @ v.float()
    torch.testing.assert_close(out.float(), expected, atol=5e-3, rtol=0)


@require_triton(3, 8)
@pytest.mark.parametrize("name", ["matmul_ptr", "matmul_tma"])
def test_loops_that_triton_pipelines_for_gfx1250(name):
    with expect_no_findings("gfx1250"):
        problems.PROBLEMS[name]("cpu", 256).launch_and_verify()


@triton.jit
def load_swap_and_tanh(x, flags, out, n):
    i = tl.arange(0, 256)
    swapped = tl.atomic_cas(flags + i, tl.zeros_like(i), i)
    tl.store(out + i, libdevice.tanh(tl.load(x + i, i < n, other=3.0)) + swapped)


def test_masked_load_atomic_cas_and_libdevice():
    x, flags, out = torch.randn(100), torch.arange(256, dtype=torch.int32) % 2, torch.zeros(256)
    expected = torch.cat([x, torch.full((156,), 3.0)]).tanh() + flags
    with expect_no_findings("gfx942"):
        load_swap_and_tanh[(1,)](x, flags, out, 100)
    torch.testing.assert_close(out, expected)
    assert flags[:5].tolist() == [0, 1, 2, 1, 4]


@gluon.jit
def copy_tile(x, out, row, column):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED)
    tdm.async_load(tdm.make_tensor_descriptor(x, (20, 40), (40, 1), (16, 32), UNSWIZZLED), [row, column], tile)
    tdm.async_wait(0)
    tdm.async_store(tdm.make_tensor_descriptor(out, (14, 32), (32, 1), (16, 32), UNSWIZZLED), [0, 0], tile)


@pytest.mark.parametrize(
    ("row", "column"), [(0, 0), (10, 24), (20, 0), pytest.param(-2, 0, marks=require_triton(3, 8))]
)
def test_tiles_are_clipped_to_the_descriptor_shape(row, column):
    x, out, expected = torch.randn(20, 40), torch.ones(16, 32), torch.ones(16, 32)
    with expect_no_findings("gfx1250"):
        copy_tile[(1,)](x, out, row, column)
    expected[:14] = torch.nn.functional.pad(x, (0, 32, 0, 16))[row : row + 14, column : column + 32] if row >= 0 else 0
    assert torch.equal(out, expected)


@gluon.jit
def gather_scatter_and_advance(x, out):
    source = tdm.make_tensor_descriptor(x, (64, 32), (32, 1), (16, 32), UNSWIZZLED)
    target = tdm.make_tensor_descriptor(out, (64, 32), (32, 1), (16, 32), UNSWIZZLED)
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], UNSWIZZLED)
    rows = gl.arange(0, 16, gl.SliceLayout(0, gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0])))
    tdm.async_gather(source, 5 * rows, tile)
    tdm.async_scatter(target, 63 - rows, tile)
    for step in range(3):
        tdm.async_load(source, dest=tile)
        tdm.async_store(target, [16 * step, 0], tile)
        source = tdm.update_tensor_descriptor(source, add_offsets=[8, 0], set_bounds=[12, 32])


@require_triton(3, 8)
def test_descriptor_updates_gathers_and_scatters():
    x, out = torch.randn(64, 32), torch.ones(64, 32)
    with expect_no_findings("gfx1250"):
        gather_scatter_and_advance[(1,)](x, out)
    zeros = torch.zeros(4, 32)
    assert torch.equal(out, torch.cat([x[:16], x[8:20], zeros, x[16:28], zeros, zeros[:3], x[::5].flip(0)]))


@gluon.jit
def load_fused(x, out):
    source = tdm.make_tensor_descriptor(x, (32, 32), (32, 1), (16, 32), UNSWIZZLED)
    target = tdm.make_tensor_descriptor(out, (32, 32), (32, 1), (16, 32), UNSWIZZLED)
    tiles = gl.allocate_shared_memory(gl.float32, [2, 16, 32], UNSWIZZLED)
    second = tdm.update_tensor_descriptor(source, add_offsets=[16, 0], clamp_bounds=True)
    tdm.async_load_fused([(source, tiles.index(0), 0b0011), (second, tiles.index(1), 0b1100)])
    tdm.async_wait(0)
    for half in gl.static_range(2):
        tdm.async_store(target, [16 - 16 * half, 0], tiles.index(half))


@require_triton(3, 9)
def test_fused_loads():
    x, out = torch.randn(32, 32), torch.ones(32, 32)
    with expect_no_findings("gfx1250"):
        load_fused[(1,)](x, out)
    assert torch.equal(out, x.roll(16, 0))


@gluon.jit
def accumulate_in_stages(x, out, steps):
    layout: gl.constexpr = gl.BlockedLayout([1], [64], [8], [0])
    i = gl.arange(0, 512, layout)
    buffer = gl.allocate_shared_memory(gl.float32, [512], gl.SwizzledSharedLayout(1, 1, 1, [0]), gl.load(x + i))
    total = gl.zeros([512], gl.float32, layout)
    for _ in range(steps):
        with amd.warp_pipeline_stage("load"):
            value = buffer.load(layout)
        with amd.warp_pipeline_stage("add"):
            total += value
    gl.store(out + i, total)


@require_triton(3, 7)
def test_a_warp_pipeline_runs_but_its_shared_memory_is_unchecked():
    x, out = torch.randn(512), torch.zeros(512)
    with tritonkit.check("gfx950", quiet=True, predict_overflow=False) as report:
        accumulate_in_stages[(1,)](x, out, 2, num_warps=8)
    assert torch.equal(out, 2 * x)
    assert report.findings == [] and ["warp pipeline" in item.reason for item in report.unchecked] == [True]


@pytest.mark.parametrize("strides", [(40, 1), (80, 2), (1, 20)])
@pytest.mark.parametrize("origin", [(0, 0), (-3, -5), (12, 24), (0, 40)])
def test_row_ranges_cover_exactly_the_tile_addresses(strides, origin):
    source = TensorMap(4096, (20, 40), strides, False)
    starts, length = source.compute_row_ranges(origin, (16, 32), 4)
    row_addresses = [start + offset for start in starts for offset in range(0, length, 4)]
    assert row_addresses == source.compute_tile_addresses(origin, (16, 32), 4)[0].reshape(-1).tolist()
