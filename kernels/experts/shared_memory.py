"""An exact model of each expert kernel's shared memory, and the maximum stage count that follows from it."""

import dataclasses

from tritonkit.compiler.compat.targets import Target
from tritonkit.kernels.experts.config import ITEMSIZE, Config, Product, build_kernel_spec
from tritonkit.kernels.experts.quantized_kernels import QuantizedSpec
from tritonkit.kernels.experts.routing import MAX_SORT_WARPS
from tritonkit.kernels.matmul.shared_memory import (
    MAX_STAGES,
    POINTER_BYTES,
    SharedMemoryUsage,
    add_pipeline_terms,
    get_buffer_argument_bytes,
)

_INDEX_BYTES, _WARP_SIZE = 4, 32


def compute_shared_memory(product: Product, config: Config) -> SharedMemoryUsage:
    """Return the terms of `metadata.shared` for a grouped product with dense weights."""
    usage = SharedMemoryUsage(
        operand_stages=config.stages * (config.rows + config.columns) * config.depth * ITEMSIZE,
        epilogue_staging=0 if product.is_fragment_order else config.rows * config.chunk_columns * ITEMSIZE,
    )
    # The producer captures the two operands, the schedule and a gathered operand's indices.
    argument_bytes = (3 + bool(product.gathered_operand)) * POINTER_BYTES
    has_second_consumer = build_kernel_spec(product, config).warpgroup_count == 2
    if has_second_consumer:
        argument_bytes += (1 + product.saves_preactivation) * POINTER_BYTES
        argument_bytes += 0 if product.is_fragment_order else get_buffer_argument_bytes(3)
    has_two_workers = has_second_consumer or bool(config.family == "blackwell" and product.gathered_operand)
    return add_pipeline_terms(usage, config.family, config.stages, argument_bytes, 1 + has_two_workers)


def compute_quantized_shared_memory(spec: QuantizedSpec, scale_itemsize: int) -> SharedMemoryUsage:
    """Return the terms of `metadata.shared` for `quantized_grouped_matmul`."""
    line_count = spec.stage_count * spec.part_count * spec.result_columns
    line_bytes = spec.tile_depth if spec.format == "fp8" else spec.tile_depth // 2
    return SharedMemoryUsage(
        operand_stages=line_count * line_bytes + spec.stage_count * spec.tile_rows * spec.tile_depth * ITEMSIZE,
        scale_stages=line_count * spec.tile_depth // spec.scale_depth * scale_itemsize,
    )


def compute_dequantization_shared_memory(spec: QuantizedSpec, scale_itemsize: int) -> SharedMemoryUsage:
    """Return the terms for `dequantize_weights`. The conversion of the dense tile reuses the memory of its stage."""
    stage = compute_quantized_shared_memory(dataclasses.replace(spec, stage_count=1, tile_rows=0), scale_itemsize)
    round_count = 1 if spec.format == "fp8" else 2
    return stage._replace(scratch=spec.result_columns * spec.tile_depth * ITEMSIZE // round_count - stage.total)


def compute_counting_shared_memory(padded_expert_count: int) -> SharedMemoryUsage:
    """Return the terms for `count_assignments`, which has a histogram."""
    return SharedMemoryUsage(0, scratch=padded_expert_count * _INDEX_BYTES)


def compute_sorting_shared_memory(padded_expert_count: int, block_size: int, has_counts: bool) -> SharedMemoryUsage:
    """Return the terms for `sort_assignments`."""
    histogram_bytes, key_bytes = padded_expert_count * _INDEX_BYTES, block_size * _INDEX_BYTES
    if has_counts:  # Each warp holds a partial sum for the experts of its columns.
        other_bytes = MAX_SORT_WARPS * min(padded_expert_count, _WARP_SIZE * 4) * _INDEX_BYTES
    else:  # With several keys for each thread, the pointers of a store change layout.
        other_bytes = block_size * POINTER_BYTES * (block_size > MAX_SORT_WARPS * _WARP_SIZE)
    return SharedMemoryUsage(0, scratch=max(histogram_bytes, key_bytes, other_bytes))


def compute_preparation_shared_memory(padded_group_count: int, is_ragged_k: bool) -> SharedMemoryUsage:
    """Return the terms for `prepare_groups`. Its scan has a sum for each 32 groups, and a reduction for each warp."""
    sum_count = min(padded_group_count // _WARP_SIZE, 4) if is_ragged_k else padded_group_count // _WARP_SIZE
    return SharedMemoryUsage(0, scratch=sum_count * _INDEX_BYTES if sum_count > 1 else 0)


def compute_combination_shared_memory(block_size: int, is_fragment_order: bool) -> SharedMemoryUsage:
    """Return the terms for `combine_rows`, which undoes the fragment order through shared memory."""
    return SharedMemoryUsage(0, scratch=block_size * ITEMSIZE * is_fragment_order)


def compute_swiglu_gradient_shared_memory(block_rows: int, weight_itemsize: int) -> SharedMemoryUsage:
    """Return the terms for `backpropagate_swiglu`, which collects the gradients of its routing weights in one warp."""
    return SharedMemoryUsage(0, scratch=block_rows * weight_itemsize)


def compute_max_stages(product: Product, config: Config, target: Target) -> int:
    return max(
        stages
        for stages in range(1, MAX_STAGES[config.family] + 1)
        if compute_shared_memory(product, config._replace(stages=stages)).total <= target.shared_bytes
    )
