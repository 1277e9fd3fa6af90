"""Global accesses as the hardware sees them: vectors of lanes, grouped into requests."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import Access, AccessKind, PointerAccess
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.performance.counts import Counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES, MAX_VECTOR_BYTES
from tritonkit.compiler.performance.transactions import INACTIVE, count_global_transactions, measure_contiguous_bytes


@dataclass(frozen=True, eq=False)
class AccessSite:
    """An op that accesses global memory."""

    access: Access
    layout: Layout | None  # None for a scalar or a tile transfer.
    instruction_count: int  # Per thread, in the lowered code.
    warp_count: int
    warp_size: int
    origins: frozenset[int]  # The indices of the parameters that it may address.

    @property
    def is_load(self) -> bool:
        return self.access.kind is AccessKind.LOAD

    @property
    def itemsize(self) -> int:
        return self.access.element_type.itemsize

    @property
    def max_vector_bytes(self) -> int:
        """The widest vector that the elements of one thread could fill."""
        return min((self.layout.elements_per_thread if self.layout else 1) * self.itemsize, MAX_VECTOR_BYTES)

    @property
    def vector_bytes(self) -> int:
        if not self.layout:
            return self.itemsize
        length = max(self.layout.elements_per_thread // max(self.instruction_count, 1), 1)
        return min(length, self.layout.get_contiguous_registers()[1]) * self.itemsize

    @property
    def fastest_dim(self) -> int:
        """The dimension along which a thread's adjacent registers lie, or else adjacent lanes."""
        assert self.layout
        dim, length = self.layout.get_contiguous_registers()
        bases = (basis for basis in self.layout.lanes if any(basis))
        return dim if length > 1 else int(np.argmax(next(bases, (0,))))

    @functools.cached_property
    def _request_elements(self) -> Array:
        """The flat index of the first element of each lane's vector, with a row per request."""
        if not self.layout:  # Every warp loads a scalar, and one thread writes it.
            return np.zeros((self.warp_count if self.is_load else 1, 1), np.int64)
        assert isinstance(self.access, PointerAccess)
        elements = self.layout.list_elements(self.access.pointer.type.shape)[..., :: self.vector_bytes // self.itemsize]
        requests = elements.reshape(-1, self.warp_size, elements.shape[-1]).swapaxes(1, 2).reshape(-1, self.warp_size)
        return requests if self.is_load else np.unique(requests, axis=0)  # Warps that hold copies do not write.

    def measure_access(self, pointer: Any, mask: Any) -> Counts:
        """Return the counts of one execution with the executor values `pointer` and `mask`."""
        if not isinstance(self.access, PointerAccess):
            byte_count = self.access.tile.type.element_count * self.itemsize * (mask is None or bool(mask))
            return Counts(
                requested_bytes=byte_count,
                transferred_bytes=byte_count,
                transferred_lines=byte_count / CACHE_LINE_BYTES,
            )
        addresses = pointer if mask is None else np.where(mask, pointer, INACTIVE)
        flat_addresses = np.broadcast_to(addresses, self.access.pointer.type.shape).reshape(-1)
        return count_global_transactions(
            flat_addresses[self._request_elements], self.vector_bytes, is_load=self.is_load
        )

    def measure_contiguity(self, pointer: Any) -> int:
        """Return the bytes of the widest vector that the addresses `pointer` would permit, whatever their alignment."""
        if not self.layout or not isinstance(self.access, PointerAccess):
            return self.itemsize
        addresses = np.broadcast_to(pointer, self.access.pointer.type.shape)
        return min(measure_contiguous_bytes(addresses, self.fastest_dim, self.itemsize), self.max_vector_bytes)
