"""Integer and pointer tensors in strided form, so that address arithmetic does not cost one operation per element.

`x + pid * 1024 + tl.arange(0, 1024)` over fp32 is `AffineTensor(base=x + 4096 * pid, strides=(4,), sizes=(1024,))`, and
loading it copies one block for each program. An op without a rule here gets the tensor's elements.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonkit.compiler.executor.registry import Function, identity
from tritonkit.compiler.executor.values import Array, get_array_bounds, to_dtype, to_scalar
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import Trait

_INT64 = np.dtype(np.int64)


@functools.lru_cache(4096)
def get_term_bounds(strides: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[int, int]:
    """Return the minimum and the maximum of `sum(strides[d] * index[d])`."""
    extents = [stride * (size - 1) for stride, size in zip(strides, sizes, strict=True)]
    return sum(min(extent, 0) for extent in extents), sum(max(extent, 0) for extent in extents)


@dataclass(slots=True)
class AffineTensor:
    """The tensor `base + sum(strides[d] * index[d])`, wrapped to the dtype of `base`.

    `base` is an ordinary value of the tensor's rank. An axis that has no term has stride 0 and size 1.
    """

    base: Any
    strides: tuple[int, ...]
    sizes: tuple[int, ...]
    _elements: Any = None
    _bounds: tuple[int, int] | None = None

    def add_terms(self, axes: Sequence[int]) -> Any:
        """Return `base` plus the terms of `axes`."""
        total, dtype = self.base, self.base.dtype
        for axis in axes:
            if self.sizes[axis] > 1:
                term = np.arange(self.sizes[axis], dtype=dtype) * to_scalar(self.strides[axis], dtype)
                total = total + term.reshape([-1 if other == axis else 1 for other in range(len(self.sizes))])
        return total

    def slice_axes(self, ranges: Sequence[slice]) -> AffineTensor:
        """Return the part of this tensor in `ranges`, one for each axis."""
        base, sizes = self.base, [each.stop - each.start for each in ranges]
        if base.ndim:
            base_sizes = base.shape[-len(ranges) :]
            base = base[
                ..., *(each if size > 1 else slice(None) for each, size in zip(ranges, base_sizes, strict=True))
            ]
        offset = sum(each.start * stride for each, stride in zip(ranges, self.strides, strict=True))
        return AffineTensor(base + to_scalar(offset, base.dtype), self.strides, tuple(map(min, sizes, self.sizes)))

    @property
    def elements(self) -> Any:
        if self._elements is None:
            self._elements = self.add_terms(range(len(self.sizes)))
        return self._elements

    @property
    def bounds(self) -> tuple[int, int]:
        """A lower and an upper bound of the elements before they wrap."""
        if self._bounds is None:
            (low, high), (before, after) = get_bounds(self.base), get_term_bounds(self.strides, self.sizes)
            self._bounds = low + before, high + after
        return self._bounds

    @property
    def may_wrap(self) -> bool:
        (low, high), limit = self.bounds, 1 << 8 * self.base.itemsize - 1
        return bool(low < -limit or high >= limit)


def get_bounds(value: Any) -> tuple[int, int]:
    if isinstance(value, AffineTensor):
        return value.bounds
    return get_array_bounds(value) if value.ndim else (int(value), int(value))


def materialize(value: Any) -> Any:
    return value.elements if isinstance(value, AffineTensor) else value


def _add(a: Any, b: Any) -> AffineTensor:
    if not isinstance(a, AffineTensor):
        return AffineTensor(a + b.base, b.strides, b.sizes)
    if not isinstance(b, AffineTensor):
        return AffineTensor(a.base + b, a.strides, a.sizes)
    return AffineTensor(
        a.base + b.base, tuple(map(operator.add, a.strides, b.strides)), tuple(map(max, a.sizes, b.sizes))
    )


def _scale(value: Any, factor: int) -> Any:
    if not isinstance(value, AffineTensor):
        return value * to_scalar(factor, value.dtype)
    return AffineTensor(_scale(value.base, factor), tuple([stride * factor for stride in value.strides]), value.sizes)


def _multiply(a: Any, b: Any) -> AffineTensor | None:
    tensor, factor = (a, b) if isinstance(a, AffineTensor) else (b, a)
    return None if isinstance(factor, AffineTensor) or factor.ndim else _scale(tensor, int(factor))


def _convert_integers(value: Any, dtype: np.dtype[Any]) -> Any:
    return value.astype(dtype, copy=False) if value.ndim else dtype.type(int(value))


def _widen(value: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(value, AffineTensor) or value.may_wrap:
        return _convert_integers(materialize(value), dtype)
    return AffineTensor(_convert_integers(value.base, dtype), value.strides, value.sizes)


def _take_remainder(a: Any, b: Any) -> AffineTensor | None:
    """Return `a` if it is in `[0, b)`, as in `offsets % M`."""
    is_identity = isinstance(a, AffineTensor) and not isinstance(b, AffineTensor) and a.bounds[0] >= 0
    return a if is_identity and a.bounds[1] < get_bounds(b)[0] else None


def compare_bounds(predicate: str, a: Any, b: Any) -> Any:
    """Return the result of the signed comparison `predicate` if all elements have the same one, or else None."""
    if (isinstance(a, AffineTensor) and a.may_wrap) or (isinstance(b, AffineTensor) and b.may_wrap):
        return None
    (a_low, a_high), (b_low, b_high), relation = get_bounds(a), get_bounds(b), getattr(operator, predicate[1:])
    result = relation(a_low, b_high)
    return np.bool_(result) if result == relation(a_high, b_low) else None


def _build_axis_rule(function: Function, rearrange: Callable[[tuple[int, ...], int], tuple[int, ...]]) -> Function:
    """`function` rearranges the base, and `rearrange` the strides and sizes, given the value for a new axis."""
    return lambda x: AffineTensor(function(x.base), rearrange(x.strides, 0), rearrange(x.sizes, 1))


def build_affine_rule(op: Op, function: Function) -> Function | None:
    """Return the function that runs `op` if an operand is affine. That returns None if it needs the elements.

    `function` is the op's implementation for ordinary values.
    """
    match op.name:
        case _ if op.has_trait(Trait.BROADCAST, Trait.LAYOUT_ONLY) or function is identity:
            return identity
        case "arith.addi":
            return _add
        case "arith.subi":
            return lambda a, b: _add(a, _scale(b, -1))
        case "arith.muli":
            return _multiply
        case "arith.remsi":
            return _take_remainder
        case "arith.extsi":
            return functools.partial(_widen, dtype=to_dtype(op.result.type))
        case "tt.addptr":
            itemsize = op.result.type.pointee.itemsize

            def add_offset(pointer: Any, offset: Any) -> Any:
                byte_offset = _scale(_widen(offset, _INT64), itemsize)
                is_affine = isinstance(pointer, AffineTensor) or isinstance(byte_offset, AffineTensor)
                return _add(pointer, byte_offset) if is_affine else pointer + byte_offset

            return add_offset
        case "arith.cmpi" if (predicate := COMPARISONS[op.get_integer("predicate")]).startswith("s"):
            return functools.partial(compare_bounds, predicate)
        case "tt.expand_dims":
            axis = op.get_integer("axis")
            return _build_axis_rule(function, lambda items, new: (*items[:axis], new, *items[axis:]))
        case "tt.trans":
            order = op.get_integers("order")
            return _build_axis_rule(function, lambda items, _: tuple(items[axis] for axis in order))
    return None


def split_into_blocks(pointer: AffineTensor) -> tuple[Array, int]:
    """Split the axes of `pointer` into leading ones, along which its base varies, and the rest, which form a block.

    Return the first address of each block, and the number of leading axes.
    """
    rank = len(pointer.sizes)
    if not pointer.base.ndim:
        return pointer.base, 0
    split = max([axis + 1 for axis, size in enumerate(pointer.base.shape[-rank:]) if size > 1], default=0)
    starts = pointer.add_terms(range(split))
    return starts.reshape(starts.shape[: starts.ndim - rank + split]), split
