"""Register layouts and reshapes for one warpgroup. None of them moves data between threads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer


@gluon.constexpr_function
def get_accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def _get_shuffled_layout(depth: int) -> gl.DistributedLinearLayout:
    """Return WGMMA's fp32 left fragment layout, with rows permuted so that an M-major tile has no bank conflicts.

    A thread's two rows are adjacent, for 8-byte loads. The swizzle already maps a half-warp's four values of K to row
    bits 2 and 3, so its other two lane bits map to row bits 1 and 4.
    """
    registers = [[1, 0]] + [[0, 1 << bit] for bit in range(2, depth.bit_length() - 1)]
    lanes = [[0, 1], [0, 2], [2, 0], [16, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [32, 0]], [], [64, depth])


@gluon.jit
def load_left_fragment(tile: Buffer, accumulator: gl.constexpr) -> gl.tensor:
    """Load `tile` as WGMMA's left operand. For fp32, its rows and the product's are permuted.

    `restore_row_order` undoes the permutation.
    """
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator, 32 // tile.dtype.primitive_bitwidth)
    if tile.dtype.primitive_bitwidth == 32:
        by_row_bit = tile.load(_get_shuffled_layout(tile.shape[1])).reshape(2, 2, 2, 2, 2, 2, tile.shape[1])
        left = gl.convert_layout(
            by_row_bit.permute(0, 2, 5, 3, 1, 4, 6).reshape(tile.shape), layout, assert_trivial=True
        )
    else:
        left = tile.load(layout)
    return left


@gluon.jit
def restore_row_order(tile: gl.tensor, SHUFFLED: gl.constexpr) -> gl.tensor:
    if SHUFFLED:
        tile = tile.reshape(2, 2, 2, 2, 2, 2, tile.shape[1]).permute(0, 4, 1, 3, 5, 2, 6).reshape(tile.shape)
    return tile


@gluon.jit
def extract_chunk(tile: gl.tensor, INDEX: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """Return the `WIDTH` columns of `tile` that start at `INDEX * WIDTH`."""
    if tile.shape[1] > WIDTH:
        half: gl.constexpr = tile.shape[1] // 2
        halves = gl.split(tile.reshape(tile.shape[0], 2, half).permute(0, 2, 1))
        tile = extract_chunk(halves[INDEX * WIDTH // half], INDEX % (half // WIDTH), WIDTH)
    return tile


@gluon.jit
def round_to_pairs(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round `tile` to the 16-bit `dtype`, with two values in each register.

    As a loop-carried value, each would otherwise take a whole one. Triton's conversion takes three instructions a pair.
    """
    instruction: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    halves = gl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))
    return gl.inline_asm_elementwise(instruction, "=r,f,f", halves, gl.uint32, is_pure=True, pack=1)


@gluon.jit
def unpack_pairs(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    tile = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16))
    return tile.reshape(pairs.shape[0], pairs.shape[1] * 2).to(dtype, bitcast=True)
