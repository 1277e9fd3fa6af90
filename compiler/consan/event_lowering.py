"""Lowers the ops that use shared or tensor memory to events: a few `consan.*` ops that hold only ordering information.

The blocks of a cluster have identical control flow, so each op becomes one event for each block that it accesses.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tritonkit.compiler.analysis.clusters import Cluster, Route, get_arrival_count
from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.padded_buffers import find_paddable_allocations
from tritonkit.compiler.analysis.partitions import find_partition, get_partitions
from tritonkit.compiler.analysis.prefetches import find_prefetches
from tritonkit.compiler.analysis.synchronization import get_pending_store_count, is_global_proxy_fence
from tritonkit.compiler.compat.buffer_allocation import (
    CLUSTER_VISIBLE_ATTRIBUTE,
    OFFSET_ATTRIBUTE,
    SIZE_ATTRIBUTE,
    uses_scratch,
)
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.consan.block_branches import find_active_blocks, resolve_block_branches
from tritonkit.compiler.consan.predicates import find_tdm_predicate
from tritonkit.compiler.consan.regions import SHARED_SPACE, Box, Buffer
from tritonkit.compiler.consan.windows import compute_view_boxes, iter_gather_windows, iter_windows
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.happens_before.vector_clock import PARTITIONS_PER_BLOCK, Engine
from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.layout import Basis, Layout
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import (
    IndexedBufferOp,
    MbarrierOp,
    MemoryOp,
    MmaOp,
    SourceOp,
    Trait,
    TransferOp,
    WarpSpecializeOp,
    get_op_names,
)
from tritonkit.compiler.ir.portable import TDM_LOADS, TDM_STORES
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.ir.types import I1, Kind, Type

EVENT_PREFIX = "consan."
RESPONSE_BYTES = 16  # Of a launch control request.
_INDEXED_OPS = ("ttg.local_gather", "ttg.local_scatter", "ttg.local_atomic_scatter_rmw")
_REGISTER_TRANSFER_OPS = (
    "ttg.local_alloc",
    "ttg.local_load",
    "ttg.local_store",
    *_INDEXED_OPS,
    "ttng.async_shared_store",
)


def _get_values_of_kind(op: Op, kind: Kind) -> list[Value]:
    return [value for value in (*op.operands, *op.results) if value.type.kind is kind]


def _get_buffers(op: Op) -> list[Value]:
    return _get_values_of_kind(op, Kind.MEMDESC)


def _get_predicate(op: Op) -> list[Value]:
    """Return a list that holds the last `i1` operand of `op`, or an empty list."""
    return [value for value in op.operands if value.type == I1][-1:]


def _format_window(box: Box) -> dict[str, object]:
    return {"window": list(map(list, box))} if box else {}


class _EventLowering:
    """The lowering rules. `op`, `builder` and `partition_index` refer to the op that is being lowered."""

    def __init__(self, kernel: Kernel, module: Module) -> None:
        self.module, self.cluster = module, Cluster(module)
        self.flow = Flow(module)
        self.paddable_allocations = find_paddable_allocations(self.flow) if kernel.is_gluon else []
        self.buffers: list[Buffer] = []
        self.partition_indices = {region[0]: index for index, region in enumerate(get_partitions(module))}
        self.has_async_stores = any(op.name == "ttng.async_shared_store" for op in module.top.walk())
        self.layouts: dict[Type, Layout] = {}
        if self.cluster.size > 1:
            transfers = (op for op in module.top.walk() if op.name in _REGISTER_TRANSFER_OPS)
            self.layouts = kernel.compute_layouts(
                module, (value.type for op in transfers for value in _get_values_of_kind(op, Kind.TENSOR))
            )

    def lower_op(self, op: Op) -> None:
        if not causes_event(op):
            return
        rule = _find_rule(op)
        partition_block = find_partition(op, self.module)
        if not rule or not partition_block:
            raise UnsupportedKernel(
                f"{op.name}{'' if partition_block else ' in a function with an early return'} is not supported"
            )
        self.op, self.builder, self.partition_index = (
            op,
            Builder(op, after=True),
            self.partition_indices[partition_block],
        )
        rule(self, op)

    def emit_scratch_use(self, op: Op) -> None:
        """Emit an event before `op` if its scratch memory overlaps a buffer.

        Triton reuses a buffer's bytes as scratch after the last op that uses the buffer, which may still be pending.
        """
        start = op.get_integer(OFFSET_ATTRIBUTE)
        end = start + op.get_integer(SIZE_ATTRIBUTE)
        partition_block = find_partition(op, self.module)
        reused_indices = [
            buffer.index
            for buffer in self.buffers
            if buffer.space == SHARED_SPACE and buffer.start < end and start < buffer.end
        ]
        if reused_indices and partition_block:  # The scratch of an op in a called function is attributed to the call.
            self.op, self.builder, self.partition_index = op, Builder(op), self.partition_indices[partition_block]
            self.emit_events("scratch", start=start, end=end, buffers=reused_indices)

    def get_partition_id(self, block: int, partition: int | None = None) -> int:
        return block * PARTITIONS_PER_BLOCK + (self.partition_index if partition is None else partition)

    def emit_event(self, name: str, route: Route, *operands: Value, **attributes: object) -> Op:
        attributes = {"partition": self.get_partition_id(route.issuer), **attributes} | (
            {"block": route.target} if route.target else {}
        )
        properties = {key: quote(value) if isinstance(value, str) else str(value) for key, value in attributes.items()}
        return self.builder.emit_op(EVENT_PREFIX + name, operands, **properties)

    def emit_events(self, name: str, *operands: Value, routes: Iterable[Route] = (), **attributes: object) -> list[Op]:
        """Emit one event for each of `routes`. By default each block accesses its own memory."""
        return [
            self.emit_event(name, route, *operands, **attributes) for route in routes or self.cluster.get_local_routes()
        ]

    def replace_result(self, event: Op) -> Op:
        replace_uses(self.module.top, self.op.result, event.add_result(self.op.result.type))
        return event

    def emit_async_access(self, action: str, buffer: Value, engine: Engine, *enabled: Value) -> None:
        routes = self.cluster.get_tensor_core_routes(self.op) if engine is Engine.TCGEN05 else ()
        self.emit_events(action, buffer, *enabled, routes=routes, engine=engine.value)

    def get_register_bases(self) -> Sequence[Basis]:
        """Return the block bases of the tensor that the current op loads, stores or gathers with."""
        return self.layouts[_get_values_of_kind(self.op, Kind.TENSOR)[0].type].blocks

    def compute_buffer_boxes(self, buffer: Value) -> list[Box]:
        return compute_view_boxes(self.cluster, buffer.type, lambda: self.find_view_origin(buffer))

    def find_view_origin(self, view: Value) -> list[int]:
        """Return the index of the first element of `view` in its allocation, along the dimensions of `view`."""
        origins, rank = set[tuple[int, ...]](), len(view.type.shape)
        for op in (root.producer for root in self.flow.find_roots(view)):
            # The views have become events, which keep the original op's name and attributes.
            name = op and (op.get_string("of") or op.name)
            if op and name in ("ttg.memdesc_subslice", "ttg.memdesc_index"):
                origin, offsets = (
                    self.find_view_origin(op.operands[0])[-rank:],
                    op.get_integers("offsets") or [0] * rank,
                )
                origins.add(tuple(map(operator.add, origin, offsets)))
            elif op and name == "ttg.memdesc_trans":
                origins.add(tuple(self.find_view_origin(op.operands[0])[dim] for dim in op.get_integers("order")))
            elif name == EVENT_PREFIX + "allocate":
                origins.add((0,) * rank)
            else:
                origins.add(())
        if len(origins) != 1 or () in origins:
            raise UnsupportedKernel(
                "a slice of a buffer that is split among the blocks of a cluster has no fixed offset"
            )
        return list(origins.pop())

    def is_split_along_axis(self, buffer: Value) -> bool:
        """Return whether the current op, a gather or a scatter, indexes a dimension that the blocks split."""
        return self.cluster.is_split_along(buffer.type, self.op.get_integer("axis"))

    def iter_transfer_windows(self, buffer: Value, is_write: bool) -> Iterable[tuple[Route, Box]]:
        boxes = self.compute_buffer_boxes(buffer)
        writers = find_active_blocks(self.op, self.cluster.size) if is_write else []
        return iter_windows(self.cluster, buffer.type, boxes, self.get_register_bases(), writers)

    def emit_thread_access(self, action: str, buffer: Value, *operands: Value) -> list[Op]:
        windows: Iterable[tuple[Route, Box]] = [(route, ()) for route in self.cluster.get_local_routes()]
        if self.layouts and self.op.name in _REGISTER_TRANSFER_OPS and self.op.name not in _INDEXED_OPS:
            windows = self.iter_transfer_windows(buffer, action == "write")
        return [
            self.emit_event(action, route, buffer, *operands, engine=Engine.THREADS.value, **_format_window(box))
            for route, box in windows
        ]

    def emit_indexed_routes(self, op: Op) -> list[tuple[Route, Value, Box]]:
        """Return each route of a gather or a scatter, whether its indices select the target, and what it may access."""
        buffer, indices, axis = IndexedBufferOp(op).source, IndexedBufferOp(op).indices, op.get_integer("axis")
        boxes, routes = self.compute_buffer_boxes(buffer), []
        for route, box in iter_gather_windows(
            self.cluster, buffer.type, boxes, indices.type, self.get_register_bases(), axis
        ):
            low, high = boxes[route.target][axis]
            event = self.emit_event("has_index", route, indices, low=low, high=high, **_format_window(box))
            routes.append((route, event.add_result(I1), (*box[:axis], (low, high), *box[axis + 1 :])))
        return routes

    def lower_gather(self, op: Op) -> None:
        """Lower a gather. Along a dimension that the blocks split, its indices decide which blocks it reads."""
        if not self.is_split_along_axis(buffer := IndexedBufferOp(op).source):
            self.lower_load(op)
            return
        for route, is_read, _ in self.emit_indexed_routes(op):
            self.emit_event("read", route, buffer, is_read, engine=Engine.THREADS.value)

    def lower_scatter(self, op: Op) -> None:
        """Lower a scatter. Its writes are not compared with each other: the kernel tests them by reading them back."""
        if not self.is_split_along_axis(buffer := IndexedBufferOp(op).source):
            self.lower_store(op)
            return
        if not self.cluster.allows_extra_barrier():
            raise UnsupportedKernel(
                "a scatter to other blocks is in a kernel with partitions or a split cluster barrier"
            )
        for step, (route, is_written, box) in itertools.product(("check", "record"), self.emit_indexed_routes(op)):
            attributes = {"engine": Engine.THREADS.value, "step": step, **_format_window(box)}
            self.emit_event("write", route, buffer, is_written, **attributes)

    def lower_atomic(self, op: Op) -> None:
        if not self.is_split_along_axis(buffer := IndexedBufferOp(op).source):
            self.emit_events("atomic", buffer)
            return
        for route, is_updated, box in self.emit_indexed_routes(op):
            self.emit_event("atomic", route, buffer, is_updated, **_format_window(box))

    def emit_transfer(self, route: Route, tile: Value, barrier: Value, *enabled: Value, **attributes: object) -> None:
        barrier_block = route.target & ~self.cluster.get_barrier_sharing_mask(barrier)
        attributes |= {"barrier_block": barrier_block} if barrier_block else {}
        self.emit_event("transfer", route, tile, barrier, *enabled, **attributes)

    def lower_async_store(self, op: Op) -> None:
        _, buffer, barrier = op.operands
        boxes = self.compute_buffer_boxes(buffer)
        for route, box in self.iter_transfer_windows(buffer, is_write=False):  # Every block sends its elements.
            byte_count = math.prod(high - low for low, high in box or boxes[route.target]) * buffer.type.itemsize
            self.emit_transfer(
                route, buffer, barrier, bytes=byte_count, engine=Engine.ASYNC_STORE.value, **_format_window(box)
            )

    def lower_try_cancel(self, op: Op) -> None:
        """Lower a launch control request. The first block issues it, and every block receives the response."""
        response, barrier = op.operands
        for rank in range(self.cluster.size):
            self.emit_transfer(
                Route(0, rank), response, barrier, bytes=RESPONSE_BYTES, engine=Engine.LAUNCH_CONTROL.value
            )

    def lower_response_load(self, op: Op) -> None:
        self.emit_events("read", *op.operands, engine=Engine.THREADS.value)
        self.replace_result(self.emit_event("response", Route(0, 0), *op.operands))

    def lower_allocation(self, op: Op) -> None:
        is_paddable = op in self.paddable_allocations
        self.buffers.append(Buffer.from_allocation(len(self.buffers), self.cluster, op, is_paddable=is_paddable))
        buffer = self.replace_result(self.emit_event("allocate", Route(0, 0), buffer=len(self.buffers) - 1)).result
        for value in op.operands:
            self.emit_thread_access("write", buffer, value)

    def lower_view(self, op: Op) -> None:
        name = "index" if op.name == "ttg.memdesc_index" else "view"
        self.replace_result(self.emit_event(name, Route(0, 0), *op.operands, of=op.name)).properties |= op.properties

    def lower_load(self, op: Op) -> None:
        if op.get_flag("asynchronous"):
            self.emit_async_access("read", SourceOp(op).source, Engine.COPY)
            return
        event, *_ = self.emit_thread_access("read", SourceOp(op).source)
        if op.name == "ttg.local_load":
            self.replace_result(event)

    def lower_store(self, op: Op) -> None:
        operands = [MemoryOp(op).value] if op.name == "ttg.local_store" else _get_predicate(op)
        self.emit_thread_access("write", _get_buffers(op)[0], *operands)

    def check_tile_size(self, op: Op, tile: Value) -> None:
        """Emit an overrun event if the descriptor's block is larger than `tile`.

        Triton 3.6 may split a tile between two warp groups without updating its descriptor.
        """
        if TransferOp(op).descriptor.type.element_count > tile.type.element_count:
            self.emit_events("overrun", tile, *_get_predicate(op))

    def lower_tma_load(self, op: Op) -> None:
        barrier, tile = _get_buffers(op)
        self.check_tile_size(op, tile)
        for route in self.cluster.get_load_routes(op, tile):
            byte_count = self.cluster.get_bytes_per_block(tile.type)
            self.emit_transfer(route, tile, barrier, *_get_predicate(op), bytes=byte_count)

    def lower_tma_store(self, op: Op) -> None:
        self.check_tile_size(op, _get_buffers(op)[0])
        self.emit_async_access("read", _get_buffers(op)[0], Engine.TMA_STORE)
        self.emit_events("commit", engine=Engine.TMA_STORE.value)
        self.emit_events("global_write")

    def lower_tma_store_wait(self, op: Op) -> None:
        pending_count = get_pending_store_count(op)
        self.emit_events(
            "drain",
            engine=Engine.TMA_STORE.value,
            pending=op.get_integer("pendings") if pending_count is None else pending_count,
        )
        if pending_count is not None:
            self.emit_events("drain", engine=Engine.TMA_WRITE.value, pending=pending_count)

    def lower_global_fence(self, op: Op) -> None:
        self.emit_events("fence_global")
        if ".async.global" not in op.get_string("asm_string"):
            self.lower_fence(op)

    def lower_fence(self, _: Op) -> None:
        attributes: dict[str, Any] = {"covers_phases": 1} if self.has_async_stores else {}
        self.emit_events("fence", **attributes)

    def lower_tdm_transfer(self, op: Op) -> None:
        """Lower a TDM transfer. If its predicate is false it accesses nothing, but a wait still counts it."""
        predicate = find_tdm_predicate(self.flow, TransferOp(op).descriptor)
        enabled = [self.builder.compare("ne", predicate, 0)] if predicate else []
        action = "write" if op.name in TDM_LOADS else "read"
        self.emit_async_access(action, TransferOp(op).tile, Engine.TDM, *enabled)
        if not op.get_flag("uncounted"):
            self.emit_events("commit", engine=Engine.TDM.value)

    def lower_wgmma(self, op: Op) -> None:
        for operand in _get_buffers(op):
            self.emit_async_access("read", operand, Engine.WGMMA)
        self.emit_events("commit", engine=Engine.WGMMA.value)
        if not op.get_flag("isAsync"):
            self.emit_events("drain", engine=Engine.WGMMA.value, pending=0)

    def lower_wgmma_wait(self, op: Op) -> None:
        for operand, result in zip(op.operands, op.results, strict=True):
            if operand.type.kind is Kind.MEMDESC:
                replace_uses(self.module.top, result, operand)
        self.emit_events("drain", engine=Engine.WGMMA.value, pending=op.get_integer("pendings"))

    def emit_arrival(self, barrier: Value, engine: Engine, *enabled: Value, **attributes: int) -> None:
        routes = self.cluster.get_arrival_routes(self.op, barrier)
        self.emit_events("arrive", barrier, *enabled, routes=routes, engine=engine.value, **attributes)

    def lower_tcgen05_mma(self, op: Op) -> None:
        """Lower an MMA as asynchronous regardless of `is_async`, because no later pass adds a wait."""
        mma = MmaOp(op)
        accumulator, use_accumulator, enabled = mma.accumulator, mma.use_accumulator, mma.predicate
        for operand in mma.get_values("a", "b", "a_scale", "b_scale"):
            self.emit_async_access("read", operand, Engine.TCGEN05, enabled)
        self.emit_async_access("read", accumulator, Engine.TCGEN05, self.builder.and_optional(use_accumulator, enabled))
        self.emit_async_access("write", accumulator, Engine.TCGEN05, enabled)
        for barrier, condition in zip(mma.barriers, mma.barrier_predicates, strict=True):
            self.emit_arrival(barrier, Engine.TCGEN05, self.builder.and_optional(condition, enabled), count=1)

    def lower_tcgen05_copy(self, op: Op) -> None:
        source, target, *barriers = _get_buffers(op)
        self.emit_async_access("read", source, Engine.TCGEN05)
        self.emit_async_access("write", target, Engine.TCGEN05)
        for barrier in barriers:
            self.emit_arrival(barrier, Engine.TCGEN05, count=1)

    def lower_arrive(self, op: Op, engine: Engine = Engine.THREADS) -> None:
        engine = Engine(op.get_string("after") or engine)
        self.emit_arrival(
            MbarrierOp(op).barrier,
            engine,
            *_get_predicate(op),
            count=get_arrival_count(op),
            bytes=op.get_integer("size"),
        )

    def emit_on_owner_blocks(self, name: str, barrier: Value, *operands: Value, **attributes: int) -> None:
        self.emit_events(name, barrier, *operands, routes=self.cluster.get_barrier_owner_routes(barrier), **attributes)

    def lower_barrier_init(self, op: Op) -> None:
        self.emit_on_owner_blocks("initialize", *op.operands, count=self.cluster.get_expected_arrival_count(op))
        if op.get_flag(CLUSTER_VISIBLE_ATTRIBUTE):
            self.emit_cluster_events("publish")

    def emit_cluster_events(self, *names: str) -> None:
        """Emit one event for each of `names`, whose members are the current partition of every block."""
        members = [self.get_partition_id(block) for block in range(self.cluster.size)]
        for name in names:
            self.emit_event(name, Route(0, 0), members=members, relaxed=int(self.op.get_flag("relaxed")))

    def lower_warp_specialize(self, op: Op) -> None:
        workers = [self.partition_indices[block] for block in WarpSpecializeOp(op).worker_blocks]
        for name in ("join", "fork"):
            self.builder = Builder(op, after=name == "join")
            for route in self.cluster.get_local_routes():
                self.emit_event(
                    name, route, workers=[self.get_partition_id(route.issuer, worker) for worker in workers]
                )

    def lower_return(self, op: Op) -> None:
        self.builder, self.partition_index = Builder(op), 0
        self.emit_events("exit")


_LOWERING_RULES: dict[str, Callable[[_EventLowering, Op], object]] = {
    **dict.fromkeys(get_op_names(Trait.ALLOCATION), _EventLowering.lower_allocation),
    **dict.fromkeys(get_op_names(Trait.MEMDESC_VIEW), _EventLowering.lower_view),
    **dict.fromkeys(["ttg.local_load", "ttng.tmem_load"], _EventLowering.lower_load),
    "ttg.local_gather": _EventLowering.lower_gather,
    "ttng.async_shared_store": _EventLowering.lower_async_store,
    "ttng.clc_try_cancel": _EventLowering.lower_try_cancel,
    "ttng.clc_load_result": _EventLowering.lower_response_load,
    "ttg.local_scatter": _EventLowering.lower_scatter,
    "ttg.local_atomic_scatter_rmw": _EventLowering.lower_atomic,
    **dict.fromkeys(["ttg.local_store", "ttng.tmem_store"], _EventLowering.lower_store),
    **dict.fromkeys(["ttng.async_tma_copy_global_to_local", "ttng.async_tma_gather"], _EventLowering.lower_tma_load),
    **dict.fromkeys(
        [f"ttng.async_tma_{op}" for op in ("copy_local_to_global", "reduce", "scatter")], _EventLowering.lower_tma_store
    ),
    **dict.fromkeys(["ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled"], _EventLowering.lower_tcgen05_mma),
    **dict.fromkeys(["ttng.arrive_barrier", "ttng.barrier_expect"], _EventLowering.lower_arrive),
    "ttng.tmem_copy": _EventLowering.lower_tcgen05_copy,
    "ttng.warp_group_dot": _EventLowering.lower_wgmma,
    "ttng.warp_group_dot_wait": _EventLowering.lower_wgmma_wait,
    "ttg.warp_specialize": _EventLowering.lower_warp_specialize,
    "ttg.async_copy_global_to_local": lambda self, op: self.emit_async_access(
        "write", TransferOp(op).tile, Engine.COPY
    ),
    "ttg.async_commit_group": lambda self, _: self.emit_events("commit", engine=Engine.COPY.value),
    "ttg.async_wait": lambda self, op: self.emit_events(
        "drain", engine=Engine.COPY.value, pending=op.get_integer("num")
    ),
    "ttng.async_tma_store_wait": _EventLowering.lower_tma_store_wait,
    **dict.fromkeys([*TDM_LOADS, *TDM_STORES], _EventLowering.lower_tdm_transfer),
    "amdg.async_tdm_wait": lambda self, op: self.emit_events(
        "drain", engine=Engine.TDM.value, pending=op.get_integer("num")
    ),
    "ttng.fence_async_shared": _EventLowering.lower_fence,
    "ttng.init_barrier": _EventLowering.lower_barrier_init,
    "ttng.inval_barrier": lambda self, op: self.emit_on_owner_blocks("invalidate", *op.operands),
    "ttng.wait_barrier": lambda self, op: self.emit_on_owner_blocks(
        "wait", *MbarrierOp(op).get_values("barrier", "phase", "predicate")
    ),
    "ttng.tc_gen5_commit": lambda self, op: self.lower_arrive(op, Engine.TCGEN05),
    "ttng.async_copy_mbarrier_arrive": lambda self, op: self.lower_arrive(op, Engine.COPY),
    "ttng.fence_mbarrier_init_release_cluster": lambda self, _: self.emit_events("fence_initializations"),
    "ttng.cluster_arrive": lambda self, _: self.emit_cluster_events("cluster_arrive"),
    "ttng.cluster_wait": lambda self, _: self.emit_cluster_events("cluster_wait"),
    "ttng.cluster_barrier": lambda self, _: self.emit_cluster_events("cluster_arrive", "cluster_wait"),
}


def _find_rule(op: Op) -> Callable[[_EventLowering, Op], object] | None:
    if is_global_proxy_fence(op):
        return _EventLowering.lower_global_fence
    return _LOWERING_RULES.get(op.name) if get_pending_store_count(op) is None else _EventLowering.lower_tma_store_wait


def causes_event(op: Op) -> bool:
    """Return whether `op` has a lowering rule, or accesses a buffer and therefore needs one."""
    is_exempt = op.has_trait(Trait.NO_BUFFER_ACCESS, Trait.CALL, Trait.RETURN) or op.name.startswith(EVENT_PREFIX)
    return bool(_find_rule(op) or (_get_buffers(op) and not is_exempt))


def has_events(module: Module) -> bool:
    has_buffers_or_partitions = any(op.has_trait(Trait.ALLOCATION, Trait.WARP_SPECIALIZE) for op in module.top.walk())
    return has_buffers_or_partitions or Cluster(module).size > 1 or bool(find_prefetches(module))


def add_events(kernel: Kernel, module: Module) -> list[Buffer]:
    """Insert events after the ops that cause them, and return the buffers. Slicing removes the original ops."""
    lowering = _EventLowering(kernel, module)
    ops = list(module.top.walk())
    for op in ops:
        lowering.lower_op(op)
    for op in filter(uses_scratch, ops):
        lowering.emit_scratch_use(op)
    if lowering.cluster.size > 1:
        for op in [op for op in module.kernel.walk() if op.has_trait(Trait.RETURN)]:
            lowering.lower_return(op)
    resolve_block_branches(module, lowering.cluster.size)
    return lowering.buffers
