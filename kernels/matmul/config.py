"""The problem description, the kernel configuration, and the constants that are derived from them.

A kernel computes `left @ right` in tiles of `rows` by `columns`. That is `a @ b`, or with `swap` its transpose, `b.T @
a.T`. Tensor cores treat the two operands differently: only the right one can be narrower than 64, and only the left one
can come from registers.

Terms used throughout this package:
- line: the elements of an operand with one M or N index, which is a row of `a` or a column of `b`.
- step: one iteration of the loop over K. It consumes one pipeline stage, which has `depth` elements of each line.
- chunk: the columns of a tile that the epilogue stores at a time.
- box: the block that one TMA transfer loads.
- plane: one of the three bf16 terms whose sum is an fp32 operand.
- capacity: the most columns that a compiled kernel's tiles can have. A launch of a dynamic kernel may use fewer.
- wave: the programs that run concurrently.

The hardware is described by `compiler.compat.targets.Target`.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Family = Literal["hopper", "blackwell", "portable"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Placement = Literal["any", "paired", "ordered"]
"""How programs are assigned to SMs.

Adjacent SMs that load the same cache lines share the transfer, and consecutive programs share an operand. But a launch
that overlaps the previous one is assigned SMs as they become free. So "paired" launches clusters of two programs, and
"ordered" waits for an idle GPU, on which programs are assigned in order.
"""
Multicast = Literal["", "left", "right", "both"]
"""Which operand's tiles one program loads for two. The hardware does not merge loads that straddle cache lines."""
WeightFormat = Literal["int4", "mxfp4"]

ALIGNMENT = 16  # Bytes, for TMA and for the widest loads and stores.
SWIZZLE_BYTES = 128  # Bytes in one swizzled row of shared memory.
CACHE_LINE_BYTES = 128
WGMMA_ROWS = 64  # The M dimension of one WGMMA.
UNEVEN_ROWS = 3 * WGMMA_ROWS  # The first warpgroup of such a tile has twice the rows of the second.
COLUMN_INCREMENT = 16  # The column counts of one Hopper kernel differ by multiples of this.
MIN_COLUMN_INCREMENT = 8  # The N dimension of a WGMMA is a multiple of this.
_MIN_MERGED_BOX_COLUMNS = 64  # With many smaller boxes, tools take minutes to check a kernel.
MAX_FIXED_COLUMNS = 64  # Narrower kernels have one column count.
MAX_REDUCED_CAPACITY = 192  # For a kernel whose threads hold two accumulators for each element of a tile.
MIN_DEFERRED_AREA = 128 * 128  # The epilogue of a smaller tile is short.
ACCUMULATOR_COUNT = 2  # In tensor memory.
SCALE_BLOCK_SIZE = 128  # The extent of an fp8 scale block, along K or along the lines.
PLANE_COUNT, PLANE_DEPTH = 3, 64
CODES_PER_WORD = 4  # 4-bit codes in a 16-bit word.
SCALE_ITEMSIZES: dict[WeightFormat, int] = {"int4": 4, "mxfp4": 1}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class OperandLayout(NamedTuple):
    k_major: bool
    """Whether K has the smaller stride, as in a row-major `a` and a transposed `b`."""
    alignment: int = CACHE_LINE_BYTES
    """The alignment in bytes of its contiguous rows, at most a cache line. It is 0 if TMA cannot read the operand."""

    @property
    def is_aligned(self) -> bool:
        return self.alignment >= ALIGNMENT


PACKED_LAYOUT = OperandLayout(k_major=True)


class Scaling(NamedTuple):
    """The granularity of the scales of fp8 operands."""

    a_lines_per_block: int = 1
    b_lines_per_block: int = 1
    varies_along_k: bool = False
    """Whether each `SCALE_BLOCK_SIZE` elements along K have their own scales."""


class WeightEncoding(NamedTuple):
    """The encoding of a `b` that has 4 bits for each element. `group_size` elements along K share a scale."""

    format: WeightFormat
    group_size: int


class Problem(NamedTuple):
    """The sizes, element sizes and memory layouts of a matmul: everything that configuration selection depends on."""

    m: int
    n: int
    k: int
    itemsize: int
    out_itemsize: int
    a: OperandLayout
    b: OperandLayout
    batch: int = 1
    tf32: bool = False
    out_aligned: bool = True
    """Whether the result's rows start and end on 16-byte boundaries."""
    bias: bool = False
    activation: Activation | None = None
    scaling: Scaling | None = None
    encoding: WeightEncoding | None = None
    plane_count: int = 1
    """It is set by `resolve_planes`."""

    @property
    def is_full_fp32(self) -> bool:
        return self.itemsize == 4 and not self.tf32


class Config(NamedTuple):
    """The tunable parameters of a matmul. A tile has `rows` by `columns` elements, and a step `depth` along K."""

    family: Family
    rows: int
    columns: int
    depth: int
    stages: int
    swap: bool = False
    pack_a: bool = False
    """Whether `a` is first copied to aligned, K-major memory."""
    pack_b: bool = False
    splits: int = 1
    """The split-K factor for the tiles of the last, partial wave."""
    defer: bool = False
    """Whether a tile's epilogue runs during the first steps of the next tile."""
    band: int = 16
    """The number of tile rows that are traversed together, so that a wave's operands are few and hit in the L2 cache.
    """
    placement: Placement = "any"
    multicast: Multicast = ""
    is_dynamic: bool = False
    """Whether `columns`, `splits` and `defer` are launch arguments, so that one kernel serves many configurations."""

    @property
    def cluster(self) -> tuple[int, int]:
        """The rows and columns of tiles that one multicast cluster computes."""
        return 1 + (self.multicast in ("right", "both")), 1 + (self.multicast in ("left", "both"))


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    """The compile-time constants of the stages and MMA steps, which the dense and the grouped kernels share."""

    tile_rows: int
    tile_columns: int
    """The capacity."""
    padded_columns: int
    """`tile_columns` rounded up to a power of two, as Triton's tensors and buffers require."""
    tile_depth: int
    stage_count: int
    warpgroup_count: int
    """The number of warpgroups among which a tile's rows are divided."""
    has_left_in_padding: bool = False
    """Whether the second warpgroup's left tile is the last 64 lines of the padded right tile, to fit more stages."""
    left_k_major: bool
    right_k_major: bool
    chunk_columns: int
    """The number of columns that the epilogue stores at a time."""
    converts_left: bool = False
    """Whether each stage's left tile is copied to a K-major conversion tile."""
    converts_right: bool = False
    overlaps_mma: bool = True
    """Whether the MMA of a step may still be in flight during the next step.

    It may not if the left operand is in registers: WGMMA reads them asynchronously, and the next step would overwrite
    them.
    """
    weight_format: WeightFormat | None = None
    plane_count: int = 1
    left_plane_count: int = 1
    """It is 1 if the left operand is not packed, so that the kernel splits it into planes in registers."""


@dataclass(frozen=True, kw_only=True)
class KernelSpec(PipelineSpec):
    """The compile-time constants of a matmul kernel, apart from its dtypes."""

    warpgroup_rows: tuple[int, ...]
    """The number of rows of each warpgroup. The last is also the number that one TMA transfer loads."""
    min_columns: int
    is_swapped: bool
    is_dynamic: bool
    can_split: bool
    can_defer: bool
    has_multicast: bool
    cluster_columns: int
    """The number of adjacent tiles in a row that have consecutive tile indices."""
    tf32: bool
    activation: Activation | None
    is_left_vectorized: bool
    """Whether cp.async can load the left operand 16 bytes at a time."""
    is_right_vectorized: bool
    box_columns: int
    """The number of columns that one TMA transfer loads."""
    loaded_column_counts: tuple[int, ...]
    """The possible values of `TileSchedule.loaded_columns`."""
    deferred_chunk_columns: int
    unroll_factor: int
    """The number of deferred chunks that one loop iteration stores."""
    vector_size: int
    """The number of result elements that a thread stores with one instruction."""
    pairs_steps: bool
    scales_group_sums: bool
    scale_depth: int
    """The number of elements along K that share a scale. It is 0 if the scales do not vary along K."""
    scales_per_step: int
    """The number of scales that each line has in one step."""
    left_lines_per_block: int
    """The number of lines of the left operand that share a scale."""
    right_lines_per_block: int
    columns_per_scale: int
    """The number of a tile's columns that share an element of its scale tile."""


def resolve_planes(problem: Problem, family: Family) -> Problem:
    """Return the bf16 problem on planes if `family` computes full-precision fp32 on tensor cores, or else `problem`."""
    if not problem.is_full_fp32 or family == "portable":
        return problem
    return problem._replace(itemsize=2, plane_count=PLANE_COUNT)


def get_operand_layouts(problem: Problem, config: Config) -> tuple[OperandLayout, OperandLayout]:
    """Return the layouts of the left and the right operand, after packing and swapping."""
    a, b = PACKED_LAYOUT if config.pack_a else problem.a, PACKED_LAYOUT if config.pack_b else problem.b
    return (b, a) if config.swap else (a, b)


def splits_left_operand(problem: Problem, config: Config) -> bool:
    """Return whether the kernel loads the left operand as fp32, and splits it into planes in registers."""
    return problem.plane_count > 1 and not (config.pack_b if config.swap else config.pack_a)


def get_product_shape(problem: Problem, config: Config) -> tuple[int, int]:
    """Return the row count and the column count of `left @ right`."""
    return (problem.n, problem.m) if config.swap else (problem.m, problem.n)


def count_tiles(problem: Problem, config: Config) -> tuple[int, int]:
    """Return the tile counts along the rows and along the columns.

    Both are rounded up to whole clusters, so the last row or column of tiles may have nothing to store.
    """
    (rows, columns), (cluster_rows, cluster_columns) = get_product_shape(problem, config), config.cluster
    return ceil_div(rows, config.rows * cluster_rows) * cluster_rows, ceil_div(
        columns, config.columns * cluster_columns
    ) * cluster_columns


def get_wave_size(config: Config, sm_count: int) -> int:
    """Return the number of concurrent programs. A cluster lies in one GPC, so clusters of 4 can leave 2 SMs idle."""
    cluster_size = math.prod(config.cluster)
    return max((sm_count * 10 // 11 if cluster_size == 4 else sm_count) // cluster_size, 1) * cluster_size


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def get_capacity(problem: Problem, config: Config) -> int:
    if not config.is_dynamic:
        return config.columns
    padded_columns = round_up_to_power_of_two(config.columns)
    has_two_accumulators = config.family == "hopper" and (config.rows > 2 * WGMMA_ROWS or problem.itemsize == 1)
    return min(padded_columns, MAX_REDUCED_CAPACITY) if has_two_accumulators else padded_columns


def has_plain_steps(problem: Problem) -> bool:
    """Return whether a step on Hopper is one MMA into the tile's accumulator, with no decoding and no separate sum."""
    return problem.itemsize > 1 and not problem.encoding and problem.plane_count == 1


def pairs_steps(problem: Problem, config: Config) -> bool:
    """Return whether the MMAs of two fp8 steps start together, because no other warpgroup overlaps the first one's sum.

    That takes three accumulators.
    """
    return (
        config.family == "hopper"
        and problem.itemsize == 1
        and config.rows == WGMMA_ROWS
        and config.columns <= 128
        and get_operand_layouts(problem, config)[0].k_major
    )


def scales_group_sums(problem: Problem, config: Config) -> bool:
    """Return whether the scales of 4-bit weights multiply the sum of each group along K, rather than each weight."""
    return bool(problem.encoding) and config.family == "hopper" and config.columns <= 16


def has_left_in_padding(problem: Problem, config: Config) -> bool:
    """Return `PipelineSpec.has_left_in_padding`. The second warpgroup must have 64 rows, and the padding 64 lines."""
    return (
        config.family == "hopper"
        and has_plain_steps(problem)
        and problem.itemsize == 2
        and config.rows in (2 * WGMMA_ROWS, UNEVEN_ROWS)
        and 2 * WGMMA_ROWS < config.columns <= 3 * WGMMA_ROWS
        and not config.is_dynamic
    )


def merges_right_loads(problem: Problem, config: Config) -> bool:
    """Return whether a direct launch loads the right tile as one box, where Triton needs several of a power of two."""
    return (
        config.family == "hopper"
        and has_plain_steps(problem)
        and get_operand_layouts(problem, config)[1].k_major
        and not config.is_dynamic
        and config.columns != round_up_to_power_of_two(config.columns)
    )


def supports_deferral(problem: Problem, config: Config) -> bool:
    """Return whether the registers can hold a finished tile beside the accumulators of the next."""
    return (
        config.family == "hopper"
        and has_plain_steps(problem)
        and problem.out_itemsize == 2
        and config.rows <= 2 * WGMMA_ROWS
    )


def get_deferred_chunk_shape(problem: Problem, config: Config) -> tuple[int, int]:
    """Return the number of columns in a deferred chunk, and the number of chunks that one loop iteration stores.

    A deferred chunk must be stored in about the time of one step. With `swap`, even a narrow chunk has long rows in the
    result.
    """
    capacity = get_capacity(problem, config)
    step_count = problem.k // config.depth // (1 if config.is_dynamic else config.splits)
    narrow_chunk_count = ceil_div(capacity, 16)
    return (
        (16, math.gcd(narrow_chunk_count, 4))
        if config.swap and step_count >= narrow_chunk_count
        else (min(capacity, 32), 1)
    )


def count_deferred_chunks(problem: Problem, config: Config) -> int:
    """Return the number of steps in which a deferred chunk is stored. The last chunks may be empty."""
    chunk_columns, unroll_factor = get_deferred_chunk_shape(problem, config)
    return ceil_div(config.columns, chunk_columns * unroll_factor) * unroll_factor * config.defer


def build_kernel_spec(problem: Problem, config: Config) -> KernelSpec:
    problem = resolve_planes(problem, config.family)
    left, right = get_operand_layouts(problem, config)
    padded_columns, capacity = round_up_to_power_of_two(config.columns), get_capacity(problem, config)
    has_scale_blocks = bool(problem.scaling and problem.scaling.varies_along_k)
    is_width_variable = (
        config.is_dynamic and config.family == "hopper" and capacity > MAX_FIXED_COLUMNS and not has_scale_blocks
    )
    min_columns = padded_columns // 2 + COLUMN_INCREMENT if is_width_variable else capacity
    column_counts, box_columns = range(min_columns, capacity + 1, COLUMN_INCREMENT), math.gcd(capacity, padded_columns)
    if not right.k_major:
        box_columns = min(
            padded_columns, max(1 if is_width_variable else box_columns, SWIZZLE_BYTES // problem.itemsize)
        )
    elif is_width_variable:
        box_columns = padded_columns
    elif merges_right_loads(problem, config):
        box_columns = max(box_columns, _MIN_MERGED_BOX_COLUMNS)
    first_rows = round_up_to_power_of_two(config.rows) // 2
    has_two_warpgroups = config.family == "hopper" and config.rows > WGMMA_ROWS
    warpgroup_rows = (first_rows, config.rows - first_rows) if has_two_warpgroups else (config.rows,)
    whole_boxes = {ceil_div(count, box_columns) * box_columns for count in column_counts}
    if scales_group_sums(problem, config):  # A direct launch halves the box if M allows.
        whole_boxes.add(capacity // 2)
    converts, is_portable = config.family == "blackwell" and problem.tf32, config.family == "portable"
    deferred_chunk_columns, unroll_factor = get_deferred_chunk_shape(problem, config)
    # The last chunk may be partly masked, unless that would keep the registers of a second accumulator in use.
    chunked_columns = padded_columns if has_plain_steps(problem) else capacity
    chunk_columns = capacity if is_portable else math.gcd(chunked_columns, SWIZZLE_BYTES // problem.out_itemsize)
    if problem.itemsize == 1 and config.rows > 2 * WGMMA_ROWS:  # The smaller staging buffers make room for a stage.
        chunk_columns = min(chunk_columns, SWIZZLE_BYTES // 2 // problem.out_itemsize)
    left_lines_per_block, right_lines_per_block = (problem.scaling or Scaling())[:2][:: -1 if config.swap else 1]
    scale_depth = SCALE_BLOCK_SIZE if has_scale_blocks else 0
    scale_depth = problem.encoding.group_size if problem.encoding else scale_depth

    def is_vectorizable(operand: OperandLayout, line_count: int) -> bool:
        contiguous_bytes = (problem.k if operand.k_major else line_count) * problem.itemsize
        return is_portable and operand.is_aligned and contiguous_bytes % ALIGNMENT == 0

    return KernelSpec(
        tile_rows=config.rows,
        tile_columns=capacity,
        min_columns=min_columns,
        tile_depth=config.depth,
        stage_count=config.stages,
        is_swapped=config.swap,
        is_dynamic=config.is_dynamic,
        can_split=config.is_dynamic or config.splits > 1,
        can_defer=config.defer
        or (config.is_dynamic and supports_deferral(problem, config) and config.rows * capacity >= MIN_DEFERRED_AREA),
        has_multicast=bool(config.multicast),
        cluster_columns=config.cluster[1],
        tf32=problem.tf32,
        activation=problem.activation,
        left_k_major=left.k_major,
        right_k_major=right.k_major,
        is_left_vectorized=is_vectorizable(left, problem.m),
        is_right_vectorized=is_vectorizable(right, problem.n),
        converts_left=converts and not left.k_major,
        converts_right=converts and not right.k_major,
        warpgroup_count=len(warpgroup_rows),
        warpgroup_rows=warpgroup_rows,
        has_left_in_padding=has_left_in_padding(problem, config),
        padded_columns=padded_columns,
        box_columns=box_columns,
        loaded_column_counts=tuple(
            sorted(whole_boxes.union(column_counts) if right.k_major and is_width_variable else whole_boxes)
        ),
        overlaps_mma=has_plain_steps(problem) and (problem.itemsize == 2 or left.k_major),
        chunk_columns=deferred_chunk_columns if config.defer and not config.is_dynamic else chunk_columns,
        deferred_chunk_columns=deferred_chunk_columns,
        unroll_factor=unroll_factor,
        vector_size=ALIGNMENT // problem.out_itemsize if problem.out_aligned else 1,
        plane_count=problem.plane_count,
        left_plane_count=1 if splits_left_operand(problem, config) else problem.plane_count,
        pairs_steps=pairs_steps(problem, config),
        scales_group_sums=scales_group_sums(problem, config),
        weight_format=problem.encoding.format if problem.encoding else None,
        scale_depth=scale_depth,
        scales_per_step=ceil_div(config.depth, scale_depth or config.depth),
        left_lines_per_block=left_lines_per_block,
        right_lines_per_block=right_lines_per_block,
        columns_per_scale=math.gcd(
            capacity, right_lines_per_block, COLUMN_INCREMENT if is_width_variable else capacity
        ),
    )
