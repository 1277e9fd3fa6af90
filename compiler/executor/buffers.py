"""The executor's representation of views of shared and tensor memory.

By default a view is a NumPy view of an array with the buffer's logical shape. If the kernel reshapes views, it is an
`OffsetView`, which holds the offset of each element in that array. If the kernel reinterprets the buffer, the array
also has the byte layout that the buffer has on the GPU.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.registry import make_unsupported_error
from tritonkit.compiler.executor.values import Array, allocate_poisoned, to_dtype
from tritonkit.compiler.ir.nodes import Module, Op, parse_integers
from tritonkit.compiler.ir.ops import SourceOp
from tritonkit.compiler.ir.types import Kind, Type

_TMEM_LANE_COUNT, _TMEM_COLUMN_BYTES = 128, 4  # Tensor memory has 128 lanes (rows) of 4-byte columns.
_MAX_TMA_BOX_SIZE = 256  # In elements, along any dimension.


class OffsetView(np.ndarray[Any, Any]):
    """An array of indices into `elements`. Slicing, transposing or reshaping it gives a view of the same storage."""

    elements: Array

    def __array_finalize__(self, source: Any) -> None:
        self.elements = getattr(source, "elements", source)

    @staticmethod
    def allocate(byte_offsets: Array, type: Type) -> OffsetView:
        return OffsetView._from_storage(
            allocate_poisoned((int(byte_offsets.max()) // 8 + 1,), np.dtype(np.int64)), byte_offsets, type
        )

    @staticmethod
    def _from_storage(storage: Array, byte_offsets: Array, type: Type) -> OffsetView:
        offsets = (byte_offsets // type.itemsize).view(OffsetView)
        offsets.elements = storage.view(to_dtype(type))
        return offsets

    def reinterpret_as(self, byte_offsets: Array, type: Type) -> OffsetView:
        offsets = OffsetView._from_storage(self.elements, byte_offsets + int(self.min()) * self.elements.itemsize, type)
        if offsets.max() >= len(offsets.elements):
            raise KernelFailed(f"the kernel reinterpreted a buffer as {type}, which extends past its allocation")
        return offsets


def read_view(view: Array) -> Array:
    """Return the elements of `view`. The result may alias the buffer, so do not modify or retain it."""
    return view.elements[np.asarray(view)] if isinstance(view, OffsetView) else view


def write_view(view: Array, values: Any) -> None:
    if isinstance(view, OffsetView):
        view.elements[np.asarray(view)] = values
    else:
        view[...] = values


@functools.lru_cache(maxsize=64)
def find_reinterpreted_allocations(module: Module) -> set[Op]:
    """Return the allocation and view ops from which the operand of a `ttg.memdesc_reinterpret` derives."""
    worklist = [SourceOp(op).source for op in module.top.walk() if op.name == "ttg.memdesc_reinterpret"]
    flow, producers = Flow(module), set[Op]()
    for view in worklist:
        for op in {root.producer for root in flow.find_roots(view) if root.producer} - producers:
            producers.add(op)
            worklist += [operand for operand in op.operands if operand.type.kind is Kind.MEMDESC]
    return producers


def compute_row_major_offsets(type: Type) -> Array:
    """Return the byte offset of each element of `type` in row-major order."""
    return np.arange(type.element_count).reshape(type.shape) * type.itemsize


def _compute_swizzled_offsets(shape: tuple[int, ...], fields: dict[str, list[int]]) -> Array:
    """Return element offsets for a `swizzled_shared` encoding with the parameters `fields`."""
    order, (vector_size,), (rows_per_phase,), (phase_count,) = (
        fields[name] for name in ("order", "vec", "perPhase", "maxPhase")
    )
    index = list(np.indices(shape))
    if len(order) > 1:
        index[order[0]] ^= index[order[1]] // rows_per_phase % phase_count * vector_size % shape[order[0]]
    return np.ravel_multi_index([index[dim] for dim in order[::-1]], [shape[dim] for dim in order[::-1]])


def _compute_tma_box_offsets(shape: tuple[int, ...], swizzle_bytes: int, itemsize: int) -> Array:
    """Return element offsets for boxes `swizzle_bytes` wide, in which each row's 16-byte chunks are permuted."""
    row_count = math.prod(shape[:-1])
    box_width = swizzle_bytes // itemsize or min(shape[-1], _MAX_TMA_BOX_SIZE)
    row, column = np.indices((row_count, shape[-1]))
    swizzle = (row * swizzle_bytes >> 7) % (swizzle_bytes // 16) * 16 // itemsize if swizzle_bytes else 0
    return ((column // box_width * row_count + row) * box_width + (column % box_width ^ swizzle)).reshape(shape)


def _compute_tmem_offsets(shape: tuple[int, ...], block_width: int, stride: int) -> Array:
    """Return byte offsets in tensor memory, for elements that are `stride` bytes apart within a lane."""
    row, column = np.indices(shape)
    block_width = min(block_width, shape[1])
    lane_offset = (
        (column // block_width * (shape[0] // _TMEM_LANE_COUNT) + row // _TMEM_LANE_COUNT) * block_width
        + column % block_width
    ) * stride
    return (
        lane_offset // _TMEM_COLUMN_BYTES * _TMEM_LANE_COUNT + row % _TMEM_LANE_COUNT
    ) * _TMEM_COLUMN_BYTES + lane_offset % _TMEM_COLUMN_BYTES


def compute_byte_offsets(module: Module, type: Type) -> Array:
    """Return the offset of each element of `type` from the view's first byte. Leading dimensions index whole tiles."""
    encoding, itemsize = module.resolve_alias(type.encoding), type.itemsize
    fields = {name: parse_integers(value) for name, value in re.findall(r"(\w+) = (\[.*?\]+|\d+)", encoding)}
    if module.top.get_integer("ttg.num-ctas") > 1 or "fp4Padded = true" in encoding:
        raise make_unsupported_error("a reinterpreted buffer that is padded or belongs to a cluster")
    if "swizzled_shared" in encoding:
        tile = _compute_swizzled_offsets(type.shape[-len(fields["order"]) :], fields) * itemsize
    elif "nvmma_shared" in encoding:
        shape, (swizzle_bytes,) = type.shape[-fields.get("rank", [2])[0] :], fields["swizzlingByteWidth"]
        if "transposed = true" in encoding:
            box = _compute_tma_box_offsets(
                (min(math.prod(shape[1:]), _MAX_TMA_BOX_SIZE), shape[0]), swizzle_bytes, itemsize
            )
            boxes = np.arange(0, math.prod(shape), box.size)[:, None, None] + box
            tile = boxes.reshape(-1, shape[0]).T * itemsize
        else:
            tile = _compute_tma_box_offsets(shape, swizzle_bytes, itemsize) * itemsize
    elif fields.get("blockM") == [_TMEM_LANE_COUNT]:
        tile = _compute_tmem_offsets(type.shape[-2:], fields["blockN"][0], fields["colStride"][0] * itemsize)
    else:
        raise make_unsupported_error(f"a reinterpreted buffer with the encoding {encoding.partition('<')[0]}")
    tile_offsets = np.arange(type.element_count // tile.size) * (1 << int(tile.max()).bit_length())
    return (tile_offsets[:, None] + tile.reshape(-1)).reshape(type.shape)
