"""An exact model of a configuration's shared memory, and the maximum stage count that follows from it.

The idea is that of Triton pull request 10386: count every buffer, where a heuristic would reserve headroom.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tritonkit.compiler.compat.targets import Target
from tritonkit.kernels.matmul.config import (
    ACCUMULATOR_COUNT,
    ALIGNMENT,
    CODES_PER_WORD,
    SCALE_ITEMSIZES,
    SWIZZLE_BYTES,
    WGMMA_ROWS,
    Config,
    Family,
    KernelSpec,
    Problem,
    build_kernel_spec,
    resolve_planes,
    scales_group_sums,
)

# More stages only lengthen the prologue, or reduce occupancy.
MAX_STAGES = {"hopper": 12, "blackwell": 12, "portable": 4}
_HEADROOM_BYTES, _MAX_FP32_STAGES = 32 << 10, 3
_BARRIER_BYTES, POINTER_BYTES, _INT_BYTES, _WARPS_PER_WARPGROUP = 8, 8, 4, 4


class SharedMemoryUsage(NamedTuple):
    """The terms of a kernel's shared memory, in bytes."""

    operand_stages: int
    scale_stages: int = 0
    conversion_tiles: int = 0
    epilogue_staging: int = 0
    bias: int = 0
    barriers: int = 0
    partition_arguments: int = 0
    """Triton passes values to worker partitions through shared memory, and keeps a byte of state for each warp."""
    padding: int = 0
    scratch: int = 0
    """What Triton adds for reductions, scans and layout conversions. They reuse it, so the largest determines it."""

    @property
    def total(self) -> int:
        return sum(self)


def get_buffer_argument_bytes(rank: int) -> int:
    return POINTER_BYTES + rank * _INT_BYTES


def add_pipeline_terms(
    usage: SharedMemoryUsage,
    family: Family,
    stage_count: int,
    argument_bytes: int,
    worker_warpgroup_count: int,
    small_buffer_sizes: Sequence[int] = (),
) -> SharedMemoryUsage:
    """Return `usage` with the barriers, partition arguments and padding of a warp-specialized kernel.

    `argument_bytes` is what the workers capture besides the stages, accumulators and their barriers.
    """
    barrier_sizes = [stage_count * _BARRIER_BYTES] * 2
    argument_bytes += 2 * get_buffer_argument_bytes(3) + 2 * get_buffer_argument_bytes(2)
    if family == "blackwell":
        barrier_sizes += [ACCUMULATOR_COUNT * _BARRIER_BYTES] * 2
        argument_bytes += POINTER_BYTES + 2 * get_buffer_argument_bytes(2)
    # Triton allocates buffers in order of decreasing size, each 16-byte aligned. Tiles need no padding.
    padded_sizes = sorted(filter(None, [*barrier_sizes, *small_buffer_sizes, argument_bytes]))[1:]
    return usage._replace(
        barriers=sum(barrier_sizes),
        partition_arguments=argument_bytes + worker_warpgroup_count * _WARPS_PER_WARPGROUP,
        padding=sum(-size % ALIGNMENT for size in padded_sizes),
    )


def _get_scale_tile_bytes(problem: Problem, config: Config, spec: KernelSpec) -> list[int]:
    """Return the size of one stage's scales for each operand that has scales."""
    if problem.encoding:
        line_count = config.columns if config.family == "portable" else config.rows
        return [line_count * spec.scales_per_step * SCALE_ITEMSIZES[problem.encoding.format]]
    return [4 * config.rows, 4 * spec.padded_columns // spec.columns_per_scale] if problem.scaling else []


def _compute_partition_argument_bytes(problem: Problem, config: Config, spec: KernelSpec) -> int:
    """Return the `argument_bytes` of `add_pipeline_terms`."""
    descriptors = 2 * (POINTER_BYTES + _INT_BYTES)
    # The fields of `TileSchedule` and `ScaleArguments` that the workers do not use are not captured.
    width_field_count = (spec.min_columns < spec.tile_columns) + (len(spec.loaded_column_counts) > 1)
    defers_dynamically = spec.can_defer and spec.is_dynamic
    schedule_field_count = (
        8 + 2 * spec.can_split + width_field_count + (defers_dynamically and spec.warpgroup_count == 2)
    )
    scale_field_count = 4 if problem.scaling and problem.scaling.varies_along_k else 3
    scales = POINTER_BYTES + scale_field_count * _INT_BYTES + get_buffer_argument_bytes(3)
    total = descriptors + schedule_field_count * _INT_BYTES + scales * len(_get_scale_tile_bytes(problem, config, spec))
    if config.family == "blackwell":
        return total + (spec.converts_left + spec.converts_right) * get_buffer_argument_bytes(3)
    if spec.warpgroup_count == 1:
        return total
    result = (
        (1 + problem.bias + spec.can_split + (spec.plane_count > 1)) * POINTER_BYTES
        + 2 * _INT_BYTES
        + 2 * POINTER_BYTES
    )
    return (
        total
        + result
        + (1 + defers_dynamically + spec.scales_group_sums) * get_buffer_argument_bytes(3)
        + problem.bias * get_buffer_argument_bytes(2)
    )


def _compute_staging_padding(problem: Problem, spec: KernelSpec, scale_sizes: Sequence[int]) -> int:
    """Return the bytes that align the staging buffer to its swizzle of 8 rows, if larger scale buffers precede it."""
    staging_bytes = spec.tile_rows * spec.chunk_columns * problem.out_itemsize
    row_bytes = SWIZZLE_BYTES if spec.is_swapped else spec.chunk_columns * problem.out_itemsize
    return -sum(size for size in scale_sizes if size > staging_bytes) % (8 * row_bytes)


def compute_shared_memory(problem: Problem, config: Config) -> SharedMemoryUsage:
    """Return the terms of `metadata.shared` for the matmul kernel. `config.family` determines the hardware."""
    problem = resolve_planes(problem, config.family)
    spec = build_kernel_spec(problem, config)
    left_bytes, right_bytes = (
        line_count * spec.tile_depth * problem.itemsize
        for line_count in (spec.tile_rows - spec.has_left_in_padding * WGMMA_ROWS, spec.padded_columns)
    )
    if problem.encoding:
        left_bytes, right_bytes = (
            (left_bytes // CODES_PER_WORD, right_bytes) if config.swap else (left_bytes, right_bytes // CODES_PER_WORD)
        )
    if problem.plane_count > 1:  # An fp32 tile has the size of two planes.
        left_bytes, right_bytes = left_bytes * max(spec.left_plane_count, 2), right_bytes * spec.plane_count
    scale_sizes = [spec.stage_count * size for size in _get_scale_tile_bytes(problem, config, spec)]
    if config.family == "portable":
        return SharedMemoryUsage(spec.stage_count * (left_bytes + right_bytes), sum(scale_sizes))
    staged_rows = spec.warpgroup_count * spec.warpgroup_rows[0]
    bias_bytes = problem.bias * 4 * (staged_rows if spec.is_swapped else spec.warpgroup_count * spec.padded_columns)
    usage = SharedMemoryUsage(
        operand_stages=spec.stage_count * (left_bytes + right_bytes),
        scale_stages=sum(scale_sizes),
        conversion_tiles=spec.converts_left * left_bytes + spec.converts_right * right_bytes,
        epilogue_staging=staged_rows
        * (spec.chunk_columns + (spec.can_defer and spec.is_dynamic) * spec.deferred_chunk_columns)
        * problem.out_itemsize
        + spec.scales_group_sums * 2 * spec.tile_rows * spec.tile_columns * 4,
        bias=bias_bytes,
    )
    argument_bytes = _compute_partition_argument_bytes(problem, config, spec)
    worker_warpgroup_count = 2 if spec.warpgroup_count == 2 or spec.converts_left or spec.converts_right else 1
    usage = add_pipeline_terms(
        usage, config.family, spec.stage_count, argument_bytes, worker_warpgroup_count, [*scale_sizes, bias_bytes]
    )
    return usage._replace(padding=usage.padding + _compute_staging_padding(problem, spec, scale_sizes))


def compute_max_stages(problem: Problem, config: Config, target: Target, *, exact: bool = True) -> int:
    """Return the maximum stage count that fits on `target`.

    If `exact` is False, apply the heuristic too: reserve 32 KB for everything except the operands and the staging
    buffers, and use at most 3 stages for fp32.
    """
    max_stages, single_stage = MAX_STAGES[config.family], compute_shared_memory(problem, config._replace(stages=1))
    if scales_group_sums(problem, config):  # More loads in flight delay the first stage, and decoding cannot catch up.
        max_stages = 4 if config.rows > WGMMA_ROWS else 6
    if not exact:
        stage_count = (
            target.shared_bytes - _HEADROOM_BYTES - single_stage.epilogue_staging
        ) // single_stage.operand_stages
        max_stages = min(max_stages, stage_count, _MAX_FP32_STAGES if problem.itemsize == 4 else max_stages)
    stage_count = min(max_stages, target.shared_bytes // single_stage.operand_stages)
    while (
        stage_count > 0
        and compute_shared_memory(problem, config._replace(stages=stage_count)).total > target.shared_bytes
    ):
        stage_count -= 1
    return stage_count
