"""Tensor descriptors and TMA transfers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.executor.buffers import OffsetView, read_view, write_view
from tritonkit.compiler.executor.im2col import PixelBox
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.ops.barriers import update_barrier
from tritonkit.compiler.executor.ops.memory import combine_atomically
from tritonkit.compiler.executor.registry import CallKind, Function, implements, make_unsupported_error
from tritonkit.compiler.executor.values import Array, to_bits
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import TensorMapCreateOp, TransferOp

_ROW_ALIGNMENT = 16


class TensorMap(NamedTuple):
    """The executor's value for a tensor descriptor. `base` is the address of the tensor's first element."""

    base: int
    shape: Sequence[int]
    strides: Sequence[int]  # In elements.
    pads_with_nan: bool
    is_enabled: bool = True  # A TDM descriptor holds the predicate of its transfers.
    pixel_box: PixelBox | None = None  # Of an im2col descriptor.

    def compute_tile_addresses(
        self, origin: Sequence[Any], block_shape: tuple[int, ...], itemsize: int
    ) -> tuple[Array, tuple[slice, ...]]:
        """Return the addresses of the in-bounds elements of the block at `origin`, and their slices of the block."""
        addresses, window = np.array(self.base), []
        for start, length, size, stride in zip(map(int, origin), block_shape, self.shape, self.strides, strict=True):
            first = min(max(-start, 0), length)
            end = max(min(size - start, length), first)
            addresses = addresses[..., None] + np.arange(start + first, start + end) * (stride * itemsize)
            window.append(slice(first, end))
        return addresses, tuple(window)

    def extend_rows(self, itemsize: int) -> "TensorMap":
        """Return a copy with the bounds of a TMA store, which rounds each row up to a multiple of 16 bytes."""
        return self._replace(shape=(*self.shape[:-1], self.shape[-1] + -self.shape[-1] % (_ROW_ALIGNMENT // itemsize)))

    def compute_row_ranges(
        self, origin: Sequence[int], block_shape: tuple[int, ...], itemsize: int
    ) -> tuple[Array, int]:
        """Return the start address of each in-bounds row of the block at `origin`, and the row length in bytes.

        If the innermost stride is not 1, each element is a separate row.
        """
        if self.strides[-1] != 1:
            return self.compute_tile_addresses(origin, block_shape, itemsize)[0].reshape(-1), itemsize
        first = max(origin[-1], 0)
        length = max(min(origin[-1] + block_shape[-1], self.shape[-1]) - first, 0)
        return self.compute_tile_addresses((*origin[:-1], first), (*block_shape[:-1], 1), itemsize)[0].reshape(
            -1
        ), length * itemsize


@implements("ttg.global_scratch_alloc")
def _build_scratch_alloc(op: Op) -> Function:
    """Scratch memory holds only tensor maps, which are stored in `Program.tensor_maps`, so any unique address works."""
    op_index = list(op.module.top.walk()).index(op)
    return lambda: np.int64(-(op_index + 1) << 32)


@implements("ttng.tensormap_create", call_kind=CallKind.PROGRAM)
def _build_tensormap_create(op: Op) -> Function:
    rank, itemsize = len(TensorMapCreateOp(op).shape), TensorMapCreateOp(op).base.type.pointee.itemsize

    def create(program: Program, address: Any, base: Any, *geometry: Any) -> None:
        # The op lists dimensions innermost first, and gives the outer strides in bytes.
        shape = [int(size) for size in geometry[rank : 2 * rank]]
        strides = [1, *(int(stride) // itemsize for stride in geometry[2 * rank : 3 * rank - 1])]
        program.tensor_maps[int(address)] = TensorMap(
            int(base), shape[::-1], strides[::-1], op.get_integer("fill_mode") == 1
        )

    return create


@implements("ttng.reinterpret_tensor_descriptor", call_kind=CallKind.PROGRAM)
def _build_tensormap_lookup(_: Op) -> Function:
    def get_tensor_map(program: Program, address: Any) -> Any:
        if int(address) not in program.tensor_maps:
            raise make_unsupported_error("a tensor descriptor that was encoded outside the kernel")
        return program.tensor_maps[int(address)]

    return get_tensor_map


def load_tile(
    program: Program, op: Op, source: TensorMap, origin: Sequence[Any], block_shape: tuple[int, ...], buffer: Array
) -> None:
    """Copy the block of `source` at `origin` into `buffer`, and pad the out-of-bounds elements."""
    dtype = (buffer.elements if isinstance(buffer, OffsetView) else buffer).dtype
    addresses, window = source.compute_tile_addresses(origin, block_shape, dtype.itemsize)
    tile = program.read_global(op, addresses.reshape(-1), dtype).reshape(addresses.shape)
    if tile.shape != block_shape:
        in_bounds, tile = tile, np.full(block_shape, np.nan if source.pads_with_nan else 0, dtype)
        tile[window] = in_bounds
    write_view(buffer, tile.reshape(buffer.shape))


def _load_pixels(program: Program, op: Op, source: TensorMap, operands: Sequence[Any], buffer: Array) -> None:
    """Run an im2col load, whose `operands` are its coordinates and then its offsets. Each row is one pixel."""
    assert source.pixel_box
    rank = len(source.shape)
    pixels = source.pixel_box.iterate_pixels(source.shape, operands[: rank - 1], operands[rank:])
    block_shape = (*[1] * (rank - 1), buffer.shape[1])
    for row, pixel in zip(range(len(buffer)), pixels, strict=False):
        load_tile(program, op, source, (*pixel, operands[rank - 1]), block_shape, buffer[row])


def compute_tile_store(
    target: TensorMap, origin: Sequence[Any], block_shape: tuple[int, ...], buffer: Array
) -> tuple[Array, Array]:
    """Return the in-bounds addresses and values of a store of `buffer` to the block of `target` at `origin`."""
    values = read_view(buffer)
    addresses, window = target.compute_tile_addresses(origin, block_shape, values.itemsize)
    return addresses.reshape(-1), values.reshape(block_shape)[window].reshape(-1)


@implements("ttng.async_tma_copy_global_to_local", "ttng.async_tma_gather", call_kind=CallKind.PROGRAM)
def _build_tma_load(op: Op) -> Function:
    cluster, transfer = Cluster(op.module), TransferOp(op)
    barrier_value, tile, block_shape = transfer.barrier, transfer.tile, transfer.descriptor.type.shape
    delivery_count = sum(
        not route.target & ~cluster.get_barrier_sharing_mask(barrier_value)
        for route in cluster.get_load_routes(op, tile)
    )
    byte_count = delivery_count * cluster.get_bytes_per_block(tile.type)

    def load(program: Program, source: TensorMap, *operands: Any) -> None:
        *origin, barrier, buffer, is_enabled = operands
        if not is_enabled:
            return
        if source.pixel_box:
            _load_pixels(program, op, source, origin, buffer)
        else:
            for start, buffer_slice in _split_transfer(op, origin, buffer):
                load_tile(program, op, source, start, block_shape, buffer_slice)
        update_barrier(program, barrier, pending_bytes=-byte_count)

    return load


@implements("ttng.async_tma_copy_local_to_global", "ttng.async_tma_scatter", call_kind=CallKind.PROGRAM)
def _build_tma_store(op: Op) -> Function:
    block_type = TransferOp(op).descriptor.type

    def store(program: Program, target: TensorMap, *operands: Any) -> None:
        for start, buffer_slice in _split_transfer(op, operands[:-1], operands[-1]):
            program.write_global(
                op, *compute_tile_store(target.extend_rows(block_type.itemsize), start, block_type.shape, buffer_slice)
            )

    return store


def _split_transfer(op: Op, origin: Sequence[Any], buffer: Array) -> list[tuple[Sequence[Any], Array]]:
    """Return the origin and buffer slice of each block to copy. A gather or scatter copies one block per row."""
    if not op.operands[1].type.shape:
        return [(origin, buffer)]
    rows = np.broadcast_to(origin[0], len(buffer))
    return [((row, origin[1]), buffer_slice) for row, buffer_slice in zip(rows, buffer, strict=True)]


_REDUCTIONS: dict[int, np.ufunc] = {
    1: np.add,
    2: np.fmin,
    3: np.fmax,
    6: np.bitwise_and,
    7: np.bitwise_or,
    8: np.bitwise_xor,
}


@implements("ttng.async_tma_reduce", call_kind=CallKind.PROGRAM)
def _build_tma_reduce(op: Op) -> Function:
    if op.get_integer("kind") not in _REDUCTIONS:
        raise make_unsupported_error("a TMA increment or decrement")
    block_type = TransferOp(op).descriptor.type
    ufunc, is_unsigned = _REDUCTIONS[op.get_integer("kind")], block_type.element.text.startswith("ui")

    def reduce(program: Program, target: TensorMap, *operands: Any) -> None:
        addresses, values = compute_tile_store(
            target.extend_rows(block_type.itemsize), operands[:-1], block_type.shape, operands[-1]
        )
        combine_atomically(program, op, ufunc, addresses, to_bits(values) if is_unsigned else values)

    return reduce
