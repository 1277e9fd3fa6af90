"""An access skips its probes only if its whole tile is in bounds, and probes keep the kernel's uniform registers."""

import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.tile_ranges import TileRanges
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.tests.compiler.analysis.random_kernels import BASE_TENSOR, RandomKernel, run_kernel
from tritonkit.tests.support.backends import instrument_launch
from tritonkit.tests.support.capturing import capture_launch

ROWS, COLUMNS = 4, 32


def test_ranges_contain_every_address_of_random_kernels():
    outcomes = []
    for kernel in map(RandomKernel, range(60)):
        ranges, recorders = TileRanges(), set()
        for access, _ in kernel.accesses:
            if (tile := ranges.emit_range(access.pointer)) and tile.span:
                values = [access.pointer, tile.base, tile.span, *tile.conditions]
                recorders.add(Builder(access.op).emit_op("test.record", values, value_count=f"{len(values)} : i32"))
        for _ in range(4 * bool(recorders)):
            for op, record in run_kernel(kernel.module, *kernel.choose_launch()):
                if op in recorders:
                    offsets, base, span, *conditions = record.values
                    distances = offsets + BASE_TENSOR.data_ptr() - base
                    outcomes.append((all(conditions), bool(((distances >= 0) & (distances <= span)).all())))
    assert (True, False) not in outcomes
    assert min(outcomes.count((True, True)), outcomes.count((False, False))) >= 10


@triton.jit(do_not_specialize=["stride", "step"])
def sum_tiles(x, start, out, stride, step):
    offsets = tl.arange(0, 4)[:, None] * stride + tl.arange(0, 32)[None, :]
    pointers, total = x + (tl.load(start) + offsets), tl.zeros((4, 32), tl.int32)
    for _ in range(tl.load(start + 1)):
        total += tl.load(pointers)
        pointers += step
    tl.store(out + tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :], total + tl.load(pointers))


@pytest.mark.parametrize(("stride", "step"), [(32, 1), (-32, 1), (32, -1), ((1 << 30) + 8, 0)])
def test_exactly_the_elements_outside_a_tensor_are_reported(backend, stride, step):
    """The tiles of some launches reach exactly to an end of `x`, and those of others one element further."""
    x, indices = torch.arange(200, dtype=torch.int32, device=backend.device), np.indices((3, ROWS, COLUMNS))
    offsets = indices[0] * step + indices[1] * stride + indices[2]
    for start in {*(-offsets.min() - np.arange(2)) % 200, *(199 - offsets.max() + np.arange(2)) % 200}:
        addresses, out = (start + offsets).astype(np.int32), backend.zeros(ROWS, COLUMNS, dtype=torch.int32)
        is_inside = (addresses >= 0) & (addresses < 200)
        with backend.check(options=Options()) as report:
            sum_tiles[(1,)](x, x.new_tensor([start, 2]), out, stride, step, num_warps=1)
        assert sum(finding.count for finding in report.errors) == (~is_inside).sum()
        assert out.tolist() == (addresses * is_inside).sum(0).tolist()


def test_a_load_of_several_vectors_has_a_copy_without_probes():
    launch = capture_launch(lambda: sum_tiles[(1,)](*torch.zeros(3, 128, dtype=torch.int32), 32, 1, num_warps=1))
    module = instrument_launch(launch, Options())[0]
    branches = [op.get_body().ops for op in module.top.walk() if op.name == "scf.if" and op.results]
    assert [ops[-2].name for ops in branches] == ["tt.load"]
    assert not any(op.name == "tt.elementwise_inline_asm" for op in itertools.chain(*branches))


@triton.jit
def multiply_gathered_tiles(a, b, out, indices, counts):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    left, total = tl.load(a + offsets), tl.zeros((64, 64), tl.float32)
    for step in range(tl.load(counts + tl.program_id(0))):
        total = tl.dot(left, tl.load(b + tl.load(indices + step) * 4096 + offsets), total)
    tl.store(out + tl.program_id(0) * 4096 + offsets, total)


def test_bounds_probes_do_not_make_ptxas_assume_divergence():
    tiles, indices = torch.zeros(3, 4096, dtype=torch.float16), torch.zeros(2, 4, dtype=torch.int32)
    launch = capture_launch(lambda: multiply_gathered_tiles[(2,)](*tiles, *indices))
    variant = compile_variant(launch.kernel, instrument_launch(launch, Options(check_values=False))[0])
    assert "// bounds" in variant.asm["ptx"]
    assert [variant.asm["sass"].count(name) for name in ("YIELD", "WARPSYNC")] == [0, 0]


@triton.jit
def sum_loaded_rows(x, y, out, indices):
    offsets = tl.program_id(0) * 4 * 128 + tl.load(indices) * 128 + tl.arange(0, 128)
    tl.store(out + tl.program_id(0) * 128 + tl.arange(0, 128), tl.load(x + offsets) + tl.load(y + offsets))


def test_the_reports_of_adjacent_loads_share_one_branch_after_them(backend):
    x, out = backend.zeros(3, 4, 128, dtype=torch.int32), backend.zeros(256, dtype=torch.int32)
    arguments = x, x + 1, out, backend.tensor([4], torch.int32)
    with backend.check(options=Options()) as report:
        sum_loaded_rows[(2,)](*arguments)
    assert {finding.kind for finding in report.findings} == {"index-out-of-range"}
    launch = capture_launch(lambda: sum_loaded_rows[(2,)](*(each.cpu() for each in arguments)))
    ops = instrument_launch(launch, Options())[0].kernel.get_body().ops
    assert [op.name for op in ops if op.name in ("tt.load", "scf.if")] == ["tt.load"] * 3 + ["scf.if"]


@pytest.mark.parametrize(("last_index", "count"), [(3, 0), (4, 64 * 64), (-1, 64 * 64)])
def test_a_pipelined_copy_outside_its_tensor_is_reported_and_reads_zeros(backend, last_index, count):
    left, right, out = backend.zeros(4096).half() + 1, backend.zeros(4 * 4096).half() + 1, backend.zeros(4096)
    indices, counts = out.new_tensor([0, 1, 2, last_index]).int(), out.new_tensor([4]).int()
    with backend.check(options=Options()) as report:
        multiply_gathered_tiles[(1,)](left, right, out, indices, counts)
    assert sum(finding.count for finding in report.errors) == count
    assert out.unique().tolist() == [64 * (4 - bool(count))]
