"""Buffers as byte ranges after allocation, and the regions of them that views select."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.locations import get_variable_name
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.types import Type

SHARED_SPACE = "shared"
_TMEM_COLUMN_BYTES = 512  # 128 lanes of 32 bits.

Box = tuple[tuple[int, int], ...]
"""A half-open range of element indices for each dimension."""


def intersect_boxes(first: Box, second: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def _subtract_boxes(box: Box, removed_boxes: Iterable[Box]) -> list[Box]:
    """Return disjoint, nonempty boxes that hold the elements of `box` which are in none of `removed_boxes`."""
    parts = [box]
    for removed in removed_boxes:
        parts = [
            remainder
            for part in parts
            for dim, ((low, high), (removed_low, removed_high)) in enumerate(zip(part, removed, strict=True))
            for side in ((low, min(high, removed_low)), (max(low, removed_high), high))
            for remainder in [(*intersect_boxes(part, removed)[:dim], side, *part[dim + 1 :])]
            if all(start < end for start, end in remainder)
        ]
    return parts


def _compute_padding_bytes(module: Module, type: Type) -> int:
    """Return the padding in a buffer of `type`. `[128:+8]` adds 8 elements after every 128 but the last."""
    encoding = module.resolve_alias(type.encoding)
    if "partitioned_shared" in encoding:
        raise UnsupportedKernel("a buffer is split over several partitions of the LDS")
    pairs = re.findall(r"(\d+):\+(\d+)", encoding)
    return sum((type.element_count - 1) // int(interval) * int(pad) for interval, pad in pairs) * type.itemsize


@dataclass(frozen=True, eq=False)
class Buffer:
    index: int
    name: str
    space: str
    start: int
    end: int
    type: Type
    cluster: Cluster
    is_paddable: bool  # Whether a product may read its unwritten elements. See `analysis/padded_buffers.py`.

    @staticmethod
    def from_allocation(index: int, cluster: Cluster, op: Op, *, is_paddable: bool) -> Buffer:
        space, start = SHARED_SPACE, op.get_integer("allocation.offset")
        if op.name == "ttng.tmem_alloc":  # Buffers of 64 rows can share columns by taking alternate rows.
            space = f"tensor memory from row {op.get_integer('tensor_memory_row_offset')}"
            start = op.get_integer("tensor_memory_col_offset") * _TMEM_COLUMN_BYTES
        type = op.result.type
        end = start + cluster.get_bytes_per_block(type) + _compute_padding_bytes(cluster.module, type)
        name = get_variable_name(cluster.module, op.location) or f"buffer {index}"
        return Buffer(index, name, space, start, end, type, cluster, is_paddable)

    def overlaps(self, other: Buffer) -> bool:
        return self.space == other.space and self.start < other.end and other.start < self.end


def build_alias_rows(buffers: list[Buffer], skip_disjoint: bool) -> list[list[bool] | None]:
    """Return each buffer's row of the alias matrix. With `skip_disjoint`, a buffer that overlaps no other gets None."""
    sorted_buffers, overlapping = sorted(buffers, key=lambda buffer: (buffer.space, buffer.start)), set()
    last_ending = None
    for buffer in sorted_buffers:
        if last_ending and last_ending.overlaps(buffer):
            overlapping |= {last_ending, buffer}
        if not last_ending or (buffer.space, buffer.end) > (last_ending.space, last_ending.end):
            last_ending = buffer
    return [
        None if skip_disjoint and buffer not in overlapping else list(map(buffer.overlaps, buffers))
        for buffer in buffers
    ]


@dataclass(frozen=True)
class Region:
    """A box of elements in a frame. A frame is a buffer, or a reshape or reinterpretation of part of one.

    Swizzling scatters a box over the bytes of its tile. Regions of the same frame are therefore compared by their
    boxes, and other regions by the byte ranges of their enclosing tiles.
    """

    buffer: Buffer
    frame: tuple[int, Type]  # The frame's start offset and type.
    box: Box
    start: int
    end: int
    dims: tuple[int, ...] | None  # The frame dimension of each view dimension, or None after a reshape of a slice.
    stage_indices: tuple[int, ...] = ()
    is_exact: bool = True  # False for an unknown part of `box`, as a slice of a reinterpreted slice is.
    history_tag: Hashable = None  # Set only in the result of `get_separate_key`.

    def __hash__(self) -> int:
        return self.start

    @staticmethod
    def from_frame(buffer: Buffer, start: int, end: int, type: Type, stage_indices: tuple[int, ...] = ()) -> Region:
        """Return the region that covers a whole frame of `type` at bytes `start` to `end`."""
        box = tuple((0, size) for size in type.shape)
        return Region(buffer, (start, type), box, start, end, tuple(range(len(box))), stage_indices)

    def overlaps(self, other: Region) -> bool:
        if self.start >= other.end or other.start >= self.end:
            return False
        if not self._shares_frame(other):
            return True
        return all(a < d and c < b for (a, b), (c, d) in zip(self.box, other.box, strict=True))

    def _shares_frame(self, other: Region) -> bool:
        return self.buffer is other.buffer and self.frame == other.frame

    def contains(self, other: Region) -> bool:
        return self.is_exact and self._shares_frame(other) and intersect_boxes(self.box, other.box) == other.box

    def is_overlap_within(self, other: Region, covers: Collection[Region]) -> bool:
        """Return whether the exact regions `covers` together contain every byte that this one shares with `other`."""
        for base in (self, other):
            box = intersect_boxes(self.box, other.box) if self._shares_frame(other) else base.box
            if not _subtract_boxes(box, [cover.box for cover in covers if base._shares_frame(cover)]):
                return True
        filled_ranges = [((cover.start, cover.end),) for cover in covers if cover._is_tile_filled(covers)]
        return not _subtract_boxes(((max(self.start, other.start), min(self.end, other.end)),), filled_ranges)

    def has_bytes_outside(self, covers: Collection[Region]) -> bool:
        """Return whether this region certainly has a byte that is in none of `covers`."""
        if not self.is_exact:
            return False
        if all(map(self._shares_frame, overlapping := list(filter(self.overlaps, covers)))):
            return bool(_subtract_boxes(self.box, [cover.box for cover in overlapping]))
        if sum(cover._count_bytes() for cover in overlapping) < self._count_bytes():
            return True
        ranges = [((cover.start, cover.end),) for cover in overlapping]
        return self._is_tile_filled([self]) and bool(_subtract_boxes(((self.start, self.end),), ranges))

    def _count_bytes(self) -> int:
        return math.prod(high - low for low, high in self.box) * self.frame[1].itemsize

    def _is_tile_filled(self, regions: Collection[Region]) -> bool:
        """Return whether those of `regions` that have this one's enclosing tile hold all of its bytes."""
        peers = (
            each for each in regions if self._shares_frame(each) and (each.start, each.end) == (self.start, self.end)
        )
        boxes = [peer.box for peer in peers]
        parts = (part for index, box in enumerate(boxes) for part in _subtract_boxes(box, boxes[:index]))
        element_count = sum(math.prod(high - low for low, high in part) for part in parts)
        return element_count * self.frame[1].itemsize >= self.end - self.start

    def get_separate_key(self, tag: Hashable) -> Region:
        """Return the key of another history of this region, for writes that may leave some of it unchanged.

        A write replaces all accesses in the history that records it.
        """
        return replace(self, history_tag=tag)

    def _narrow_dimension(self, dim: int, offset: int, size: int, *, is_contiguous: bool) -> Region:
        if self.dims is None:
            return replace(self, is_exact=False)
        axis = self.dims[dim]
        low, high = self.box[axis]
        narrowed = replace(self, box=(*self.box[:axis], (low + offset, low + offset + size), *self.box[axis + 1 :]))
        step = (self.end - self.start) // (high - low)
        return (
            replace(narrowed, start=self.start + offset * step, end=self.start + (offset + size) * step)
            if is_contiguous
            else narrowed
        )

    def select_stage(self, stage_index: int, rank: int) -> Region:
        """Return stage `stage_index` of a multi-buffer, as a view with `rank` dimensions."""
        stage = self._narrow_dimension(0, stage_index, 1, is_contiguous=True)
        return replace(stage, dims=stage.dims and stage.dims[-rank:], stage_indices=(*self.stage_indices, stage_index))

    def select_window(self, box: Box) -> Region:
        region = self
        for dim, (low, high) in enumerate(box):
            region = region._narrow_dimension(dim, low, high - low, is_contiguous=False)
        return region

    def apply_view(self, op: Op) -> Region:
        source, result = op.operands[0].type, op.result.type
        match op.get_string("of"):
            case "ttg.memdesc_trans":
                return replace(self, dims=self.dims and tuple(self.dims[dim] for dim in op.get_integers("order")))
            case "ttng.tmem_subslice":
                dim, offset = op.get_integer("dim", default=-1), op.get_integer("offset", default=op.get_integer("N"))
                return self._narrow_dimension(
                    dim, offset, result.shape[dim], is_contiguous=dim in (-1, len(result.shape) - 1)
                )
            case "ttg.memdesc_subslice":
                limits = zip(op.get_integers("offsets"), result.shape, strict=True)
                return self.select_window(tuple((offset, offset + size) for offset, size in limits))
        frame_shape = self.frame[1].shape
        is_sliced = self.dims is None or any(self.box[dim] != (0, frame_shape[dim]) for dim in self.dims)
        if is_sliced:
            keeps_size = result.element_count * result.itemsize == source.element_count * source.itemsize
            return replace(self, dims=None, is_exact=self.is_exact and keeps_size)
        size = (
            (self.end - self.start) * result.element_count * result.itemsize // (source.element_count * source.itemsize)
        )
        return Region.from_frame(self.buffer, self.start, self.start + size, result, self.stage_indices)
