"""Buffers in shared and tensor memory, and their views."""

import functools
from typing import Any

import numpy as np

from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.executor.buffers import (
    OffsetView,
    compute_byte_offsets,
    compute_row_major_offsets,
    find_reinterpreted_allocations,
    read_view,
    write_view,
)
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.ops.memory import apply_in_order, get_atomic_function
from tritonkit.compiler.executor.registry import (
    CallKind,
    Function,
    implements,
    make_unsupported_error,
    no_op,
    register_functions,
)
from tritonkit.compiler.executor.values import Array, allocate_poisoned, to_bits, to_dtype
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import IndexedBufferOp
from tritonkit.compiler.ir.types import I1

_ORDERING_OPS = (
    "gpu.barrier llvm.intr.assume tt.grid_dependency_launch_dependents tt.grid_dependency_wait ttg.async_commit_group "
    "ttg.async_wait ttg.barrier ttg.local_barrier ttg.local_dealloc ttng.async_tma_store_wait ttng.cluster_arrive "
    "ttng.cluster_barrier ttng.cluster_wait ttng.fence_async_shared ttng.fence_mbarrier_init_release_cluster "
    "ttng.inval_barrier ttng.tensormap_fenceproxy_acquire ttng.tmem_wait"
)
register_functions(dict.fromkeys(_ORDERING_OPS.split(), no_op))
register_functions(
    {
        "ttg.local_load": lambda buffer, *_: read_view(buffer).copy(),
        "ttg.local_store": lambda value, buffer: write_view(buffer, value),
        "ttng.tmem_store": lambda buffer, *rest: write_view(buffer, rest[-2]) if rest[-1] else None,
    }
)


def _append_token(op: Op, value: Any) -> Any:
    return (value, None) if len(op.results) == 2 else value


@implements("ttg.local_alloc", "ttng.tmem_alloc", call_kind=CallKind.PROGRAM)
def _build_alloc(op: Op) -> Function:
    type, byte_offsets = op.result.type, None
    if op in find_reinterpreted_allocations(op.module):
        byte_offsets = compute_byte_offsets(op.module, type)
    elif any(inner.name == "ttg.memdesc_reshape" for inner in op.module.top.walk()):
        byte_offsets = compute_row_major_offsets(type)

    def allocate(_: Program, *value: Any) -> Any:
        buffer = (
            allocate_poisoned(type.shape, to_dtype(type))
            if byte_offsets is None
            else OffsetView.allocate(byte_offsets, type)
        )
        if value:
            write_view(buffer, *value)
        return _append_token(op, buffer)

    return allocate


@implements("ttg.memdesc_reinterpret")
def _build_memdesc_reinterpret(op: Op) -> Function:
    byte_offsets = compute_byte_offsets(op.module, op.result.type)
    return lambda buffer: buffer.reinterpret_as(byte_offsets, op.result.type)


@implements("ttng.tmem_load")
def _build_tmem_load(op: Op) -> Function:
    if op.get_attribute("redOp"):
        raise make_unsupported_error("a reducing load from tensor memory")
    return lambda buffer, *_: _append_token(op, read_view(buffer).copy())


@implements("ttg.memdesc_index")
def _build_memdesc_index(op: Op) -> Function:
    @functools.cache
    def has_only_predicated_uses() -> bool:
        users = (user for user in op.module.top.walk() if op.result in user.operands)
        return all(any(value.type == I1 and value.constant != 1 for value in user.operands) for user in users)

    shape = op.result.type.shape

    def index_buffer(buffer: Array, index: Any) -> Any:
        if not 0 <= (index := int(index)) < len(buffer):
            if not has_only_predicated_uses():
                raise KernelFailed(f"index {index} is out of bounds for a shared buffer of length {len(buffer)}")
            index = 0  # ConSan reports a use whose predicate is true.
        return buffer[index : index + 1].reshape(shape)

    return index_buffer


@implements("ttg.memdesc_subslice", "ttng.tmem_subslice")
def _build_subslice(op: Op) -> Function:
    shape = op.result.type.shape
    offsets = op.get_integers("offsets") or [0] * len(shape)
    if op.name == "ttng.tmem_subslice":
        offsets[op.get_integer("dim", default=-1)] = op.get_integer("offset", default=op.get_integer("N"))
    window = (..., *(slice(offset, offset + size) for offset, size in zip(offsets, shape, strict=True)))
    return lambda buffer: buffer[window]


@implements("ttg.memdesc_reshape")
def _build_memdesc_reshape(op: Op) -> Function:
    return lambda buffer: buffer.reshape(op.result.type.shape)


@implements("ttg.local_gather")
def _build_local_gather(op: Op) -> Function:
    shape, axis = op.result.type.shape, op.get_integer("axis")
    return lambda buffer, indices, *_: np.take_along_axis(read_view(buffer), np.broadcast_to(indices, shape), axis)


@implements("ttg.local_scatter")
def _build_local_scatter(op: Op) -> Function:
    shape, axis = IndexedBufferOp(op).indices.type.shape, op.get_integer("axis")

    def scatter(buffer: Array, values: Any, indices: Any, *_: Any) -> None:
        coordinates = list(np.indices(shape, sparse=True))
        coordinates[axis], elements = indices, read_view(buffer).copy()
        elements[tuple(np.broadcast_to(each, shape) for each in coordinates)] = values
        write_view(buffer, elements)

    return scatter


@implements("ttg.local_atomic_scatter_rmw")
def _build_local_atomic(op: Op) -> Function:
    shape, axis, (ufunc, is_unsigned) = op.result.type.shape, op.get_integer("axis"), get_atomic_function(op)

    def update(buffer: Array, values: Any, indices: Any, mask: Any = True) -> Array:
        coordinates, is_active = list(np.indices(shape, sparse=True)), np.broadcast_to(mask, shape)
        coordinates[axis], elements = indices, read_view(buffer).copy()
        active_coordinates = tuple(np.broadcast_to(each, shape)[is_active] for each in coordinates)
        operands, old = np.broadcast_to(values, shape)[is_active], np.zeros(shape, elements.dtype)
        if operands.size:
            convert: Any = to_bits if is_unsigned else np.asarray
            offsets = np.ravel_multi_index(active_coordinates, elements.shape)
            old[is_active] = apply_in_order(ufunc, convert(elements.reshape(-1)), offsets, convert(operands)).view(
                old.dtype
            )
            write_view(buffer, elements)
        return old

    return update
