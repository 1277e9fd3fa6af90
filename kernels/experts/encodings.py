"""Describes and validates the quantized weights of an expert layer."""

from typing import Literal, NamedTuple

import torch

from tritonkit.kernels.matmul.config import ALIGNMENT, CODES_PER_WORD, SCALE_BLOCK_SIZE
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.validation import FP8_DTYPES, infer_encoding

Format = Literal["fp8", "int4", "mxfp4"]


class Encoding(NamedTuple):
    """The format and scale layout of one quantized matrix for each expert. A line is a row of a matrix."""

    format: Format
    shape: tuple[int, ...]
    """The expert count, the line count and K."""
    value_dtype: torch.dtype
    scale_dtype: torch.dtype
    scale_depth: int
    """The number of elements of a line that share a scale."""
    lines_per_scale: int
    scale_strides: tuple[int, ...]
    """Along the experts, the lines and K. A stride is 0 if the scale does not vary."""


def _describe_fp8(name: str, values: torch.Tensor, scales: torch.Tensor) -> Encoding:
    expert_count, line_count, k = values.shape
    line_blocks, k_blocks = ((size + SCALE_BLOCK_SIZE - 1) // SCALE_BLOCK_SIZE for size in (line_count, k))
    choices = (expert_count,), (1, line_blocks, line_count), (1, k_blocks)
    if scales.ndim != 3 or not all(size in sizes for size, sizes in zip(scales.shape, choices, strict=True)):
        raise InvalidOperands(
            f"{name}_scale must have shape ({expert_count}, 1 or {line_blocks} or {line_count}, 1 or {k_blocks}) for "
            f"{name} of shape {tuple(values.shape)}, but has shape {tuple(scales.shape)}"
        )
    if scales.dtype != torch.float32:
        raise InvalidOperands(f"{name}_scale must be torch.float32, but is {scales.dtype}")
    if k % ALIGNMENT:
        raise InvalidOperands(
            f"the rows of an fp8 {name} must be a multiple of {ALIGNMENT} long, but have {k} elements"
        )
    _, rows, columns = scales.shape
    strides = (rows * columns, columns if rows > 1 else 0, 1 if columns > 1 else 0)
    lines_per_scale = 1 if rows == line_count else SCALE_BLOCK_SIZE
    return Encoding("fp8", tuple(values.shape), values.dtype, scales.dtype, SCALE_BLOCK_SIZE, lines_per_scale, strides)


def describe_weights(name: str, values: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> Encoding:
    """Return the encoding of the argument `name`, or raise `InvalidOperands`. Strides are those of contiguous scales.

    `values` and `scales` are fp8 weights and their scales, or the `words` and `scales` of a `QuantizedWeight`.
    """
    if values.ndim != 3 or not values.numel():
        raise InvalidOperands(f"a quantized {name} must be 3D and non-empty, but has shape {tuple(values.shape)}")
    if values.dtype in FP8_DTYPES:
        return _describe_fp8(name, values, scales)
    if values.dtype != torch.int16 or scales.shape[:1] != values.shape[:1]:
        raise InvalidOperands(f"{name}_scale needs an fp8 {name}, but that is {values.dtype}")
    format, group_size = infer_encoding(x, values[0].mT, scales[0])
    (expert_count, line_count, word_count), (group_count, pitch) = values.shape, scales.shape[1:3]
    scale_dtype = torch.int32 if format == "int4" else scales.dtype  # A scale and its zero point are one element.
    shape = (expert_count, line_count, word_count * CODES_PER_WORD)
    return Encoding(format, shape, values.dtype, scale_dtype, group_size, 1, (group_count * pitch, 1, pitch))
