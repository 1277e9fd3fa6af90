"""The portable kernel: for GPUs without WGMMA or tcgen05, for full fp32 precision, and for sizes TMA cannot index.

It accepts any strides. Each program computes one work item, from pipeline stages that cp.async loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from tritonkit.compiler.compat.gluon import Buffer, copy_async
from tritonkit.kernels.matmul import epilogue
from tritonkit.kernels.matmul.activations import apply_activation
from tritonkit.kernels.matmul.config import ALIGNMENT, CODES_PER_WORD, KernelSpec
from tritonkit.kernels.matmul.decoding import decode_weights
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.scales import allocate_scale_tiles, copy_scales, load_scale_products, load_scales
from tritonkit.kernels.matmul.tile_scheduler import get_k_range, get_tile_coordinates
from tritonkit.kernels.matmul.tiles import (
    allocate_stages,
    assume_multiple_of,
    get_row_major_layout,
    get_tile_indices,
    transpose_if,
)

_ALIGNMENT, _CODES_PER_WORD = gl.constexpr(ALIGNMENT), gl.constexpr(CODES_PER_WORD)
_MAX_EXTENT = gl.constexpr(1 << 30)  # Larger than any tile, and fits in 32 bits.


@gluon.constexpr_function
def _get_accumulator_layout(rows: int, uses_tensor_cores: bool) -> gl.BlockedLayout | gl.NVMMADistributedLayout:
    warps = [1, 4] if rows < 32 else [2, 2]
    if uses_tensor_cores:
        return gl.NVMMADistributedLayout([2, 0], warps, [16, 8])
    return gl.BlockedLayout([4, 4], [4, 8], warps, [1, 0])


@gluon.constexpr_function
def _is_right_transposed(dtype: gl.dtype, spec: KernelSpec) -> bool:
    """Return whether the right tile is transposed on load. Without tensor cores, lanes read adjacent columns."""
    return bool(dtype.primitive_bitwidth == 32 and not spec.tf32 and spec.right_k_major)


@gluon.jit
def _load_tile(
    tile: Buffer,
    operand: gl.tuple,
    start: gl.tensor,
    end: gl.tensor,
    K_MAJOR: gl.constexpr,
    IS_VECTORIZED: gl.constexpr,
) -> None:
    """Load `tile` from index `start` along K, and fill it with zeros from index `end` on."""
    base, line_count, line_stride, k_stride = operand
    base, depth = base + start * k_stride, gl.minimum(end - start, _MAX_EXTENT).to(gl.int32)
    if K_MAJOR:
        height, width, row_stride, column_stride = line_count, depth, line_stride, k_stride
    else:
        height, width, row_stride, column_stride = depth, line_count, k_stride, line_stride
    vector_size: gl.constexpr = _ALIGNMENT * 8 // tile.dtype.primitive_bitwidth if IS_VECTORIZED else 1
    layout: gl.constexpr = get_row_major_layout(tile.shape[1], vector_size)
    rows, columns = get_tile_indices(gl.full(tile.shape, 0, gl.int32, layout))
    mask = (rows < height) & (columns < assume_multiple_of(width, vector_size))
    pointers = (
        base + rows.to(gl.int64) * row_stride + (columns if IS_VECTORIZED else columns.to(gl.int64) * column_stride)
    )
    if IS_VECTORIZED:
        copy_async(tile, gl.multiple_of(pointers, [_ALIGNMENT, _ALIGNMENT]), mask)
    elif tile.dtype.primitive_bitwidth == 32:
        copy_async(tile, pointers, mask)
    else:  # cp.async copies at least 4 bytes.
        tile.store(gl.load(pointers, mask, other=0.0))


@gluon.jit
def _allocate_scales(sources: gl.tuple, row: gl.tensor, column: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Return (source, stages, first line) for each of `sources`. The last is the right operand's."""
    scales = ()
    if len(sources) > 1:
        scales += ((sources[0], allocate_scale_tiles(gl.float32, SPEC.stage_count, SPEC.tile_rows, 1), row),)  # type: ignore[assignment]
    if len(sources) > 0:
        source = sources[len(sources) - 1]
        group_count: gl.constexpr = SPEC.tile_columns // SPEC.columns_per_scale
        stages = allocate_scale_tiles(source[0].dtype.element_ty, SPEC.stage_count, group_count, SPEC.scales_per_step)
        scales += ((source, stages, column),)  # type: ignore[assignment]
    return scales


@gluon.jit
def _load_scale_stage(scales: gl.tuple, slot: gl.tensor, k_block: gl.tensor, SPEC: gl.constexpr) -> None:
    if len(scales) > 1:
        copy_scales(
            scales[0][1].index(slot), scales[0][0], scales[0][2], k_block, 1, SPEC.left_lines_per_block, False, 4
        )
    source, stages, column = scales[len(scales) - 1]
    copy_scales(
        stages.index(slot),
        source,
        column,
        k_block,
        SPEC.columns_per_scale,
        SPEC.right_lines_per_block,
        SPEC.weight_format is not None,
        4,
    )


@gluon.jit
def _load_right_operand(
    stages: Buffer,
    scales: gl.tuple,
    slot: gl.tensor,
    layout: gl.constexpr,
    dtype: gl.constexpr,
    K_MAJOR: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    right = transpose_if(stages.index(slot), K_MAJOR).load(layout)
    if SPEC.weight_format is not None:
        words = right.permute(1, 0)
        weights = decode_weights(words, load_scales(scales[0][1].index(slot), words), SPEC.weight_format, dtype)
        right = gl.convert_layout(weights.permute(1, 0), layout, assert_trivial=True)
    return right


@gluon.jit
def _load_stage(
    stages: gl.tuple,
    operands: gl.tuple,
    scales: gl.tuple,
    step: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    start += gl.to_tensor(step).to(gl.int64) * SPEC.tile_depth
    if start < end:
        _load_tile(
            stages[0].index(step % SPEC.stage_count),
            operands[0],
            start,
            end,
            SPEC.left_k_major,
            SPEC.is_left_vectorized,
        )
        is_transposed: gl.constexpr = _is_right_transposed(stages[1].dtype, SPEC)
        right = transpose_if(stages[1].index(step % SPEC.stage_count), is_transposed)
        compression: gl.constexpr = 1 if SPEC.weight_format is None else _CODES_PER_WORD
        _load_tile(
            right,
            operands[1],
            start // compression,
            end // compression,
            SPEC.right_k_major,
            SPEC.is_right_vectorized and not is_transposed,
        )
        if SPEC.scale_depth > 0:
            _load_scale_stage(scales, step % SPEC.stage_count, start // SPEC.scale_depth, SPEC)
    async_copy.commit_group()


@gluon.jit
def _round_to_tf32(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _describe_operand(
    base: gl.tensor, strides: gl.tuple, batch: gl.tensor, first_line: gl.tensor, line_count: gl.tensor
) -> gl.tuple:
    batch_stride, line_stride, k_stride = strides
    valid_lines = gl.minimum(line_count - first_line, _MAX_EXTENT).to(gl.int32)
    return base + batch.to(gl.int64) * batch_stride + first_line * line_stride, valid_lines, line_stride, k_stride


@gluon.jit
def portable_matmul(
    a: gl.tensor,
    b: gl.tensor,
    result: gl.tuple,
    schedule: gl.tuple,
    SPEC: gl.constexpr,
    scale_sources: gl.tuple,
    k: gl.tensor,
    a_strides: gl.tuple,
    b_strides: gl.tuple,
    USE_PDL: gl.constexpr,
) -> None:
    """Compute one work item. `a_strides` and `b_strides` are (batch stride, line stride, K stride).

    A repair launch has a `result.repair_flag`, and does nothing unless it is set.
    """
    bits: gl.constexpr = a.dtype.element_ty.primitive_bitwidth
    uses_tensor_cores: gl.constexpr = bits < 32 or SPEC.tf32
    layout: gl.constexpr = _get_accumulator_layout(SPEC.tile_rows, uses_tensor_cores)
    right_k_major: gl.constexpr = SPEC.right_k_major and not _is_right_transposed(b.dtype.element_ty, SPEC)
    item = gl.program_id(0)
    tile_index, first_step, step_count = get_k_range(item, schedule, SPEC)
    batch, tile_row, tile_column = get_tile_coordinates(tile_index, schedule, SPEC.cluster_columns)
    row, column = tile_row.to(gl.int64) * SPEC.tile_rows, tile_column.to(gl.int64) * SPEC.tile_columns
    start = first_step.to(gl.int64) * SPEC.tile_depth
    end = gl.minimum((first_step + step_count).to(gl.int64) * SPEC.tile_depth, k)
    operands = (
        _describe_operand(a, a_strides, batch, row, result.m),
        _describe_operand(b, b_strides, batch, column, result.n),
    )
    right_depth: gl.constexpr = SPEC.tile_depth // (1 if SPEC.weight_format is None else _CODES_PER_WORD)
    scales = _allocate_scales(scale_sources, row, column, SPEC)
    stages = (
        allocate_stages(a.dtype.element_ty, SPEC.stage_count, SPEC.tile_rows, SPEC.tile_depth, SPEC.left_k_major),
        allocate_stages(b.dtype.element_ty, SPEC.stage_count, SPEC.tile_columns, right_depth, right_k_major),
    )
    if USE_PDL:
        wait_for_previous_kernel(schedule.split_count == 1 if SPEC.is_dynamic else not SPEC.can_split)
    if result.repair_flag is not None and gl.load(result.repair_flag) == 0:
        return
    if len(scales) > 0 and SPEC.scale_depth == 0:
        _load_scale_stage(scales, 0, 0, SPEC)
    for step in range(SPEC.stage_count - 1):
        _load_stage(stages, operands, scales, step, start, end, SPEC)
    acc = gl.zeros((SPEC.tile_rows, SPEC.tile_columns), gl.float32, layout)
    k_width: gl.constexpr = 32 // bits if uses_tensor_cores else 0
    for step in range(step_count):
        async_copy.wait_group(SPEC.stage_count - 2)
        left = transpose_if(stages[0].index(step % SPEC.stage_count), not SPEC.left_k_major).load(
            gl.DotOperandLayout(0, layout, k_width)
        )
        slot = step % SPEC.stage_count
        right = _load_right_operand(
            stages[1], scales, slot, gl.DotOperandLayout(1, layout, k_width), left.dtype, right_k_major, SPEC
        )
        if SPEC.tf32:
            acc = mma_v2(_round_to_tf32(left), _round_to_tf32(right), acc, input_precision="tf32")
        elif bits == 8 and SPEC.scale_depth > 0:
            acc += mma_v2(left, right, gl.zeros_like(acc)) * load_scale_products(
                scales[0][1].index(slot), scales[1][1].index(slot), acc
            )
        elif uses_tensor_cores:
            acc = mma_v2(left, right, acc)
        else:
            acc = gl.dot_fma(left, right, acc)
        _load_stage(stages, operands, scales, step + SPEC.stage_count - 1, start, end, SPEC)
    async_copy.wait_group(0)
    if len(scales) > 0 and SPEC.scale_depth == 0:
        acc *= load_scale_products(scales[0][1].index(0), scales[1][1].index(0), acc)
    if SPEC.can_split and item >= schedule.unsplit_tile_count:
        epilogue.store_partial_chunk(
            acc, 0, result, (0, 0, 0, 0, 0), SPEC.tile_columns, item - schedule.unsplit_tile_count, 0, SPEC
        )
    else:
        if result.bias is not None:
            columns = column + get_tile_indices(acc)[1]
            acc += gl.load(result.bias + columns, columns < result.n, other=0.0).to(gl.float32)
        mask = epilogue.compute_store_mask(acc, result, (batch, row, column, row, column), SPEC.vector_size)
        block = apply_activation(acc, SPEC.activation, result.out.dtype.element_ty)
        epilogue.store_block(block, mask, result, (batch, row, column), SPEC.vector_size)
