"""Products and conversions of microscaled operands, in which each group of elements shares a scale."""

from typing import Any

import ml_dtypes
import numpy as np

from tritonkit.compiler.executor.ops.tensors import get_axis, multiply_accumulate, unpack_fp4
from tritonkit.compiler.executor.registry import Function, implements, make_unsupported_error
from tritonkit.compiler.executor.values import Array, broadcast_value, to_bits, to_dtype
from tritonkit.compiler.ir.nodes import Op

# By Triton's `ScaleDotElemType`.
_FORMATS: dict[int, Any] = {0: ml_dtypes.float8_e4m3fn, 1: ml_dtypes.float8_e5m2, 5: ml_dtypes.bfloat16, 6: np.float16}
_FP4_FORMAT = 4
_BF16_MANTISSA_BITS = 7


def _apply_scales(values: Array, scales: Array) -> Array:
    """Multiply each group of `values` by its element of `scales`. An integer scale is E8M0."""
    factors = (scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype.kind in "iu" else scales).astype(np.float32)
    for axis in range(factors.ndim):
        factors = np.repeat(factors, values.shape[axis] // factors.shape[axis], axis)
    return values * factors


def build_dequantizer(format: int) -> Function:
    """Return a function that decodes a matrix in `format` to fp32, with scales for the groups along each row."""
    if format != _FP4_FORMAT and format not in _FORMATS:
        raise make_unsupported_error("a scaled product of 6-bit operands")

    def dequantize_rows(rows: Array, scales: Array | None, is_packed_along_rows: bool) -> Array:
        if format == _FP4_FORMAT:
            values = unpack_fp4(rows, -1 if is_packed_along_rows else -2)
        else:
            values = rows.view(_FORMATS[format]).astype(np.float32)
        return values if scales is None else _apply_scales(values, scales)

    return dequantize_rows


@implements("tt.dot_scaled")
def _build_scaled_dot(op: Op) -> Function:
    decode_a, decode_b = (build_dequantizer(op.get_integer(key)) for key in ("a_elem_type", "b_elem_type"))
    has_scales, shapes = [bool(segment) for segment in op.get_segments()[3:]], [each.type.shape for each in op.operands]
    row_count, column_count = op.result.type.shape[-2:]

    def multiply(*operands: Any) -> Array:
        a, b, accumulator, *scales = map(broadcast_value, operands, shapes)
        a_scales, b_scales = (scales.pop(0) if has_scale else None for has_scale in has_scales)
        left, right = (
            decode_a(a, a_scales, a.shape[-2] == row_count),
            decode_b(b.mT, b_scales, b.shape[-1] == column_count),
        )
        return multiply_accumulate(left, right.mT, accumulator)

    return multiply


@implements("amdg.scaled_upcast_fp4", "amdg.scaled_upcast_fp8")
def _build_scaled_upcast(op: Op) -> Function:
    shapes, dtype = [operand.type.shape for operand in op.operands], to_dtype(op.result.type)

    def upcast(*operands: Any) -> Array:
        source, scales = map(broadcast_value, operands, shapes)
        if scales.itemsize == 2:  # The hardware reads only the exponent of a bf16 scale.
            scales = (to_bits(scales) >> _BF16_MANTISSA_BITS).astype(np.uint8)
        values = unpack_fp4(source, get_axis(op)) if op.name.endswith("fp4") else source.astype(np.float32)
        return _apply_scales(values, scales).astype(dtype)

    return upcast


def _narrow_saturating(values: Array, dtype: Any) -> Array:
    max_value = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -max_value, max_value).astype(dtype)


@implements("amdg.scaled_downcast_fp4", "amdg.scaled_downcast_fp8")
def _build_scaled_downcast(op: Op) -> Function:
    shapes, axis = [operand.type.shape for operand in op.operands], get_axis(op)

    def downcast(*operands: Any) -> Array:
        source, scales = map(broadcast_value, operands, shapes)
        quotients = source.astype(np.float64) / _apply_scales(np.ones(source.shape), scales)
        if op.name.endswith("fp8"):
            return _narrow_saturating(quotients, to_dtype(op.result.type))
        nibbles = _narrow_saturating(quotients, ml_dtypes.float4_e2m1fn).view(np.uint8).swapaxes(axis, -1)
        return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).swapaxes(axis, -1).view(np.int8)

    return downcast


@implements("amdg.upcast_mxfp")
def _build_mxfp_upcast(op: Op) -> Function:
    """Triton 3.6 uses it on gfx942. The scales of a product's right operand are transposed."""
    shapes, dtype = [operand.type.shape for operand in op.operands], to_dtype(op.result.type)
    decode, is_right_operand = build_dequantizer(op.get_integer("fp_type")), "opIdx = 1" in op.result.type.encoding

    def upcast(*operands: Any) -> Any:
        source, scales = map(broadcast_value, operands, shapes)
        return (decode(source.mT, scales, True).mT if is_right_operand else decode(source, scales, True)).astype(dtype)

    return upcast
