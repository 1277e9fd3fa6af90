"""Kernels that tritonkit is not tuned for. `n` is roughly the number of elements, programs, launches or lines."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl

_BLOCK = 1024

Workload = Callable[[], object]


@triton.jit
def permute(
    x: tl.tensor, index: tl.tensor, out: tl.tensor, n: tl.tensor, SCATTER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    j = tl.load(index + i, i < n)
    tl.store(out + (j if SCATTER else i), tl.load(x + (i if SCATTER else j), i < n), i < n)


@triton.jit
def copy(x: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n), i < n)


@triton.jit
def scatter_rows(
    x: tl.tensor, rows: tl.tensor, out: tl.tensor, width: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * width + columns, columns < width)
    tl.store(out + (tl.load(rows + row) * width + columns) * STEP, values, columns < width)


def _build_row_scatter_workload(n: int, step: int) -> Workload:
    width, row_count = 3001, triton.cdiv(n, 3001)
    x, rows = torch.randn(row_count, width, device="cuda"), torch.randperm(row_count, device="cuda")
    out = torch.zeros(row_count, width, step, device="cuda")
    return lambda: scatter_rows[row_count, triton.cdiv(width, _BLOCK)](x, rows, out, width, step, _BLOCK)


def _build_permutation_workload(n: int, scatter: bool) -> Workload:
    x, index, out = torch.randn(n, device="cuda"), torch.randperm(n, device="cuda"), torch.zeros(n, device="cuda")
    return lambda: permute[(triton.cdiv(n, _BLOCK),)](x, index, out, n, scatter, _BLOCK)


def _build_copy_workload(n: int, dtype: torch.dtype, offset: int, block: int = _BLOCK) -> Workload:
    x, out = (torch.ones(n + offset, dtype=dtype, device="cuda")[offset:] for _ in range(2))
    return lambda: copy[(triton.cdiv(n, block),)](x, out, n, block)


def _build_many_launches_workload(n: int) -> Workload:
    x, out = (torch.ones(_BLOCK, device="cuda") for _ in range(2))
    return lambda: [copy[(1,)](x, out, 16 + 16 * (launch % 64), _BLOCK) for launch in range(n)]


def _build_long_kernel_workload(n: int) -> Workload:
    """Generate a kernel of `n` lines, with a load and a store in every ten.

    It uses Gluon, because layout selection for `tl` takes minutes at this length.
    """
    templates = ["v += gl.load(x + {0} + i)", *["v = v * 0.{0}1 + 1"] * 8, "gl.store(out + {0} + i, v)"]
    lines = ["from triton.experimental import gluon", "import triton.experimental.gluon.language as gl", "@gluon.jit"]
    lines += ["def long(x, out):", " i, v = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), 0.0"]
    lines += [" " + templates[line % 10].format(line // 10 * 128) for line in range(n)]
    x, out = (torch.ones(13 * n + 128, device="cuda") for _ in range(2))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "long.py").write_text("\n".join(lines))
        spec = importlib.util.spec_from_file_location("long", Path(directory, "long.py"))
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return lambda: module.long[(1,)](x, out)


EDGE_CASES: dict[str, tuple[Callable[[int], Workload], int]] = {
    "gather": (lambda n: _build_permutation_workload(n, False), 30_000_000),
    "scatter": (lambda n: _build_permutation_workload(n, True), 30_000_000),
    "unaligned": (lambda n: _build_copy_workload(n, torch.float32, 1), 30_000_000),
    "unaligned bytes": (lambda n: _build_copy_workload(n, torch.int8, 1), 30_000_000),
    "unaligned rows": (lambda n: _build_row_scatter_workload(n, 1), 30_000_000),
    "strided rows": (lambda n: _build_row_scatter_workload(n, 2), 30_000_000),
    "tiny programs": (lambda n: _build_copy_workload(n, torch.float32, 0, block=1), 1_000_000),
    "launches": (_build_many_launches_workload, 10_000),
    "long kernel": (_build_long_kernel_workload, 5_000),
}
"""The builder and the full size of each workload."""
