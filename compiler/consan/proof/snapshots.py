"""Converts the happens-before state of a replay to an immutable snapshot and back.

A snapshot omits what no later event can observe, so a periodic execution repeats its snapshots.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import find_reachable
from tritonkit.compiler.consan.event_interpreter import AccessBudget, ReplayState
from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.consan.regions import Buffer, Region, build_alias_rows
from tritonkit.compiler.consan.slicing import Slice
from tritonkit.compiler.happens_before.access_history import AccessHistory, AccessRecord
from tritonkit.compiler.happens_before.hazards import ANONYMOUS_EVENT
from tritonkit.compiler.happens_before.order_matrix import OrderDecoder, OrderEncoder, OrderMatrix
from tritonkit.compiler.happens_before.vector_clock import Engine, Timestamp
from tritonkit.compiler.ir.nodes import Value


def _find_buffer_indices(slice: Slice, region: Value) -> list[int]:
    """Return the indices of the buffers that `region` may be a view of."""

    def get_parents(value: Value) -> list[Value]:
        is_view = value.producer and value.producer.name in (EVENT_PREFIX + "index", EVENT_PREFIX + "view")
        return value.producer.operands[:1] if value.producer and is_view else slice.flow.get_sources(value)

    ops = (value.producer for value in find_reachable([region], get_parents))
    return [op.get_integer("buffer") for op in ops if op and op.name == EVENT_PREFIX + "allocate"]


class Snapshot(NamedTuple):
    structure: Any
    """All but the other fields. Snapshots with equal structures have matrices that differ only in the rows of reads."""
    matrix: OrderMatrix
    reads: tuple[tuple[Any, frozenset[int]], ...]
    """For each of the last rows of `matrix`: the `_AccessKey` of a read, and the regions that have overwritten it."""
    written_regions: frozenset[tuple[int, int]]

    def merge(self, other: Snapshot) -> Snapshot:
        """Return a snapshot with the hazards of both: their common order and written regions, and all their reads."""
        row_count = len(self.matrix.rows) - len(self.reads)
        reads: dict[Any, tuple[frozenset[int], int]] = {}
        for snapshot in (self, other):
            for (key, overwritten), row in zip(snapshot.reads, snapshot.matrix.rows[row_count:], strict=True):
                known_overwritten, known_row = reads.get(key, (overwritten, row))
                reads[key] = known_overwritten & overwritten, known_row & row
        rows = map(operator.and_, self.matrix.rows[:row_count], other.matrix.rows)
        matrix = self.matrix._replace(
            keys=(*self.matrix.keys[:row_count], *(key.clock_key for key in reads)),
            rows=(*rows, *(row for _, row in reads.values())),
        )
        merged_reads = tuple((key, overwritten) for key, (overwritten, _) in reads.items())
        return Snapshot(self.structure, matrix, merged_reads, self.written_regions & other.written_regions)


class _AccessKey(NamedTuple):
    rank: int
    region_index: int
    engine: Engine
    clock_key: Hashable


class SnapshotCodec:
    """Takes and restores the snapshots of one sliced kernel."""

    def __init__(self, slice: Slice, buffers: list[Buffer], is_strict: bool) -> None:
        self._buffers, self._is_strict = buffers, is_strict
        self._alias_rows = build_alias_rows(buffers, skip_disjoint=True)
        self._sort_indices: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        self._regions, self._region_indices = list[Region](), dict[Region, int]()
        self._max_pending: dict[Engine, int] = {}
        accessors: dict[int, set[tuple[int, bool]]] = defaultdict(set)
        barrier_users: dict[tuple[int, int], set[int]] = defaultdict(set)
        for op in slice.module.top.walk():
            name = op.name.removeprefix(EVENT_PREFIX)
            engine = Engine(op.get_string("engine") or (Engine.TMA_LOAD if name == "transfer" else Engine.THREADS))
            if engine is not Engine.THREADS and name != "transfer":
                self._max_pending[engine] = max(self._max_pending.get(engine, 0), op.get_integer("pending"))
            if name in ("read", "write", "atomic", "transfer", "scratch", "initialize"):
                for index in op.get_integers("buffers") or _find_buffer_indices(slice, op.operands[0]):
                    accessors[index].add((op.get_integer("partition"), engine.uses_async_proxy))
            if name in ("wait", "arrive", "transfer"):
                rank = op.get_integer("barrier_block" if name == "transfer" else "block")
                for index in _find_buffer_indices(slice, op.operands[name == "transfer"]):
                    barrier_users[rank, index].add(op.get_integer("partition"))
        self._find_barrier_users = functools.cache(
            lambda rank, address: {
                partition_id
                for buffer in buffers
                if buffer.start <= address < buffer.end
                for partition_id in barrier_users[rank, buffer.index]
            }
        )
        self._accessors = [
            set().union(*(accessors[other.index] for other in buffers if other is buffer or other.overlaps(buffer)))
            for buffer in buffers
        ]
        """For each buffer: the id of each partition that may access its bytes, and whether through the async proxy."""

    def create_replay(self) -> ReplayState:
        return ReplayState(self._buffers, self._alias_rows, self._is_strict, AccessBudget())

    def _may_conflict(self, replay: ReplayState, buffer_index: int, access: AccessRecord) -> bool:
        """Return whether a later access can have a hazard with `access`. Clocks only grow, so False is final."""
        for partition_id, uses_async_proxy in self._accessors[buffer_index]:
            partition = replay.get_partition(partition_id)
            needs_fence = uses_async_proxy and access.engine.needs_proxy_fence
            if not access.completion.precedes(partition.clock) or (
                needs_fence and not partition.has_fenced(access.completion)
            ):
                return True
        return False

    def take_snapshot(self, replay: ReplayState) -> Snapshot:
        blocks, encoder = sorted(replay.blocks.items()), OrderEncoder(self._sort_indices)
        barriers = []
        for rank, block in blocks:
            for address, barrier in sorted(block.barriers.items()):
                users = map(replay.get_partition, self._find_barrier_users(rank, address))
                barriers.append((rank, address, barrier.encode_state(encoder, users)))
        accesses, reads = {}, {}
        for rank, block in blocks:
            for buffer_index, histories in block.histories.items():
                for region, history in histories.items():
                    for access in history.iter_accesses():
                        if self._may_conflict(replay, buffer_index, access):
                            key = _AccessKey(rank, self._get_region_index(region), access.engine, access.completion.key)
                            overwritten = frozenset(map(self._get_region_index, access.overwritten_regions))
                            if access.is_write or not encoder.has_row(access.completion):
                                accesses[key, overwritten, access.is_write] = access.completion
                            else:
                                reads[key, overwritten] = access.completion
        encoded_accesses = encoder.add_timestamps(accesses)
        remote_accesses = encoder.add_timestamps(
            {
                (rank, key): completion
                for rank, block in blocks
                for key, (_, completion) in block.remote_accesses.items()
            }
        )
        leaders = tuple(sorted(replay.cluster_arrivals))
        for leader in leaders:
            encoder.add_clock(replay.cluster_arrivals[leader][1])
        partitions = tuple(
            (partition_id, partition.encode_state(encoder, self._max_pending))
            for partition_id, partition in sorted(replay.partitions.items())
        )
        written_regions = frozenset(
            (rank, self._get_region_index(region))
            for rank, block in (blocks if self._is_strict else ())
            for regions in block.written_regions.values()
            for region in regions
        )
        for completion in reads.values():
            encoder.add_timestamp(completion)
        structure = tuple(barriers), encoded_accesses, remote_accesses, leaders, partitions
        return Snapshot(structure, encoder.compute_matrix(), tuple(reads), written_regions)

    def _get_region_index(self, region: Region) -> int:
        if (index := self._region_indices.setdefault(region, len(self._regions))) == len(self._regions):
            self._regions.append(region)
        return index

    def restore_snapshot(self, snapshot: Snapshot) -> ReplayState:
        barriers, encoded_accesses, remote_accesses, leaders, partitions = snapshot.structure
        replay, decoder = self.create_replay(), OrderDecoder(snapshot.matrix)
        for rank, address, state in barriers:
            replay.get_barrier_at(rank, address).decode_state(decoder, state)
        accesses = decoder.read_timestamps(encoded_accesses)
        for (rank, key), completion in decoder.read_timestamps(remote_accesses).items():
            replay.blocks[rank].remote_accesses[key] = ANONYMOUS_EVENT, completion
        replay.cluster_arrivals = {leader: (ANONYMOUS_EVENT, decoder.read_clock()) for leader in leaders}
        for partition_id, state in partitions:
            replay.get_partition(partition_id).decode_state(decoder, state)
        for key, overwritten_indices in snapshot.reads:
            accesses[key, overwritten_indices, False] = decoder.read_timestamp(Timestamp(key.clock_key, 0))
        # Writes come first, because a write clears the reads of its region.
        for entry in sorted(accesses, key=lambda entry: not entry[-1]):
            (rank, region_index, engine, _), overwritten_indices, is_write = entry
            region = self._regions[region_index]
            history = replay.blocks[rank].histories[region.buffer.index].setdefault(region, AccessHistory())
            overwritten = frozenset([self._regions[index] for index in overwritten_indices])
            history.add_access(AccessRecord(ANONYMOUS_EVENT, is_write, engine, accesses[entry], rank, overwritten))
        for rank, region_index in snapshot.written_regions:
            region = self._regions[region_index]
            replay.blocks[rank].written_regions[region.buffer.index].add(region)
        return replay
