"""AMD ops in the form that `normalize_amd_ops` produces. MFMA and WMMA are ordinary dots with another layout."""

from typing import Any

import numpy as np

from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.ops.tiles import TensorMap, compute_tile_store, load_tile
from tritonkit.compiler.executor.registry import CallKind, Function, identity, implements, no_op, register_functions
from tritonkit.compiler.executor.values import Array, broadcast_value
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import SourceOp
from tritonkit.compiler.ir.portable import TDM_LOADS, TDM_STORES, UPDATE_DESCRIPTOR

_ORDERING_OPS = (
    "amdg.async_tdm_wait amdg.cluster_barrier_arrive amdg.cluster_barrier_wait amdg.cond_barrier "
    "amdg.instruction_sched_hint amdg.memory_counter_wait amdg.tdm_prefetch llvm.fence rocdl.iglp.opt rocdl.s.barrier "
    "rocdl.s.setprio rocdl.s.waitcnt rocdl.sched.barrier rocdl.sched.group.barrier"
)
register_functions(dict.fromkeys(_ORDERING_OPS.split(), no_op))
register_functions({"amdg.in_thread_transpose": identity})
register_functions({"rocdl.workitem.id.x": lambda: np.int32(0)})  # Triton uses it only to stagger a program's warps.

_PAD_WITH_NAN = 2


@implements("amdg.extract_slice")
def _build_extract_slice(op: Op) -> Function:
    limits = zip(op.get_integers("static_offsets"), op.result.type.shape, strict=True)
    window = tuple(slice(offset, offset + size) for offset, size in limits)
    source_shape = SourceOp(op).source.type.shape
    return lambda x: broadcast_value(x, source_shape)[window]


@implements("tt.make_tensor_descriptor")
def _build_make_descriptor(op: Op) -> Function:
    rank, pads_with_nan = len(op.operands) // 2, op.get_integer("padding") == _PAD_WITH_NAN

    def make_descriptor(base: Any, *geometry: Any) -> TensorMap:
        integers = list(map(int, geometry))
        return TensorMap(int(base), integers[:rank], integers[rank:], pads_with_nan)

    return make_descriptor


@implements(UPDATE_DESCRIPTOR)
def _build_update_descriptor(op: Op) -> Function:
    """TDM has only upper bounds, relative to the tile's origin. Triton makes a tile at a negative offset empty."""
    _, offset_count, bound_count, predicate_count = map(len, op.get_segments())
    itemsize, should_clamp, should_clip = (
        op.result.type.itemsize,
        op.get_flag("clamp_bounds"),
        not op.get_flag("unclipped"),
    )

    def update_descriptor(source: TensorMap, *operands: Any) -> TensorMap:
        integers = list(map(int, operands))
        offsets, shape = integers[:offset_count], integers[offset_count : offset_count + bound_count] or source.shape
        if should_clamp:
            shape = [
                0 if offset < 0 and should_clip else max(size - offset, 0)
                for size, offset in zip(shape, offsets, strict=True)
            ]
        base = source.base + itemsize * sum(
            offset * stride for offset, stride in zip(offsets, source.strides, strict=False)
        )
        return source._replace(
            base=base, shape=shape, is_enabled=bool(integers[-1]) if predicate_count else source.is_enabled
        )

    return update_descriptor


def _split_transfer(descriptor: TensorMap, operands: tuple[Any, ...]) -> tuple[list[tuple[Any, ...]], list[Array]]:
    """Return the origin of each block that a transfer copies, and the corresponding slices of the tile."""
    if not descriptor.is_enabled:
        return [], []
    *rows, tile = operands
    if not rows:
        return [(0,) * len(descriptor.shape)], [tile]
    return [(row, 0) for row in np.broadcast_to(rows[0], len(tile))], list(tile[:, None])


@implements(*TDM_LOADS, call_kind=CallKind.PROGRAM)
def _build_tdm_load(op: Op) -> Function:
    def load(program: Program, source: TensorMap, *operands: Any) -> None:
        for origin, tile_slice in zip(*_split_transfer(source, operands), strict=True):
            load_tile(program, op, source, origin, _get_block_shape(op, tile_slice), tile_slice)

    return load


@implements(*TDM_STORES, call_kind=CallKind.PROGRAM)
def _build_tdm_store(op: Op) -> Function:
    def store(program: Program, target: TensorMap, *operands: Any) -> None:
        for origin, tile_slice in zip(*_split_transfer(target, operands), strict=True):
            program.write_global(op, *compute_tile_store(target, origin, _get_block_shape(op, tile_slice), tile_slice))

    return store


def _get_block_shape(op: Op, tile_slice: Array) -> tuple[int, ...]:
    """Return the shape of `tile_slice` at the descriptor's rank. A tile may omit leading dimensions of size 1."""
    return (1,) * (len(op.operands[0].type.shape) - tile_slice.ndim) + tile_slice.shape
