"""`tritonkit.QuantizedWeight`: a 4-bit weight, and its construction from the tensors of checkpoints."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from tritonkit.kernels.matmul.config import CODES_PER_WORD, WeightFormat
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.validation import HALF_DTYPES, format_choices
from tritonkit.kernels.matmul.weight_layout import (
    BLOCK_SIZE,
    GROUP_SIZES,
    dequantize_words,
    get_format,
    pack_codes,
    pack_scales,
    unpack_nibbles,
)

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_AWQ_NIBBLE_INDICES = [0, 4, 1, 5, 2, 6, 3, 7]  # For each of 8 consecutive rows, the field of an int32 that holds it.
_SYMMETRIC_ZERO_POINT, _MAX_CODE, _MAX_E8M0 = 8, 15, 254


def check_tensor(name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype], min_ndim: int = 2) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InvalidOperands(f"{name} must be {format_choices(dtypes)}, but got {tensor.dtype}")
    if tensor.ndim < min_ndim or not tensor.numel():
        raise InvalidOperands(f"{name} must be non-empty and at least {min_ndim}D, but has shape {list(tensor.shape)}")


def _check_range(name: str, tensor: torch.Tensor, maximum: int) -> None:
    low, high = map(int, tensor.aminmax())
    if low < 0 or high > maximum:
        raise InvalidOperands(f"{name} must be from 0 to {maximum}, but ranges from {low} to {high}")


def _infer_group_size(codes: torch.Tensor, scales: torch.Tensor) -> int:
    group_size, remainder = divmod(codes.shape[-1], scales.shape[-1])
    if scales.shape[:-1] != codes.shape[:-1] or remainder or group_size % BLOCK_SIZE:
        raise InvalidOperands(
            f"each row of the weight needs one scale for each group of a multiple of {BLOCK_SIZE} columns, but the "
            f"weight has shape {list(codes.shape)} and the scales {list(scales.shape)}"
        )
    if scales.device != codes.device:
        raise InvalidOperands(f"the weight is on {codes.device}, but the scales are on {scales.device}")
    return group_size


class TransposedWeight(NamedTuple):
    """The transpose of `weight`, as the argument `b` of `matmul`."""

    weight: "QuantizedWeight"


class QuantizedWeight(torch.nn.Module):
    """A weight of shape [..., N, K] with 4 bits for each element. `matmul(x, weight.T)` multiplies by it.

    Create it with `quantize_weight` or a `from_*` method. Its tensors are buffers, in the layout of `weight_layout.py`.
    If `column_order` is set, stored column `i` is column `column_order[i]` of the weight.
    """

    words: torch.Tensor
    scales: torch.Tensor
    column_order: torch.Tensor | None

    def __init__(self, words: torch.Tensor, scales: torch.Tensor, column_order: torch.Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("words", words)
        self.register_buffer("scales", scales)
        self.register_buffer("column_order", column_order)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[:-1], self.words.shape[-1] * CODES_PER_WORD))

    @property
    def format(self) -> WeightFormat:
        return get_format(self.scales)

    @property
    def T(self) -> TransposedWeight:
        return TransposedWeight(self)

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}"

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the dense weight. `dtype` defaults to that of the scales for int4, and to bfloat16 for mxfp4."""
        dtype = dtype or (self.scales.dtype if self.format == "int4" else torch.bfloat16)
        weight = dequantize_words(self.words, self.scales, dtype)
        return weight if self.column_order is None else weight[..., self.column_order.argsort()]

    @classmethod
    def from_int4(cls, codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None = None) -> Self:
        """Pack the weight `(codes - zero_points) * scales`.

        `codes` is [..., N, K], and the others are [..., N, groups]. Codes and zero points are integers from 0 to 15,
        and the zero points default to 8.
        """
        check_tensor("codes", codes, _INTEGER_DTYPES)
        check_tensor("scales", scales, HALF_DTYPES)
        group_size = _infer_group_size(codes, scales)
        if zero_points is None:
            zero_points = torch.full_like(scales, _SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
        check_tensor("zero_points", zero_points, _INTEGER_DTYPES)
        if zero_points.shape != scales.shape:
            raise InvalidOperands(
                f"zero_points must have shape {list(scales.shape)}, but got {list(zero_points.shape)}"
            )
        _check_range("codes", codes, _MAX_CODE)
        _check_range("zero_points", zero_points, _MAX_CODE)
        repeat_count = group_size // math.gcd(group_size, max(GROUP_SIZES["int4"]))
        entries = [
            pack_scales(x.to(scales).repeat_interleave(repeat_count, -1)) for x in (scales.detach(), zero_points)
        ]
        return cls(pack_codes(codes), torch.stack(entries, -1).detach())

    @classmethod
    def from_gptq(
        cls,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        *,
        checkpoint_format: str = "gptq",
    ) -> Self:
        """Repack a linear layer of a 4-bit GPTQ checkpoint. The format "gptq" stores each zero point minus 1."""
        if checkpoint_format not in ("gptq", "gptq_v2"):
            raise InvalidOperands(f"checkpoint_format must be gptq or gptq_v2, but got {checkpoint_format!r}")
        check_tensor("qweight", qweight, [torch.int32])
        check_tensor("qzeros", qzeros, [torch.int32])
        check_tensor("scales", scales, HALF_DTYPES)
        zero_points = unpack_nibbles(qzeros).flatten(-2).mT + int(checkpoint_format == "gptq") & _MAX_CODE
        return cls._from_grouped_columns(unpack_nibbles(qweight.mT).flatten(-2), scales.mT, zero_points, g_idx)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: torch.Tensor,
        weight_scale: torch.Tensor,
        weight_zero_point: torch.Tensor | None = None,
        weight_g_idx: torch.Tensor | None = None,
    ) -> Self:
        """Repack a linear layer of a 4-bit compressed-tensors checkpoint in the format "pack-quantized"."""
        check_tensor("weight_packed", weight_packed, [torch.int32])
        check_tensor("weight_scale", weight_scale, HALF_DTYPES)
        codes, zero_points = unpack_nibbles(weight_packed).flatten(-2), None
        if weight_zero_point is not None:  # It is packed along N, which is padded to a multiple of 8.
            check_tensor("weight_zero_point", weight_zero_point, [torch.int32])
            zero_points = unpack_nibbles(weight_zero_point.mT).flatten(-2).mT[..., : codes.shape[-2], :]
        return cls._from_grouped_columns(codes, weight_scale, zero_points, weight_g_idx)

    @classmethod
    def _from_grouped_columns(
        cls, codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None, g_idx: torch.Tensor | None
    ) -> Self:
        """Return `from_int4`, for a weight whose column `k` is in group `g_idx[k]`."""
        column_order = None
        if g_idx is not None:
            check_tensor("g_idx", g_idx, _INTEGER_DTYPES, min_ndim=1)
            group_size = _infer_group_size(codes, scales)
            sorted_groups = torch.arange(codes.shape[-1], device=codes.device) // group_size
            g_idx = g_idx.to(sorted_groups)
            if not torch.equal(g_idx.sort().values, sorted_groups):
                raise InvalidOperands(f"g_idx must assign {group_size} columns to each of {scales.shape[-1]} groups")
            if not torch.equal(g_idx, sorted_groups):
                column_order = g_idx.argsort(stable=True)
                codes = codes[..., column_order]
        weight = cls.from_int4(codes, scales, zero_points)
        weight.column_order = column_order
        return weight

    @classmethod
    def from_awq(cls, qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor) -> Self:
        """Repack a linear layer of an AWQ checkpoint of version "gemm"."""
        check_tensor("qweight", qweight, [torch.int32])
        check_tensor("qzeros", qzeros, [torch.int32])
        check_tensor("scales", scales, HALF_DTYPES)
        codes, zero_points = (unpack_nibbles(x)[..., _AWQ_NIBBLE_INDICES].flatten(-2).mT for x in (qweight, qzeros))
        return cls.from_int4(codes, scales.mT, zero_points)

    @classmethod
    def from_mxfp4(cls, blocks: torch.Tensor, scales: torch.Tensor) -> Self:
        """Repack E2M1 codes and their E8M0 `scales` [..., N, K / 32].

        `blocks` is [..., N, K / 2] or [..., N, K / 32, 16], with two codes in a byte and the first in the low bits.
        """
        check_tensor("scales", scales, [torch.uint8, torch.float8_e8m0fnu])
        check_tensor("blocks", blocks, [torch.uint8, torch.float4_e2m1fn_x2], min_ndim=scales.ndim)
        codes, scales = unpack_nibbles(blocks.view(torch.uint8)).flatten(scales.ndim - 1), scales.view(torch.uint8)
        if (group_size := _infer_group_size(codes, scales)) != BLOCK_SIZE:
            raise InvalidOperands(f"mxfp4 has one scale for {BLOCK_SIZE} codes, but got one for {group_size}")
        _check_range("scales", scales, _MAX_E8M0)
        return cls(pack_codes(codes), pack_scales(scales))
