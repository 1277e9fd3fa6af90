"""The state of a launch and of each program, and the programs' access path to global memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.memory import Memory, Region, UnmappedAccess
from tritonkit.compiler.executor.values import Array, get_array_bounds, to_bits
from tritonkit.compiler.ir.nodes import Op


class Observer(Protocol):
    def observe_access(
        self, op: Op, program_index: int, addresses: Array, low: int, high: int, stored: Array | None
    ) -> Array | None:
        """Observe a global access before it executes. Return a mask of the elements that may proceed, or None for all.

        `low` and `high` are the minimum and maximum of `addresses`. `stored` has the values of a store, and is None for
        other accesses.
        """


@dataclass
class BoundsFilter:
    """An observer that suppresses misaligned and out-of-bounds elements without reporting them."""

    memory: Memory

    def observe_access(
        self, op: Op, program_index: int, addresses: Array, low: int, high: int, stored: Array | None
    ) -> Array:
        itemsize = op.operands[0].type.pointee.itemsize
        return (self.memory.find_region_indices(addresses, itemsize) >= 0) & (addresses % itemsize == 0)


@dataclass
class Machine:
    """The state that all programs of one launch share."""

    grid: tuple[int, int, int]
    memory: Memory
    observer: Observer | None = None
    parameters: Sequence[Any] = ()
    change_count: int = 0  # Incremented by every event that could unblock a waiting program.
    acquire_counts: Counter[int] = field(default_factory=Counter)  # By address.
    polled_bytes: set[int] = field(default_factory=set)  # Only a change to these bytes can unblock a program.
    _polled_range: tuple[int, int] = (1 << 63, -1)  # The lowest and the highest of `polled_bytes`.

    def watch_addresses(self, pointer: Any, itemsize: int) -> None:
        """Add the elements at `pointer`, which control a polling loop, to `polled_bytes`."""
        addresses = np.asarray(pointer).reshape(-1).tolist()
        if not self.polled_bytes.issuperset(addresses):
            self.polled_bytes.update(address + byte for address in addresses for byte in range(itemsize))
            low, high = self._polled_range
            self._polled_range = min(low, *addresses), max(high, max(addresses) + itemsize - 1)

    def count_changes(self, addresses: Array, old: Array, new: Array) -> None:
        """Increment `change_count` if an element that differs between `old` and `new` overlaps `polled_bytes`."""
        low, high = get_array_bounds(addresses)
        if high + old.itemsize <= self._polled_range[0] or low > self._polled_range[1]:
            return
        if len(addresses) == 1:
            changed_bytes: Iterable[int] = range(low, low + old.itemsize) if old.tobytes() != new.tobytes() else ()
        else:
            changed = addresses[to_bits(old) != to_bits(new)]
            changed_bytes = (changed[:, None] + np.arange(old.itemsize)).reshape(-1).tolist()
        self.change_count += not self.polled_bytes.isdisjoint(changed_bytes)


@dataclass
class Program:
    """The state of one program. `index` is its linear index in the grid."""

    machine: Machine
    index: int
    id: tuple[int, int, int]
    barriers: list[Any] = field(default_factory=list)
    tensor_maps: dict[int, Any] = field(default_factory=dict)
    tool_state: Any = None  # Used by the ops that a tool inserted.

    def _split_access(
        self, op: Op, addresses: Array, dtype: np.dtype[Any], stored: Array | None = None
    ) -> list[tuple[Region, Array, Any]]:
        """Return the elements that the observer allows as (region, indices in the region, selection of `addresses`)."""
        if not addresses.size:
            return []
        memory, observer, itemsize = self.machine.memory, self.machine.observer, dtype.itemsize
        low, high = get_array_bounds(addresses)
        allowed_mask = (
            None if observer is None else observer.observe_access(op, self.index, addresses, low, high, stored)
        )
        if allowed_mask is not None:
            allowed_indices = np.flatnonzero(allowed_mask)
            addresses = addresses[allowed_indices]
            if not allowed_indices.size:
                return []
            low, high = get_array_bounds(addresses)
        if (low | high) % itemsize:
            raise KernelFailed(f"{op.name} used an address that is not a multiple of its element size, {itemsize}")
        if allowed_mask is None and (region := memory.find_region(low, high + itemsize)):
            indices = (
                np.array([(low - region.start) // itemsize])
                if len(addresses) == 1
                else region.to_indices(addresses, itemsize)
            )
            return [(region, indices, slice(None))]
        try:
            selections = list(memory.split_by_region(addresses, low, high, itemsize))
        except UnmappedAccess as error:
            error.op = op
            raise
        return [
            (
                region,
                region.to_indices(addresses[selection], itemsize),
                selection if allowed_mask is None else allowed_indices[selection],
            )
            for region, selection in selections
        ]

    def read_global(self, op: Op, addresses: Array, dtype: np.dtype[Any]) -> Array:
        """Load the elements at `addresses`. An element that the observer suppresses reads as zero."""
        values = None
        for region, indices, selection in self._split_access(op, addresses, dtype):
            if len(indices) == len(addresses):
                return region.get_elements(dtype).take(indices)
            values = np.zeros(len(addresses), dtype) if values is None else values
            values[selection] = region.get_elements(dtype).take(indices)
        return np.zeros(len(addresses), dtype) if values is None else values

    def write_global(self, op: Op, addresses: Array, values: Array) -> None:
        for region, indices, selection in self._split_access(op, addresses, values.dtype, values):
            elements = region.get_elements(values.dtype)
            if self.machine.polled_bytes:
                self.machine.count_changes(addresses[selection], elements[indices], values[selection])
            elements[indices] = values[selection]
            region.is_dirty = True

    def update_global(self, op: Op, addresses: Array, old: Array, apply: Callable[[Array, Array, Any], Array]) -> None:
        """Perform an atomic access. `apply(elements, indices, selection)` updates memory and returns the old values."""
        for region, indices, selection in self._split_access(op, addresses, old.dtype):
            elements = region.get_elements(old.dtype)
            previous = elements[indices]
            old[selection] = apply(elements, indices, selection)
            region.is_dirty = True
            if self.machine.polled_bytes:
                self.machine.count_changes(addresses[selection], previous, elements[indices])
