"""The events for global accesses that have conflict candidates, and their semantics in a replay."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.analysis.memory_accesses import Access, AccessKind, PointerAccess, TileAccess
from tritonkit.compiler.analysis.partitions import find_partition
from tritonkit.compiler.analysis.prefetches import Prefetch, find_prefetches
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.consan.block_branches import bind_block_rank, reads_block_rank, resolve_block_branches
from tritonkit.compiler.consan.event_interpreter import EventHandler, ReplayState, register_handler
from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.consan.global_memory.conflict_candidates import AccessClass, classify_accesses
from tritonkit.compiler.consan.regions import Region
from tritonkit.compiler.consan.windows import get_block_box
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor.ops.tiles import TensorMap
from tritonkit.compiler.executor.values import Array, broadcast_value
from tritonkit.compiler.happens_before.access_history import AccessRecord
from tritonkit.compiler.happens_before.address_ranges import RangeHistory
from tritonkit.compiler.happens_before.vector_clock import GLOBAL_FENCE, Clock, Engine, Partition, Timestamp
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import TransferOp


class GlobalAccessSite(NamedTuple):
    """The part of a global access op that one block performs."""

    op: Op
    access_class: AccessClass
    candidates: list[AccessClass]
    compute_ranges: Callable[..., Array]  # Maps the event's operands to a row of start and a row of end addresses.
    element_count: int  # The number of addresses that `compute_ranges` evaluates.
    barrier_block: int


class GlobalHazard(enum.IntEnum):
    """The hazard between two sites. The lowest value takes precedence."""

    RACE = enum.auto()
    MISSING_FENCE = enum.auto()
    READ_ONLY_WAIT = enum.auto()  # Two TMA stores ordered only by a read wait, as Triton's descriptor stores are.


def _list_required_orderings(
    later: AccessClass, earlier: AccessClass, partition: Partition
) -> list[tuple[GlobalHazard, Clock]]:
    """Return (hazard, clock) pairs. A hazard applies to each `earlier` access that does not precede its clock."""
    if later.needs_proxy_fence(earlier):
        fenced_clock = partition.get_fenced_clock(GLOBAL_FENCE)
        return [(GlobalHazard.RACE, partition.clock), (GlobalHazard.MISSING_FENCE, fenced_clock)]
    if {(access_class.partition_id, access_class.engine, access_class.action) for access_class in (later, earlier)} == {
        (later.partition_id, Engine.TMA_WRITE, AccessKind.STORE)
    }:
        return [(GlobalHazard.RACE, partition.get_read_stores_clock()), (GlobalHazard.READ_ONLY_WAIT, partition.clock)]
    return [(GlobalHazard.RACE, partition.clock)]


def estimate_cost(site: GlobalAccessSite, ranges: Array) -> int:
    """Return the cost of one access of `site`, in units of a small access."""
    return 1 + site.element_count // 2048 + int(ranges.shape[1]) // 256


@dataclass(kw_only=True)
class GlobalReplayState(ReplayState):
    sites: list[GlobalAccessSite]
    range_history: RangeHistory = field(default_factory=RangeHistory)
    hazards_by_sites: dict[tuple[int, int], tuple[GlobalHazard, int]] = field(default_factory=dict)
    """The hazard and an example address for each (earlier, later) pair of site indices."""
    prefetch_counts: Counter[Hashable] = field(default_factory=Counter)

    def check_access(self, partition: Partition, block: int, region: Region, access: AccessRecord) -> None:
        """Only charge the budget, because the shared memory replay has already checked `access`."""
        self.budget.charge_accesses(1)


def _coalesce_ranges(starts: Array, size: int) -> Array:
    """Return the starts and ends of the `size`-byte ranges at `starts`, merging adjacent and overlapping ones."""
    if not starts.size or not size:
        return np.zeros((2, 0), np.int64)
    starts = np.sort(starts, axis=None, kind="stable")
    is_boundary = np.ones(len(starts) + 1, bool)
    np.greater(starts[1:] - starts[:-1], size, out=is_boundary[1:-1])
    return np.array([starts[is_boundary[:-1]], starts[is_boundary[1:]] + size])


def _build_pointer_range_function(access: PointerAccess, is_owned: Any) -> Callable[..., Array]:
    shape, size = access.pointer.type.shape, access.element_type.itemsize
    return lambda pointer, mask=True: _coalesce_ranges(
        np.asarray(broadcast_value(pointer, shape))[np.broadcast_to(is_owned & mask, shape)], size
    )


def _build_descriptor_range_function(access: TileAccess, is_owned: Array) -> Callable[..., Array]:
    """Return the range function of a descriptor access to the tile elements in `is_owned`.

    A TDM descriptor holds its own coordinates, and the operand of a TDM gather or scatter lists row indices.
    """
    block_shape, size = access.block_type.shape, access.element_type.itemsize
    owned_indices = np.nonzero(is_owned.reshape(block_shape))
    origin = [int(axis.min(initial=length)) for axis, length in zip(owned_indices, block_shape, strict=True)]
    box = tuple(len(np.unique(axis)) for axis in owned_indices)

    def compute_ranges(tensor_map: TensorMap, *coordinates: Any) -> Array:
        if coordinates and (access.row_indices or not access.coordinates):
            rows, column = np.asarray(coordinates[0], np.int64), 0
            if access.row_indices:
                rows = np.broadcast_to(rows, block_shape[:1])[origin[0] : origin[0] + box[0]]
                column = int(coordinates[1]) + origin[1]
            starts, length = tensor_map.compute_row_ranges((0, column), (1, box[-1]), size)
            starts = starts[:, None] + rows[(rows >= 0) & (rows < tensor_map.shape[0])] * (tensor_map.strides[0] * size)
        else:
            starts, length = tensor_map.compute_row_ranges(np.add(coordinates or 0, origin).tolist(), box, size)
        return _coalesce_ranges(starts, length * tensor_map.is_enabled)

    return compute_ranges


def _build_range_function(
    kernel: Kernel, cluster: Cluster, access: Access, access_class: AccessClass
) -> tuple[Callable[..., Array], list[Value]]:
    """Return the function that computes the byte ranges of one block's part of `access`, and its operands."""
    mask = [access.mask] if access.mask else []
    if isinstance(access, PointerAccess):
        type = access.pointer.type
        is_owned: Array | np.bool_ = np.bool_(access_class.block == 0)
        if cluster.size > 1 and type.shape:
            is_owned = (
                kernel.compute_layouts(cluster.module, [type])[type].compute_owners(type.shape)[1] == access_class.block
            )
        return _build_pointer_range_function(access, is_owned), [access.pointer, *mask]
    tile_mask = np.zeros(access.tile.type.shape, bool)
    if not access_class.block & cluster.get_replica_mask(access.tile.type):
        tile_mask[tuple(slice(*limits) for limits in get_block_box(cluster, access.tile.type, access_class.block))] = (
            True
        )
    coordinates = access.coordinates or TransferOp(access.op).coordinates
    return _build_descriptor_range_function(access, tile_mask), [access.descriptor, *coordinates, *mask]


def _add_prefetch_events(event: Op, prefetch: Prefetch) -> None:
    """Add `consume` events: each iteration first consumes one prefetched value, and loop exit consumes the rest."""
    event.properties["prefetch"] = str(prefetch.id)
    if prefetch.loop in event.iter_ancestors():
        properties = {key: event.properties[key] for key in ("partition", "prefetch")}
        Builder(prefetch.loop.get_body().ops[0]).emit_op(EVENT_PREFIX + "consume", **properties)
        Builder(prefetch.loop, after=True).emit_op(EVENT_PREFIX + "consume", **properties, all="")


def add_global_events(
    kernel: Kernel,
    module: Module,
    candidates: dict[AccessClass, list[AccessClass]],
    *,
    has_ordering: bool = True,
    has_addresses: bool = True,
) -> list[GlobalAccessSite]:
    """Insert an event for each access whose class is in `candidates`, and return the sites.

    Each event precedes its op, and thus the op's other events. Without `has_ordering` the events only record
    footprints. Without `has_addresses` they cannot be executed.
    """
    cluster, sites, prefetches = Cluster(module), list[GlobalAccessSite](), find_prefetches(module)
    has_rank = cluster.size > 1 and reads_block_rank(module)
    for access, access_class in classify_accesses(kernel, module):
        if access_class in candidates:
            if not find_partition(access.op, module):
                raise UnsupportedKernel(f"{access.op.name} in a called function is not supported")
            compute_ranges, address_operands = _build_range_function(kernel, cluster, access, access_class)
            if has_rank:
                address_operands = bind_block_rank(access.op, address_operands, access_class.block)
            barrier = [TransferOp(access.op).barrier] if has_ordering and access_class.engine is Engine.TMA_LOAD else []
            name, operands = (
                "global" if has_ordering else "footprint",
                [*barrier, *(address_operands if has_addresses else ())],
            )
            event = Builder(access.op).emit_op(
                EVENT_PREFIX + name, operands, partition=str(access_class.partition_id), site=str(len(sites))
            )
            if has_ordering and access_class.engine is Engine.PREFETCH:
                _add_prefetch_events(event, prefetches[access.op])
            element_count = access.pointer.type.element_count if isinstance(access, PointerAccess) else 0
            barrier_block = access_class.block & ~cluster.get_barrier_sharing_mask(barrier[0]) if barrier else 0
            sites.append(
                GlobalAccessSite(
                    access.op, access_class, candidates[access_class], compute_ranges, element_count, barrier_block
                )
            )
    if not has_ordering:  # Otherwise `add_events` does it, for its own events too.
        resolve_block_branches(module, cluster.size)
    return sites


@register_handler("consume")
def _prepare_consume(op: Op) -> EventHandler:
    prefetch_id, consumes_all = op.get_integer("prefetch"), op.get_flag("all")

    def handle_consume(replay: GlobalReplayState, partition: Partition) -> None:
        key = Engine.PREFETCH, partition.id, prefetch_id
        issue_count = replay.prefetch_counts[key]
        partition.clock[key] = issue_count if consumes_all else min(partition.clock.get(key, 0) + 1, issue_count)

    return handle_consume


@register_handler("global")
def _prepare_global_access(op: Op) -> EventHandler:
    site_index, prefetch_id = op.get_integer("site"), op.get_integer("prefetch")

    def handle_global_access(replay: GlobalReplayState, partition: Partition, *operands: Any) -> None:
        site = replay.sites[site_index]
        completion: Timestamp = partition.current_timestamp
        if site.access_class.engine is Engine.TMA_LOAD:
            completion, operands = replay.get_barrier(site.barrier_block, operands[0]).phase_end, operands[1:]
        elif site.access_class.engine is Engine.PREFETCH:
            replay.prefetch_counts[key := (Engine.PREFETCH, partition.id, prefetch_id)] += 1
            completion = Timestamp(key, replay.prefetch_counts[key])
        elif site.access_class.engine is not Engine.THREADS:
            completion = partition.get_next_completion(site.access_class.engine)
        bounds = site.compute_ranges(*operands)
        replay.budget.charge_accesses(estimate_cost(site, bounds))
        ranges = bounds.T.tolist()
        for candidate in site.candidates:
            for hazard, clock in _list_required_orderings(site.access_class, candidate, partition):
                for earlier, address in replay.range_history.find_unordered_accesses(candidate, ranges, clock):
                    if hazard < replay.hazards_by_sites.setdefault((earlier, site_index), (hazard, address))[0]:
                        replay.hazards_by_sites[earlier, site_index] = hazard, address
        replay.range_history.add_access(site.access_class, site_index, ranges, completion)

    return handle_global_access
