"""Reinterpreted buffers, and scaled tcgen05 matrix multiplications."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton._C.libtriton import gluon_ir
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.executor.buffers import compute_byte_offsets
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.types import parse_type

ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
LANE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 64], [32, 1], [4, 1], [0, 1]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
REINTERPRET = gl.constexpr("reinterpret" if hasattr(gl.shared_memory_descriptor, "reinterpret") else "_reinterpret")


@gluon.jit
def compute_offsets(height: gl.constexpr, width: gl.constexpr, layout: gl.constexpr):
    rows, columns = gl.arange(0, height, gl.SliceLayout(1, layout)), gl.arange(0, width, gl.SliceLayout(0, layout))
    return rows[:, None] * width + columns[None, :]


@gluon.jit
def reinterpret_stage(x, out):
    stages = gl.allocate_shared_memory(gl.int16, [2, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    stages.index(0).store(gl.zeros([64, 64], gl.int16, ROW_LAYOUT))
    stages.index(1).store(gl.load(x + compute_offsets(64, 64, ROW_LAYOUT)))
    gl.store(
        out + compute_offsets(64, 32, ROW_LAYOUT),
        getattr(stages.index(1), REINTERPRET)(gl.int32, [64, 32], UNSWIZZLED).load(ROW_LAYOUT),
    )


def test_reinterpreted_stage_exposes_its_swizzle(backend):
    x, out = backend.randint(0, 1000, 64, 8, 8, dtype=torch.int16), backend.zeros(64, 32, dtype=torch.int32)
    with backend.check_clean():
        reinterpret_stage[(1,)](x, out)
    chunks = out.view(torch.int16).view(64, 8, 8)
    assert all(torch.equal(chunks[row, chunk ^ row % 8], x[row, chunk]) for row in range(64) for chunk in range(8))


@gluon.jit
def reinterpret_tensor_memory(x, out):
    words = blackwell.allocate_tensor_memory(gl.int32, [128, 64], blackwell.TensorMemoryLayout((128, 64), col_stride=1))
    words.store(gl.load(x + compute_offsets(128, 64, LANE_LAYOUT)))
    halves = getattr(words, REINTERPRET)(gl.int16, [128, 128], blackwell.TensorMemoryLayout((128, 128), col_stride=1))
    gl.store(out + compute_offsets(128, 128, LANE_LAYOUT), halves.load(LANE_LAYOUT))


def test_reinterpreted_tensor_memory(cpu):
    x, out = cpu.randint(0, 1 << 30, 128, 64), cpu.zeros(128, 128, dtype=torch.int16)
    with cpu.check_clean("sm_100"):
        reinterpret_tensor_memory[(1,)](x, out)
    assert torch.equal(out, x.view(torch.int16))


def _generate_encodings():
    for width, transposed in itertools.product((0, 32, 64, 128), ("false", "true")):
        yield f"#ttg.nvmma_shared<{{swizzlingByteWidth = {width}, transposed = {transposed}, elementBitWidth = 16}}>"
    for fields in (
        "vec = 8, perPhase = 2, maxPhase = 4, order = [1, 0]",
        "vec = 4, perPhase = 1, maxPhase = 64, order = [0, 1]",
    ):
        yield f"#ttg.swizzled_shared<{{{fields}}}>"


@pytest.mark.skipif(require_supported_version() < (3, 9), reason="older bindings cannot evaluate a shared layout")
@pytest.mark.parametrize("encoding", list(_generate_encodings()))
@pytest.mark.parametrize("shape", [(64, 64), (128, 256), (256, 128), (512, 128), (128, 512)])
def test_byte_offsets_match_triton(encoding, shape):
    type = parse_type(f"!ttg.memdesc<{shape[0]}x{shape[1]}xf16, {encoding}, #ttg.shared_memory>")
    with mlir.write_temporary_ttgir(f"module {{ tt.func @f(%0: {type}) {{ tt.return }} }}") as path:
        native = mlir.load_native_module(path, GPUTarget("cuda", 90, 32))
    builder = gluon_ir.GluonOpBuilder(native.context)
    layout = builder.get_gluon_layout_from_memdesc(native.get_function("f").args(0))._to_ir(builder)
    elements = np.zeros((1, 2), int)
    for basis in builder.to_linear_layout(layout, list(shape)).offset_bases:
        elements = np.concatenate([elements, elements ^ basis])
    byte_offsets = compute_byte_offsets(Module({}, Op("builtin.module")), type)
    assert (byte_offsets[tuple(elements.T)] == 2 * np.arange(type.element_count)).all()


@triton.jit
def scaled_matmul(a, b, a_scales, b_scales, out, steps):
    i, half, groups = tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 4)
    acc = tl.zeros((128, 128), tl.float32)
    for k in range(steps):
        lhs, rhs = tl.load(a + k * 16384 + i[:, None] * 128 + i[None, :]), tl.load(b + half[:, None] + i[None, :] * 64)
        scales = i[:, None] * 4 + groups[None, :]
        acc = tl.dot_scaled(lhs, tl.load(a_scales + scales), "e4m3", rhs, tl.load(b_scales + scales), "e2m1", acc)
    tl.store(out + i[:, None] * 128 + i[None, :], acc)


def test_scaled_tcgen05(cpu):
    a, b = cpu.randn(3, 128, 128, dtype=torch.float8_e4m3fn), cpu.randint(0, 256, 128, 64, dtype=torch.uint8)
    scales, out = cpu.randint(125, 130, 2, 128, 4, dtype=torch.uint8), cpu.zeros(128, 128)
    with cpu.check_clean("sm_100"):
        compiled = scaled_matmul[(1,)](a, b, *scales, out, 3)
    assert "tc_gen5_mma_scaled" in compiled.asm["ttgir"]
    nibbles = torch.stack([b & 15, b >> 4], -1).flatten(1).numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    left, right = (2.0 ** (scales.float() - 127)).repeat_interleave(32, -1)
    expected = (a.float().sum(0) * left) @ (torch.from_numpy(nibbles) * right).T
    torch.testing.assert_close(out, expected, atol=1e-2, rtol=1e-4)
