"""The launches of an expert layer's forward and backward pass."""

from typing import NamedTuple

import torch

from tritonkit.compiler.runtime.direct_launch import TensorPlaceholder
from tritonkit.kernels.experts import config_selection
from tritonkit.kernels.experts.config import FRAGMENT_COLUMNS, VECTOR_SIZE
from tritonkit.kernels.experts.encodings import Encoding
from tritonkit.kernels.experts.epilogue import OutputArguments
from tritonkit.kernels.experts.launch_plan import PlanBuilder
from tritonkit.kernels.experts.products import Groups, Rows, Weights, add_ragged_k_product, add_ragged_m_product
from tritonkit.kernels.experts.quantized_kernels import WeightArguments
from tritonkit.kernels.experts.quantized_products import TILE_ROWS, QuantizedWeights, add_quantized_product
from tritonkit.kernels.experts.routing import (
    ASSERTION_OPTIONS,
    MAX_SORT_WARPS,
    count_assignments,
    pad_group_count,
    sort_assignments,
)
from tritonkit.kernels.experts.tile_scheduler import count_table_words
from tritonkit.kernels.experts.token_kernels import backpropagate_swiglu, combine_rows
from tritonkit.kernels.matmul.config import ceil_div

_SORT_BLOCKS = (128, 512)  # Few sizes, so that few kernels are compiled.
_MAX_SORT_PROGRAMS = 128  # Each program reads the counts of all.
_COMBINE_WARPS = 2
# The first product is about 7% faster with TMA than with a gather. From this width on, that pays for a copy.
_MIN_COPIED_INTERMEDIATE_SIZE = 4096
_COPY_BLOCK = 2048  # Columns.
_SWIGLU_BLOCK = (4, 256)  # Rows and columns.


class Layer(NamedTuple):
    """The sizes, dtypes and weight strides of a call to `apply_experts`."""

    token_count: int
    top_k: int
    expert_count: int
    hidden_size: int
    intermediate_size: int
    gate_up_strides: tuple[int, ...]
    down_strides: tuple[int, ...]
    dtype: torch.dtype
    id_dtype: torch.dtype
    weight_dtype: torch.dtype
    encodings: tuple[Encoding, ...] = ()
    """Those of `gate_up` and `down`, if they are quantized."""


class _LayerBuilder:
    """Declares the five arguments of `apply_experts`, and adds the launches that both passes use."""

    def __init__(self, builder: PlanBuilder, layer: Layer) -> None:
        self._builder, self._layer, self.row_count = builder, layer, layer.token_count * layer.top_k
        value_dtypes = [encoding.value_dtype for encoding in layer.encodings] or [layer.dtype] * 2
        self.x, gate_up, down = map(builder.add_argument, (layer.dtype, *value_dtypes))
        self._expert_ids, self.expert_weights = map(builder.add_argument, (layer.id_dtype, layer.weight_dtype))
        expert_count, hidden_size, intermediate_size = layer.expert_count, layer.hidden_size, layer.intermediate_size
        self.gate_up = Weights(gate_up, (expert_count, 2 * intermediate_size, hidden_size), layer.gate_up_strides)
        self.down = Weights(down, (expert_count, hidden_size, intermediate_size), layer.down_strides)

    def add_routing(self, *, writes_offsets: bool) -> None:
        """Sort the assignments, and set `groups`, `row_tokens` and `assignment_rows`."""
        builder, layer, row_count = self._builder, self._layer, self.row_count
        tile_rows = config_selection.select_tile_rows(row_count, layer.expert_count, builder.target)
        tile_rows = TILE_ROWS if layer.encodings else tile_rows
        table = builder.add_scratch(torch.int32, count_table_words(row_count, layer.expert_count, tile_rows))
        offsets = builder.add_scratch(torch.int32, layer.expert_count) if writes_offsets else None
        self.groups = Groups(row_count, layer.expert_count, tile_rows, table, offsets)
        self.row_tokens, self.assignment_rows = (builder.add_scratch(torch.int32, row_count) for _ in range(2))
        block = _SORT_BLOCKS[row_count > _SORT_BLOCKS[0]]
        per_program = ceil_div(row_count, block * _MAX_SORT_PROGRAMS) * block
        program_count, padded_experts = ceil_div(row_count, per_program), pad_group_count(layer.expert_count)
        sizes, counts, warp_count = (row_count, per_program, layer.expert_count), None, block // 32
        if program_count > 1:
            counts = builder.add_scratch(torch.int32, program_count, padded_experts)
            arguments = (self._expert_ids, counts, *sizes)
            builder.add_launch(
                count_assignments, program_count, arguments, (padded_experts, block), num_warps=warp_count
            )
        builder.add_launch(
            sort_assignments,
            program_count,
            (self._expert_ids, counts, self.row_tokens, self.assignment_rows, offsets, table, *sizes),
            (layer.top_k, tile_rows, padded_experts, block),
            num_warps=min(warp_count, MAX_SORT_WARPS),
            **ASSERTION_OPTIONS,
        )

    def gather_tokens(self, tokens: TensorPlaceholder) -> Rows:
        return Rows(tokens, self._layer.hidden_size, self._layer.hidden_size, self.row_tokens)

    def add_token_copy(self) -> Rows:
        """Copy the token of each row, as a sum of one term."""
        width = self._layer.hidden_size
        rows, program_count = self.allocate_rows(width), self.row_count * ceil_div(width, _COPY_BLOCK)
        arguments = (self.x, self.row_tokens, None, rows.base)
        self._builder.add_launch(combine_rows, program_count, arguments, (width, width, 1, False, _COPY_BLOCK))
        return rows

    def allocate_rows(self, row_length: int) -> Rows:
        return Rows(self._builder.add_scratch(self._layer.dtype, self.row_count, row_length), row_length, row_length)

    def add_combined_product(
        self, left: Rows, weights: Weights, scales: TensorPlaceholder | None, out: TensorPlaceholder
    ) -> None:
        """Multiply `left` by `weights`, and write the sum of each token's rows, times `scales` if given, to `out`."""
        layer, is_fragment_order = self._layer, self._builder.target.capability == 90
        rows = self.allocate_rows(
            layer.hidden_size + -layer.hidden_size % (FRAGMENT_COLUMNS if is_fragment_order else 1)
        )
        result = OutputArguments(rows.base, None)
        add_ragged_m_product(
            self._builder, self.groups, left, weights, result, rows.row_length, is_fragment_order=is_fragment_order
        )
        self.add_combination(rows, scales, out, is_fragment_order)

    def add_combination(
        self, rows: Rows, scales: TensorPlaceholder | None, out: TensorPlaceholder, is_fragment_order: bool = False
    ) -> None:
        layer, block = self._layer, _COMBINE_WARPS * 32 * VECTOR_SIZE
        self._builder.add_launch(
            combine_rows,
            layer.token_count * ceil_div(layer.hidden_size, block),
            (rows.base, self.assignment_rows, scales, out),
            (layer.hidden_size, rows.row_length, layer.top_k, is_fragment_order, block),
            num_warps=_COMBINE_WARPS,
        )


def add_forward_pass(builder: PlanBuilder, layer: Layer, saves_preactivation: bool) -> None:
    """Add the launches for a call with the layer's five arguments, the output, and the preactivation if it is saved."""
    parts = _LayerBuilder(builder, layer)
    out = builder.add_argument(layer.dtype)
    preactivation = builder.add_argument(layer.dtype) if saves_preactivation else None
    parts.add_routing(writes_offsets=False)
    hidden = parts.allocate_rows(layer.intermediate_size)
    result = OutputArguments(hidden.base, preactivation)
    has_large_tiles = parts.groups.tile_rows == config_selection.LARGE_TILE_ROWS
    copies_tokens = has_large_tiles and layer.intermediate_size >= _MIN_COPIED_INTERMEDIATE_SIZE
    add_ragged_m_product(
        builder,
        parts.groups,
        parts.add_token_copy() if copies_tokens else parts.gather_tokens(parts.x),
        parts.gate_up.transposed,
        result,
        layer.intermediate_size,
        is_gated=True,
    )
    parts.add_combined_product(hidden, parts.down.transposed, parts.expert_weights, out)


def add_quantized_forward_pass(builder: PlanBuilder, layer: Layer) -> None:
    """Add the launches for a call with the layer's five arguments, the scales of its two weights, and the output."""
    parts = _LayerBuilder(builder, layer)
    gate_up, down = (
        QuantizedWeights(WeightArguments(weights.base, builder.add_argument(encoding.scale_dtype)), encoding)
        for weights, encoding in zip((parts.gate_up, parts.down), layer.encodings, strict=True)
    )
    out = builder.add_argument(layer.dtype)
    parts.add_routing(writes_offsets=False)
    hidden, rows = map(parts.allocate_rows, (layer.intermediate_size, layer.hidden_size))
    add_quantized_product(builder, parts.groups, parts.gather_tokens(parts.x), gate_up, hidden.base, is_gated=True)
    add_quantized_product(builder, parts.groups, hidden, down, rows.base, is_gated=False)
    parts.add_combination(rows, parts.expert_weights, out)


def add_backward_pass(builder: PlanBuilder, layer: Layer, needs_gradient: tuple[bool, ...]) -> None:
    """Add the launches that compute the gradients.

    A call passes the layer's five arguments, the preactivation, the output's gradient, the gradient of
    `expert_weights`, and those gradients of `x`, `gate_up` and `down` that `needs_gradient` selects.
    """
    parts = _LayerBuilder(builder, layer)
    preactivation, out_gradient = builder.add_argument(layer.dtype), builder.add_argument(layer.dtype)
    weight_gradient = builder.add_argument(layer.weight_dtype)
    x_gradient, gate_up_gradient, down_gradient = (
        builder.add_argument(layer.dtype) if is_needed else None for is_needed in needs_gradient
    )
    parts.add_routing(writes_offsets=True)
    hidden, preactivation_gradient = (parts.allocate_rows(count * layer.intermediate_size) for count in (1, 2))
    result = OutputArguments(hidden.base, None)
    add_ragged_m_product(
        builder, parts.groups, parts.gather_tokens(out_gradient), parts.down, result, layer.intermediate_size
    )
    tensors = (hidden.base, preactivation, parts.assignment_rows, parts.expert_weights, preactivation_gradient.base)
    builder.add_launch(
        backpropagate_swiglu,
        ceil_div(parts.row_count, _SWIGLU_BLOCK[0]),
        (*tensors, weight_gradient, parts.row_count),
        (layer.intermediate_size, *_SWIGLU_BLOCK),
    )
    if down_gradient:
        add_ragged_k_product(builder, parts.groups, parts.gather_tokens(out_gradient), hidden, down_gradient)
    if gate_up_gradient:
        add_ragged_k_product(
            builder, parts.groups, preactivation_gradient, parts.gather_tokens(parts.x), gate_up_gradient
        )
    if x_gradient:
        parts.add_combined_product(preactivation_gradient, parts.gate_up, None, x_gradient)
