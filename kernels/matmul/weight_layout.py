"""The storage layout of 4-bit weights with N rows and K columns, and its conversions in torch.

- `words` is int16 [..., N, K / 4]. Of a block of 32 codes along K, word `i` holds codes `i`, `i + 8`, `i + 16` and
  `i + 24`, from its low bits up. Those are the codes that one thread holds of an MMA operand.
- `scales` has a row for each group along K, padded to a multiple of 16 columns so that it is loaded in 16-byte vectors.
  For int4 it is float16 or bfloat16 [..., groups, padded N, 2], with a scale and a zero point in the last dimension.
  For mxfp4 it is uint8 [..., groups, padded N], with E8M0 exponents.
"""

import torch
from torch.nn import functional

from tritonkit.kernels.matmul.config import ALIGNMENT, CODES_PER_WORD, WeightFormat

WORDS_PER_BLOCK = 8
BLOCK_SIZE = WORDS_PER_BLOCK * CODES_PER_WORD
GROUP_SIZES: dict[WeightFormat, tuple[int, ...]] = {"int4": (32, 64, 128), "mxfp4": (32,)}
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def get_format(scales: torch.Tensor) -> WeightFormat:
    return "mxfp4" if scales.dtype == torch.uint8 else "int4"


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Return the 4-bit fields of each integer of `packed` in a new last dimension, the lowest first."""
    return torch.stack([(packed >> shift & 15).to(torch.uint8) for shift in range(0, 8 * packed.itemsize, 4)], -1)


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """Return the `words` of `codes`, which has shape [..., N, K] and values from 0 to 15."""
    first, second, third, fourth = codes.unflatten(-1, (-1, CODES_PER_WORD, WORDS_PER_BLOCK)).to(torch.int16).unbind(-2)
    return (first | second << 4 | third << 8 | fourth << 12).flatten(-2).contiguous()


def pack_scales(values: torch.Tensor) -> torch.Tensor:
    """Transpose and pad `values`, which has shape [..., N, groups]."""
    return functional.pad(values.mT, (0, -values.shape[-2] % ALIGNMENT)).contiguous()


def dequantize_words(words: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the weights [..., N, K]. Each is rounded once to `dtype`, as in the kernels."""
    row_count = words.shape[-2]
    codes = unpack_nibbles(words).unflatten(-2, (-1, WORDS_PER_BLOCK)).mT.flatten(-3)
    if get_format(scales) == "int4":
        factors, zero_points = (values.mT[..., None].float() for values in scales[..., :row_count, :].unbind(-1))
        values = codes.unflatten(-1, (factors.shape[-2], -1)) - zero_points
    else:
        factors = scales[..., :row_count].view(torch.float8_e8m0fnu).mT[..., None].float()
        codes = codes.unflatten(-1, (-1, BLOCK_SIZE))
        exponents, mantissas = codes >> 1 & 3, codes & 1
        magnitudes = torch.where(exponents == 0, 2 * mantissas, (2 + mantissas) << exponents) / 4
        values = torch.where(codes < 8, magnitudes, -magnitudes)
    return (values * factors).flatten(-2).to(dtype)
