"""Selects a configuration without autotuning: enumerate, rank by estimated time, and take the first that fits."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tritonkit.compiler.compat.caching import DiskCacheEntry, compute_source_digest
from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.kernels.matmul.config import (
    ALIGNMENT,
    CACHE_LINE_BYTES,
    COLUMN_INCREMENT,
    MAX_REDUCED_CAPACITY,
    MIN_COLUMN_INCREMENT,
    MIN_DEFERRED_AREA,
    PLANE_COUNT,
    PLANE_DEPTH,
    SCALE_BLOCK_SIZE,
    UNEVEN_ROWS,
    WGMMA_ROWS,
    Config,
    Family,
    Multicast,
    OperandLayout,
    Problem,
    ceil_div,
    count_deferred_chunks,
    count_tiles,
    get_operand_layouts,
    get_product_shape,
    get_wave_size,
    has_left_in_padding,
    has_plain_steps,
    resolve_planes,
    splits_left_operand,
    supports_deferral,
)
from tritonkit.kernels.matmul.cost_model import RESIDENT_PORTABLE_PROGRAMS, estimate_time_us
from tritonkit.kernels.matmul.errors import InvalidConfig
from tritonkit.kernels.matmul.kernel_sets import KernelId, KernelSet, identify_kernels, select_kernel_set
from tritonkit.kernels.matmul.shared_memory import compute_max_stages, compute_shared_memory

# Rows, columns, and depth in bytes. Small tiles are deeper, because each step has a fixed cost.
TILE_SHAPES: dict[Family, list[tuple[int, int, int]]] = {
    "hopper": [
        *((256, columns, 128) for columns in range(192, 71, -8)),
        *((UNEVEN_ROWS, columns, 128) for columns in range(192, 135, -8)),
        *((128, columns, 128) for columns in range(256, 63, -8)),
        *((64, columns, 128) for columns in (256, 192, *range(160, 63, -8))),
        *[(64, 64, 256), (128, 32, 256), (64, 32, 256), (128, 16, 256), (64, 16, 512)],
    ],
    "blackwell": [(128, 256, 128), (128, 128, 128), (128, 64, 128), (128, 32, 256), (128, 32, 128)],
    "portable": [(128, 128, 64), (64, 128, 64), (64, 64, 64), (16, 128, 128), (16, 64, 128)],
}
_ENCODED_TILE_SHAPES: dict[Family, list[tuple[int, int, int]]] = {
    "hopper": [
        *((128, columns, 128) for columns in range(256, 143, -16)),
        *((128, columns, 256) for columns in range(128, 79, -16)),
        *itertools.product([128, 64], [64, 32, 16], [512]),
    ],
    "portable": [(64, 128, 128), (16, 128, 128)],
}
_PLANE_TILE_SHAPES = list(itertools.product([128, 64], [128, 96, 64, 32, 16], [2 * PLANE_DEPTH]))
_MAX_COLUMNS_WITH_SPLIT_LEFT = 64  # The planes take 48 registers, beside three accumulators.
# A step must lie in one block of scales. A tile whose columns lie in one block too has fewer scales to apply.
_BLOCK_SCALED_TILE_SHAPES: dict[Family, list[tuple[int, int, int]]] = {
    "hopper": [(256, 128, SCALE_BLOCK_SIZE), *itertools.product([128, 64], [128, 64, 32, 16], [SCALE_BLOCK_SIZE])],
    "portable": TILE_SHAPES["portable"][1:],
}
# With fewer products in a sum, the rounding errors of FMA are smaller than the truncation errors of tensor cores.
_MIN_PLANE_K = 256
_MAX_TMA_BOX_LENGTH = 256
_MAX_TMA_DIMENSION = (1 << 31) - 2 * _MAX_TMA_BOX_LENGTH  # TMA coordinates have 32 bits.
_MAX_SPLITS, _MIN_STEPS_PER_SPLIT = 32, 4
SAMPLE_ROW_COUNTS = (1, 8, *(round(2 ** (exponent / 3)) for exponent in range(12, 42)), 1 << 16)


class Options(NamedTuple):
    exact_shared_memory: bool = True
    """If False, the stage count comes from the heuristic in `shared_memory.compute_max_stages`."""
    config: Config | None = None
    """The configuration to use. With `stages=0`, it gets the maximum stage count that fits."""
    limits_kernel_count: bool = False
    """Whether a weight is limited to a few dynamic kernels, as it is with scales or after `limit_weight_kernels`."""


DEFAULT_OPTIONS = Options()
_limited_weights: set[tuple[Problem, Target]] = set()


def get_supported_families(problem: Problem, target: Target) -> list[Family]:
    """Return the kernel families that can compute `problem` on `target`, fastest first."""
    if target.is_amd or target.capability < 80:
        raise UnsupportedSetup(f"matmul needs an NVIDIA GPU of sm_80 or later, and this one is {target.name}")
    if problem.itemsize == 1 and target.capability < 89:
        raise UnsupportedSetup(f"fp8 needs sm_89 or later, and this GPU is {target.name}: convert to bfloat16")
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    if problem.k and max(sizes) <= _MAX_TMA_DIMENSION:
        if target.capability == 90 and (
            not problem.is_full_fp32 or _MIN_PLANE_K <= problem.k <= _MAX_TMA_DIMENSION // PLANE_COUNT
        ):
            return ["hopper", "portable"]
        if target.capability // 10 == 10 and not (problem.is_full_fp32 or problem.scaling or problem.encoding):
            return ["blackwell", "portable"]
    return ["portable"]


def _get_tile_shapes(problem: Problem, family: Family) -> list[tuple[int, int, int]]:
    if problem.encoding:
        return _ENCODED_TILE_SHAPES[family]
    if problem.scaling and problem.scaling.varies_along_k:
        return _BLOCK_SCALED_TILE_SHAPES[family]
    return _PLANE_TILE_SHAPES if problem.plane_count > 1 else TILE_SHAPES[family]


def _get_column_multiple(problem: Problem, config: Config) -> int:
    """Return the granularity of `config.columns`. Finer ones would load or store too few contiguous elements."""
    if not get_operand_layouts(problem, config)[1].k_major:
        return 32
    if problem.itemsize == 2 and has_plain_steps(problem):
        return MIN_COLUMN_INCREMENT if config.swap and not config.is_dynamic else COLUMN_INCREMENT
    return COLUMN_INCREMENT if config.swap and (problem.itemsize > 1 or config.is_dynamic) else 32


def _find_tile_rejection(problem: Problem, config: Config) -> str | None:
    left, right = get_operand_layouts(problem, config)
    if config.multicast and (config.family != "hopper" or config.band % config.cluster[0]):
        return f"multicast needs family='hopper' and a band that is a multiple of {config.cluster[0]}"
    if config.multicast and (problem.scaling or problem.encoding or problem.plane_count > 1):
        return "multicast does not support scales, 4-bit weights or full-precision fp32"
    if config.family == "portable":
        if config.swap or config.pack_a or config.pack_b or config.defer:
            return "the portable kernel does not support swap, pack_a, pack_b or defer"
        return (
            "the operands do not fit in registers"
            if problem.is_full_fp32 and config.rows * config.depth > 64 * 16
            else None
        )
    if not (left.is_aligned and right.is_aligned):
        return "TMA cannot read an unaligned operand: set pack_a or pack_b"
    if problem.plane_count > 1 and not (config.pack_a if config.swap else config.pack_b):
        return "full-precision fp32 needs the right operand packed into planes"
    if splits_left_operand(problem, config) and config.columns > _MAX_COLUMNS_WITH_SPLIT_LEFT:
        return f"with more than {_MAX_COLUMNS_WITH_SPLIT_LEFT} columns, fp32 needs both operands packed into planes"
    if problem.encoding and (config.pack_b or not (config.swap and config.is_dynamic and right.k_major)):
        return "4-bit weights need swap, is_dynamic, a K-major or packed a, and no pack_b"
    if config.depth > _MAX_TMA_BOX_LENGTH:
        return f"depth exceeds the maximum TMA box length of {_MAX_TMA_BOX_LENGTH}"
    if not right.k_major and config.columns * problem.itemsize < 32:
        return "the rows of the right tile are shorter than the minimum swizzle of 32 bytes"
    if config.columns > 32 and config.columns % (multiple := _get_column_multiple(problem, config)):
        return f"columns must be a multiple of {multiple} for these dtypes and layouts"
    if config.family == "hopper" and problem.itemsize != 2 and not right.k_major:
        return "WGMMA needs this dtype's right operand K-major"
    if config.rows == UNEVEN_ROWS and not has_left_in_padding(problem, config):
        return f"rows={UNEVEN_ROWS} needs dense 16-bit operands and is_dynamic=False"
    if config.rows > 2 * WGMMA_ROWS and not (problem.itemsize == 2 or left.k_major):
        return "the accumulators leave too few registers for this dtype and layout"
    max_fp8_columns = 128 if config.rows > 2 * WGMMA_ROWS else MAX_REDUCED_CAPACITY
    if config.family == "hopper" and problem.itemsize == 1 and config.columns > max_fp8_columns:
        return "fp8's two accumulators do not fit in registers"
    return None


def _find_schedule_rejection(problem: Problem, config: Config) -> str | None:
    step_count = ceil_div(problem.k, config.depth) // config.splits
    if config.splits > 1 and not step_count:
        return "splits exceeds the number of steps along K"
    if config.defer and not supports_deferral(problem, config):
        return "defer needs family='hopper', a 16-bit result, dense 16-bit or TF32 operands, and rows <= 128"
    if step_count < count_deferred_chunks(problem, config):
        return "there are fewer steps than deferred chunks"
    return None


def find_rejection_reason(problem: Problem, config: Config, target: Target) -> str | None:
    """Return why `config` cannot compute `problem` on `target`, or None if it can."""
    if config.family not in get_supported_families(problem, target):
        return f"the {config.family} kernel cannot compute it on {target.name}"
    problem = resolve_planes(problem, config.family)
    if (config.rows, config.columns, config.depth * problem.itemsize) not in _get_tile_shapes(problem, config.family):
        return f"the {config.family} kernel has no such tile shape"
    if config.stages < 2:
        return "at least 2 stages are required, and they must fit in shared memory"
    if (required_bytes := compute_shared_memory(problem, config).total) > target.shared_bytes:
        return f"it needs {required_bytes:,} bytes of shared memory, and the GPU has {target.shared_bytes:,}"
    return _find_tile_rejection(problem, config) or _find_schedule_rejection(problem, config)


def _list_packings(problem: Problem, layout: OperandLayout) -> list[bool]:
    """Return the candidate values of `pack_a` or `pack_b` for an operand with `layout`."""
    if not layout.is_aligned:
        return [True]
    if problem.plane_count == 1 and layout.alignment == CACHE_LINE_BYTES and (layout.k_major or problem.itemsize == 2):
        return [False]
    return [False, True]


def _enumerate_swaps_and_packings(problem: Problem, family: Family) -> Iterator[tuple[bool, bool, bool]]:
    """Yield the candidate values of (`swap`, `pack_a`, `pack_b`)."""
    if family == "portable":
        yield False, False, False
        return
    yield from itertools.product([False, True], _list_packings(problem, problem.a), _list_packings(problem, problem.b))


def _enumerate_multicasts(problem: Problem, config: Config) -> Iterator[Config]:
    yield config
    if config.family == "hopper" and not (problem.scaling or problem.encoding or problem.plane_count > 1):
        tile_counts = reversed(count_tiles(problem, config))
        left, right = (
            layout.alignment < CACHE_LINE_BYTES and count > 1
            for layout, count in zip(get_operand_layouts(problem, config), tile_counts, strict=True)
        )
        is_beneficial: dict[Multicast, bool] = {"left": left, "right": right, "both": left and right}
        yield from (config._replace(multicast=multicast) for multicast in is_beneficial if is_beneficial[multicast])


def _select_placement(problem: Problem, config: Config, target: Target) -> Config:
    """Set `band` and `placement` so that consecutive programs share an operand and run on adjacent SMs."""
    row_tiles, column_tiles = count_tiles(problem, config)
    tile_count = problem.batch * row_tiles * column_tiles
    item_count = tile_count + tile_count % target.sm_count * (config.splits - 1)
    # With few programs, each is faster when it is alone on a pair of SMs.
    if config.family != "hopper" or config.multicast or 5 * item_count < 3 * target.sm_count:
        return config
    if config.pack_a or config.pack_b:
        return config._replace(placement="ordered")
    if has_plain_steps(problem) and min(row_tiles, column_tiles) > 1:
        (rows, columns), is_single_wave = get_product_shape(problem, config), item_count <= target.sm_count
        # The readers of a much larger left operand are adjacent, so that it is read from DRAM once.
        if rows >= columns * (3 if is_single_wave else 6):
            return config._replace(band=1, placement="paired")
        return config._replace(band=2 if is_single_wave else config.band, placement="paired")
    if row_tiles == 3:
        return config._replace(placement="ordered")
    if column_tiles in (2, 3) and row_tiles > 2:
        return config._replace(band=1, placement="paired" if column_tiles == 2 else "ordered")
    if min(row_tiles, column_tiles) == 1:
        return config
    is_tall = config.rows > config.columns and row_tiles % 2 == 0 and item_count <= target.sm_count
    return config._replace(band=2 if is_tall else config.band, placement="paired")


def _enumerate_schedules(problem: Problem, config: Config, target: Target) -> Iterator[Config]:
    """Yield `config` with each candidate value of `defer` and `splits`."""
    tile_count = problem.batch * math.prod(count_tiles(problem, config))
    wave_size = get_wave_size(config, target.sm_count)
    # With few stages and no deferred epilogue, such a tile is faster only if it avoids a second wave.
    if config.rows > 2 * WGMMA_ROWS and problem.itemsize > 1:
        yield from [config] * (tile_count <= wave_size)
        return
    # A single wave has no next tile to overlap an epilogue with.
    deferred = config._replace(defer=tile_count > wave_size and config.rows * config.columns >= MIN_DEFERRED_AREA)
    yield config if _find_schedule_rejection(problem, deferred) else deferred
    splits_that_fit = wave_size // (tile_count % wave_size or wave_size)
    if config.family == "portable":
        splits_that_fit = RESIDENT_PORTABLE_PROGRAMS * wave_size // tile_count if tile_count < wave_size else 1
    max_splits = min(splits_that_fit, _MAX_SPLITS, ceil_div(problem.k, config.depth) // _MIN_STEPS_PER_SPLIT)
    yield from (config._replace(splits=splits) for splits in sorted({min(max_splits, 4), max_splits}) if splits > 1)


def _is_needlessly_wide(problem: Problem, config: Config) -> bool:
    """Return whether a narrower static tile covers the columns with as many tiles."""
    if config.is_dynamic or config.family != "hopper" or not has_plain_steps(problem):
        return False
    narrower = config.columns - _get_column_multiple(problem, config)
    column_count = get_product_shape(problem, config)[1]
    exists = (config.rows, narrower, config.depth * problem.itemsize) in TILE_SHAPES["hopper"]
    # Multiples of 32 have whole chunks, and can be the faster.
    return (
        exists
        and config.columns % 32 != 0
        and ceil_div(column_count, narrower) == ceil_div(column_count, config.columns)
    )


def _enumerate_tiles(problem: Problem, family: Family, is_dynamic: bool) -> Iterator[Config]:
    for (rows, columns, depth_bytes), swap_and_packing in itertools.product(
        _get_tile_shapes(problem, family), _enumerate_swaps_and_packings(problem, family)
    ):
        config = Config(family, rows, columns, depth_bytes // problem.itemsize, 0, *swap_and_packing)._replace(
            is_dynamic=is_dynamic
        )
        if not (_find_tile_rejection(problem, config) or _is_needlessly_wide(problem, config)):
            yield from _enumerate_multicasts(problem, config)


def enumerate_configs(
    problem: Problem, target: Target, kernels: KernelSet | None = None, *, is_dynamic: bool = False
) -> Iterator[Config]:
    """Yield the candidate configurations, with `stages=0`. If `kernels` is given, they launch no other kernel."""
    families, is_dynamic = get_supported_families(problem, target), is_dynamic or bool(problem.encoding)
    if problem.a.is_aligned and problem.b.is_aligned and not problem.is_full_fp32:
        families = families[:1]  # The portable kernel is never faster on these.
    elif problem.k < ALIGNMENT:  # A packed copy would be many times the operand's size.
        families = families[-1:]
    for family in families:
        resolved = resolve_planes(problem, family)
        for config in _enumerate_tiles(resolved, family, is_dynamic):
            if kernels is None or identify_kernels(resolved, config) <= kernels:
                for candidate in _enumerate_schedules(resolved, config, target):
                    yield _select_placement(resolved, candidate, target)


def _get_class_width(size: int) -> int:
    """Return the spacing of the weight classes around `size`. Each octave has eight."""
    return 1 << max(size.bit_length() - 4, 0)


def _select_class_kernels(problem: Problem, target: Target) -> KernelSet:
    times: list[dict[KernelSet, float]] = []
    for sample in (problem._replace(m=m) for m in SAMPLE_ROW_COUNTS):
        times.append({})
        for config in enumerate_configs(sample, target, is_dynamic=True):
            kernels, time_us = identify_kernels(sample, config), estimate_time_us(sample, config, target)
            times[-1][kernels] = min(time_us, times[-1].get(kernels, math.inf))
    return select_kernel_set(times)


@functools.cache
def _load_class_kernels(problem: Problem, target: Target) -> KernelSet:
    """Return `_select_class_kernels`, which takes up to a second, through Triton's disk cache."""
    entry = DiskCacheEntry("kernel_set.json", f"{compute_source_digest(Path(__file__).parent)}{problem}{target}")
    text = entry.get_or_build(lambda: json.dumps(list(_select_class_kernels(problem, target))).encode())
    return frozenset(KernelId(role, tuple(parameters)) for role, parameters in json.loads(text))


def _get_weight_class(problem: Problem) -> Problem | None:
    """Return a representative of the weights of similar sizes, or None unless row-major `a` multiplies one matrix."""
    if problem.batch > 1 or not problem.a.k_major or max(problem.m, problem.n, problem.k) > _MAX_TMA_DIMENSION:
        return None
    # Rounding K down keeps it on the same side of the thresholds that determine the families.
    n, k = problem.n + -problem.n % _get_class_width(problem.n), problem.k - problem.k % _get_class_width(problem.k)
    return problem._replace(m=0, n=n, k=k, bias=False, activation=None)


def limit_weight_kernels(problem: Problem, target: Target) -> KernelSet | None:
    """Limit later choices for the weight of `problem` to a few dynamic kernels, and return those.

    Return None if `problem` is not a product with a weight.
    """
    if not (weight_class := _get_weight_class(problem)):
        return None
    _limited_weights.add((problem._replace(m=0), target))
    return _load_class_kernels(weight_class, target)


def resolve_stages(problem: Problem, config: Config, target: Target, options: Options = DEFAULT_OPTIONS) -> Config:
    """Replace `stages=0` by the maximum stage count that fits."""
    stages = config.stages or compute_max_stages(problem, config, target, exact=options.exact_shared_memory)
    return config._replace(stages=stages)


def select_config(problem: Problem, target: Target, options: Options = DEFAULT_OPTIONS) -> Config:
    if options.config:
        if reason := find_rejection_reason(
            problem, config := resolve_stages(problem, options.config, target, options), target
        ):
            raise InvalidConfig(f"cannot use {config}: {reason}")
        return config
    is_limited = problem.scaling or problem.encoding or (problem._replace(m=0), target) in _limited_weights
    weight_class = _get_weight_class(problem) if is_limited or options.limits_kernel_count else None
    kernels = _load_class_kernels(weight_class, target) if weight_class else None
    candidates = [*enumerate_configs(problem, target, kernels, is_dynamic=bool(kernels))] or enumerate_configs(
        problem, target
    )
    ranked = sorted(candidates, key=lambda config: estimate_time_us(problem, config, target))
    for min_stages in (2,) if problem.is_full_fp32 else (3, 2):  # With two short steps, loads hardly overlap MMAs.
        for config in (resolve_stages(problem, config, target, options) for config in ranked):
            if config.stages >= min_stages:
                return config
    raise UnsupportedSetup(f"no tile fits in the {target.shared_bytes:,} bytes of shared memory of this GPU")
