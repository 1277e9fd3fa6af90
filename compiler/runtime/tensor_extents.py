"""The address ranges of tensor arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tritonkit.compiler.compat.lattices import Lattice, get_lattice

EMPTY_ADDRESS = 4096
"""The address used for an empty tensor. Probes subtract the access width from `end`, which must not underflow."""


HOST_ALIGNMENT = 64
"""In bytes, that of torch's CPU allocations. Those on a GPU are aligned to 512, which a kernel may rely on."""


class Extent(NamedTuple):
    """The memory of a tensor view and of its storage.

    The span `[start, end)` covers the first to the last element. It is truncated if the storage has shrunk.
    """

    start: int
    end: int
    storage_start: int
    storage_end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def lattice(self) -> Lattice:
        return get_lattice(self.shape, self.strides, self.itemsize)

    def contains(self, addresses: Any, width: int) -> Any:
        """Return whether the `width` bytes at each of `addresses` belong to elements of the view."""
        is_in_span = (self.start <= addresses) & (addresses <= self.end - width)
        return is_in_span & self.lattice.is_outside_gaps(addresses - self.start, width)

    def get_element_index(self, address: int) -> tuple[int, ...] | None:
        """Return the multidimensional index of the element at `address`, or None if no index reaches it.

        For an address outside the span, the outermost index is the one that is out of range.
        """
        if self.start == self.end:
            return None
        remainder = (address - self.start) // self.itemsize
        index = [0] * max(len(self.shape), 1)
        dims = [dim for dim, stride in enumerate(self.strides) if stride and (self.shape[dim] != 1 or dim == 0)]
        for dim in sorted(dims, key=lambda dim: -self.strides[dim]):
            if self.shape[dim] != 1 or self.strides[dim] * self.itemsize >= self.end - self.start:
                index[dim], remainder = divmod(remainder, self.strides[dim])
        if remainder and dims and any(size > 1 for size in self.shape):  # Between two elements of a strided row.
            return None
        index[-1] += remainder
        return tuple(index)


def count_span_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


Geometry = tuple[int, tuple[int, ...], tuple[int, ...], int, int, int]
"""Data pointer, shape, strides, item size, storage pointer and storage size. Much cheaper to build than an `Extent`."""


def get_tensor_geometry(tensor: torch.Tensor, storage: torch.UntypedStorage) -> Geometry:
    shape = tuple(tensor.shape)  # The garbage collector stops tracking a plain tuple of integers, but not a `Size`.
    return tensor.data_ptr(), shape, tensor.stride(), tensor.itemsize, storage.data_ptr(), storage.nbytes()


def move_geometry(geometry: Geometry, storage_start: int) -> Geometry:
    """Return the geometry of the same view of a storage at the address `storage_start`."""
    start, shape, strides, itemsize, previous_start, storage_size = geometry
    return start - previous_start + storage_start, shape, strides, itemsize, storage_start, storage_size


def compute_extent(geometry: Geometry) -> Extent:
    start, shape, strides, itemsize, storage_start, storage_size = geometry
    itemsize = int(itemsize)  # This pins a traced integer, so that byte offsets stay linear.
    start, storage_start = (
        (start, storage_start) if start and storage_start else (EMPTY_ADDRESS, storage_start or EMPTY_ADDRESS)
    )
    end = max(min(start + count_span_elements(shape, strides) * itemsize, storage_start + storage_size), start)
    return Extent(start, end, storage_start, storage_start + storage_size, shape, strides, itemsize)


def get_tensor_extent(tensor: torch.Tensor) -> Extent:
    return compute_extent(get_tensor_geometry(tensor, tensor.untyped_storage()))


def find_overlapping_spans(*spans: tuple[int, int, int]) -> tuple[tuple[int, int], ...]:
    """Return pairs of keys that connect, directly or transitively, all `(start, end, key)` spans that overlap."""
    pairs, max_end, max_end_key = [], 0, 0
    for start, end, key in sorted(spans):
        if start < max_end and start < end:
            pairs.append((max_end_key, key))
        if end > max_end:
            max_end, max_end_key = end, key
    return tuple(pairs)


def find_overlapping_pairs(extents: Mapping[int, Extent]) -> tuple[tuple[int, int], ...]:
    return find_overlapping_spans(*((extent.start, extent.end, key) for key, extent in extents.items()))
