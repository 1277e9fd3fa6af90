"""Membership tests for strided views: which bytes between the first and the last element belong to the view."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple


class Level(NamedTuple):
    """`size` copies of the next inner level, `stride` bytes apart. Each copy spans `length` bytes."""

    stride: int
    size: int
    length: int


class Lattice(NamedTuple):
    """A view as contiguous runs, repeated by nested levels. A view without gaps has no level.

    For float32 `x[:, :64]` of an 8 x 80 matrix, `run_length` is 256 and `levels` is `(Level(320, 8, 256),)`.
    """

    run_length: int
    levels: tuple[Level, ...]  # The outermost first.
    is_exact: bool = True  # False if dimensions interleave. The lattice then covers the whole span.

    def is_outside_gaps(self, offsets: Any, width: int) -> Any:
        """Return whether the `width` bytes at each of `offsets`, which must be inside the span, lie in one run."""
        is_inside: Any = True
        for level in self.levels:
            offsets = offsets % level.stride
            is_inside = is_inside & (offsets + width <= level.length)
        return is_inside

    def split_offset(self, offset: int) -> list[int]:
        """Return the index of `offset` at each level, followed by its byte offset within the run."""
        indices = []
        for level in self.levels:
            index, offset = divmod(offset, level.stride)
            indices.append(index)
        return [*indices, offset]

    def contains_sum(self, terms: Iterable[tuple[int, int, int]], width: int) -> bool:
        """Return whether the `width` bytes at every sum of `terms` lie in the view.

        A term `(factor, minimum, maximum)` is `factor * i` for any `i` from `minimum` to `maximum` inclusive.
        """
        index_ranges, constant = [0] * (len(self.levels) + 1), 0
        for factor, minimum, maximum in terms:
            if factor < 0:
                factor, minimum, maximum = -factor, -maximum, -minimum
            constant += factor * minimum
            for level_index, step in enumerate(self.split_offset(factor)):
                index_ranges[level_index] += step * (maximum - minimum)
        base_indices = self.split_offset(constant)
        limits = [*(level.size - 1 for level in self.levels), self.run_length - width]
        return constant >= 0 and all(
            base + index_range <= limit
            for base, index_range, limit in zip(base_indices, index_ranges, limits, strict=True)
        )

    def contains_view(self, offset: int, shape: Iterable[int], strides: Iterable[int], itemsize: int) -> bool:
        """Return whether all elements of a view that starts `offset` bytes after this one lie in this one."""
        dimensions = [(stride * itemsize, 0, size - 1) for size, stride in zip(shape, strides, strict=True)]
        is_empty = any(maximum < 0 for _, _, maximum in dimensions)
        return is_empty or self.contains_sum([(1, offset, offset), *dimensions], itemsize)


def get_lattice(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Lattice:
    try:
        return _get_cached_lattice(shape, strides, itemsize)
    except TypeError:  # A traced integer is not hashable.
        return _compute_lattice(shape, strides, itemsize)


def _compute_lattice(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Lattice:
    if 0 in shape:
        return Lattice(0, ())
    dimensions = sorted((stride * itemsize, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    span = run_length = itemsize
    levels: list[Level] = []
    for stride, size in (dimension for dimension in dimensions if dimension[0]):
        inner = levels[0] if levels else None
        if not inner and stride <= span:
            run_length += stride * (size - 1)
        elif inner and stride % inner.stride == 0 and stride <= inner.stride * inner.size:
            levels[0] = inner._replace(size=inner.size + stride // inner.stride * (size - 1))
        elif stride >= span:
            levels.insert(0, Level(stride, size, span))
        else:
            return Lattice(itemsize + sum(stride * (size - 1) for stride, size in dimensions), (), is_exact=False)
        span += stride * (size - 1)
    return Lattice(run_length, tuple(levels))


_get_cached_lattice = functools.lru_cache(4096)(_compute_lattice)
