"""Arguments to compile a kernel for, so that Triton does not specialize it on actual sizes, strides and addresses."""

from collections.abc import Sequence

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritonkit.kernels.matmul.config import SWIZZLE_BYTES

# Triton specializes a kernel for the integer 1 and for multiples of 16.
PLACEHOLDER_INT32, PLACEHOLDER_INT64 = 3, (1 << 32) + 3


def get_placeholder_int(value: int) -> int:
    return PLACEHOLDER_INT32 if value < 1 << 31 else PLACEHOLDER_INT64


def make_placeholder_pointer(dtype: torch.dtype, is_aligned: bool = True) -> torch.Tensor:
    return torch.empty(2, dtype=dtype, device="cpu")[0 if is_aligned else 1 :]


def make_placeholder_descriptor(dtype: torch.dtype, block_shape: Sequence[int]) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(block_shape[2] * dtype.itemsize, SWIZZLE_BYTES), dtype.itemsize * 8, rank=3)
    strides = [SWIZZLE_BYTES, SWIZZLE_BYTES, 1]
    return TensorDescriptor(make_placeholder_pointer(dtype), list(block_shape), strides, list(block_shape), layout)


def wrap_in_constexpr[Spec](spec: Spec) -> Spec:
    """Wrap each field of `spec` in `gl.constexpr`. Triton 3.6 treats only such attributes as compile-time constants."""
    return type(spec)(**{name: gl.constexpr(value) for name, value in vars(spec).items()})
