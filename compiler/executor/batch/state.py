"""The state of a batch of programs, and its access path to global memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from tritonkit.compiler.executor.batch.affine import (
    AffineTensor,
    get_bounds,
    get_term_bounds,
    materialize,
    split_into_blocks,
)
from tritonkit.compiler.executor.memory import Memory, Region
from tritonkit.compiler.executor.values import Array, broadcast_value, count_true, get_batch_shape
from tritonkit.compiler.ir.nodes import Op

_ZERO_INDEX = np.zeros((), np.int64)


class BatchAborted(Exception):
    """The launch must be rolled back, and its programs run one at a time."""


class BatchObserver(Protocol):
    """Raises `BatchAborted` for any access that may be a fault."""

    def tracks_programs(self, op: Op) -> bool:
        """Return whether the check of `op` depends on which program accesses an element."""

    def observe_blocks(self, op: Op, access: BlockAccess) -> bool:
        """Check `access` before it executes, or return False if it must be checked element by element."""

    def observe_elements(self, op: Op, access: ElementAccess, stored: Array | None) -> None:
        """Check `access` before it executes. `stored` has the values of a store."""


class UndoLog:
    """The previous contents of the memory that a launch has written. It takes about twice their regions at most."""

    def __init__(self) -> None:
        self._entries: dict[Region, list[tuple[Array, Any, Array]]] = {}
        self._byte_counts: dict[Region, int] = {}
        self._copied_regions: set[Region] = set()

    def save_elements(self, region: Region, view: Array, index: Array) -> None:
        """Save `view[index]`, where `view` aliases `region`, before it is written."""
        region.is_dirty = True
        if region in self._copied_regions:
            return
        entries, old = self._entries.setdefault(region, []), np.array(view[index], copy=None if index.ndim else True)
        entries.append((view, index, old))
        self._byte_counts[region] = self._byte_counts.get(region, 0) + old.nbytes + index.nbytes
        if self._byte_counts[region] > region.end - region.start:
            region_bytes = region.get_elements(np.dtype(np.uint8))
            entries.append((region_bytes, ..., region_bytes.copy()))
            self._copied_regions.add(region)

    def restore_memory(self) -> None:
        for entries in self._entries.values():
            for view, index, old in reversed(entries):
                view[index] = old


class ElementAccess:
    """The active elements of one access by a batch, in the order of programs and then of indices."""

    def __init__(self, batch: Batch, shape: tuple[int, ...], pointer: Any, mask: Any) -> None:
        self.batch, self._rank, self._shape = batch, len(shape), (len(batch.indices), *shape)
        self._active = None if mask is None else broadcast_value(mask, self._shape)
        self.addresses = self.gather_active(materialize(pointer))
        self.low, self.high = get_bounds(self.addresses)

    def gather_active(self, value: Any) -> Array:
        """Return the active elements of `value`, which has the access's shape."""
        elements = np.asarray(broadcast_value(value, self._shape))
        return elements.reshape(-1) if self._active is None else elements[self._active]

    def gather_by_program(self, values: Array) -> Array:
        """Return, for each active element, its program's item of `values`."""
        return self.gather_active(values.reshape(-1, *[1] * self._rank))

    def scatter_active(self, values: Array, other: Any) -> Array:
        """Return a tensor with `values` in its active elements, and `other` in the rest."""
        if self._active is None:
            return values.reshape(self._shape)
        result = np.full(self._shape, other, values.dtype)
        result[self._active] = values
        return result


class BlockAccess(NamedTuple):
    """An access to equally shaped blocks of one region. Its positions and strides are in elements."""

    batch: Batch
    region: Region
    low: int  # The lowest and the highest address.
    high: int
    first: int  # The lowest position of a block in the region.
    indices: Array  # The position of each block, relative to `first`.
    view_shape: tuple[int, ...]
    view_strides: tuple[int, ...]
    has_batch_axis: bool

    def view_blocks(self, elements: Array) -> Array:
        """Return a view of `elements`, an array over the region, with a block at each position from `first`."""
        itemsize = elements.itemsize
        strides = [stride * itemsize for stride in self.view_strides]
        return np.ndarray(self.view_shape, elements.dtype, elements.view(np.uint8), self.first * itemsize, strides)


@dataclass
class BatchMachine:
    """The state that all batches of one launch share."""

    grid: tuple[int, int, int]
    memory: Memory
    observer: BatchObserver | None
    parameters: Sequence[Any]
    undo_log: UndoLog = field(default_factory=UndoLog)
    access_count: int = 0  # Of global accesses that had an active element.


@dataclass
class Batch:
    """Programs that run in lockstep. Where they diverge, each path runs with a subset of the whole batch."""

    machine: BatchMachine
    indices: Array  # The linear index of each program in the grid.
    whole_size: int
    rows: Any = ...  # Selects these programs from the whole batch. Shared memory has a row for each of its programs.
    tool_state: dict[str, Array] = field(default_factory=dict)  # Used by the ops that a tool inserted.

    def select_programs(self, selection: Array) -> Batch:
        rows = selection if self.rows is ... else np.arange(self.whole_size)[self.rows][selection]
        is_contiguous = rows[-1] - rows[0] < len(rows)  # A slice selects without copying.
        index = slice(int(rows[0]), int(rows[-1]) + 1) if is_contiguous else rows
        return Batch(self.machine, self.indices[selection], self.whole_size, index, self.tool_state)

    def _find_region(self, low: int, high: int, itemsize: int) -> Region:
        self.machine.access_count += 1
        if (low | high) % itemsize or not (region := self.machine.memory.find_region(low, high + itemsize)):
            raise BatchAborted("the access is misaligned, or not inside one storage")
        return region

    def _locate_blocks(self, op: Op, pointer: AffineTensor, dtype: np.dtype[Any]) -> tuple[Region, Array, Array] | None:
        """Return the region, a view of it with one block at each element, and the indices of the accessed blocks.

        Return None if the access must be performed element by element.
        """
        itemsize, observer = dtype.itemsize, self.machine.observer
        starts, split = split_into_blocks(pointer)
        strides, sizes = pointer.strides[split:], pointer.sizes[split:]
        if math.gcd(*pointer.strides) % itemsize:
            return None
        (first, last), (before, after) = get_bounds(starts), get_term_bounds(strides, sizes)
        low, high = first + before, last + after
        if (low | high) % itemsize or not (region := self.machine.memory.find_region(low, high + itemsize)):
            return None
        access = BlockAccess(
            self,
            region,
            low,
            high,
            (first - region.start) // itemsize,
            (starts - first) >> itemsize.bit_length() - 1 if starts.ndim else _ZERO_INDEX,
            ((last - first) // itemsize + 1, *sizes),
            (1, *[stride // itemsize for stride in strides]),
            starts.ndim > split,
        )
        if observer and not observer.observe_blocks(op, access):
            return None
        self.machine.access_count += 1
        return region, access.view_blocks(region.get_elements(dtype)), access.indices

    def _locate_elements(
        self, op: Op, access: ElementAccess, dtype: np.dtype[Any], stored: Array | None = None
    ) -> tuple[Region, Array, Array]:
        if self.machine.observer:
            self.machine.observer.observe_elements(op, access, stored)
        region = self._find_region(access.low, access.high, dtype.itemsize)
        return region, region.get_elements(dtype), region.to_indices(access.addresses, dtype.itemsize)

    def read_global(
        self, op: Op, shape: tuple[int, ...], dtype: np.dtype[Any], pointer: Any, mask: Any, other: Any
    ) -> Any:
        if (mask := _simplify_mask(mask)) is np.False_:
            return other
        if (box := _find_box(pointer, mask, shape)) and (location := self._locate_blocks(op, box.pointer, dtype)):
            _, blocks, indices = location
            # NumPy's order of summation depends on the memory order, which must be that of the serial executor.
            values = np.ascontiguousarray(blocks[indices]) if indices.ndim else blocks[0].copy()
            if mask is None:
                return values
            batch_shape = max(get_batch_shape(value, len(shape)) for value in (values, other))
            result = np.full(batch_shape + shape, other, dtype)
            result[box.selection] = values
            return result
        is_tracked = self.machine.observer and self.machine.observer.tracks_programs(op)
        is_uniform = not any(_has_batch_axis(value, len(shape)) for value in (pointer, mask, other))
        batch = self.select_programs(np.zeros(1, np.intp)) if is_uniform and not is_tracked else self
        access = ElementAccess(batch, shape, pointer, mask)
        _, elements, indices = self._locate_elements(op, access, dtype)
        values = access.scatter_active(elements.take(indices), other)
        return values if batch is self else values[0]

    def write_global(self, op: Op, shape: tuple[int, ...], pointer: Any, value: Any, mask: Any) -> None:
        if (mask := _simplify_mask(mask)) is np.False_:
            return
        if (box := _find_box(pointer, mask, shape)) and (location := self._locate_blocks(op, box.pointer, value.dtype)):
            stored = value if mask is None else broadcast_value(value, shape)[box.selection]
            # If addresses repeat, the value may have elements that the blocks lack.
            if location[2].size * math.prod(location[1].shape[1:]) == len(self.indices) * math.prod(box.shape):
                self.machine.undo_log.save_elements(*location)
                location[1][location[2]] = stored
                return
        access = ElementAccess(self, shape, pointer, mask)
        value = access.gather_active(value)
        location = self._locate_elements(op, access, value.dtype, value)
        self.machine.undo_log.save_elements(*location)
        location[1][location[2]] = value

    def update_global(
        self, op: Op, ufunc: np.ufunc, shape: tuple[int, ...], pointer: Any, value: Any, mask: Any
    ) -> None:
        """Perform an atomic access whose result is unused."""
        if (mask := _simplify_mask(mask)) is not np.False_:
            access = ElementAccess(self, shape, pointer, mask)
            region, elements, indices = self._locate_elements(op, access, value.dtype)
            self.machine.undo_log.save_elements(region, elements, indices)
            ufunc.at(elements, indices, access.gather_active(value))


class _Box(NamedTuple):
    """A rectangular part of an access: its addresses, its shape, and its index in the access's values."""

    pointer: AffineTensor
    shape: tuple[int, ...]
    selection: tuple[Any, ...]


def _find_box(pointer: Any, mask: Any, shape: tuple[int, ...]) -> _Box | None:
    """Return the active elements of an affine access if they are one box, the same in all programs."""
    if not isinstance(pointer, AffineTensor):
        return None
    if mask is None:
        return _Box(pointer, shape, (...,))
    ranges = []
    for axis in range(-len(shape), 0):
        (active,) = mask.any(tuple(other for other in range(-mask.ndim, 0) if other != axis)).nonzero()
        ranges.append(slice(0, shape[axis]) if mask.shape[axis] == 1 else slice(int(active[0]), int(active[-1]) + 1))
    if not mask[..., *ranges].all():
        return None
    return _Box(pointer.slice_axes(ranges), tuple(each.stop - each.start for each in ranges), (..., *ranges))


def _has_batch_axis(value: Any, rank: int) -> bool:
    return value is not None and bool(get_batch_shape(value.base if isinstance(value, AffineTensor) else value, rank))


def _simplify_mask(mask: Any) -> Any:
    """Return None if every element of `mask` is active, `np.False_` if none is, and otherwise `mask`."""
    if mask is None or (count := count_true(mask)) == mask.size:
        return None
    return mask if count else np.False_
