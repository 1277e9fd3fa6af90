"""The launches of `grouped_matmul`. A call passes the left operand, the right operand, the offsets and the result."""

import torch

from tritonkit.kernels.experts.config_selection import select_tile_rows
from tritonkit.kernels.experts.epilogue import OutputArguments
from tritonkit.kernels.experts.launch_plan import PlanBuilder
from tritonkit.kernels.experts.products import Groups, Rows, Weights, add_ragged_k_product, add_ragged_m_product
from tritonkit.kernels.experts.routing import ASSERTION_OPTIONS, pad_group_count, prepare_groups
from tritonkit.kernels.experts.tile_scheduler import count_table_entries, count_table_words


def add_ragged_m_matmul(
    builder: PlanBuilder,
    dtype: torch.dtype,
    offset_dtype: torch.dtype | None,
    m: int,
    a_stride: int,
    b_shape: tuple[int, ...],
    b_strides: tuple[int, ...],
    is_gated: bool = False,
) -> None:
    """If `offset_dtype` is None, there is one group and a call passes no offsets."""
    a, b = builder.add_argument(dtype), builder.add_argument(dtype)
    offsets, out = builder.add_argument(offset_dtype) if offset_dtype else None, builder.add_argument(dtype)
    (group_count, k, _), n = b_shape, b_shape[2] // (1 + is_gated)
    tile_rows = select_tile_rows(m, group_count, builder.target)
    table = builder.add_scratch(torch.int32, count_table_words(m, group_count, tile_rows))
    builder.add_launch(
        prepare_groups,
        min(count_table_entries(m, group_count, tile_rows), builder.target.sm_count),
        (offsets, table, out, group_count, m, n),
        (tile_rows, pad_group_count(group_count)),
        **ASSERTION_OPTIONS,
    )
    groups, weights = Groups(m, group_count, tile_rows, table, None), Weights(b, tuple(b_shape), b_strides)
    add_ragged_m_product(
        builder, groups, Rows(a, k, a_stride), weights, OutputArguments(out, None), n, is_gated=is_gated
    )


def add_ragged_k_matmul(
    builder: PlanBuilder,
    dtype: torch.dtype,
    offset_dtype: torch.dtype,
    k: int,
    a_stride: int,
    b_stride: int,
    out_shape: tuple[int, ...],
) -> None:
    """The left operand is `a.T`, whose row stride is `a_stride`."""
    a, b, offsets, out = map(builder.add_argument, (dtype, dtype, offset_dtype, dtype))
    group_count, m, n = out_shape
    valid_offsets = builder.add_scratch(torch.int32, group_count)
    arguments, constants = (offsets, valid_offsets, None, group_count, k, n), (0, pad_group_count(group_count))
    builder.add_launch(prepare_groups, 1, arguments, constants, **ASSERTION_OPTIONS)
    groups = Groups(k, group_count, 0, None, valid_offsets)
    add_ragged_k_product(builder, groups, Rows(a, m, a_stride), Rows(b, n, b_stride), out)
