"""Implementations, for a batch, of the ops that depend on the program. Each function takes the `Batch` first.

The other ops share their implementation with the serial executor. A kernel with an op in neither set runs serially.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.clusters import get_arrival_count
from tritonkit.compiler.analysis.synchronization import is_polling_op
from tritonkit.compiler.executor.batch.affine import AffineTensor, get_bounds
from tritonkit.compiler.executor.batch.state import Batch, BatchAborted
from tritonkit.compiler.executor.ops.assembly import build_inline_asm, has_memory_operand
from tritonkit.compiler.executor.ops.memory import get_atomic_function
from tritonkit.compiler.executor.ops.tensors import multiply_accumulate
from tritonkit.compiler.executor.ops.tiles import TensorMap
from tritonkit.compiler.executor.registry import Function, FunctionFactory
from tritonkit.compiler.executor.values import (
    Array,
    broadcast_value,
    count_true,
    get_batch_shape,
    get_poison_byte,
    to_bits,
    to_dtype,
    to_scalar,
)
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import MbarrierOp, MemoryOp, MmaOp, TransferOp
from tritonkit.compiler.ir.types import Kind

BATCH_FACTORIES: dict[str, FunctionFactory] = {}
"""A factory raises `BatchAborted` for an op that it cannot run. Only a `pointer` operand may be an `AffineTensor`."""

# An mbarrier's word in shared memory is | pending bytes | pending arrivals | expected arrivals | phase |. The bytes are
# signed, because a transfer completes when it is issued, which may precede the expectation.
_PENDING_SHIFT, _BYTES_SHIFT, _UNINITIALIZED_WORD = 16, 32, -1


def implements_batched(*names: str) -> Callable[[FunctionFactory], FunctionFactory]:
    def register(factory: FunctionFactory) -> FunctionFactory:
        BATCH_FACTORIES.update(dict.fromkeys(names, factory))
        return factory

    return register


def require_uniform(value: Any) -> Any:
    """Return the scalar `value`, which all programs must have in common."""
    if value.ndim and (value != value[0]).any():
        raise BatchAborted("an operand differs between programs")
    return value[0] if value.ndim else value


def expand_scalar(value: Any, rank: int) -> Any:
    """Return the scalar `value` as a tensor of `rank`."""
    return value.reshape((-1,) + (1,) * rank) if value.ndim else value


@implements_batched("tt.get_program_id", "tt.get_num_programs")
def _build_grid_query(op: Op) -> Function:
    axis = op.get_integer("axis")

    def get_program_ids(batch: Batch) -> Any:
        grid, indices = batch.machine.grid, batch.indices
        if len(indices) == 1 or grid[axis] == 1:
            return np.int32(indices.item(0) // math.prod(grid[:axis]) % grid[axis])
        if grid[axis] == math.prod(grid):
            return indices.astype(np.int32)
        ids = (indices // math.prod(grid[:axis]) % grid[axis]).astype(np.int32)
        return ids if np.count_nonzero(ids != ids[0]) else ids[0]

    return get_program_ids if op.name == "tt.get_program_id" else lambda batch: np.int32(batch.machine.grid[axis])


@implements_batched("tt.splat")
def _build_splat(op: Op) -> Function:
    rank = len(op.result.type.shape)
    return lambda _, x: expand_scalar(x, rank)


@implements_batched("tt.unsplat")
def _build_unsplat(op: Op) -> Function:
    rank = len(op.operands[0].type.shape)
    return lambda _, x: x.reshape(get_batch_shape(x, rank))[()]


@implements_batched("arith.select")
def _build_select(op: Op) -> Function:
    if op.result.type.kind in (Kind.MEMDESC, Kind.DESCRIPTOR, Kind.OTHER):
        return lambda _, condition, a, b: a if require_uniform(condition) else b
    added_rank = len(op.result.type.shape) - len(op.operands[0].type.shape)

    def select(_: Any, condition: Any, a: Any, b: Any) -> Any:
        if (true_count := count_true(condition)) in (0, condition.size):
            return a if true_count else b
        return np.where(expand_scalar(condition, added_rank) if added_rank else condition, a, b)

    return select


@implements_batched("tt.elementwise_inline_asm")
def _build_inline_asm(op: Op) -> Function:
    if has_memory_operand(op):
        raise BatchAborted("inline assembly whose writes would bypass the undo log")
    return build_inline_asm(op)


@implements_batched("tt.assert")
def _build_assert(_: Op) -> Function:
    def check(_: Batch, condition: Any) -> None:
        if not condition.all():
            raise BatchAborted("an assertion failed")

    return check


@implements_batched("tt.load")
def _build_load(op: Op) -> Function:
    if is_polling_op(op):
        raise BatchAborted("a volatile load")
    pointer_type = MemoryOp(op).pointer.type
    shape, dtype = pointer_type.shape, to_dtype(pointer_type.pointee)
    zero = to_scalar(0, dtype)
    return lambda batch, pointer, mask=None, other=zero: batch.read_global(op, shape, dtype, pointer, mask, other)


@implements_batched("tt.store")
def _build_store(op: Op) -> Function:
    shape = MemoryOp(op).pointer.type.shape
    return lambda batch, pointer, value, mask=None: batch.write_global(op, shape, pointer, value, mask)


@implements_batched("tt.atomic_rmw")
def _build_atomic_rmw(op: Op) -> Function:
    (ufunc, is_unsigned), shape = get_atomic_function(op), op.result.type.shape
    if ufunc is None or any(op.result in user.operands for user in op.module.top.walk()):
        raise BatchAborted("an atomic whose effect depends on the order of programs")
    return lambda batch, pointer, value, mask=None: batch.update_global(
        op, ufunc, shape, pointer, to_bits(value) if is_unsigned else value, mask
    )


def _write_buffer(batch: Batch, value: Any, buffer: Array) -> None:
    buffer[batch.rows] = value


@implements_batched("ttg.local_alloc")
def _build_alloc(op: Op) -> Function:
    shape, dtype = op.result.type.shape, to_dtype(op.result.type)

    def allocate(batch: Batch, value: Any = None) -> Array:
        buffer = np.empty((batch.whole_size, *shape), dtype)
        if value is None:  # The rows of the programs on other paths stay untouched, so they cost no pages.
            buffer.view(np.uint8)[batch.rows] = get_poison_byte(dtype)
        else:
            _write_buffer(batch, value, buffer)
        return buffer

    return allocate


BATCH_FACTORIES["ttg.local_store"] = lambda _: _write_buffer
BATCH_FACTORIES["ttg.local_load"] = lambda _: lambda batch, buffer, *_: buffer[batch.rows].copy()


@implements_batched("ttg.memdesc_index")
def _build_memdesc_index(op: Op) -> Function:
    shape = (-1, *op.result.type.shape)

    def index_buffer(_: Batch, buffer: Array, index: Any) -> Array:
        if (index := int(require_uniform(index))) < 0:
            raise BatchAborted("a negative index into shared memory")
        return buffer[:, index].reshape(shape)

    return index_buffer


@implements_batched("ttg.async_copy_global_to_local")
def _build_async_copy(op: Op) -> Function:
    load = _build_load(op)
    return lambda batch, pointer, buffer, *rest: _write_buffer(batch, load(batch, pointer, *rest), buffer)


@implements_batched("tt.dot", "ttng.warp_group_dot")
def _build_dot(op: Op) -> Function:
    types = MmaOp(op).a.type, MmaOp(op).b.type

    def multiply(batch: Batch, a: Any, b: Any, accumulator: Any, use_accumulator: Any = np.True_) -> Array:
        a, b = (
            x[batch.rows] if type.kind is Kind.MEMDESC else broadcast_value(x, type.shape)
            for x, type in zip((a, b), types, strict=True)
        )
        return multiply_accumulate(a, b, accumulator, require_uniform(use_accumulator))

    return multiply


def _update_barriers(batch: Batch, buffer: Array, predicate: Any, amount: int) -> None:
    """Add `amount` to the word of each mbarrier whose `predicate` is true, and flip the phase of the complete ones."""
    if not count_true(predicate):
        return
    words = buffer[batch.rows, 0]
    if np.count_nonzero(words == _UNINITIALIZED_WORD):
        raise BatchAborted("an uninitialized mbarrier")
    is_uniform = not predicate.ndim
    words = words + (amount if is_uniform else predicate * np.int64(amount))
    is_complete = words >> _PENDING_SHIFT == 0
    if np.count_nonzero(is_complete := is_complete if is_uniform else is_complete & predicate):
        words = np.where(is_complete, (words ^ 1) + (words >> 1 << _PENDING_SHIFT), words)
    buffer[batch.rows, 0] = words


@implements_batched("ttng.init_barrier")
def _build_init_barrier(op: Op) -> Function:
    count = op.get_integer("count")
    return lambda batch, buffer: _write_buffer(batch, count << _PENDING_SHIFT | count << 1, buffer)


@implements_batched("ttng.barrier_expect", "ttng.arrive_barrier")
def _build_arrive(op: Op) -> Function:
    amount = (op.get_integer("size") << _BYTES_SHIFT) - (get_arrival_count(op) << _PENDING_SHIFT)
    return lambda batch, buffer, predicate=np.True_: _update_barriers(batch, buffer, predicate, amount)


@implements_batched("ttng.wait_barrier")
def _build_wait_barrier(op: Op) -> Function:
    is_predicated = MbarrierOp(op).predicate is not None

    def wait(batch: Batch, buffer: Array, phase: Any, *rest: Any) -> None:
        words = buffer[batch.rows, 0]
        is_blocked = ((words ^ phase) & 1 == 0) | (words == _UNINITIALIZED_WORD)
        if np.count_nonzero(is_blocked & rest[0] if is_predicated else is_blocked):
            raise BatchAborted("a wait blocks")

    return wait


def _locate_tile(
    tensor_map: TensorMap, origin: Sequence[Any], shape: tuple[int, ...], itemsize: int
) -> tuple[AffineTensor, Any]:
    """Return the addresses of the block of `tensor_map` at `origin`, and the mask of those in bounds."""
    base, mask, rank = np.int64(tensor_map.base), np.True_, len(shape)
    strides = tuple(stride * itemsize for stride in tensor_map.strides)
    for axis, (start, size) in enumerate(zip(origin, tensor_map.shape, strict=True)):
        (low, high), start = get_bounds(start), expand_scalar(start, rank)
        base = base + (start * np.int64(strides[axis]) if low < high else low * strides[axis])
        if low < 0 or high + shape[axis] > size:
            index = start + np.arange(shape[axis]).reshape([-1 if other == axis else 1 for other in range(rank)])
            mask = mask & (index >= 0) & (index < size)
    return AffineTensor(base, strides, shape), mask


def _get_block_shape(op: Op) -> tuple[int, ...]:
    transfer = TransferOp(op)
    if len(op.operands[1 : op.operands.index(transfer.tile)]) > len(transfer.descriptor.type.shape) + 1:
        raise BatchAborted("an im2col transfer")
    return transfer.descriptor.type.shape


@implements_batched("ttng.async_tma_copy_global_to_local")
def _build_tma_load(op: Op) -> Function:
    shape, tile_type = _get_block_shape(op), TransferOp(op).tile.type
    dtype = to_dtype(tile_type)

    def load(batch: Batch, source: TensorMap, *operands: Any) -> None:
        *origin, barrier, buffer, predicate = operands
        _update_barriers(batch, barrier, predicate, -tile_type.element_count * dtype.itemsize << _BYTES_SHIFT)
        if not (count := count_true(predicate)):
            return
        if count < predicate.size:
            batch = batch.select_programs(selection := np.flatnonzero(predicate))
            origin = [start[selection] if start.ndim else start for start in origin]
        pointer, mask = _locate_tile(source, origin, shape, dtype.itemsize)
        padding = dtype.type(np.nan if source.pads_with_nan else 0)
        tile = broadcast_value(batch.read_global(op, shape, dtype, pointer, mask, padding), shape)
        _write_buffer(batch, tile.reshape(-1, *tile_type.shape), buffer)

    return load


@implements_batched("ttng.async_tma_copy_local_to_global")
def _build_tma_store(op: Op) -> Function:
    shape = _get_block_shape(op)

    def store(batch: Batch, target: TensorMap, *operands: Any) -> None:
        tile = operands[-1][batch.rows].reshape(-1, *shape)
        pointer, mask = _locate_tile(target.extend_rows(tile.itemsize), operands[:-1], shape, tile.itemsize)
        batch.write_global(op, shape, pointer, tile, mask)

    return store
