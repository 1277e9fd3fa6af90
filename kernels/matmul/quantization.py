"""`tritonkit.quantize_weight`: round-to-nearest quantization of a dense weight to 4 bits."""

import itertools

import torch

from tritonkit.kernels.matmul.config import WeightFormat
from tritonkit.kernels.matmul.errors import InvalidOperands
from tritonkit.kernels.matmul.quantized_weight import QuantizedWeight, check_tensor
from tritonkit.kernels.matmul.validation import HALF_DTYPES, format_choices
from tritonkit.kernels.matmul.weight_layout import BLOCK_SIZE, E2M1_MAGNITUDES, GROUP_SIZES, pack_codes, pack_scales

_MAX_CODE, _E8M0_BIAS = 15, 127


def _quantize_to_int4(groups: torch.Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Divide the range of each group, extended to include 0, into 15 steps."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    steps = high / _MAX_CODE - low / _MAX_CODE
    scales = steps.to(dtype)
    # A scale that was rounded down would not span the range.
    scales = torch.where(scales < steps, scales.nextafter(scales.new_tensor(torch.inf)), scales)
    divisors = torch.where(scales == 0, 1, scales).float()
    zero_points = (-low / divisors).round()
    codes = (groups / divisors).round_().add_(zero_points).clamp_(0, _MAX_CODE).to(torch.uint8)
    return QuantizedWeight.from_int4(codes.flatten(-2), scales.squeeze(-1), zero_points.squeeze(-1).to(torch.uint8))


def _quantize_to_mxfp4(groups: torch.Tensor) -> QuantizedWeight:
    """Give each group the smallest scale with which no element saturates. Ties round to the even code."""
    magnitudes = groups.abs()
    fractions, exponents = torch.frexp(magnitudes.amax(-1, keepdim=True))
    exponents = (exponents - 3 + (8 * fractions > E2M1_MAGNITUDES[-1])).clamp(min=-_E8M0_BIAS)
    scales = (exponents + _E8M0_BIAS).to(torch.uint8)
    magnitudes /= scales.view(torch.float8_e8m0fnu).float()
    codes = groups.signbit().to(torch.uint8) << 3
    for code, neighbors in enumerate(itertools.pairwise(E2M1_MAGNITUDES)):
        codes += magnitudes >= sum(neighbors) / 2 if code % 2 else magnitudes > sum(neighbors) / 2
    return QuantizedWeight(pack_codes(codes.flatten(-2)), pack_scales(scales.squeeze(-1)))


def quantize_weight(
    weight: torch.Tensor, format: WeightFormat = "int4", *, group_size: int | None = None
) -> QuantizedWeight:
    """Round `weight`, of shape [..., N, K] as in `torch.nn.Linear`, to 4 bits for each element.

    `group_size` elements along K share a scale. For "int4" it is a multiple of 32 and defaults to 128, and the scales
    have the dtype of `weight`, or bfloat16 for float32. For "mxfp4" it is 32.
    """
    check_tensor("weight", weight, (*HALF_DTYPES, torch.float32))
    if format not in GROUP_SIZES:
        raise InvalidOperands(f"format must be {format_choices(list(GROUP_SIZES))}, but got {format!r}")
    group_size = max(GROUP_SIZES[format]) if group_size is None else group_size
    if format == "mxfp4" and group_size != BLOCK_SIZE:
        raise InvalidOperands(f"group_size must be {BLOCK_SIZE} for mxfp4, but got {group_size}")
    if not isinstance(group_size, int) or group_size <= 0 or group_size % BLOCK_SIZE or weight.shape[-1] % group_size:
        raise InvalidOperands(
            f"group_size must be a multiple of {BLOCK_SIZE} that divides K = {weight.shape[-1]}, but is {group_size!r}"
        )
    if not weight.isfinite().all():
        raise InvalidOperands("weight has infinite or NaN elements, which 4-bit formats cannot represent")
    groups = weight.detach().float().unflatten(-1, (-1, group_size))
    if format == "mxfp4":
        return _quantize_to_mxfp4(groups)
    return _quantize_to_int4(groups, weight.dtype if weight.dtype in HALF_DTYPES else torch.bfloat16)
