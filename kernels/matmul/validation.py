"""Validates the arguments of `matmul`, and infers the result's shape and dtype. It supports fake tensors."""

from collections.abc import Sequence
from typing import get_args

import torch

from tritonkit.kernels.matmul.config import ALIGNMENT, CODES_PER_WORD, SCALE_BLOCK_SIZE, Activation, WeightEncoding
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.weight_layout import GROUP_SIZES, get_format

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF_DTYPES = (torch.float16, torch.bfloat16)
_RESULT_DTYPES = (*HALF_DTYPES, torch.float32)


def format_choices(values: Sequence[object]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, values[:-1])), str(values[-1])]))


def infer_result_dtype(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if a.dtype != b.dtype and not (a.dtype in FP8_DTYPES and b.dtype in FP8_DTYPES):
        raise InvalidOperands(f"a and b must have the same dtype, but got {a.dtype} and {b.dtype}")
    if a.dtype not in (*_RESULT_DTYPES, *FP8_DTYPES):
        raise InvalidOperands(f"a and b must be {format_choices(_RESULT_DTYPES + FP8_DTYPES)}, but got {a.dtype}")
    if out_dtype not in (None, *_RESULT_DTYPES):
        raise InvalidOperands(f"the result must be {format_choices(_RESULT_DTYPES)}, but got {out_dtype}")
    return out_dtype or (torch.bfloat16 if a.dtype in FP8_DTYPES else a.dtype)


def infer_result_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    if min(a.ndim, b.ndim) < 2:
        raise InvalidOperands(f"a and b must be matrices or batches of them, but they are {a.ndim}D and {b.ndim}D")
    if a.shape[-1] != b.shape[-2]:
        raise InvalidOperands(f"a and b shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})")
    try:
        return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except RuntimeError:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise InvalidOperands(f"the batch dimensions of a and b cannot be broadcast ({shapes})") from None


def _check_device(name: str, tensor: torch.Tensor | None, device: torch.device) -> None:
    if tensor is not None and tensor.device != device:
        raise InvalidOperands(f"all tensors must be on one device, but a is on {device} and {name} on {tensor.device}")


def check_out(out: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    _check_device("out", out, device)
    if out.shape != shape:
        raise InvalidOperands(f"out must have shape {list(shape)}, but got {list(out.shape)}")
    if out.dtype != dtype:
        raise InvalidOperands(f"out must have dtype {dtype}, but got {out.dtype}: pass out_dtype to choose another")


def is_encoded(b: torch.Tensor, scale_b: torch.Tensor | None) -> bool:
    """Return whether `b` and `scale_b` are the transposed `words` and the `scales` of a `QuantizedWeight`."""
    return scale_b is not None and b.dtype == torch.int16


def infer_encoding(a: torch.Tensor, words: torch.Tensor, scales: torch.Tensor) -> WeightEncoding:
    """Return the encoding of a 4-bit weight, or raise `InvalidOperands`. `words` is transposed."""
    if words.ndim != 2:
        raise InvalidOperands(f"a 4-bit weight must be a matrix, but it is {words.ndim}D")
    format, k, n = get_format(scales), words.shape[0] * CODES_PER_WORD, words.shape[1]
    if a.dtype not in HALF_DTYPES:
        raise InvalidOperands(f"a must be {format_choices(HALF_DTYPES)} for a 4-bit weight, but got {a.dtype}")
    if format == "int4" and a.dtype != scales.dtype:
        raise InvalidOperands(f"a is {a.dtype}, but the scales of the int4 weight are {scales.dtype}: convert either")
    row_shape = (n + -n % ALIGNMENT, 2) if format == "int4" else (n + -n % ALIGNMENT,)
    if scales.shape[1:] == row_shape and scales.is_contiguous() and words.mT.is_contiguous() and k:
        for group_size in GROUP_SIZES[format]:
            if scales.shape[0] * group_size == k:
                return WeightEncoding(format, group_size)
    raise InvalidOperands(
        f"words of shape {list(words.mT.shape)} and scales of shape {list(scales.shape)} are not in the contiguous "
        "layout that `quantize_weight` produces"
    )


def _check_scale(name: str, scale: torch.Tensor, operand: torch.Tensor, k_dimension: int) -> None:
    if scale.dtype != torch.float32:
        raise InvalidOperands(f"{name} must be torch.float32, but got {scale.dtype}")
    choices = [[1, (size + SCALE_BLOCK_SIZE - 1) // SCALE_BLOCK_SIZE] for size in operand.shape]
    choices[1 - k_dimension].append(operand.shape[1 - k_dimension])
    is_matrix = scale.ndim == 2 and all(size in sizes for size, sizes in zip(scale.shape, choices, strict=True))
    if not (is_matrix or scale.numel() == 1):
        rows, columns = (format_choices(list(dict.fromkeys(map(str, sizes)))) for sizes in choices)
        raise InvalidOperands(
            f"{name} must have one element, or {rows} rows and {columns} columns for an operand of shape "
            f"{list(operand.shape)}, but has shape {list(scale.shape)}"
        )


def _check_scales(a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor | None, scale_b: torch.Tensor | None) -> None:
    if scale_a is None or scale_b is None:
        raise InvalidOperands("scale_a and scale_b must be given together")
    if a.dtype not in FP8_DTYPES:
        raise InvalidOperands(f"scales need operands of {format_choices(FP8_DTYPES)}, but a is {a.dtype}")
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidOperands(f"scales need a and b to be matrices, but they are {a.ndim}D and {b.ndim}D")
    _check_scale("scale_a", scale_a, a, k_dimension=1)
    _check_scale("scale_b", scale_b, b, k_dimension=0)


def validate_arguments(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the result's shape and dtype, or raise `InvalidOperands`."""
    for name, tensor in (("b", b), ("bias", bias), ("scale_a", scale_a), ("scale_b", scale_b)):
        _check_device(name, tensor, a.device)
    if scale_a is None and scale_b is not None and is_encoded(b, scale_b):
        infer_encoding(a, b, scale_b)
        b, scale_b = torch.empty(b.shape[0] * CODES_PER_WORD, b.shape[1], dtype=a.dtype, device="meta"), None
    shape, dtype = infer_result_shape(a, b), infer_result_dtype(a, b, out_dtype)
    if scale_a is not None or scale_b is not None:
        _check_scales(a, b, scale_a, scale_b)
    if activation not in (None, *get_args(Activation)):
        raise InvalidOperands(f"activation must be {format_choices(get_args(Activation))}, but got {activation!r}")
    if bias is not None and bias.shape != shape[-1:]:
        raise InvalidOperands(f"bias must have shape {list(shape[-1:])}, but got {list(bias.shape)}")
    if bias is not None and bias.dtype not in _RESULT_DTYPES:
        raise InvalidOperands(f"bias must be {format_choices(_RESULT_DTYPES)}, but got {bias.dtype}")
    return shape, dtype
