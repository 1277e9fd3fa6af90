"""Global memory: the storages of torch tensors, mapped at their real addresses."""

from __future__ import annotations

import bisect
import ctypes
import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.ir.nodes import Op


class UnmappedAccess(KernelFailed):
    """A kernel accessed an address that is outside every tensor. `op` is the access, if it is known."""

    op: Op | None = None


class Region:
    """The address range of one storage, or of several that overlap.

    GPU storage is copied to the host at the first access, and copied back if the region is dirty.
    """

    def __init__(self, storage: torch.UntypedStorage, is_private: bool) -> None:
        self._is_private = is_private
        self.start: int = storage.data_ptr()
        self.end: int = self.start + storage.nbytes()
        self.is_dirty = False
        self._storages = [storage]
        self._views: dict[np.dtype[Any], Array] = {}

    def merge_region(self, other: Region) -> None:
        self.end = max(self.end, other.end)
        self._storages += other._storages

    @functools.cached_property
    def _host_copy(self) -> torch.UntypedStorage | None:
        if self._storages[0].device.type == "cpu" and not self._is_private:
            return None
        host_copy = torch.UntypedStorage(self.end - self.start, device="cpu")
        for storage in self._storages:
            self._slice_host_copy(host_copy, storage).copy_(storage)
        return host_copy

    def _slice_host_copy(self, host_copy: torch.UntypedStorage, storage: torch.UntypedStorage) -> Any:
        offset = storage.data_ptr() - self.start
        return host_copy[offset : offset + storage.nbytes()]

    def write_back(self) -> None:
        if self.is_dirty and self._host_copy is not None:
            for storage in self._storages:
                storage.copy_(self._slice_host_copy(self._host_copy, storage))

    def get_elements(self, dtype: np.dtype[Any]) -> Array:
        """Return a view of the aligned `dtype` elements that lie entirely inside the region."""
        if (view := self._views.get(dtype)) is None:
            padding = -self.start % dtype.itemsize
            host_address = self.start if self._host_copy is None else self._host_copy.data_ptr()
            byte_count = max(self.end - self.start - padding, 0)
            view = self._views[dtype] = np.frombuffer(
                (ctypes.c_uint8 * byte_count).from_address(host_address + padding), dtype, byte_count // dtype.itemsize
            )
        return view

    def to_indices(self, addresses: Array, itemsize: int) -> Array:
        """Convert `addresses` to indices into the array that `get_elements` returns."""
        return (addresses - self.start) >> (itemsize.bit_length() - 1)


class Memory:
    def __init__(self, storages: Iterable[torch.UntypedStorage], *, is_private: bool = False) -> None:
        """With `is_private`, accesses go to a copy, and the tensors change only in `write_back`."""
        self.regions: list[Region] = []
        for region in sorted((Region(storage, is_private) for storage in storages), key=lambda region: region.start):
            if self.regions and region.start < self.regions[-1].end:
                self.regions[-1].merge_region(region)
            elif region.start < region.end:
                self.regions.append(region)
        self._starts = [region.start for region in self.regions]

    def find_region(self, start: int, end: int) -> Region | None:
        """Return the region that contains all of `[start, end)`, or None."""
        index = bisect.bisect_right(self._starts, start) - 1
        return self.regions[index] if index >= 0 and end <= self.regions[index].end else None

    def find_region_indices(self, addresses: Array, itemsize: int) -> Array:
        """Return the index of the region that contains each element, or -1."""
        index = np.searchsorted(self._starts, addresses, side="right") - 1
        ends = np.array([*(region.end for region in self.regions), 0])
        return np.where(addresses <= ends[index] - itemsize, index, -1)

    def split_by_region(self, addresses: Array, low: int, high: int, itemsize: int) -> Iterator[tuple[Region, Any]]:
        """Yield each region that `addresses` access, with a NumPy index that selects the addresses inside it."""
        if region := self.find_region(low, high + itemsize):
            yield region, slice(None)
            return
        region_indices = self.find_region_indices(addresses, itemsize)
        if region_indices.min() < 0:
            raise UnmappedAccess(
                f"the kernel accessed {int(addresses[region_indices.argmin()]):#x}, which is outside every tensor"
            )
        for index in np.unique(region_indices):
            yield self.regions[index], region_indices == index

    def write_back(self) -> None:
        for region in self.regions:
            region.write_back()


def find_live_storages() -> list[torch.UntypedStorage]:
    """Return the storage of every dense tensor that the garbage collector tracks."""
    objects = gc.get_objects()
    tensor_types = {
        object_type
        for object_type in set(map(type, objects))
        if issubclass(object_type, (torch.Tensor, torch.UntypedStorage))
    }
    storages = []
    for instance in (candidate for candidate in objects if type(candidate) in tensor_types):
        try:
            storage = instance.untyped_storage() if isinstance(instance, torch.Tensor) else instance
            if storage.device.type in ("cpu", "cuda") and storage.data_ptr():
                storages.append(storage)
        except RuntimeError:  # Sparse tensors and wrapper subclasses have no memory of their own.
            continue
    return storages
