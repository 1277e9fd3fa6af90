"""Kernels that are slow or fast depending on their launch. `slow_cases.py` has the launches."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)


@triton.jit
def copy_strided(x: tl.tensor, out: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor) -> None:
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + offsets * x_stride)
    tl.store(out + offsets * out_stride, values)


@triton.jit
def gather(x: tl.tensor, indices: tl.tensor, out: tl.tensor) -> None:
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + tl.load(indices + offsets))
    tl.store(out + offsets, values)


@triton.jit
def copy_rows(x: tl.tensor, starts: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, IS_HINTED: tl.constexpr) -> None:
    start = tl.load(starts + tl.program_id(0))
    if IS_HINTED:
        start = tl.multiple_of(start, 16)
    values = tl.load(x + start + tl.arange(0, WIDTH))
    tl.store(out + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), values)


@triton.jit
def transpose(x: tl.tensor, out: tl.tensor, side: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + rows * side + columns)
    tl.store(out + columns * side + rows, values)


@triton.jit
def sum_columns(x: tl.tensor, out: tl.tensor, height: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    columns, width = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.num_programs(0) * COLUMNS
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, height, ROWS):
        totals += tl.load(x + (start + tl.arange(0, ROWS))[:, None] * width + columns[None, :])
    tl.store(out + columns, tl.sum(totals, 0))


@triton.jit
def sum_row_per_lane(
    x: tl.tensor, out: tl.tensor, width: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor
) -> None:
    rows, totals = tl.program_id(0) * 128 + tl.arange(0, 128), tl.zeros((128,), tl.float32)
    for column in range(width):
        totals += tl.load(x + rows * row_stride + column * column_stride)
    tl.store(out + rows, totals)


@triton.jit
def sum_rows(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, STAGES: tl.constexpr) -> None:
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        totals += tl.load(x + tl.program_id(0) * width + start + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(totals))


@triton.jit
def sum_segments(x: tl.tensor, starts: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns, totals = tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.float32)
    for row in range(tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)):
        totals += tl.load(x + row * WIDTH + columns)
    tl.store(out + tl.program_id(0) * WIDTH + columns, totals)


@triton.jit
def multiply_sparse(values: tl.tensor, columns: tl.tensor, starts: tl.tensor, x: tl.tensor, out: tl.tensor) -> None:
    end, totals = tl.load(starts + tl.program_id(0) + 1), tl.zeros((128,), tl.float32)
    for start in range(tl.load(starts + tl.program_id(0)), end, 128):
        offsets = start + tl.arange(0, 128)
        mask = offsets < end
        totals += tl.load(values + offsets, mask, 0) * tl.load(x + tl.load(columns + offsets, mask, 0))
    tl.store(out + tl.program_id(0), tl.sum(totals))


@triton.jit
def scale_in_loop(x: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, STAGES: tl.constexpr) -> None:
    for start in tl.range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK, num_stages=STAGES):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(x + offsets) * 2)


@triton.jit
def normalize(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets, mask = tl.program_id(0) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    values = tl.load(x + offsets, mask, 0).to(tl.float32)
    centered = tl.where(mask, values - tl.sum(values) / width, 0)
    tl.store(out + offsets, centered * tl.rsqrt(tl.sum(centered * centered) / width + 1e-5), mask)


@triton.jit
def iterate(x: tl.tensor, out: tl.tensor, step_counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets)
    for _ in range(tl.load(step_counts + tl.program_id(0))):
        values = values * values * 0.1 + 0.25
    tl.store(out + offsets, values)


@triton.jit
def apply_function(x: tl.tensor, out: tl.tensor, FUNCTION: tl.constexpr, DTYPE: tl.constexpr) -> None:
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + offsets).to(DTYPE)
    if FUNCTION == "silu":
        values = values / (1 + tl.exp(-values))
    elif FUNCTION == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.70710678))
    elif FUNCTION == "sine":
        values = tl.log(1 + tl.exp(values)) * tl.sin(values)
    else:
        weights = tl.exp(values - tl.max(values))
        values = weights / tl.sum(weights)
    tl.store(out + offsets, values)


@triton.jit
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    METHOD: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * K + k[None, :], k[None, :] < K, 0)
        right = tl.load(b + k[:, None] * N + columns, k[:, None] < K, 0)
        if METHOD == "outer":
            accumulator += left.to(tl.float32) * right.to(tl.float32)
        elif METHOD == "broadcast":
            accumulator += tl.sum(left[:, None, :].to(tl.float32) * right.T[None, :, :].to(tl.float32), 2)
        else:
            accumulator = tl.dot(left, right, accumulator, input_precision=METHOD)
    tl.store(c + rows * N + columns, accumulator)


@triton.jit
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Attend from the queries of sequence `program_id(1)` to its keys, which begin at its element of `starts`."""
    rows = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, DIM)[None, :]
    queries, accumulator = tl.load(q + rows[:, None] * DIM + dims), tl.zeros((ROWS, DIM), tl.float32)
    maxima, totals = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(tl.load(starts + tl.program_id(1)), tl.load(starts + tl.program_id(1) + 1), 64):
        offsets = (start + tl.arange(0, 64))[:, None] * DIM + dims
        scores = tl.dot(queries, tl.load(k + offsets).T, input_precision=PRECISION)
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights, factors = tl.exp2(scores - new_maxima[:, None]), tl.exp2(maxima - new_maxima)
        values = tl.load(v + offsets)
        accumulator *= factors[:, None]
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator, input_precision=PRECISION)
        maxima, totals = new_maxima, totals * factors + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * DIM + dims, accumulator / totals[:, None])


@gluon.jit
def transpose_tiles(x: gl.tensor, out: gl.tensor, SIDE: gl.constexpr, PHASES: gl.constexpr) -> None:
    by_rows: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    by_columns: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])
    start = gl.program_id(0) * SIDE * SIDE
    rows, columns = gl.arange(0, SIDE, gl.SliceLayout(1, by_rows)), gl.arange(0, SIDE, gl.SliceLayout(0, by_rows))
    tile = gl.load(x + start + rows[:, None] * SIDE + columns[None, :])
    buffer = gl.allocate_shared_memory(tile.dtype, [SIDE, SIDE], gl.SwizzledSharedLayout(1, 1, PHASES, [1, 0]), tile)
    transposed = buffer.load(by_columns)
    i, j = gl.arange(0, SIDE, gl.SliceLayout(1, by_columns)), gl.arange(0, SIDE, gl.SliceLayout(0, by_columns))
    gl.store(out + start + i[:, None] + j[None, :] * SIDE, transposed)


@gluon.jit
def sum_staged_rows(x: gl.tensor, out: gl.tensor, tile_count: gl.tensor, PHASES: gl.constexpr) -> None:
    by_rows: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    row_per_lane: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, by_rows)), gl.arange(0, 32, gl.SliceLayout(0, by_rows))
    buffer = gl.allocate_shared_memory(gl.float32, [128, 32], gl.SwizzledSharedLayout(4, 1, PHASES, [1, 0]))
    totals = gl.zeros([128], gl.float32, gl.SliceLayout(1, row_per_lane))
    for tile in range(tile_count):
        buffer.store(gl.load(x + (tile * 128 + rows)[:, None] * 32 + columns[None, :]))
        totals += gl.sum(buffer.load(row_per_lane), 1)
    gl.store(out + gl.program_id(0) * 128 + gl.arange(0, 128, gl.SliceLayout(1, row_per_lane)), totals)


@gluon.jit
def copy_staged(x: gl.tensor, out: gl.tensor, BUFFER_COUNT: gl.constexpr) -> None:
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    offsets = gl.program_id(0) * 1024 + gl.arange(0, 1024, layout)
    buffers = gl.allocate_shared_memory(gl.float32, [BUFFER_COUNT, 1024], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers.index(0).store(gl.load(x + offsets))
    gl.store(out + offsets, buffers.index(0).load(layout))
