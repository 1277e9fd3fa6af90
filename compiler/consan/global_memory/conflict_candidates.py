"""Finds the pairs of global accesses in one program that may race although Triton's thread barriers are in place.

Such accesses are conflict candidates of each other. They belong to different partitions or blocks, or at least one of
them is an asynchronous copy or transfer.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.clusters import Cluster
from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import Access, AccessKind, PointerAccess, find_accesses
from tritonkit.compiler.analysis.partitions import find_partition, get_partitions, may_repeat
from tritonkit.compiler.analysis.paths import find_reachable_ops
from tritonkit.compiler.analysis.pointer_provenance import (
    UNKNOWN_ORIGIN,
    Origins,
    compute_pointer_origins,
    get_access_origins,
)
from tritonkit.compiler.analysis.prefetches import find_prefetches
from tritonkit.compiler.analysis.spin_loops import PollKind, SpinLoops
from tritonkit.compiler.analysis.synchronization import is_block_scoped
from tritonkit.compiler.compat.arguments import get_argument_address, get_base_tensor
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.consan.inlining import get_inlined_module
from tritonkit.compiler.happens_before.vector_clock import PARTITIONS_PER_BLOCK, Engine
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.runtime.tensor_extents import Extent, get_tensor_extent

ArgumentOverlaps = frozenset[tuple[int, int, int]]
"""For each two overlapping arguments: their indices, and the byte offset of the second from the first."""


class AccessClass(NamedTuple):
    """The properties of a global access that determine its conflict candidates."""

    partition: int
    block: int
    engine: Engine
    action: AccessKind
    origins: Origins
    stored_constant: str  # The stored value if it is a constant, else "".
    address_fingerprint: frozenset[object]  # Equal for the duplicates of one store in several partitions.
    overlaps_copies: bool  # Whether a cp.async or a prefetch of its own partition may be pending.
    is_block_scoped: bool

    @property
    def partition_id(self) -> int:
        return self.block * PARTITIONS_PER_BLOCK + self.partition

    def needs_proxy_fence(self, earlier: AccessClass) -> bool:
        is_generic_write = earlier.engine is Engine.THREADS and earlier.action is not AccessKind.LOAD
        return is_generic_write and self.engine in (Engine.TMA_LOAD, Engine.TMA_WRITE)

    def may_race(self, other: AccessClass) -> bool:
        if self.partition_id == other.partition_id and self.engine is other.engine:
            return self.engine is Engine.TMA_WRITE and AccessKind.STORE in (self.action, other.action)
        if self.block != other.block and (self.is_block_scoped or other.is_block_scoped):
            return True
        if self.partition_id == other.partition_id and {self.engine, other.engine} & {Engine.COPY, Engine.PREFETCH}:
            writer = other if self.action is AccessKind.LOAD else self
            if writer.engine is Engine.THREADS and not writer.overlaps_copies:
                return False
        if self.action is other.action and (
            self.action is not AccessKind.STORE or "" != self.stored_constant == other.stored_constant
        ):
            return False
        is_duplicate = self.address_fingerprint == other.address_fingerprint and self.block == other.block
        return not (self.address_fingerprint and is_duplicate)


def _is_async_copy(op: Op) -> bool:
    return op.has_trait(Trait.ASYNC_COPY)


def _is_wait_for_all_copies(op: Op) -> bool:
    return op.name == "ttg.async_wait" and not op.get_integer("num")


def _get_engine(access: Access) -> Engine:
    if isinstance(access, PointerAccess):
        return Engine.COPY if _is_async_copy(access.op) else Engine.THREADS
    if not access.coordinates:
        return Engine.TDM
    return Engine.TMA_LOAD if access.kind is AccessKind.LOAD else Engine.TMA_WRITE


def _get_stored_constant(access: Access) -> str:
    op = access.stored_value.producer if isinstance(access, PointerAccess) and access.stored_value else None
    is_constant = op and op.name == "arith.constant"
    return f"{op.properties['value'].partition(' : ')[0]} {access.element_type}" if op and is_constant else ""


def _compute_address_fingerprint(flow: Flow, access: Access) -> frozenset[object]:
    """Return the source location of `access` and the multiset of ops that compute its address.

    If Triton cannot split a tile, both warp groups compute and store the whole tile, with equal fingerprints.
    """
    address_operands = (
        [access.pointer] if isinstance(access, PointerAccess) else [access.descriptor, *access.coordinates]
    )
    ops = (value.producer for value in flow.find_data_dependencies(address_operands) if value.producer)
    return frozenset([access.op.location, *Counter((op.name, *op.properties.values()) for op in ops).items()])


def classify_accesses(kernel: Kernel, module: Module) -> Iterator[tuple[Access, AccessClass]]:
    """Yield each global access with its class, once for each block. Spin-wait reads of a flag are not races."""
    flow, partition_blocks = Flow(module), [region[0] for region in get_partitions(module)]
    pointer_origins, poll_kinds = compute_pointer_origins(flow), SpinLoops(flow).classify_polls()
    ops_during_copies = find_reachable_ops(module, _is_async_copy, _is_wait_for_all_copies)
    prefetches = find_prefetches(module)
    ops_during_copies.update(op for prefetch in prefetches.values() for op in prefetch.loop.walk())
    for access in find_accesses(module):
        origins = get_access_origins(flow, pointer_origins, access)
        if origins is not None and poll_kinds.get(access.op) is not PollKind.FLAG_READ:
            partition = partition_blocks.index(find_partition(access.op, module) or partition_blocks[0])
            may_be_duplicate = access.kind is AccessKind.STORE and len(partition_blocks) > 1 and not kernel.is_gluon
            store_properties = (
                _get_stored_constant(access),
                _compute_address_fingerprint(flow, access) if may_be_duplicate else frozenset(),
            )
            action = AccessKind.ATOMIC if poll_kinds.get(access.op) is PollKind.ATOMIC_READ else access.kind
            flags = access.kind is not AccessKind.LOAD and access.op in ops_during_copies, is_block_scoped(access.op)
            engine = Engine.PREFETCH if access.op in prefetches else _get_engine(access)
            for block in range(Cluster(module).size):
                yield access, AccessClass(partition, block, engine, action, origins, *store_properties, *flags)


def find_argument_overlaps(extents: dict[int, Extent | None], arguments: Sequence[Any]) -> ArgumentOverlaps:
    """Return the overlapping pairs among `extents`. A raw pointer may overlap any other argument."""

    def get_start(index: int) -> int:
        return extent.start if (extent := extents[index]) else get_argument_address(arguments[index])

    return frozenset(
        (first_index, second_index, get_start(second_index) - get_start(first_index))
        for (first_index, first), (second_index, second) in itertools.combinations(extents.items(), 2)
        if not first or not second or (first.start < second.end and second.start < first.end)
    )


class ConflictCandidates:
    def __init__(self, kernel: Kernel) -> None:
        counts = Counter[AccessClass]()  # Executions in one program. Any count above 1 means "several".
        self.module = module = get_inlined_module(kernel)
        self.classes_by_access: dict[Access, list[AccessClass]] = defaultdict(list)
        for access, access_class in classify_accesses(kernel, module):
            self.classes_by_access[access].append(access_class)
            counts[access_class] += 2 if may_repeat(access.op) or not find_partition(access.op, module) else 1
        pairs = [
            *itertools.permutations(counts, 2),
            *((access_class, access_class) for access_class, count in counts.items() if count > 1),
        ]
        self._pairs = [(first, second) for first, second in pairs if first.may_race(second)]
        origin_pairs = {
            pair for first, second in self._pairs for pair in itertools.product(first.origins, second.origins)
        }
        self.conflicting_arguments = sorted({(min(pair), max(pair)) for pair in origin_pairs})
        """The pairs of origins whose overlap gives an access a conflict candidate. An origin overlaps itself."""
        self._argument_indices = sorted({index for pair in origin_pairs for index in pair} - {UNKNOWN_ORIGIN})

    def get_extents(self, arguments: Sequence[Any]) -> dict[int, Extent | None]:
        """Return the extent of each argument that a conflict candidate may access, or None for a raw pointer."""
        tensors = ((index, get_base_tensor(arguments[index])) for index in self._argument_indices)
        return {index: None if tensor is None else get_tensor_extent(tensor) for index, tensor in tensors}

    def get_candidates_by_class(self, overlaps: ArgumentOverlaps) -> dict[AccessClass, list[AccessClass]]:
        """Return the conflict candidates of each access class that has any, given the argument `overlaps`."""
        candidates = defaultdict(list)
        for first, second in self._pairs:
            is_aliased = any(
                {first_index, second_index} & first.origins and {first_index, second_index} & second.origins
                for first_index, second_index, _ in overlaps
            )
            if is_aliased or first.origins & second.origins or UNKNOWN_ORIGIN in first.origins | second.origins:
                candidates[first].append(second)
        return dict(candidates)
