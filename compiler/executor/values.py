"""The executor's representation of IR values.

A scalar is a NumPy scalar. A tensor is any value that NumPy broadcasts to its shape: a scalar, or an array of the same
rank. `splat` and `broadcast` therefore cost nothing, and an op that needs every element calls `broadcast_value`.
Integers are signed, pointers are int64 addresses, and a shared-memory descriptor is a view of its buffer.

When programs run as a batch, a value that differs between them has one more axis, the leading *batch axis*.
"""

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.types import Kind, Type

Array = NDArray[Any]

_FLOAT_DTYPES: dict[str, Any] = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_MIN_TORCH_ELEMENTS = 4096
_UNSIGNED_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@functools.lru_cache(4096)
def to_dtype(type: Type) -> np.dtype[Any]:
    element = type.element
    if element.kind in (Kind.INT, Kind.POINTER):
        return np.dtype(bool if element.bits == 1 else f"i{element.itemsize}")
    if element.text not in _FLOAT_DTYPES:
        raise UnsupportedKernel(f"the CPU executor does not support the type {element}")
    return np.dtype(_FLOAT_DTYPES[element.text])


def to_bits(value: Any) -> Any:
    """Reinterpret `value` as unsigned integers of the same width."""
    return value.view(_UNSIGNED_DTYPES[value.itemsize])


def broadcast_value(value: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast `value` to `shape`, keeping its batch axis if it has one."""
    if value.shape == shape or value.shape[1:] == shape:
        return value
    return np.broadcast_to(value, value.shape[: value.ndim > len(shape)] + shape)


def get_array_bounds(value: Any) -> tuple[int, int]:
    """Return the minimum and the maximum of `value`. Finding their indices is faster than a reduction."""
    if value.size == 1:
        return (element := value.item()), element
    return value.item(value.argmin()), value.item(value.argmax())


def count_true(mask: Any) -> int:
    """Return `np.count_nonzero(mask)`, which is slow for a scalar."""
    return int(np.count_nonzero(mask)) if mask.ndim else 1 if mask else 0


def get_batch_shape(value: Any, rank: int) -> tuple[int, ...]:
    """Return the length of the batch axis of `value`, whose type has `rank`, as a tuple. It is empty without one."""
    shape: tuple[int, ...] = value.shape[: value.ndim > rank]
    return shape


def broadcast_values(values: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Broadcast each of `values` to its shape in `shapes`, with a batch axis if any of them has one."""
    batch_shape = max(get_batch_shape(value, len(shape)) for value, shape in zip(values, shapes, strict=True))
    return [broadcast_value(value, batch_shape + shape) for value, shape in zip(values, shapes, strict=True)]


def convert_float(x: Any, dtype: np.dtype[Any]) -> Any:
    """Return `x.astype(dtype)`. Torch converts large arrays between fp16 and fp32 several times faster than NumPy."""
    if x.size < _MIN_TORCH_ELEMENTS or (x.dtype.char + dtype.char) not in ("ef", "fe"):
        return x.astype(dtype)
    with torch._C.DisableTorchFunction():
        source = torch.from_numpy(x if x.flags.writeable and min(x.strides) >= 0 else x.copy())
        return source.to(torch.float16 if dtype.char == "e" else torch.float32).numpy()


def to_scalar(number: float, dtype: np.dtype[Any]) -> Any:
    """Convert `number` to a scalar of `dtype`. Integers wrap around, as kernel arguments do."""
    if dtype.kind == "i" and not 0 <= number < 1 << 8 * dtype.itemsize - 1:
        return _UNSIGNED_DTYPES[dtype.itemsize].type(int(number) % (1 << 8 * dtype.itemsize)).view(dtype)
    return dtype.type(number)


def get_poison_byte(dtype: np.dtype[Any]) -> int:
    return 1 if dtype.kind == "b" else 0xFF


def allocate_poisoned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Allocate an array with all bits set (NaN for floats), so that an uninitialized read is visible in the result."""
    array = np.empty(shape, dtype)
    array.view(np.uint8).fill(get_poison_byte(dtype))
    return array
