"""Slow launches of each kind of advice, each with the launch that follows the advice and does the same work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonkit.tools.bench.workloads import tunable

type Launcher = Callable[[], object]


class SlowCase(NamedTuple):
    kind: str
    build_slow: Callable[[], Launcher]
    build_fixed: Callable[[], Launcher]


def create_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def _create_starts(lengths: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *lengths]).cumsum(0).int().cuda()


def _split_unevenly(total: int, count: int, long_fraction: float) -> list[int]:
    """Return `count` lengths that sum to `total`. One has `long_fraction` of it in addition to an equal share."""
    lengths = [int(total * (1 - long_fraction)) // count] * count
    lengths[count // 3] += total - sum(lengths)
    return lengths


def build_add(count: int, block: int, dtype: torch.dtype = torch.float32, offset: int = 0, **options: Any) -> Launcher:
    tensors = [create_tensor(count + offset, dtype=dtype)[offset:] for _ in range(3)]
    return partial(tunable.add[(triton.cdiv(count, block),)], *tensors, count, block, **options)


def build_repeated_add(count: int, launch_count: int) -> Launcher:
    launch = build_add(count // launch_count, 1024)
    return lambda: [launch() for _ in range(launch_count)]


def build_strided_copy(count: int, strides: tuple[int, int]) -> Launcher:
    return partial(tunable.copy_strided[(count // 1024,)], *(create_tensor(count * s) for s in strides), *strides)


def build_gather(count: int, is_sorted: bool) -> Launcher:
    indices = (torch.arange if is_sorted else torch.randperm)(count, dtype=torch.int32, device="cuda")
    return partial(tunable.gather[(count // 1024,)], create_tensor(count), indices, create_tensor(count))


def build_row_copy(dtype: torch.dtype, is_hinted: bool) -> Launcher:
    x, out = (create_tensor(8192, 4096, dtype=dtype) for _ in range(2))
    return partial(tunable.copy_rows[(8192,)], x, _create_starts([4096] * 8192), out, 4096, is_hinted)


def build_transpose(side: int, tile: tuple[int, int]) -> Launcher:
    grid = side // tile[0], side // tile[1]
    return partial(tunable.transpose[grid], create_tensor(side, side), create_tensor(side, side), side, *tile)


def build_column_sums(height: int, width: int, tile: tuple[int, int], **options: Any) -> Launcher:
    tensors = create_tensor(height, width), create_tensor(width)
    return partial(tunable.sum_columns[(width // tile[1],)], *tensors, height, *tile, **options)


def build_lane_sums(height: int, width: int, is_transposed: bool) -> Launcher:
    x = create_tensor(width, height).T if is_transposed else create_tensor(height, width)
    return partial(tunable.sum_row_per_lane[(height // 128,)], x, create_tensor(height), width, *x.stride())


def build_row_sums(count: int, row_count: int, block: int, stages: int | None = None, **options: Any) -> Launcher:
    tensors = create_tensor(count), create_tensor(row_count)
    return partial(tunable.sum_rows[(row_count,)], *tensors, count // row_count, block, stages, **options)


def build_segment_sums(row_count: int, segment_count: int, width: int, long_fraction: float) -> Launcher:
    starts = _create_starts(_split_unevenly(row_count, segment_count, long_fraction))
    x, out = create_tensor(row_count, width), create_tensor(segment_count, width)
    return partial(tunable.sum_segments[(segment_count,)], x, starts, out, width)


def build_sparse_product(count: int, row_count: int, long_fraction: float) -> Launcher:
    starts = _create_starts(_split_unevenly(count, row_count, long_fraction))
    columns = torch.arange(count, dtype=torch.int32, device="cuda") % row_count
    x, out = create_tensor(row_count), create_tensor(row_count)
    return partial(tunable.multiply_sparse[(row_count,)], create_tensor(count), columns, starts, x, out)


def build_scale(count: int, program_count: int, block: int, stages: int | None = None, **options: Any) -> Launcher:
    tensors = create_tensor(count), create_tensor(count)
    return partial(tunable.scale_in_loop[(program_count,)], *tensors, count, block, stages, **options)


def build_normalization(height: int, width: int, dtype: torch.dtype = torch.float16, **options: Any) -> Launcher:
    tensors = [create_tensor(height, width, dtype=dtype) for _ in range(2)]
    return partial(tunable.normalize[(height,)], *tensors, width, triton.next_power_of_2(width), **options)


def build_iteration(
    count: int, step_count: int, block: int, dtype: torch.dtype = torch.float32, skew: float = 0, **options: Any
) -> Launcher:
    program_count, tensors = count // block, [create_tensor(count, dtype=dtype) for _ in range(2)]
    step_counts = _create_starts(_split_unevenly(step_count * program_count, program_count, skew)).diff()
    return partial(tunable.iterate[(program_count,)], *tensors, step_counts, block, **options)


def build_function(function: str, count: int, storage_dtype: torch.dtype, dtype: tl.dtype) -> Launcher:
    tensors = [create_tensor(count, dtype=storage_dtype) for _ in range(2)]
    return partial(tunable.apply_function[(count // 1024,)], *tensors, function, dtype)


def build_matmul(
    shape: tuple[int, int, int],
    tile: tuple[int, int, int],
    dtype: torch.dtype = torch.float16,
    method: str = "tf32",
    **options: Any,
) -> Launcher:
    m, n, k = shape
    tensors = [create_tensor(*size, dtype=dtype) for size in ((m, k), (k, n), (m, n))]
    return partial(tunable.multiply[(m // tile[0], n // tile[1])], *tensors, n, k, *tile, method, **options)


def build_attention(
    shape: tuple[int, int, int, int],
    rows: int,
    dtype: torch.dtype = torch.float16,
    precision: str = "tf32",
    skew: float = 0,
    **options: Any,
) -> Launcher:
    batch, query_count, key_count, dim = shape
    q, k, v, out = (create_tensor(batch, n, dim, dtype=dtype) for n in (query_count, key_count, key_count, query_count))
    starts = _create_starts([64 * length for length in _split_unevenly(batch * key_count // 64, batch, skew)])
    return partial(tunable.attend[(query_count // rows, batch)], q, k, v, out, starts, dim, rows, precision, **options)


def build_tile_transpose(count: int, side: int, dtype: torch.dtype, phases: int) -> Launcher:
    tensors = [create_tensor(count, dtype=dtype) for _ in range(2)]
    return partial(tunable.transpose_tiles[(count // side**2,)], *tensors, side, phases)


def build_staged_sums(phases: int) -> Launcher:
    return partial(tunable.sum_staged_rows[(2048,)], create_tensor(8, 128, 32), create_tensor(2048, 128), 8, phases)


def build_staged_copy(buffer_count: int) -> Launcher:
    return partial(tunable.copy_staged[(16384,)], create_tensor(1 << 24), create_tensor(1 << 24), buffer_count)


def _vary(build: Callable[..., Launcher], *args: Any, **kwargs: Any) -> tuple[Callable[[], Launcher], ...]:
    """Return the slow and the fixed call of `build`. An argument that is a list has the value for each."""

    def bind_arguments(index: int) -> Callable[[], Launcher]:
        def select_value(value: Any) -> Any:
            return value[index] if isinstance(value, list) else value

        return partial(build, *map(select_value, args), **{name: select_value(v) for name, v in kwargs.items()})

    return bind_arguments(0), bind_arguments(1)


_F16, _F32, _F64, _I8 = torch.float16, torch.float32, torch.float64, torch.int8
_PRECISIONS = [tl.float64, tl.float32]
_CASES_BY_KIND = {
    "uncoalesced-access": {
        "column_sums": _vary(build_column_sums, 2048, 8192, [(256, 1), (64, 32)]),
        "transposing_store": _vary(build_transpose, 4096, [(1, 1024), (64, 64)]),
        "random_gather": _vary(build_gather, 1 << 23, [False, True]),
        "row_per_lane": _vary(build_lane_sums, 1 << 18, 128, [False, True]),
        "field_load": _vary(build_strided_copy, 1 << 22, [(8, 1), (1, 1)]),
        "field_store": _vary(build_strided_copy, 1 << 23, [(1, 4), (1, 1)]),
    },
    "unvectorized-access": {
        "odd_count_fp16": _vary(build_add, [(1 << 25) - 1, 1 << 25], 2048, _F16),
        "odd_count_int8": _vary(build_add, [(1 << 25) - 1, 1 << 25], 2048, _I8),
        "offset_pointers": _vary(build_add, 1 << 24, 1024, _F16, [1, 0]),
        "loaded_start_int8": _vary(build_row_copy, _I8, [False, True]),
        "loaded_start_fp16": _vary(build_row_copy, _F16, [False, True]),
        "odd_row_width": _vary(build_normalization, 8192, [4001, 4016]),
        "odd_matmul_depth": _vary(build_matmul, [(2048, 2048, 1000), (2048, 2048, 1008)], (128, 128, 32)),
    },
    "bank-conflict": {
        "transpose_fp32": _vary(build_tile_transpose, 1 << 24, 64, _F32, [1, 32]),
        "transpose_fp16": _vary(build_tile_transpose, 1 << 22, 64, _F16, [1, 64]),
        "staged_rows": _vary(build_staged_sums, [1, 8]),
    },
    "register-spill": {
        "wide_tile": _vary(build_matmul, (4096, 4096, 2048), (128, 256, 64), num_warps=[4, 8]),
        "square_tile": _vary(build_matmul, (4096, 4096, 1024), [(256, 256, 32), (128, 256, 32)], num_warps=8),
        "long_row": _vary(build_normalization, 1024, 32768, num_warps=[2, 16]),
        "register_limit": _vary(build_normalization, 4096, 8192, _F32, maxnreg=[32, None]),
        "attention_rows": _vary(build_attention, (32, 2048, 2048, 128), [256, 128], num_warps=[4, 8], num_stages=2),
    },
    "underfilled-grid": {
        "skinny_matmul": _vary(build_matmul, (256, 1024, 8192), [(128, 128, 64), (64, 32, 128)]),
        "single_program": _vary(build_row_sums, 1 << 22, [1, 1024], 1024),
        "few_rows": _vary(build_row_sums, 1 << 25, [32, 2048], 4096),
        "few_columns": _vary(build_column_sums, 4096, 4096, [(16, 256), (256, 16)]),
        "short_queries": _vary(build_attention, [(8, 16, 16384, 128), (256, 16, 512, 128)], 16),
        "few_iterations": _vary(build_iteration, 1 << 17, 2048, [4096, 512]),
    },
    "partial-wave": {
        "extra_tiles": _vary(build_matmul, [(2176, 2048, 4096), (2048, 2048, 4096)], (128, 256, 64), num_warps=8),
        "large_tiles": _vary(build_matmul, (1536, 1536, 4096), [(128, 128, 64), (64, 64, 64)], num_stages=[5, 4]),
        "large_blocks": _vary(build_iteration, 140 * 8192, 1024, [8192, 1024], num_warps=8),
        "extra_program": _vary(build_iteration, [265 * 4096, 264 * 4096], 2048, 4096, num_warps=32),
    },
    "low-occupancy": {
        "one_warp_rows": _vary(build_row_sums, 132 << 18, 132, [128, 8192], num_warps=[1, 32]),
        "one_warp_blocks": _vary(build_add, 1 << 24, [64, 1024], num_warps=[1, 4]),
        "two_warp_loop": _vary(build_scale, 1 << 25, 264, [256, 4096], num_warps=[2, 16]),
        "unused_buffers": _vary(build_staged_copy, [32, 1]),
        "many_stages": _vary(build_matmul, (4096, 4096, 512), (64, 64, 64), num_stages=[12, 3]),
    },
    "unpipelined-loop": {
        "matmul": _vary(build_matmul, (4096, 4096, 4096), (128, 128, 64), num_warps=8, num_stages=[1, 3]),
        "wide_matmul": _vary(build_matmul, (2048, 2048, 4096), (128, 256, 64), num_warps=8, num_stages=[1, 3]),
        "deep_matmul": _vary(build_matmul, (1024, 1024, 8192), (64, 64, 32), num_stages=[1, 4]),
        "four_warp_matmul": _vary(build_matmul, (2048, 2048, 2048), (128, 128, 64), num_stages=[1, 3]),
        "attention": _vary(build_attention, (16, 1024, 4096, 128), 128, num_warps=8, num_stages=[1, 3]),
        "row_sums": _vary(build_row_sums, 132 << 18, 132, 1024, [1, 4]),
        "persistent_scale": _vary(build_scale, 1 << 25, 132, 2048, [1, 4], num_warps=8),
    },
    "float64-arithmetic": {
        "polynomial": _vary(build_iteration, 1 << 22, 256, 1024, [_F64, _F32]),
        "silu": _vary(build_function, "silu", 1 << 24, _F16, _PRECISIONS),
        "gelu": _vary(build_function, "gelu", 1 << 22, _F32, _PRECISIONS),
        "sine": _vary(build_function, "sine", 1 << 24, _F32, _PRECISIONS),
        "softmax": _vary(build_function, "softmax", 1 << 24, _F32, _PRECISIONS),
    },
    "tensor-cores-unused": {
        "ieee_matmul": _vary(build_matmul, (2048, 2048, 2048), (64, 64, 32), _F32, ["ieee", "tf32"]),
        "ieee_attention": _vary(build_attention, (32, 1024, 1024, 32), 64, _F32, ["ieee", "tf32"]),
        "broadcast": _vary(build_matmul, (1024,) * 3, [(32, 32, 16), (64, 64, 32)], method=["broadcast", "tf32"]),
        "outer_products": _vary(build_matmul, (1024,) * 3, [(64, 64, 1), (64, 64, 32)], method=["outer", "tf32"]),
    },
    "load-imbalance": {
        "long_segment": _vary(build_segment_sums, 16384, 1024, 1024, [0.5, 0]),
        "longer_segment": _vary(build_segment_sums, 65536, 4096, 512, [0.02, 0]),
        "dense_row": _vary(build_sparse_product, 1 << 23, 8192, [0.05, 0]),
        "long_sequence": _vary(build_attention, (128, 128, 1024, 64), 64, skew=[0.25, 0]),
        "slow_convergence": _vary(build_iteration, 1 << 21, 256, 1024, skew=[0.1, 0]),
    },
    "launch-bound": {
        "many_launches": _vary(build_repeated_add, 1 << 22, [64, 1]),
        "tiny_programs": _vary(build_add, 1 << 23, [32, 1024]),
        "small_programs": _vary(build_add, 1 << 24, [128, 2048], _F16),
    },
}
SLOW_CASES = {
    name: SlowCase(kind, *builders) for kind, cases in _CASES_BY_KIND.items() for name, builders in cases.items()
}
