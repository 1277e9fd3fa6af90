"""Adds the launches of the kernels in `quantized_kernels.py` to a plan."""

from typing import NamedTuple

import torch

from tritonkit.compiler.runtime.direct_launch import TensorPlaceholder
from tritonkit.kernels.experts.encodings import Encoding
from tritonkit.kernels.experts.gather import GatheredRows
from tritonkit.kernels.experts.launch_plan import PlanBuilder
from tritonkit.kernels.experts.products import Groups, Rows
from tritonkit.kernels.experts.quantized_kernels import (
    QuantizedSpec,
    WeightArguments,
    dequantize_weights,
    quantized_grouped_matmul,
)
from tritonkit.kernels.experts.tile_scheduler import count_table_entries
from tritonkit.kernels.matmul.config import CODES_PER_WORD, ceil_div

TILE_ROWS = 16
_TILE_LINES, _TILE_DEPTH = 64, 128


class QuantizedWeights(NamedTuple):
    tensors: WeightArguments
    encoding: Encoding


def build_quantized_spec(encoding: Encoding, is_gated: bool) -> QuantizedSpec:
    (_, line_count, k), part_count = encoding.shape, 1 + is_gated
    return QuantizedSpec(
        format=encoding.format,
        line_count=line_count,
        n=line_count // part_count,
        k=k,
        elements_per_value=1 if encoding.format == "fp8" else CODES_PER_WORD,
        scale_depth=encoding.scale_depth,
        lines_per_scale=encoding.lines_per_scale,
        scale_group_stride=encoding.scale_strides[0],
        scale_line_stride=encoding.scale_strides[1],
        scale_k_stride=encoding.scale_strides[2],
        tile_rows=TILE_ROWS,
        result_columns=_TILE_LINES,
        tile_depth=_TILE_DEPTH,
        stage_count=3 if encoding.format == "fp8" else 4,  # At least three gated programs fit on an SM.
        part_count=part_count,
        column_tile_count=ceil_div(line_count // part_count, _TILE_LINES),
    )


def add_quantized_product(
    builder: PlanBuilder, groups: Groups, left: Rows, weights: QuantizedWeights, out: TensorPlaceholder, is_gated: bool
) -> None:
    """Add a launch that multiplies each row of `left` by the transpose of its group's matrix in `weights`."""
    spec = build_quantized_spec(weights.encoding, is_gated)
    builder.add_launch(
        quantized_grouped_matmul,
        count_table_entries(groups.row_count, groups.group_count, TILE_ROWS) * spec.column_tile_count,
        (GatheredRows(left.base, left.indices), weights.tensors, out, groups.table),
        (spec,),
    )


def add_dequantization(builder: PlanBuilder, encoding: Encoding, dtype: torch.dtype) -> None:
    """Add the launch for a call with the weights' values, their scales and the dense result."""
    values, scales, out = map(builder.add_argument, (encoding.value_dtype, encoding.scale_dtype, dtype))
    spec = build_quantized_spec(encoding, is_gated=False)
    program_count = encoding.shape[0] * spec.column_tile_count * ceil_div(spec.k, spec.tile_depth)
    builder.add_launch(dequantize_weights, program_count, (WeightArguments(values, scales), out), (spec,))
