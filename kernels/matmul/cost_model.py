"""Estimates the run time of a configuration, accurately enough to rank it.

The coefficients are fitted to timings on Hopper GPUs. For Blackwell, only the speed of the tensor
cores is scaled.
"""

import math
from typing import NamedTuple

from tritonkit.compiler.compat.targets import Target
from tritonkit.kernels.matmul.config import (
    CACHE_LINE_BYTES,
    CODES_PER_WORD,
    WGMMA_ROWS,
    Config,
    Problem,
    ceil_div,
    count_tiles,
    get_deferred_chunk_shape,
    get_operand_layouts,
    get_product_shape,
    get_wave_size,
    has_left_in_padding,
    pairs_steps,
    resolve_planes,
    round_up_to_power_of_two,
    scales_group_sums,
    splits_left_operand,
)

RESIDENT_PORTABLE_PROGRAMS = 2  # Per SM, limited by registers.


class _Coefficients(NamedTuple):
    """Times are in nanoseconds. Here a line is 128 bytes of one row or column of a tile."""

    mma_cycle: float = 0.468  # One tensor core cycle.
    throttling: float = 0.184  # Added to `mma_cycle` when every SM is active.
    shared_line: float = 0.601  # Per line read from shared memory.
    register_line: float = 0.557  # Added to `shared_line` if the line is read into registers.
    exposed_fraction: float = 0.436  # The fraction of a single warpgroup's MMA time that those reads add.
    out_of_bounds_line: float = 3.15  # Per line that TMA fills with zeros.
    pair_line: float = 0.332  # Per line delivered to a pair of SMs.
    # The fraction of its common operand that a pair of SMs loads twice with placement "any".
    duplicate_load_fraction: float = 0.804
    unmerged_fraction: float = 0.593  # The same, if the lines straddle cache lines.
    uneven_fraction: float = 0.26  # The same, if some pairs have no common operand.
    quad_factor: float = 0.676  # For the lines of a pair's other operand, in a cluster of four.
    multicast_factor: float = 0.504  # For the lines that the L2 cache serves by multicast.
    power_line: float = 0.0325  # Per line from the L2 cache. Its energy lowers the clock frequency.
    tile_overhead: float = 236  # Per tile after the first.
    single_sm_factor: float = 1.32  # For the lines of an SM whose neighbor is idle.
    held_stage_count: float = 1.91  # The stages that MMAs read, and that no load is therefore filling.
    l2_line: float = 0.79  # Per line, when every SM loads concurrently.
    l2_miss_penalty: float = 0.291  # Relative to `pair_line` or `l2_line`, for a line from DRAM.
    straddle_penalty: float = 0.971  # For a line that straddles two cache lines.
    half_sector_penalty: float = 0.497  # For a line that also starts inside a 32-byte sector.
    stage_latency: float = 647  # The latency of loading one stage.
    multicast_peer_latency: float = 68.1  # Added to `stage_latency` for each program that shares a load.
    step_overhead: float = 14.1
    read_byte: float = 0.000246  # Per byte read from DRAM.
    reread_penalty: float = 0.455  # For the larger operand, if non-adjacent programs read it.
    imbalance_penalty: float = 0.35  # For reads, if only some pairs have both SMs active.
    result_byte: float = 0.000190  # Per byte written to DRAM.
    stored_byte: float = 0.022  # Per byte that one program stores.
    deferred_byte: float = 0.015  # Per byte that one program stores between steps.
    unaligned_store_factor: float = 1.57
    launch_overhead: float = 2070
    ordered_overhead: float = 713
    multicast_overhead: float = 417
    quad_overhead: float = 288  # Added to `multicast_overhead` for a cluster of four.
    paired_overhead: float = 102
    split_overhead: float = 1470
    partial_tile_overhead: float = 63.7  # Per partial tile in the reduction.
    partial_byte: float = 0.000491
    packing_overhead: float = 1620
    packed_byte: float = 0.000697
    plane_element: float = 0.0018  # Added to the packing time of an element that is split into planes.
    register_split: float = 180  # Per plane that a single warpgroup computes. A second one hides half of it.
    repair_overhead: float = 2000
    decoded_line: float = 1.0  # Per line of 4-bit weights that is decoded.
    group_sum_factor: float = 0.75  # Of `decoded_line`, if the scales multiply sums.
    min_decoded_rows: float = 88  # A single warpgroup cannot hide its latencies.
    scaled_column: float = 2.5  # Per column that has its own block scale.
    paired_step_factor: float = 0.995
    fma_factor: float = 1.9  # Scales the whole estimate of fp32 by FMA, to compare it with planes.
    step_norm_order: float = 5.6
    total_norm_order: float = 3.92


_COEFFICIENTS = _Coefficients()
# fp8 and 4-bit products were fitted separately.
_QUANTIZED_COEFFICIENTS = _Coefficients(
    mma_cycle=0.398,
    throttling=0.189,
    shared_line=0.718,
    out_of_bounds_line=1.37,
    pair_line=0.447,
    duplicate_load_fraction=0.519,
    l2_line=0.855,
    l2_miss_penalty=0.889,
    straddle_penalty=0.823,
    half_sector_penalty=0.676,
    stage_latency=889,
    step_overhead=7.58,
    read_byte=0.000334,
    reread_penalty=0.25,
    imbalance_penalty=0.142,
    result_byte=0.000378,
    stored_byte=0.02,
    launch_overhead=2210,
    ordered_overhead=140,
    split_overhead=1480,
    partial_tile_overhead=108,
    partial_byte=0.000530,
    step_norm_order=5.79,
    total_norm_order=3.77,
    unmerged_fraction=0,
    uneven_fraction=0,
    power_line=0,
    tile_overhead=0,
    paired_overhead=0,
    single_sm_factor=1,
    held_stage_count=1,
)
_TYPICAL_STAGING_BYTES = 16 << 10


def _get_coefficients(problem: Problem) -> _Coefficients:
    return _QUANTIZED_COEFFICIENTS if problem.itemsize == 1 or problem.encoding else _COEFFICIENTS


def _compute_smooth_max(order: float, *times: float) -> float:
    """Return the p-norm of `times`. It exceeds their maximum, because bottlenecks of similar size interfere."""
    return sum(time**order for time in times) ** (1 / order)


def _get_compression(problem: Problem) -> int:
    """Return the number of elements of `b` that have the size of one element of `a`."""
    return CODES_PER_WORD if problem.encoding else 1


def _compute_reread_fraction(problem: Problem, config: Config) -> float:
    """Return the fraction of the larger operand's loads that repeat those of a non-adjacent program."""
    (rows, columns), (row_tiles, column_tiles) = get_product_shape(problem, config), count_tiles(problem, config)
    reader_count, are_adjacent = (column_tiles, config.band == 1) if rows > columns else (row_tiles, config.band > 1)
    return 0 if are_adjacent and config.placement != "any" else 1 - 1 / reader_count


def _count_weighted_lines(problem: Problem, config: Config) -> tuple[float, float]:
    """Return the lines loaded for the left and the right tile per 128 bytes of depth, weighted by their alignment."""
    coefficients = _get_coefficients(problem)

    def get_line_weight(alignment: int) -> float:
        return (
            1
            + coefficients.straddle_penalty * (1 - alignment / CACHE_LINE_BYTES)
            + coefficients.half_sector_penalty * (alignment < 32)
        )

    (left, right), row_bytes = get_operand_layouts(problem, config), config.columns * problem.itemsize
    columns, alignment = config.columns, right.alignment
    if not right.k_major:  # Memory is contiguous along the columns, and whole cache lines are loaded.
        columns = ceil_div(row_bytes, CACHE_LINE_BYTES) * CACHE_LINE_BYTES // problem.itemsize
        alignment = (
            math.gcd(alignment, row_bytes) if get_product_shape(problem, config)[1] > config.columns else alignment
        )
    left_lines = config.rows * get_line_weight(left.alignment) / _get_compression(problem)
    return left_lines, columns * get_line_weight(alignment)


def _has_uneven_pairs(problem: Problem, config: Config) -> bool:
    """Return whether the two tiles of some pair of programs are in neither the same row nor the same column."""
    row_tiles, column_tiles = count_tiles(problem, config)
    band_height = min(config.band, row_tiles)
    if band_height == 1:
        return column_tiles % 2 == 1
    last_height = row_tiles % band_height
    if last_height == 1:
        return band_height % 2 == 1 or (column_tiles % 2 == 1 and problem.batch > 1)
    return band_height % 2 == 1 or last_height % 2 == 1


def _count_loaded_lines(problem: Problem, config: Config, utilization: float) -> tuple[float, float]:
    """Return the weighted lines that a pair of SMs receives, and that the L2 cache serves for each SM."""
    coefficients = _get_coefficients(problem)
    left_lines, right_lines = _count_weighted_lines(problem, config)
    row_tiles, column_tiles = count_tiles(problem, config)
    left_lines *= 1 + coefficients.l2_miss_penalty / column_tiles**0.5
    right_lines *= 1 + coefficients.l2_miss_penalty / row_tiles**0.5
    band_height = min(config.band, row_tiles)
    is_left_common = config.multicast != "right" if config.multicast else band_height == 1
    common_lines, private_lines = (left_lines, right_lines) if is_left_common else (right_lines, left_lines)
    if config.multicast:
        private_lines *= coefficients.quad_factor if config.multicast == "both" else 1
        return 2 * private_lines + common_lines, private_lines + common_lines * coefficients.multicast_factor
    if utilization <= 0.5 and config.placement != "paired":
        return (private_lines + common_lines) * coefficients.single_sm_factor, private_lines + common_lines
    duplicate_fraction = 0.0
    if config.placement == "any":
        duplicate_fraction = coefficients.duplicate_load_fraction
    elif _has_uneven_pairs(problem, config):
        duplicate_fraction = coefficients.uneven_fraction
    if get_operand_layouts(problem, config)[not is_left_common].alignment < CACHE_LINE_BYTES:
        duplicate_fraction += coefficients.unmerged_fraction
    return 2 * private_lines + common_lines * (1 + duplicate_fraction), private_lines + common_lines


def _estimate_tma_step_ns(problem: Problem, config: Config, target: Target, utilization: float) -> float:
    """Return the time of one step. `utilization` is the fraction of the SMs that are active."""
    coefficients = _get_coefficients(problem)
    (rows, columns), warpgroup_count = get_product_shape(problem, config), config.rows // WGMMA_ROWS
    depth_in_lines = config.depth * problem.itemsize / CACHE_LINE_BYTES
    cycles = config.rows * config.columns / (64 if config.family == "blackwell" else 32)
    mma_ns = cycles * (coefficients.mma_cycle + coefficients.throttling * utilization)
    read_ns = coefficients.shared_line * (
        config.rows + config.columns * (warpgroup_count if config.family == "hopper" else 1)
    )
    if problem.plane_count > 1:  # Each stage takes part in two products on average.
        mma_ns, read_ns = 2 * mma_ns, 2 * read_ns
    if splits_left_operand(problem, config):
        mma_ns += coefficients.register_split / warpgroup_count
    if problem.encoding:
        line_ns = coefficients.decoded_line * (
            coefficients.group_sum_factor if scales_group_sums(problem, config) else 1
        )
        read_ns += line_ns * max(config.rows, coefficients.min_decoded_rows) - coefficients.shared_line * config.rows
    if problem.scaling and problem.scaling.varies_along_k and config.swap:
        mma_ns += coefficients.scaled_column * config.columns
    if problem.itemsize != 2:
        left, right = get_operand_layouts(problem, config)
        transposed_lines = WGMMA_ROWS * (not left.k_major) + config.columns * (not right.k_major)
        is_single_issuer = warpgroup_count == 1 or config.family == "blackwell"
        exposed_ns = coefficients.exposed_fraction * mma_ns if transposed_lines and is_single_issuer else 0
        read_ns += coefficients.register_line * transposed_lines + exposed_ns
    out_of_bounds_ns = coefficients.out_of_bounds_line * (
        max(WGMMA_ROWS - rows, 0) * warpgroup_count + max(config.columns - columns, 0)
    )
    pair_lines, l2_lines = _count_loaded_lines(problem, config, utilization)
    load_ns = coefficients.pair_line * pair_lines + out_of_bounds_ns
    l2_ns = coefficients.l2_line * utilization * l2_lines
    padded_columns = round_up_to_power_of_two(config.columns)
    stage_lines = (
        config.rows / _get_compression(problem) + padded_columns - WGMMA_ROWS * has_left_in_padding(problem, config)
    )
    stage_count = max(
        (target.shared_bytes - _TYPICAL_STAGING_BYTES) // (stage_lines * depth_in_lines * CACHE_LINE_BYTES), 2
    )
    latency_ns = coefficients.stage_latency + coefficients.multicast_peer_latency * (sum(config.cluster) - 2)
    wait_ns = latency_ns / (stage_count - coefficients.held_stage_count) / depth_in_lines
    factor = coefficients.paired_step_factor if pairs_steps(problem, config) else problem.plane_count
    return factor * (
        coefficients.step_overhead
        + coefficients.power_line * depth_in_lines * utilization * l2_lines
        + depth_in_lines * _compute_smooth_max(coefficients.step_norm_order, mma_ns, read_ns, load_ns, l2_ns, wait_ns)
    )


def _estimate_tma_mainloop_ns(
    problem: Problem, config: Config, target: Target, tile_count: int, store_ns: float
) -> float:
    coefficients = _get_coefficients(problem)
    wave_size = get_wave_size(config, target.sm_count)
    full_waves, remaining_tiles = divmod(tile_count, wave_size)
    step_count = ceil_div(problem.k, config.depth)
    exposed_store_ns = store_ns * (coefficients.deferred_byte / coefficients.stored_byte if config.defer else 1)
    total_ns = (full_waves + bool(remaining_tiles) - 1) * (exposed_store_ns + coefficients.tile_overhead)
    if full_waves:
        total_ns += (
            full_waves * step_count * _estimate_tma_step_ns(problem, config, target, wave_size / target.sm_count)
        )
    if remaining_tiles:
        utilization = remaining_tiles * config.splits / target.sm_count
        total_ns += ceil_div(step_count, config.splits) * _estimate_tma_step_ns(problem, config, target, utilization)
    return total_ns


def _estimate_portable_mainloop_ns(problem: Problem, config: Config, target: Target, tile_count: int) -> float:
    ns_per_fma = 0.00055 if problem.itemsize < 4 else 0.0016 if problem.tf32 else 0.006
    ns_per_element, item_count, latency_ns = 0.004 * problem.itemsize, tile_count * config.splits, 250
    step_ns = config.depth * (
        config.rows * config.columns * ns_per_fma + (config.rows + config.columns) * ns_per_element
    )
    if problem.itemsize < 4 and not (problem.a.is_aligned and problem.b.is_aligned):  # The loads are synchronous.
        element_count = config.depth * (config.rows + config.columns)
        latency_ns, step_ns = 950, element_count * (0.14 if element_count <= 8192 else 0.18)
    programs_per_sm = min(RESIDENT_PORTABLE_PROGRAMS, ceil_div(item_count, target.sm_count))
    step_count = ceil_div(ceil_div(problem.k, config.depth), config.splits) + 0.5
    return (
        ceil_div(item_count, programs_per_sm * target.sm_count)
        * step_count
        * max(latency_ns, programs_per_sm * step_ns)
    )


def _estimate_dram_ns(problem: Problem, config: Config, utilization: float) -> float:
    coefficients = _get_coefficients(problem)
    line_count = (problem.m + problem.n / _get_compression(problem)) * problem.plane_count
    line_count -= splits_left_operand(problem, config) * get_product_shape(problem, config)[0]
    read_ns = line_count * problem.k * problem.itemsize * coefficients.read_byte
    read_ns *= (
        1
        + coefficients.reread_penalty * _compute_reread_fraction(problem, config)
        + coefficients.imbalance_penalty * (1 - utilization) * (utilization > 0.5)
    )
    return problem.batch * (read_ns + problem.m * problem.n * problem.out_itemsize * coefficients.result_byte)


def estimate_time_us(problem: Problem, config: Config, target: Target) -> float:
    coefficients = _get_coefficients(problem)
    problem = resolve_planes(problem, config.family)
    tile_count, area = problem.batch * math.prod(count_tiles(problem, config)), config.rows * config.columns
    store_ns = (
        area
        * problem.out_itemsize
        * coefficients.stored_byte
        * (1 if problem.out_aligned else coefficients.unaligned_store_factor)
    )
    if config.family == "portable":
        mainloop_ns = _estimate_portable_mainloop_ns(problem, config, target, tile_count)
    else:
        mainloop_ns = _estimate_tma_mainloop_ns(problem, config, target, tile_count, store_ns)
    utilization = min(tile_count * config.splits / target.sm_count, 1)
    dram_ns = _estimate_dram_ns(problem, config, utilization)
    overlapped_ns = _compute_smooth_max(coefficients.total_norm_order, mainloop_ns, dram_ns)
    total_ns = coefficients.launch_overhead + overlapped_ns + store_ns
    if config.placement == "ordered" and not (config.pack_a or config.pack_b):
        total_ns += coefficients.ordered_overhead
    if config.multicast:
        total_ns += coefficients.multicast_overhead + coefficients.quad_overhead * (config.multicast == "both")
    if config.placement == "paired":
        total_ns += coefficients.paired_overhead
    if config.splits > 1:
        partial_bytes = tile_count % get_wave_size(config, target.sm_count) * config.splits * area * 4
        total_ns += (
            coefficients.split_overhead
            + config.splits * coefficients.partial_tile_overhead
            + partial_bytes * coefficients.partial_byte
        )
    if packed_lines := config.pack_a * problem.m + config.pack_b * problem.n:
        total_ns += (
            coefficients.packing_overhead
            + problem.batch * packed_lines * problem.k * problem.itemsize * coefficients.packed_byte
        )
    if problem.plane_count > 1:
        total_ns += coefficients.repair_overhead + problem.batch * packed_lines * problem.k * coefficients.plane_element
    if problem.is_full_fp32:
        total_ns *= coefficients.fma_factor
    # The two values of `swap` often tie, and the narrower chunks of a swapped tile then overlap better.
    if config.defer and get_deferred_chunk_shape(problem, config)[0] == 16 and config.columns in (192, 256):
        total_ns *= 0.995
    return total_ns / 1e3
